"""Both scorers against float64 scores of the same stored rows."""

import numpy as np
import pytest
import torch

from mf_triton.model import host
from mf_triton.model.baselines import most_popular
from mf_triton.model.formats import Format
from mf_triton.model.lists import Filters, ItemSets
from mf_triton.model.matrices import Matrix
from mf_triton.ops.device_matrices import DeviceMatrix
from mf_triton.ops.devices import triton_device
from mf_triton.scorers import scorer_for
from tests.rig import table_of

FORMATS = {format.name.lower(): [format] for format in Format}
FORMATS |= {"int8 and fp16": [Format.INT8, Format.FP16], "all four": list(Format)}
FP32_ERROR = 2e-6  # of a score, for each unit of the sum of its terms' sizes


def stored(rows, k, formats, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, k)) * random.lognormal(0, 0.3, (rows, 1))
    return Matrix.of(values).mapped(to=random.choice(FORMATS[formats], rows))


def sets_of(mask, seed=0):
    """A mask's columns for each row, in random order and with the first of them twice."""
    random = np.random.default_rng(seed)
    rows = [random.permutation(np.flatnonzero(row)) for row in mask]
    rows = [np.append(row, row[:1]) for row in rows]
    ends = np.cumsum([len(row) for row in rows])
    return ItemSets(np.concatenate(rows), ends - [len(row) for row in rows], ends)


def assert_best(lists, queries, items, biases, may_have, n):
    """Each list has the right length and scores, so it differs from the best in ties alone."""
    queries, items = (np.asarray(x, np.float64) for x in (queries, items))
    scores = np.where(may_have, queries @ items.T + biases, -np.inf)
    allowance = FP32_ERROR * (np.abs(queries) @ np.abs(items).T + np.abs(biases)).max(axis=1)
    best = -np.sort(-scores, axis=1)[:, :n]
    owners, ranks = np.nonzero(best > -np.inf)
    assert np.array_equal(lists.queries, owners) and np.array_equal(lists.ranks, ranks + 1)
    assert len({*zip(owners, lists.items, strict=True)}) == len(owners)
    for wanted in (best[owners, ranks], scores[owners, lists.items]):
        assert (np.abs(lists.scores - wanted) <= allowance[owners]).all()


def top(backend, queries, items, biases, n, filters, rows=None, cosine=False):
    assert (backend == "cpu") == (backend == "cpu")
    scorer = scorer_for(backend, 0)(items, biases.astype(np.float32), cosine=cosine)
    return scorer.top(queries, np.arange(len(queries)) if rows is None else rows, n, filters, 2)


@pytest.mark.parametrize("k", [13, 200])
@pytest.mark.parametrize("formats", FORMATS)
def test_every_storage_format_gives_the_best_items(backend, formats, k):
    random = np.random.default_rng(0)
    queries, items = stored(70, k, formats, 1), stored(150, k, formats, 2)
    biases, seen = random.normal(size=150), random.random((70, 150)) < 0.2
    lists = top(backend, queries, items, biases, 5, Filters(left_out=[sets_of(seen)]))
    assert_best(lists, queries, items, biases, ~seen, 5)


@pytest.mark.parametrize("n", [3, 70])
def test_all_the_filters_at_once_with_unknown_and_repeated_queries(backend, n):
    random, rows = np.random.default_rng(0), np.array([4, -1, 0, 4, 8])
    queries, items = stored(9, 16, "fp16", 1), stored(200, 16, "fp16", 2)
    biases, candidates = random.normal(size=200), random.random(200) < 0.8
    allowed = random.random((5, 200)) < [[0.9], [0.5], [0], [0.02], [1]]
    seen, banned = random.random((2, 5, 200)) < 0.2
    filters = Filters(np.flatnonzero(candidates), sets_of(allowed), [*map(sets_of, (seen, banned))])
    lists = top(backend, queries, items, biases, n, filters, rows)
    asked = queries[rows] * (rows >= 0)[:, None]
    assert_best(lists, asked, items, biases, candidates & allowed & ~seen & ~banned, n)


def test_work_that_is_cut_into_parts_gives_the_same_lists(backend, monkeypatch):
    monkeypatch.setattr(host, "MOST_COLUMNS", 70)
    monkeypatch.setattr(host, "MOST_QUERIES", 4)
    if backend == "triton":
        monkeypatch.setattr("mf_triton.ops.triton.scorer.MOST_ENTRIES", 4 * 3)
        monkeypatch.setattr("mf_triton.ops.triton.launch.SHORTEST_STRETCH", 64)
    random = np.random.default_rng(0)
    queries, items = stored(9, 16, "fp16", 1), stored(200, 16, "fp16", 2)
    biases, seen = random.normal(size=200), random.random((9, 200)) < 0.3
    lists = top(backend, queries, items, biases, 3, Filters(left_out=[sets_of(seen)]))
    assert_best(lists, queries, items, biases, ~seen, 3)


