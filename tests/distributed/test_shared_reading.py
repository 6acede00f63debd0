"""A folder that several workers read, here as threads, gives what one reader gets."""

import gzip
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from queue import Queue
from threading import get_ident

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from mf_triton import read_ratings
from mf_triton.data import readers
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.peers import ALONE
from mf_triton.distributed.reading import Workers
from mf_triton.errors import DataWarning, UserError
from mf_triton.settings import DatasetSettings

FOLDER = DatasetSettings(name="file", path="parts", cache_dir=None)


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    monkeypatch.setattr("mf_triton.distributed.sharing.PIECE", 150)


@pytest.fixture(autouse=True)
def _with_warnings_by_thread(monkeypatch):
    """Python's own way of recording them is for a whole process."""
    own, warn = {}, warnings.warn

    @contextmanager
    def recorded():
        try:
            yield own.setdefault(get_ident(), [])
        finally:
            del own[get_ident()]

    def noting(message, category=None, *rest, **named):
        if category is DataWarning and get_ident() in own:
            own[get_ident()].append(message)
        else:
            warn(message, category, *rest, **named)

    monkeypatch.setattr("mf_triton.data.catalogue.recorded_warnings", recorded)
    monkeypatch.setattr(warnings, "warn", noting)


def write_parts(folder="parts", kind="parquet", parts=5, rows=3000, seed=0):
    """With repeated pairs, tied times, and ids that come only once."""
    random = np.random.default_rng(seed)
    users, items = random.geometric(0.01, rows), random.geometric(0.03, rows)
    columns = users, [f"é{x}" for x in items], random.integers(1, 6, rows)
    table = pa.table([*columns, random.integers(50, size=rows)], ["user", "item", "rating", "time"])
    Path(folder).mkdir()
    Path(folder, "_SUCCESS").touch()
    for n, own in enumerate(np.array_split(np.arange(rows), parts)):
        write = pq.write_table if kind == "parquet" else pyarrow.csv.write_csv
        write(table.take(own), f"{folder}/part-{n:05d}.{kind}")


def together(size, first, others=lambda peers: peers.help_load()):
    """What each worker returns or raises."""
    boxes = [[Queue() for _ in range(size)] for _ in range(size)]

    def work(rank):
        def swap(make):
            for worker in range(size):
                boxes[worker][rank].put(make(worker))
            return [box.get(timeout=60) for box in boxes[rank]]

        return (others if rank else first)(Workers(rank, size, swap) if size > 1 else ALONE)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, rank) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def load(size, settings=FOLDER, implicit=False):
    return together(
        size,
        lambda peers: load_dataset(Request(settings, "", 7, implicit), peers, Path()),
    )


def contents(dataset):
    assert not isinstance(dataset, Exception), dataset
    arrays = [dataset.offsets, dataset.items, dataset.values]
    arrays += [column for part in dataset.held_out.values() for column in part]
    ids = dataset.ids | dataset.unknown_ids
    return (
        [(x.dtype, x.tolist()) for x in arrays],
        {name: x.to_pylist() for name, x in ids.items()},
        asdict(dataset.metadata),
    )


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"valid_fraction": 0.1},
        {"duplicates": "first", "fold": 2, "valid_fraction": 0.05},
        {"duplicates": "keep", "split": "last", "last": 2, "valid_fraction": 0.1},
        {"split": "time", "valid_fraction": 0.2},
        {"test_from": "41"},
        {"test_path": "test", "valid_fraction": 0.1},
        {"max_rating": 4, "bad_rows": "skip", "test_fraction": 0},
    ],
    ids=lambda changes: " ".join(changes),
)
def test_ids_repeats_and_splits_are_those_of_one_reader(changes, implicit):
    kind = "csv" if "split" in changes else "parquet"
    write_parts(kind=kind)
    write_parts("test", kind, parts=2, rows=400, seed=1)
    judged = {"positive_from": 3} if implicit and "valid_fraction" in changes else {}
    settings = replace(FOLDER, **changes, **judged)
    alone = contents(load_dataset(Request(settings, "", 7, implicit=implicit)))
    for size in (3, 7):  # The second is more than there are parts.
        assert contents(load(size, settings, implicit)[0]) == alone


