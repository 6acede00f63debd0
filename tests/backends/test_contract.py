"""Both back ends against the float64 reference."""

import itertools

import numpy as np
import pytest

from mf_triton.model.formats import SIDES
from mf_triton.ops.contract import Span
from mf_triton.ops.cpu.layout import LANES
from mf_triton.ops.optimisers import SideRates
from tests import reference
from tests.rig import LR, POOLS, REG, Rig, one_each

RAGGED = 77  # ratings: neither whole tiles nor whole chunks
SIDE_RATES = {"user": SideRates(0.2, 0.03), "item": SideRates(0.06, 0.1)}


@pytest.mark.parametrize("k", [1, 33, 128])
@pytest.mark.parametrize("pools", list(itertools.product(POOLS, POOLS)), ids="-".join)
def test_a_step_in_each_pair_of_pools(backend, pools, k):
    rig = Rig(backend, one_each(RAGGED), k, pools)
    statistics = rig.train()
    expected, steps = rig.expected()
    assert rig.matches(expected) and not rig.matches(rig.before)
    assert statistics.totals["loss"] == pytest.approx(sum(e**2 for e, _, _ in steps), rel=1e-5)
    assert all(not pool[:, k:].any() for t in rig.tables for pool in t.pools)


@pytest.mark.parametrize("conflicts", ["add", "overwrite"])
@pytest.mark.parametrize("precision", ["fp16", "fp16_sr", "bf16", "bf16_sr", "int8"])
@pytest.mark.parametrize("k", [16, 24], ids=["whole_vectors", "half_vectors"])
def test_a_step_at_each_precision(backend, precision, conflicts, k):
    rig = Rig(backend, one_each(RAGGED), k, ("mixed", "mixed"), precision, conflicts=conflicts)
    rig.train()
    assert rig.matches(rig.expected()[0])


def test_the_widest_rows(backend):
    rig = Rig(backend, one_each(9), 1024, ("mixed", "mixed"))
    rig.train()
    assert rig.matches(rig.expected()[0])


@pytest.mark.parametrize(("precision", "k"), [("fp16", 33), ("int8", 16)])
def test_each_side_has_its_own_rates(backend, precision, k):
    rig = Rig(backend, one_each(RAGGED), k, ("mixed", "mixed"), precision)
    rig.train(sides=SIDE_RATES)
    assert rig.matches(rig.expected()[0])


def test_biases_can_be_held_still(backend):
    rig = Rig(backend, one_each(RAGGED))
    rig.train(biases=False)
    assert rig.matches(rig.expected(biases=False)[0])


@pytest.mark.parametrize("lookup", ["cache", "search", "direct"])
@pytest.mark.parametrize("pools", ["narrow", "mixed"])
def test_int8_rows_are_found_trained_and_scored(backend, pools, lookup):
    rig = Rig(backend, one_each(RAGGED), 13, (pools, pools), "int8", lookup=lookup)
    statistics = rig.train(sample_every=1)
    expected, steps = rig.expected()
    assert rig.matches(expected) and not rig.matches(rig.before)
    assert statistics.gradients["item"][:, -1].sum() == pytest.approx(sum(g @ g for *_, g in steps))
    assert all(not pool[:, 13:16].any() for t in rig.tables for pool in t.pools)
    p, q = rig.rows()
    scores = (p * q)[:, :-1].sum(1) + p[:, -1] + q[:, -1]
    found = rig.evaluate(range(RAGGED), range(RAGGED), np.zeros(RAGGED))[0]
    assert found == pytest.approx(np.square(scores).sum(), rel=1e-5)


def test_int8_rows_are_rounded_without_bias(backend):
    row = np.append(np.linspace(-1, 0.9, 16), 0)
    rig = Rig(
        backend,
        [(n, n, 0.25) for n in range(1000)],
        16,
        ("narrow",) * 2,
        "int8",
        [np.tile(x, (1000, 1)) for x in (row, row[::-1] * 0.1)],
    )
    rig.train(key=3)
    for found, wanted in zip(rig.rows(), rig.expected()[0], strict=True):
        errors = (found - wanted)[:, :-1] / (np.abs(wanted[:, :-1]).max() / 127)
        assert errors.std() > 0.2 and np.abs(errors.mean(axis=0)).max() < 4 * 0.5 / 1000**0.5


@pytest.mark.parametrize(("k", "precision"), [(33, "fp16"), (128, "fp16"), (16, "int8")])
def test_a_run_holds_its_user_in_fp32_and_padding_moves_nothing(backend, k, precision):
    lengths, items = [3] * 12 + [2, 2, 1], itertools.count()
    runs = [
        [(user, next(items), 0.5 * step - 1) for step in range(n)] for user, n in enumerate(lengths)
    ]
    rig = Rig(backend, sum(runs, []), k, ("mixed", "mixed"), precision, run_length=3)
    assert rig.backend.details["run_length"] == 3
    rig.train(sides=SIDE_RATES)
    for user, run in enumerate(runs):  # The order within a run is the back end's own.
        excesses = (
            rig.excess(rig.expected(list(order))[0]) for order in itertools.permutations(run)
        )
        rated = [item for _, item, _ in run]
        assert any(max(p[user].max(), q[rated].max()) <= 1 for p, q in excesses)


