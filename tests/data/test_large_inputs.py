"""The ways of reading that only large inputs take give what the ordinary ones give."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data import ordering, sources
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.readers import delimited, plain, tables
from mf_triton.errors import UserError
from mf_triton.ops import grouping
from mf_triton.settings import DatasetSettings

ODD_IDS = ["007", "7.0", "-7", "+7", " 7", '"7"', "", "x", "1234567890", "40000000", "0"]
ODD_NUMBERS = ["4.", ".5", "-0.25", "1e1", "0.1234567890123456789", "3,5", "", "nan", "04.50"]


def both_ways(monkeypatch, read):
    """What `read` gives or raises without the parser of plain numbers, and with it."""
    monkeypatch.setattr(sources, "BLOCK", 64)
    for least in (2**30, 0):
        monkeypatch.setattr(delimited, "PLAIN_FROM", least)
        try:
            with warnings.catch_warnings(action="ignore"):
                yield read()
        except UserError as error:
            yield str(error)


@pytest.mark.parametrize("seed", range(30))
def test_plain_numbers_are_read_as_text_is(monkeypatch, seed):
    random = np.random.default_rng(seed)
    rows = [[*map(str, random.integers(0, 99, 2)), f"{x:.3f}", "a b"] for x in random.random(60)]
    for _ in range(seed % 3):
        column = random.integers(3)
        rows[random.integers(60)][column] = random.choice(ODD_NUMBERS if column == 2 else ODD_IDS)
    delimiter = random.choice([",", "\t", "::", ";"])
    lines = [["user", "item", "rating", "note"], *rows]
    Path("r.txt").write_text("".join(delimiter.join(line) + "\n" for line in lines))
    bad_rows = random.choice(["error", "skip"])
    text, numbers = both_ways(
        monkeypatch, lambda: read_ratings("r.txt", bad_rows=bad_rows).to_arrow()
    )
    assert text == numbers


def test_a_plain_block_is_parsed_as_numbers():
    found = plain.plain_columns(b"1,-2.5,x\n9:\n30,4,\n", 3, ",", 3, {"user": 0, "rating": 1}, ":")
    columns = {role: column.to_pylist() for role, column in found.items()}
    assert columns == {"user": [1, 30], "rating": [-2.5, 4], plain.HEAD: [-1, 9]}


@pytest.mark.parametrize("odd", ["", "007:\n", "5,x,2005-01-01\n", "\n"])
def test_netflixs_layout_is_read_as_text_is(monkeypatch, odd):
    folder = Path("data/netflix")
    folder.mkdir(parents=True)
    for part in range(1, 5):
        lines = [f"{user},{1 + user * part % 5},2005-01-01\n" for user in range(10, 40)]
        lines[20:20] = [f"{10 + part}:\n", odd]
        (folder / f"combined_data_{part}.txt").write_text(f"{part}:\n" + "".join(lines))
    (folder / "probe.txt").write_text("1:\n10\n12\n12\n3:\n11\n")

    def read():
        data = load_dataset(Request(DatasetSettings(name="netflix", cache_dir=None)))
        return data.metadata.fingerprint, data.item_ids, data.user_ids, data.sizes()["test"]

    text, numbers = both_ways(monkeypatch, read)
    assert text == numbers and (text[-1] == 3 or "line 23" in text)


@pytest.mark.parametrize("size", [3, 700, 2**17])
def test_grouping_is_a_stable_sort_on_any_number_of_threads(monkeypatch, size):
    monkeypatch.setattr(grouping, "FOR_A_THREAD", 100)
    random = np.random.default_rng(size)
    codes, chosen = random.integers(0, size, 5000, np.int32), random.random(5000) < 0.9
    columns = [np.arange(5000, dtype=np.int32), random.random(5000, np.float32)]
    order = np.flatnonzero(chosen)[np.argsort(codes[chosen], kind="stable")]
    for cores in (1, 3):
        monkeypatch.setattr(grouping, "usable_cores", lambda cores=cores: cores)
        counts, grouped = grouping.group_columns(codes, size, columns, chosen)
        assert np.array_equal(counts, np.bincount(codes[chosen], minlength=size))
        assert np.array_equal(grouped, [column[order] for column in columns])


@pytest.mark.parametrize("seed", range(8))
def test_one_repeated_pair_is_found_in_whichever_parts_it_falls(seed):
    rows = [f"{n % 7},{n},{n % 5},{n}" for n in range(40)]
    Path("r.csv").write_text("\n".join(["user,item,rating,time", "0,0,4.5,99", *rows]))
    shares = {"test_fraction": 0.35, "valid_fraction": 0.35}
    settings = DatasetSettings(name="file", path="r.csv", cache_dir=None, **shares)
    data = load_dataset(Request(settings, seed=seed))
    values = np.concatenate([data.values, *(part.values for part in data.held_out.values())])
    assert (len(values), data.metadata.duplicates, values.max()) == (40, 1, 4.5)


def test_a_frame_is_read_in_batches_and_grouped_once(monkeypatch):
    monkeypatch.setattr(tables, "BATCH", 7)
    monkeypatch.setattr(ordering, "settle_repeats", None)
    frame = pd.DataFrame({"user": np.arange(50) % 9, "item": np.arange(50), "rating": 3.0})
    frame.loc[3, "rating"] = 1
    model = MatrixFactorization(factors=16, epochs=1).fit(frame)
    assert model.item_factors()["item"].to_pylist() == list(range(50))
    frame.loc[45, "rating"] = np.inf
    with pytest.raises(UserError, match="at position 45"):
        model.fit(frame)