def test_equal_scores_go_to_the_earlier_item(backend):
    biases = np.array([0.0, -0.0, 1.0] * 50)
    items, queries = (Matrix.of(np.zeros((n, 16))).mapped(to=Format.FP16) for n in (150, 1))
    lists = top(backend, queries, items, biases, 54, Filters())
    assert lists.items.tolist() == [*range(2, 150, 3), 0, 1, 3, 4]


@pytest.mark.parametrize("formats", ["int8 and fp16", "all four"])
def test_a_cosine_takes_both_rows_at_unit_length(backend, formats):
    items, filters = (
        stored(70, 13, formats, 2),
        Filters(left_out=[ItemSets.one_each(np.arange(70))]),
    )
    lists = top(backend, items, items, np.zeros(70), 3, filters, cosine=True)
    directions = items[:] / np.linalg.norm(items[:].astype(float), axis=1, keepdims=True)
    assert_best(lists, directions, directions, 0, ~np.eye(70, dtype=bool), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_a_table_is_scored_where_it_lies(precision):
    pytest.importorskip("triton")
    device, rows = triton_device("triton")[0], np.random.default_rng(0).permutation(70)
    table = table_of([10, 30, 31, 70], "mixed", 13, precision, device)
    table.write(torch.arange(70, device=device), torch.randn(70, 14, device=device))
    matrix, values = DeviceMatrix.of_table(table), table.snapshot().factors
    assert {x.data_ptr() for x in table.pools} <= {x.data_ptr() for x in matrix.pools}
    lists = top("triton", matrix, matrix.take(rows), np.zeros(70), 3, Filters(), rows[:9])
    assert_best(lists, values[rows[:9]], values[rows], 0, True, 3)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernel_ends_on_a_model_that_has_diverged():
    pytest.importorskip("triton")
    queries = Matrix.of(np.array([[np.nan] * 16, [1.0] * 16])).mapped(to=Format.FP16)
    lists = top("triton", queries, stored(128, 16, "fp16", 2), np.zeros(128), 3, Filters())
    assert lists.queries.tolist() == [1, 1, 1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take hours")
@pytest.mark.parametrize(("formats", "k"), [("fp16", 128), ("fp32", 128), ("all four", 1024)])
def test_a_full_gpu_gives_the_best_items(formats, k):
    random = np.random.default_rng(0)
    queries, items = stored(1500, k, formats, 1), stored(9000, k, formats, 2)
    biases, seen = random.normal(size=9000), random.random((1500, 9000)) < 0.02
    lists = top("triton", queries, items, biases, 20, Filters(left_out=[sets_of(seen)]))
    assert_best(lists, queries, items, biases, ~seen, 20)


@pytest.mark.parametrize("n", [1, 7, 100])
def test_the_most_popular_items_skip_those_seen_and_keep_ties_in_order(monkeypatch, n):
    monkeypatch.setattr("mf_triton.model.baselines.QUERIES_AT_ONCE", 8)
    random = np.random.default_rng(0)
    counts, seen = (
        random.integers(4, size=40),
        random.random((30, 40)) < np.arange(30)[:, None] / 29,
    )
    lists, order = most_popular(counts, [sets_of(seen)], n), np.argsort(-counts, kind="stable")
    for user in range(30):
        assert lists.items[lists.queries == user].tolist() == order[~seen[user, order]][:n].tolist()
    assert_best(lists, np.zeros((30, 1)), np.zeros((40, 1)), counts, ~seen, n)


def test_the_host_sorts_no_more_equal_scores_than_a_list_can_hold():
    items = np.zeros((3200, 1), np.float32)
    items[[5, 3000]] = 1
    scores = host._padded_scores(np.float32([[0], [1]]), items, 3)
    rows, columns, _ = host._contenders(scores, 3200, 3)
    assert sorted(zip(rows, columns, strict=True)) == [
        *((0, column) for column in (0, 1, 2)),
        *((1, column) for column in (0, 1, 2, 5, 3000)),
    ]


@pytest.mark.parametrize(("query_formats", "item_formats"), [("fp32", "fp16"), ("int8", "fp32")])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_fp32_rows_of_any_size_beside_narrow_ones(backend, query_formats, item_formats, size):
    queries, items = stored(9, 16, query_formats, 1), stored(70, 16, item_formats, 2)
    queries, items = (x.scaled(size) if "fp32" in x.pools else x for x in (queries, items))
    lists = top(backend, queries, items, np.zeros(70), 3, Filters())
    assert_best(lists, queries, items, 0, True, 3)
