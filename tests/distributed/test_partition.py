from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mf_triton import read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.distributed.asynchronous import ParameterServer, warmup_factor
from mf_triton.distributed.messages import Message
from mf_triton.distributed.partition import partition
from mf_triton.distributed.shards import Partitioning
from mf_triton.distributed.synchronous import merge
from mf_triton.model.formats import Precision
from mf_triton.ops.changes import add
from mf_triton.ops.tables import Table
from mf_triton.settings import RECIPES, DistributedSettings, Settings
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from tests.helpers import clicks, planted

KINDS = ["by_user", "by_item", "greedy"]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _in_several_batches(monkeypatch):
    monkeypatch.setattr("mf_triton.ops.split.BATCH", 700)
    monkeypatch.setattr("mf_triton.pieces.PIECE", 90)


@pytest.fixture(scope="module")
def dataset():
    return assemble(
        read_ratings(planted()), test=read_ratings(planted(users=210, items=90, count=500, seed=1))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_partitions_are_balanced_and_keep_their_side_whole(dataset, kind):
    homes = np.concatenate([x for *_, x in partition(dataset, dataset.item_counts(80), kind, 4)])
    assert np.bincount(homes).max() <= 1.05 * 6000 / 4
    users = np.repeat(np.arange(200), np.diff(dataset.offsets))
    user_copies, item_copies = (
        len(set(zip(rows, homes, strict=True))) for rows in (users, dataset.items)
    )
    assert {"by_user": user_copies == 200, "by_item": item_copies == 80}.get(
        kind, user_copies + item_copies < 0.7 * 4 * 280
    )


@pytest.mark.parametrize("kind", KINDS)
def test_shards_hold_each_rating_once_and_only_the_rows_they_need(dataset, kind):
    whole = prepare(dataset, training_for(Settings()), CPU, Timer(CPU))
    partitioning, found, owned = Partitioning(whole, kind, 3), [], []
    for worker in range(3):
        pieces = (batch[worker] for batch in partitioning.deal())
        shard, sides = partitioning.outline(worker).filled(pieces, CPU, Path() if worker else None)
        (users, items, values), test = shard.ratings.triples(), shard.ratings.held_out["test"]
        held = [rows.held[rows.of_code].numpy() for rows in shard.rows.values()]
        found += zip(held[0][users], held[1][items], values, strict=True)
        assert {*items, *test.items} - {-1} == set(range(len(held[1])))
        owned += sides["item"].held[sides["item"].owners == worker].tolist()
    users, items, values = dataset.triples()
    rows = whole.rows["user"].of_code.numpy()[users], whole.rows["item"].of_code.numpy()[items]
    assert sorted(found) == sorted(zip(*rows, values, strict=True))
    assert sorted(owned) == list(range(80))


def test_under_the_greedy_cut_every_worker_draws_negatives_from_all_items():
    settings = Settings(train=RECIPES["ranking"])
    whole = prepare(
        assemble(read_ratings(clicks(), implicit=True)), training_for(settings), CPU, Timer(CPU)
    )
    partitioning = Partitioning(whole, "greedy", 3)
    assert all(partitioning.outline(n).shard.chances.equal(whole.chances) for n in range(3))


def f(steps):
    return 1 - np.exp(-0.1 * steps)


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        ("damped", [(1 + 4) * f(31) / (f(1) + f(30)), 2]),
        ("mean", [(1 * 1 + 30 * 4) / 31, 2]),
        ("average", [(1 + 4) / 3, 2 / 3]),
    ],
)
def test_merges_equal_a_hand_calculation(rule, wanted):
    workers = [([0, 2], [1, 7], [1.0, 2.0]), ([0], [30], [4.0]), ([], [], [])]
    start, arrivals = torch.tensor([[0.5] * 2, [0.0] * 2, [-0.25] * 2]), []
    table = Table([3], [True], 1, Precision.parse("fp16"), torch.device("cpu"))
    for rows, steps, change in workers:
        rows = torch.tensor(rows, dtype=torch.int64)
        table.write(rows, start[rows] + torch.tensor(change)[:, None])
        sent = Message.of(rows, torch.tensor(steps), table, rows)
        arrivals.append(Message.read(sent.words.clone(), table)._replace(rows=rows))
    table.write(torch.arange(3), start)
    changed = add(table, merge(arrivals, 3, rule, 0.1), torch.Generator(), moved=True)
    assert changed.tolist() == [True, False, True]
    merged = table.read(torch.tensor([0, 2])) - start[::2]
    np.testing.assert_allclose(merged, np.transpose([wanted] * 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("warmup", "factors"),
    [
        ("none", [1, 1, 1, 1]),
        ("linear", [0.6, 1 - 0.8 / 600, 1, 1]),
        ("staircase", [0.2, 0.2, 0.4, 1]),
    ],
)
def test_warmups(warmup, factors):
    assert [
        warmup_factor(DistributedSettings(warmup=warmup), t) for t in (300, 599, 600, 9000)
    ] == pytest.approx(factors)


def test_a_warmup_that_outlasts_the_run_is_pointed_out():
    world = SimpleNamespace(rank=0, size=2)
    exchange = ParameterServer(world, DistributedSettings(warmup="staircase"), None)
    exchange.spans = 16
    assert "320 syncs" in exchange.warnings(20)[0] and not exchange.warnings(150)
