"""Taking and adding changes, by the CPU's kernels and by the PyTorch code that a GPU runs."""

import numpy as np
import pytest
import torch

from mf_triton.distributed import arithmetic
from mf_triton.distributed.arithmetic import Term, add, subtract
from mf_triton.distributed.parcels import Parcel
from mf_triton.precision.formats import Precision
from mf_triton.precision.tables import FactorTable, Stored
from tests import reference

ROWS, FACTORS, WIDTH = torch.arange(40), 13, 16


@pytest.fixture(autouse=True, params=["compiled", "torch"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(arithmetic, "_is_compiled", lambda _: request.param == "compiled")


def normal(rows, seed):
    return torch.randn(rows, FACTORS + 1, generator=torch.Generator().manual_seed(seed))


def term(rows, change, weights):
    wide = torch.nn.functional.pad(change[:, :-1], (0, WIDTH - FACTORS))
    return Term(rows, Stored(change[:, -1], wide[:0].half(), wide), weights)


def mixed_table(precision, seed=0):
    """Rows 10 to 19 are fp32."""
    shape = [10, 20, 40], [False, True, False], FACTORS
    table = FactorTable(*shape, Precision.parse(precision), torch.device("cpu"))
    table.write(ROWS, normal(40, seed))
    return table


@pytest.mark.parametrize("precision", ["fp16", "bf16_sr"])
def test_a_change_is_the_exact_difference_from_the_base(precision):
    table, held = mixed_table(precision), torch.arange(0, 40, 3)
    base, slots = mixed_table(precision, 1).subset(held), torch.tensor([0, 4, 5, 13])
    wanted = table.read(held[slots]) - mixed_table(precision, 1).read(held[slots])
    change = term(slots, torch.full_like(wanted, torch.nan), None).values
    change.wide.fill_(torch.nan)
    subtract(table, held[slots], base, slots, change)
    assert all(map(torch.equal, change, term(slots, wanted, None).values))


@pytest.mark.parametrize("precision", ["fp16", "fp16_sr", "bf16", "bf16_sr"])
def test_terms_are_summed_before_their_rows_are_rounded(precision):
    table, large = mixed_table(precision), torch.full((20, FACTORS + 1), 64.0)
    terms = [
        term(ROWS[::2], large, torch.ones(20)),
        term(ROWS[::3], normal(14, 2), torch.linspace(0, 1, 14)),
        term(ROWS[::2], large, -torch.ones(20)),
        term(ROWS[:0], large[:0], torch.ones(0)),
    ]
    wanted = table.read(ROWS).double().numpy()
    wanted[::3] += (normal(14, 2) * terms[1].weights[:, None]).numpy()
    changed = add(table, terms, torch.Generator())
    assert torch.equal(changed, (ROWS % 2 == 0) | (ROWS % 3 == 0))
    rounding = reference.spacing(wanted, precision) * (1 if "sr" in precision else 0.5)
    rounding[10:20] = rounding[:, -1] = 0
    assert (np.abs(table.read(ROWS).numpy() - wanted) <= rounding + 64 * 2.0**-22).all()
    assert not table.narrow[:, FACTORS:].any() and not table.wide[:, FACTORS:].any()


@pytest.mark.parametrize("precision", ["fp16_sr", "bf16_sr"])
def test_changes_too_small_to_store_add_up_under_stochastic_rounding(precision):
    table, random = mixed_table(precision), torch.Generator().manual_seed(0)
    table.write(ROWS, torch.ones(40, FACTORS + 1))
    tenth = float(reference.spacing(np.ones(1), precision)[0]) / 10
    for _ in range(100):
        add(table, [term(ROWS, torch.full((40, FACTORS + 1), tenth), torch.ones(40))], random)
    assert float(table.read(ROWS[20:]).mean() - 1) == pytest.approx(100 * tenth, rel=0.15)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_moved_rows_count_by_their_difference(precision):
    table, terms = mixed_table(precision), []
    start = table.read(ROWS).double()
    wanted = start.clone()
    for seed, rows in enumerate([ROWS[::2], ROWS[::3], ROWS[12:15], ROWS[:0]], 1):
        moved, weights = mixed_table(precision, seed), torch.linspace(0.2, 1, len(rows))
        terms.append(Term(rows, moved.extract(rows), weights))
        wanted[rows] += weights[:, None] * (moved.read(rows) - start[rows])
    add(table, terms, torch.Generator(), moved=True)
    rounding = reference.spacing(wanted.numpy(), precision) / 2
    rounding[10:20] = rounding[:, -1] = 0
    assert ((table.read(ROWS) - wanted).abs().numpy() <= rounding + 2.0**-20).all()


def test_rows_travel_bit_for_bit():
    sender, receiver, rows = mixed_table("bf16"), mixed_table("bf16", 1), ROWS[5:25:2]
    parcel = Parcel.unpack(Parcel.pack(rows, rows + 7, sender, rows).message.clone(), receiver)
    receiver.insert(parcel.rows.long(), parcel.stored)
    same = (sender.read(ROWS) == receiver.read(ROWS)).all(dim=1)
    assert torch.equal(same.nonzero()[:, 0], rows)
    assert parcel.steps.tolist() == (rows + 7).tolist()
    assert parcel.message.nbytes == 16 + 5 * 2 * WIDTH + 5 * 4 * WIDTH + 10 * 12 + 8
    assert parcel.stored.narrow.data_ptr() % 16 == parcel.stored.wide.data_ptr() % 16 == 0
