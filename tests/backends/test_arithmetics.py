"""The low-precision arithmetics, each against its own reference and apart from plain fp32."""

import itertools

import numpy as np
import pytest

from mf_triton.ops.arithmetics import Adaptive, FixedPoint, LossScaled
from tests import reference
from tests.rig import LR, Rig, one_each


def on_a_grid(count, k, seed=0):
    """Rows of 12-bit fractions, which keep fp32 sums off the ties that float64 would not see."""
    values = np.random.default_rng(seed).normal(0, 0.3, (2, count, k + 1))
    return list(np.round(values * 4096) / 4096)


@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_loss_scaled(backend, format):
    rig = Rig(backend, one_each(40), 16, precision=format, rows=on_a_grid(40, 16))
    statistics = rig.train(arithmetic=LossScaled(1000.0))
    assert rig.matches(rig.expected(arithmetic=reference.LossScaled(format))[0])
    assert not rig.matches(rig.expected()[0])
    assert statistics.totals["overflows"] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("format", "overflows"), [("fp16", 3), ("bf16", 0)])
def test_a_step_that_overflows_is_taken_in_fp32_and_counted(backend, format, overflows):
    rows = on_a_grid(5, 16)
    rows[1][4, 0] = 3  # Here the scaled error fits, and only its product with the row does not.
    rig = Rig(
        backend,
        [(n, n, r) for n, r in enumerate([1.0, 80.0, -70.0, 50.0, 40.0])],
        16,
        precision=format,
        rows=rows,
    )
    statistics, arithmetic = (
        rig.train(arithmetic=LossScaled(1000.0)),
        reference.LossScaled(format),
    )
    assert rig.matches(rig.expected(arithmetic=arithmetic)[0])
    assert statistics.totals["overflows"] == arithmetic.overflows == overflows


@pytest.mark.parametrize("bits", [8, 12, 14, 16])
def test_fixed_point(backend, bits):
    rows = on_a_grid(40, 16)
    rows[0] += 2.0**-18  # off even the finest grid
    rig = Rig(backend, [(u, i, round(r * 8) / 2) for u, i, r in one_each(40)], 16, rows=rows)
    rig.train(arithmetic=FixedPoint(2 ** (bits - 1)))
    assert rig.matches(rig.expected(arithmetic=reference.fixed_point(bits))[0])
    assert not rig.matches(rig.expected()[0])


def test_extremes_at_the_very_edge_of_a_grid(backend):
    edges = np.array([127, 127.5, 127.75, -128, -128.25, -128.5, -128.75]) / 64
    rows = on_a_grid(len(edges), 16)
    rows[0][:, 0] = rows[1][::-1, 1] = edges
    rig = Rig(backend, [(n, n, 0.5) for n in range(len(edges))], 16, rows=rows)
    rig.train(arithmetic=FixedPoint(128))
    assert rig.matches(rig.expected(arithmetic=reference.fixed_point(8))[0])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["muppet", "afp"])
def test_quantisers_on_zeros_huge_values_and_negative_exponents(backend, kind, seed):
    random, rows = np.random.default_rng(seed), on_a_grid(30, 16, seed)
    sizes = random.choice([0, 2.0**-30, 2.0**-9, 1, 2.0**9, 2.0**20], (2, 30, 1))
    rows = [
        np.append((x * size)[:, :-1], np.zeros((30, 1)), axis=1)
        for x, size in zip(rows, sizes, strict=True)
    ]
    rows[0][:5], rows[1][5:10] = np.abs(rows[0][:5]), -np.abs(rows[1][5:10])
    rig = Rig(backend, one_each(30, seed), 16, rows=rows)
    if kind == "muppet":
        rig.train(arithmetic=FixedPoint(128))
        expected, _ = rig.expected(arithmetic=reference.fixed_point(8))
    else:
        rig.train(arithmetic=Adaptive(1.0, 0.04, 0.1, 1.0))
        expected, _ = rig.expected(arithmetic=reference.Adaptive(1.0, eager=True))
    assert rig.matches(expected)


@pytest.mark.parametrize(("tolerance", "check_scale"), [(0.002, 0.1), (1.0, 10.0), (0.002, 0.001)])
def test_adaptive_quantisers_over_a_run(backend, tolerance, check_scale):
    rows = on_a_grid(4, 16)
    rows[1] *= [[1], [4], [0.25], [2]]  # so that a scale kept from an earlier row saturates
    run = [(0, item, rating) for item, rating in enumerate([1.0, -3.0, 0.5, 9.0])]
    rig = Rig(backend, run, 16, rows=rows, run_length=4)
    statistics = rig.train(arithmetic=Adaptive(tolerance, 0.04, check_scale, 0.0))

    def agrees(order, eager=False):
        arithmetic = reference.Adaptive(tolerance, check_scale, eager)
        matches = rig.matches(rig.expected(list(order), arithmetic=arithmetic)[0])
        counted = [statistics.totals[f"8bit/{x}"] for x in ("user", "item", "backward")]
        return matches and counted == [q.steps_at_8 for q in arithmetic.quantisers]

    (order,) = filter(agrees, itertools.permutations(run))
    assert not rig.matches(rig.expected(list(order))[0])
    if check_scale == 10.0:
        assert not agrees(order, eager=True)


@pytest.mark.parametrize(
    "arithmetic", [FixedPoint(128), Adaptive(1.0, 0.04, 0.1, 1.0)], ids=["muppet", "afp"]
)
def test_stochastic_quantisers_are_unbiased(backend, arithmetic):
    count, (p, q) = 2000, (x[:1] for x in on_a_grid(1, 16))
    rows = [p.repeat(count, 0), q.repeat(count, 0)]
    rig = Rig(
        backend,
        [(n, n, 1.3) for n in range(count)],
        16,
        precision="fp16_sr",
        rows=rows,
        conflicts="overwrite",
    )
    rig.train(arithmetic=arithmetic)
    errors = (rig.rows()[0] - rig.expected()[0][0])[:, :-1] / LR
    assert (errors.std(0) > 1e-4).all()
    assert (np.abs(errors.mean(0)) < 4.5 * errors.std(0) / count**0.5).all()
