"""Splits, the cache, and the synthetic data."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mf_triton.data import catalogue
from mf_triton.data.catalogue import Request
from mf_triton.data.synthetic import SHAPES, Shape, generate
from mf_triton.errors import DataWarning, UserError
from mf_triton.settings import DatasetSettings


def load(seed=0, **settings):
    return catalogue.load_dataset(
        Request(DatasetSettings(**{"name": "file", "path": "r.csv"} | settings), "data", seed)
    )


def parts(dataset):
    """Each part's ratings, which here are the numbers of their lines."""
    return {
        name: sorted(x.values.tolist())
        for name, x in {"train": dataset, **dataset.held_out}.items()
    }


@pytest.fixture(autouse=True)
def _ratings():
    rows = (
        f"u{n % 10},i{n // 10},{n},2020-01-01T00:{(102 - n) // 60:02}:{(102 - n) % 60:02}Z\n"
        for n in range(103)
    )
    Path("r.csv").write_text("user,item,rating,timestamp\n" + "".join(rows))


def test_a_random_split_is_exact_seeded_and_disjoint():
    split = parts(load(test_fraction=0.2, valid_fraction=0.1))
    assert {name: len(x) for name, x in split.items()} == {"train": 73, "valid": 10, "test": 20}
    assert sorted(sum(split.values(), [])) == list(range(103))
    assert parts(load(test_fraction=0.2, cache_dir=None))["test"] == split["test"]
    assert parts(load(1, test_fraction=0.2))["test"] != split["test"]
    assert list(parts(load(test_fraction=0))) == ["train"]


def test_folds_partition_the_ratings():
    folds = [parts(load(fold=fold, valid_fraction=0.1))["test"] for fold in range(5)]
    assert sorted(sum(folds, [])) == list(range(103)) and set(map(len, folds)) == {20, 21}
    with pytest.raises(UserError, match="0 to 4"):
        load(fold=5)


def test_splits_in_time():
    split = parts(load(split="time", valid_fraction=0.05))
    assert (split["test"], split["valid"]) == (list(range(10)), list(range(10, 15)))
    assert parts(load(split="last", last=2))["test"] == list(range(20))
    assert list(parts(load(split="last", test_fraction=0))) == ["train"]
    with pytest.raises(UserError, match="no time column whne"):
        load(split="last", time_column="whne")
    Path("r.csv").write_text("a,x,1\na,y,2\nb,x,3\n")
    assert parts(load(split="last", last=5)) == {"train": [1, 3], "test": [2]}
    assert "No time column" in load(split="last").metadata.warnings[-1]
    with pytest.raises(UserError, match="no time column"):
        load(split="time")


def test_repeats_are_settled_before_the_split():
    Path("r.csv").write_text("a,x,1\n" * 50 + "a,x,2\n")
    dataset = load(test_fraction=0.5)
    assert (parts(dataset), dataset.sizes()["duplicates"]) == ({"train": [2]}, 50)


def test_a_test_file_that_does_not_belong_draws_warnings_even_from_the_cache():
    Path("t.csv").write_text("u1,i1,1\n1,1,1\n2,2,2\n")
    for _ in range(2):
        dataset = load(test_path="t.csv")
        assert dataset.sizes()["train"] == 103 and dataset.sizes()["unseen_test"] == 2
        assert [text[:21] for text in dataset.metadata.warnings] == [
            "2 of 3 test ratings h",
            "1 test pairs are also",
        ]


def test_the_cache_parses_once_and_notices_changes(monkeypatch):
    reads, read_file = [], catalogue.read_file
    monkeypatch.setattr(catalogue, "read_file", lambda *given: reads.append(1) or read_file(*given))
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: load(), range(4)))
    assert len(reads) == 1 and isinstance(datasets[0].items.base.base, np.memmap)
    assert datasets[3].user_ids.to_pylist() == load(cache_dir=None).user_ids.to_pylist()
    next(Path("outputs/cache").glob("*/values.npy")).write_bytes(b"damaged")
    assert parts(load()) == parts(load(cache_dir=None))
    Path("r.csv").write_text("a,x,1\n")
    assert parts(load()) == {"train": [1]}


def test_an_unwritable_cache_costs_only_a_warning():
    with pytest.warns(DataWarning, match="not cached"):
        assert load(cache_dir="r.csv/cache").sizes()["train"] == 93


def test_a_path_without_dataset_file_is_not_ignored():
    with pytest.raises(UserError, match="Add dataset=file"):
        load(name="synthetic")


def test_synthetic_ratings_have_their_shape_a_long_tail_and_no_repeats():
    shape = SHAPES["synthetic"]
    ratings = generate(shape)
    assert (
        len(np.unique(ratings.users.astype(np.int64) * shape.items + ratings.items))
        == shape.ratings
    )
    counts = np.sort(np.bincount(ratings.items))
    assert len(counts) == shape.items and counts[-400:].sum() > 0.5 * shape.ratings
    assert np.array_equal(np.unique(ratings.values), np.arange(1, 11) / 2)
    assert np.array_equal(generate(shape).values, ratings.values)
    percent = generate(Shape(100, 100, 4000, low=1, step=0.04, percent=True)).values
    assert (percent.min(), percent.max()) == (0, 100)


@pytest.mark.parametrize("name", ["items.npy", "user_ids.utf8.npy", "contents.json"])
def test_a_damaged_cache_entry_is_rebuilt(name):
    load()
    (path,) = Path("outputs/cache").glob(f"*/{name}")
    whole = path.read_bytes()
    path.write_bytes(
        whole.replace(b'"mean": ', b'"mean": 1') if "json" in name else whole[:-50] + b"1" * 50
    )
    load()
    assert path.read_bytes() == whole


def test_the_cache_drops_what_was_used_least_recently():
    def entries():
        return {path.parent for path in Path("outputs/cache").glob("*/contents.json")}

    load(seed=1)
    (first,) = entries()
    load(seed=2)
    (second,) = entries() - {first}
    for age, entry in enumerate((first, second)):
        os.utime(entry / "contents.json", (age, age))
    load(seed=1)
    load(seed=3, cache_gb=2.5e-9 * sum(file.stat().st_size for file in first.iterdir()))
    assert len(entries()) == 2 and first in entries() and second not in entries()
