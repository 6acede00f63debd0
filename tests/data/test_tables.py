from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from mf_triton import read_ratings
from mf_triton.data.readers.tables import parquet_table
from mf_triton.errors import UserError

COLUMNS = {"user": [7, 7, 2], "item": [0, 3, 3], "rating": [4.5, 0.0, -1.0]}
RENAMED = {
    "Rating": COLUMNS["rating"],
    "x": [1, 2, 3],
    "movieId": COLUMNS["item"],
    "userId": COLUMNS["user"],
}
SOURCES = {
    "arrow": pa.table(RENAMED),
    "pandas": pd.DataFrame(RENAMED, index=[5, 1, 9]),
    "categories": pd.DataFrame(COLUMNS).astype({"user": "category", "item": "float64"}),
    "unnamed": pd.DataFrame(zip(*COLUMNS.values(), strict=True)),
    "polars": pl.DataFrame(RENAMED),
    "dictionary": RENAMED,
    "columns": tuple(map(np.array, COLUMNS.values())),
    "rows": list(zip(*COLUMNS.values(), strict=True)),
    "array": np.array(list(COLUMNS.values())).T,
    "sparse": scipy.sparse.coo_array((COLUMNS["rating"], (COLUMNS["user"], COLUMNS["item"]))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_objects_in_memory(source):
    assert read_ratings(SOURCES[source]).to_arrow().to_pydict() == COLUMNS


def test_a_folder_of_parquet_parts():
    Path("parts/day=2").mkdir(parents=True)
    pq.write_table(pa.table(RENAMED)[:1], "parts/a.parquet")
    pq.write_table(pa.table(COLUMNS)[1:], "parts/day=2/b.parquet")
    Path("parts/_SUCCESS").touch()
    assert read_ratings("parts").to_arrow().to_pydict() == COLUMNS
    Path("parts/c.parquet").write_bytes(Path("parts/a.parquet").read_bytes()[:-9])
    with pytest.raises(UserError, match="c.parquet cannot be read"):
        read_ratings("parts")


@pytest.mark.parametrize(
    "ids", [[2**53, 2**53 + 1], np.array([2**64 - 1, 2**64 - 2], np.uint64), [2**80, "a"]]
)
def test_large_ids_stay_distinct_and_cost_nothing(ids):
    ratings = read_ratings((ids, [1, 1], [1, 2]))
    assert list(map(str, ratings.user_ids.to_pylist())) == list(map(str, ids))
    assert ratings.users.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (([1, None], [1, 2], [1, 2]), "position 1: the user field is empty"),
        (pd.DataFrame(COLUMNS | {"rating": [1, 2, np.nan]}), "position 2: the rating field"),
        (([1, "a", pd.NA], [1, 2, 3], [1, 2, 3]), "position 2: the user field is empty"),
        (([1.5], [1], [1]), "floating-point"),
        (([2.0**53], [1], [1]), "floating-point"),
        (([1, 2], [1], [1]), "2 users, 1 items"),
        (([1], [1]), "no rating column"),
        (np.ones((9, 9)), "sparse matrix"),
        ([], "no ratings"),
        (5, "Cannot read ratings from"),
    ],
)
def test_bad_objects(data, message):
    with pytest.raises(UserError, match=message):
        read_ratings(data)


@pytest.mark.parametrize("reader", [read_ratings, parquet_table])
@pytest.mark.parametrize("damaged", [b"rating", b"PAR1\x15"], ids=["name", "page"])
def test_damaged_parquet_is_refused(reader, damaged):
    path = Path("r.parquet")
    pq.write_table(pa.table({"user": ["a"], "item": ["x"], "rating": [4.0]}), path)
    path.write_bytes(path.read_bytes().replace(damaged, damaged[:-1] + b"\xff"))
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        reader(path)