@pytest.mark.parametrize(
    ("first", "last", "doubt"),
    [
        ("{n},{n},4", "{n},9,3\n# 5,7,2", "left out as comments"),
        ("{n},{n},4", "{n},9,3,0,0", "It has 5 columns"),
        ("{n}.0,{n},4", "{n}.0,9,3", "every user id ends in .0"),
        ("{n}.0,{n},4", "{n},9,3", None),
        ("{n},{n},170000000{n}", "{n},9,1700000000", "look like ids or timestamps"),
    ],
)
def test_warnings_are_those_of_one_reader(first, last, doubt):
    Path("parts").mkdir()
    for part, row in enumerate([first, first, last]):
        Path(f"parts/{part}.csv").write_text("\n".join(row.format(n=n) for n in range(3, 9)))
    settings = replace(FOLDER, test_fraction=0)
    alone = load_dataset(Request(settings, "", 7)).metadata.warnings
    assert load(3, settings)[0].metadata.warnings == alone
    assert doubt in str(alone) if doubt else not alone


@pytest.mark.parametrize("empty", [b"", b"\n", gzip.compress(b"")], ids=["bare", "line", "gzip"])
def test_an_empty_part_fits_among_parts_without_headers(empty):
    Path("parts").mkdir()
    for part, content in enumerate([b"4,7,3\n", empty, b"5,7,2\n"]):
        Path(f"parts/{part}.csv").write_bytes(content)
    assert read_ratings("parts").values.tolist() == [3, 2]


def test_more_workers_than_users():
    write_parts(rows=2, parts=2)
    assert contents(load(5)[0]) == contents(load_dataset(Request(FOLDER, "", 7)))


def test_each_part_is_read_once_and_every_worker_has_a_share(monkeypatch):
    write_parts(parts=8)
    read, seen = readers.read_parquet, []

    def noting(path, collector):
        seen.append((path.name, collector.peers.rank))
        read(path, collector)

    monkeypatch.setattr(readers, "read_parquet", noting)
    # To keep the later of a repeated pair, each would read its parts again for their times.
    settings = replace(FOLDER, cache_dir="cache", duplicates="keep")
    assert contents(load(4, settings)[0]) == contents(load(2, settings)[0])  # from the cache
    assert sorted(seen) == [(f"part-{n:05d}.parquet", n // 2) for n in range(8)]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_every_worker_names_a_damaged_part(kind):
    write_parts(kind=kind)
    part = Path(f"parts/part-00004.{kind}")
    part.write_bytes(part.read_bytes()[:-40] if kind == "parquet" else part.read_bytes() + b"1,2")
    assert all(isinstance(x, UserError) and str(part) in str(x) for x in load(3))


def test_the_first_repeated_pair_is_named_as_by_one_reader():
    write_parts()
    settings = replace(FOLDER, duplicates="error")
    with pytest.raises(UserError, match="repeat a pair") as alone:
        load_dataset(Request(settings, "", 7))
    assert {str(error) for error in load(3, settings)} == {str(alone.value)}


@pytest.mark.parametrize("parts", [None, 4])
def test_a_worker_without_the_folder_or_without_a_part(parts):
    write_parts()
    if parts:
        write_parts("other")
        Path("other/part-00003.parquet").unlink()

    def elsewhere(peers):
        def swap(make):
            found = peers.all_to_all_objects(make)
            if hasattr(found[0], "settings"):
                return [replace(found[0], settings=replace(FOLDER, path="other"))]
            return found

        replace(peers, all_to_all_objects=swap).help_load()

    found = together(2, lambda peers: load_dataset(Request(FOLDER, "", 7), peers), elsewhere)[0]
    if parts:
        assert "part-00003.parquet is missing on worker 0 or worker 1" in str(found)
    else:
        assert found.metadata.warnings.pop().startswith("Worker 1 cannot see the data")
        assert contents(found) == contents(load_dataset(Request(FOLDER, "", 7)))


def test_parts_that_are_missing_empty_or_unlike():
    write_parts(kind="csv")
    whole = read_ratings("parts", duplicates="keep")
    Path("parts/part-00005.csv").touch()
    assert len(read_ratings("parts", duplicates="keep")) == len(whole) == 3000
    Path("parts/part-00002.csv").unlink()
    with pytest.warns(DataWarning, match="no part 2"):
        read_ratings("parts")
    Path("parts/part-00002.csv").write_text("4,7,3\n")
    with pytest.raises(UserError, match=r"part-00002\.csv is text without a header"):
        read_ratings("parts")
    Path("parts/part-00006.csv").symlink_to("gone.csv")
    with pytest.raises(UserError, match=r"part-00006\.csv is missing"):
        read_ratings("parts")


def test_ranks_among_workers_follow_keys_and_then_ties():
    keys, homes = np.random.default_rng(0).integers(4, size=(2, 2000))

    def rank(peers):
        own = np.flatnonzero(homes == peers.rank)
        return own, peers.ranks(keys[own], own)

    for own, ranks in together(5, rank, rank):
        assert np.array_equal(np.argsort(keys, kind="stable")[ranks], own)