@pytest.mark.parametrize("reg", [4.0, 8.0, 15.0, 16.0])
def test_a_long_run_under_a_decay_that_leaves_little_or_nothing(reg):
    # The items are alike, so the order of the run does not matter to the user.
    rows = [np.full((1, 9), 0.25), np.full((64, 9), 0.125)]
    rig = Rig("cpu", [(0, item, 1.0) for item in range(64)], 8, rows=rows, run_length=64)
    statistics = rig.train(reg=reg, sample_every=1)
    users, items, steps = reference.train(*rig.before, rig.triples, LR, reg)
    np.testing.assert_allclose(rig.rows()[0], users, rtol=1e-5)
    spacing = np.spacing(np.float32(0.125))  # A step that cancels a value keeps its rounding.
    np.testing.assert_allclose(np.sort(rig.rows()[1], 0), np.sort(items, 0), 1e-5, spacing)
    np.testing.assert_allclose(
        statistics.gradients["item"].sum(0)[:-1], sum(g for _, _, g in steps), rtol=1e-5
    )


@pytest.mark.parametrize("pool", ["wide", "narrow"])
def test_rows_that_collide_in_a_tile_lose_no_change(backend, pool):
    lanes = LANES if backend == "cpu" else 4
    rig = Rig(backend, [(user, 0, 1.0 + user) for user in range(lanes)], 33, ("wide", pool))
    rig.train()
    changes = [rig.expected([triple])[0][1] - rig.before[1] for triple in rig.triples]
    # The CPU applies them in turn, so each also decays those before it.
    decay = lanes * LR * REG * np.abs(changes).sum(0) * (backend == "cpu")
    rounding = (
        lanes * 2.0**-11 * (np.abs(rig.before[1]) + np.abs(changes).sum(0)) * (pool == "narrow")
    )
    assert (np.abs(rig.rows()[1] - rig.before[1] - sum(changes)) <= decay + rounding + 1e-5).all()


@pytest.mark.gpu
def test_overwriting_keeps_one_of_the_colliding_changes():
    pytest.importorskip("triton")
    rig = Rig("triton", [(user, 0, 1.0 + user) for user in range(4)], conflicts="overwrite")
    rig.train()
    candidates = np.array([rig.expected([triple])[0][1] for triple in rig.triples])
    assert np.abs(candidates - rig.rows()[1]).min(0).max() < 1e-5


@pytest.mark.parametrize("pool", POOLS)
def test_statistics_add_up_each_groups_gradients(backend, pool):
    rig = Rig(backend, one_each(RAGGED), 33, (pool, pool))
    statistics = rig.train(sample_every=1)
    expected, steps = rig.expected()
    assert rig.matches(expected)
    for side, (table, sums) in enumerate(
        zip(rig.tables, (statistics.gradients["user"], statistics.gradients["item"]), strict=True)
    ):
        wanted = np.zeros_like(sums)
        for triple, step in zip(rig.triples, steps, strict=True):
            group, gradient = np.searchsorted(table.ends, triple[side], "right"), step[1 + side]
            wanted[group, :33] += gradient
            wanted[group, -1] += gradient @ gradient
        np.testing.assert_allclose(sums, wanted, rtol=1e-5, atol=1e-5)


def test_the_sample_is_its_share_and_changes_with_the_epoch(backend):
    count = 64 * 40
    rows = [np.tile([1.0, 0.0], (count, 1)), np.zeros((count, 2))]
    rig = Rig(backend, [(n, n, 1.0) for n in range(count)], 1, rows=rows)
    samples = [
        rig.train(lr=0.0, reg=0.0, key=key, sample_every=20).gradients["item"][:, -1]
        for key in (1, 2)
    ]
    assert samples[0].sum() == count / 20
    assert (samples[0] != samples[1]).any()


def bytes_of(table):
    return sum(pool.nbytes for pool in table.pools)


def test_promotion_is_exact_and_training_follows_it(backend):
    rig = Rig(backend, one_each(RAGGED), 33, ("narrow", "narrow"))
    rig.train()
    before, size = rig.rows(), bytes_of(rig.tables[0])
    rig.tables[0].promote([1])
    rig.tables[1].promote([0, 3])
    assert all(map(np.array_equal, before, rig.rows()))
    assert bytes_of(rig.tables[0]) == size + (RAGGED // 2 - RAGGED // 7) * 40 * 2
    rig.train()
    assert rig.matches(rig.expected()[0])


def test_spans_use_each_rating_once_and_count_their_steps(backend):
    rig, total = Rig(backend, one_each(300)), 0
    start = rig.before
    for span in (Span(index, 7) for index in range(7)):
        counted = rig.train(span, key=5, counted=SIDES).steps
        steps = np.array([counted[side].cpu().numpy() for side in SIDES])
        assert np.array_equal(steps, (np.array(rig.rows()) != rig.before).any(axis=2))
        total += steps
    rig.before = start
    assert (total == 1).all() and rig.matches(rig.expected()[0])


@pytest.mark.parametrize("k", [1, 33, 128])
@pytest.mark.parametrize("pool", POOLS)
def test_evaluation(backend, pool, k):
    rig, random = Rig(backend, one_each(20), k, (pool, "mixed")), np.random.default_rng(0)
    (users, items), values = random.integers(20, size=(2, 150)), random.normal(size=150)
    p, q = rig.before[0][users], rig.before[1][items]
    predictions = np.clip((p * q)[:, :-1].sum(1) + p[:, -1] + q[:, -1], -0.5, 0.75)
    wanted = np.square(values - predictions).sum(), (p**2 + q**2)[:, :-1].sum()
    assert rig.evaluate(users, items, values, -0.5, 0.75) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_clipping_does_not_hide_a_divergence(backend, poison):
    rig = Rig(backend, [(0, 0, 1.0)], 1, ("narrow", "wide"), rows=[[[poison, 0]], [[1, 0]]])
    assert not np.isfinite(rig.evaluate([0], [0], [1.0], 0.0, 5.0)[0])
    assert not rig.tables[0].is_finite()


def test_the_reference_rounds_as_numpy_does():
    values = np.random.default_rng(0).normal(size=5000) * np.logspace(-9, 4, 5000)
    assert np.array_equal(reference.nearest(values, "fp16"), values.astype(np.float16))
