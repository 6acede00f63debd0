"""Taking and adding changes, on each back end's device."""

import sys
from importlib import import_module

import numpy as np
import pytest
import torch

from mf_triton.distributed.messages import Message
from mf_triton.model.formats import Precision
from mf_triton.ops import changes
from mf_triton.ops.changes import Term, add, subtract
from mf_triton.ops.tables import Packed, Table
from mf_triton.training.backends import choose_backend
from tests import reference
from tests.rig import formats_of

ROWS, FACTORS, WIDTH = torch.arange(40), 13, 16


@pytest.fixture(autouse=True)
def _on_either_back_end(backend, monkeypatch):
    kernels = import_module(f"mf_triton.ops.{backend}.changes")
    monkeypatch.setattr(changes, "kernels_on", lambda *_: kernels)
    with choose_backend(backend)[1]:
        monkeypatch.setattr(sys.modules[__name__], "ROWS", torch.arange(40))
        yield


def normal(rows, seed):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(rows, FACTORS + 1, generator=random, device="cpu").to(ROWS.device)


def term(rows, change, weights):
    wide = torch.nn.functional.pad(change[:, :-1], (0, WIDTH - FACTORS))
    return Term(rows, Packed([wide[:0].half(), wide], [change[:, -1]]), weights)


def mixed_table(precision, seed=0):
    """Rows 10 to 19 are fp32, and the last ten in the tier below."""
    top = len(Precision.parse(precision).tiers) - 1
    shape = [10, 20, 30, 40], [0, top, 0, top - 1], FACTORS
    table = Table(*shape, Precision.parse(precision), ROWS.device)
    table.write(ROWS, normal(40, seed))
    return table


@pytest.mark.parametrize("precision", ["fp16", "bf16_sr"])
def test_a_change_is_the_exact_difference_from_the_base(precision):
    table, held = mixed_table(precision), torch.arange(0, 40, 3)
    base, slots = mixed_table(precision, 1).subset(held), torch.tensor([0, 4, 5, 13])
    wanted = table.read(held[slots]) - mixed_table(precision, 1).read(held[slots])
    change = term(slots, torch.full_like(wanted, torch.nan), None).values
    change.pools[1].fill_(torch.nan)
    subtract(table, held[slots], base, slots, change)
    assert all(map(torch.equal, sum(change, []), sum(term(slots, wanted, None).values, [])))


@pytest.mark.parametrize("precision", ["fp16", "fp16_sr", "bf16", "bf16_sr"])
def test_terms_are_summed_before_their_rows_are_rounded(precision):
    table, large = mixed_table(precision), torch.full((20, FACTORS + 1), 64.0)
    terms = [
        term(ROWS[::2], large, torch.ones(20)),
        term(ROWS[::3], normal(14, 2), torch.linspace(0, 1, 14)),
        term(ROWS[::2], large, -torch.ones(20)),
        term(ROWS[:0], large[:0], torch.ones(0)),
    ]
    wanted = table.read(ROWS).double().cpu().numpy()
    wanted[::3] += (normal(14, 2) * terms[1].weights[:, None]).cpu().numpy()
    changed = add(table, terms, torch.Generator())
    assert torch.equal(changed, (ROWS % 2 == 0) | (ROWS % 3 == 0))
    rounding = reference.spacing(wanted, precision) * (1 if "sr" in precision else 0.5)
    rounding[10:20] = rounding[:, -1] = 0
    assert (np.abs(table.read(ROWS).cpu().numpy() - wanted) <= rounding + 64 * 2.0**-22).all()
    assert not table.pools[0][:, FACTORS:].any() and not table.pools[1][:, FACTORS:].any()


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
        terms.append(Term(rows, moved.pack(rows), weights))
        wanted[rows] += weights[:, None] * (moved.read(rows) - start[rows])
    add(table, terms, torch.Generator(), moved=True)
    rounding = reference.spacing(wanted.cpu().numpy(), precision) / 2
    rounding[10:20] = rounding[:, -1] = 0
    assert ((table.read(ROWS) - wanted).abs().cpu().numpy() <= rounding + 2.0**-20).all()


@pytest.mark.parametrize("moved", [False, True])
def test_three_tiers_are_sent_subtracted_and_added(moved):
    table, other, weights = mixed_table("int8"), mixed_table("int8", 1), torch.full((40,), 0.25)
    start, end = table.read(ROWS), other.read(ROWS)
    message = Message.of(ROWS, ROWS, other, ROWS)
    if not moved:
        message = Message.blank(ROWS, ROWS, other, [0, 0, 40])
        subtract(other, ROWS, table, ROWS, message.packed)
    packed = Message.read(message.words.clone(), table).packed
    add(table, [Term(ROWS, packed, weights)], torch.Generator(), moved=moved)
    wanted = (0.75 * start + 0.25 * end).double().cpu().numpy()[:, :-1]
    errors = np.abs(table.read(ROWS).cpu().numpy()[:, :-1] - wanted)
    assert (errors <= reference.spacings(wanted, formats_of(table)) + 2.0**-20).all()


def test_rows_travel_bit_for_bit():
    sender, receiver, rows = mixed_table("bf16"), mixed_table("bf16", 1), ROWS[5:25:2]
    message = Message.read(Message.of(rows, rows + 7, sender, rows).words.clone(), receiver)
    receiver.unpack(message.rows.long(), message.packed)
    same = (sender.read(ROWS) == receiver.read(ROWS)).all(dim=1)
    assert torch.equal(same.nonzero()[:, 0], rows)
    assert message.steps.tolist() == (rows + 7).tolist()
    assert message.words.nbytes == 16 + 5 * 2 * WIDTH + 5 * 4 * WIDTH + 10 * 12 + 8
    assert message.packed.pools[0].data_ptr() % 16 == message.packed.pools[1].data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("precision", "value"), [("fp16_sr", -1.0003), ("fp16_sr", 2e-8), ("bf16_sr", 0.701)]
)
def test_rows_are_rounded_without_bias(precision, value):
    table, rows = (
        Table([4000], [0], FACTORS, Precision.parse(precision), ROWS.device),
        torch.arange(4000),
    )
    add(
        table,
        [term(rows, torch.full((4000, FACTORS + 1), value), torch.ones(4000))],
        torch.Generator(),
    )
    stored = table.read(rows)[:, :-1].double()
    assert len(stored.unique()) == 2
    assert abs(stored.mean() - value) < 4.5 * stored.std() / stored.numel() ** 0.5
