"""Input that is easily taken for something it is not."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data import sources
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.errors import DataWarning, DivergedError, UserError
from mf_triton.settings import DatasetSettings
from tests.helpers import planted

pytestmark = pytest.mark.filterwarnings("error::mf_triton.errors.DataWarning")
ROWS = [(1, 10, 2), (2, 20, 3), (3, 30, 4), (4, 40, 5)]


def rows_of(source, **options):
    if isinstance(source, str):
        Path("r.txt").write_text(source)
        source = "r.txt"
    return [tuple(row.values()) for row in read_ratings(source, **options).to_arrow().to_pylist()]


def test_an_unfamiliar_header_below_a_title_is_no_event():
    with pytest.raises(UserError, match="line 2, has no user column"):
        rows_of("Our clicks\nwho,what\n1,10\n2,20\n", implicit=True)


def test_pairs_with_spaces_in_their_ids():
    body = "Ann Lee,Heat\nBob Ray,1917\nCy Poe,Up\n"
    pairs = [("Ann Lee", "Heat", 1), ("Bob Ray", "1917", 1), ("Cy Poe", "Up", 1)]
    assert rows_of("user,item\n" + body, implicit=True) == pairs
    with pytest.warns(DataWarning, match="split at both ',' and ' '"):
        assert rows_of(body, implicit=True) == pairs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,1,17,1,5,2001-01-02\n2,2,9,3,4,2001-01-04\n", "rating 17.*6 columns.*rating_column"),
        ("0,1,2\n1,101,4.0\n", "pandas' numbers"),
        ("7.0,a,1\n8.0,b,2\n", "every user id ends in .0"),
        ("item,user,rating\nUp,a,3\n# 1 Hits,b,4\n", "line 3.*left out as comments"),
    ],
)
def test_a_doubtful_reading_is_shown(content, message):
    with pytest.warns(DataWarning, match=message):
        rows_of(content)


def test_a_file_without_a_header_tells_how_it_was_understood():
    assert rows_of("1,1,17,1,5,2001-01-02\n", rating_column=5) == [("1", "1", 5)]
    assert "user 1, item 1, rating 5" in repr(read_ratings("r.txt", rating_column=5))
    assert rows_of('item,user,rating\n"# 1 Hits",b,4\n') == [("b", "# 1 Hits", 4)]


def test_a_tuple_of_tuples():
    assert rows_of(tuple(ROWS)) == rows_of(tuple(zip(*ROWS, strict=True))) == ROWS
    assert rows_of(tuple(ROWS[:1])) == ROWS[:1]
    mixed = [("a", "x", 1), ("b", "y", 2), ("c", "z", 3)]
    assert rows_of(tuple(mixed)) == mixed
    with pytest.warns(DataWarning, match="read as columns"):
        rows_of(tuple(ROWS[:3]))


@pytest.mark.parametrize("items", [3, 9])
def test_a_pivoted_frame_is_not_triples(items):
    frame = pd.DataFrame({"user": range(items), "item": range(items), "rating": 4.0})
    with pytest.raises(UserError, match="sparse matrix"):
        read_ratings(frame.pivot(index="user", columns="item", values="rating").fillna(0))


@pytest.mark.parametrize("convert", [lambda x: x.tobsr((2, 2)), lambda x: x.todia()])
def test_a_sparse_formats_padding_is_not_ratings(convert):
    matrix = sparse.csr_array([[5, 0], [3, 0]])
    assert sorted(rows_of(convert(matrix))) == [(0, 0, 5), (1, 0, 3)]


def test_other_objects():
    assert rows_of(([9.0, "guest"], [1, 1], [1, 2])) == [("9", 1, 1), ("guest", 1, 2)]
    assert rows_of(pl.DataFrame(ROWS, ["user", "item", "rating"], orient="row").lazy()) == ROWS
    with pytest.raises(UserError, match="line 2: it is not a JSON object"):
        rows_of('{"user": 1, "item": 2, "rating": 3}\n{"a":' + "[" * 100_000)


def test_a_row_with_very_many_fields():
    assert len(rows_of("1,2,3\n4,5,6" + "," * 100_000 + "\n7,8,9\n")) == 3
    with pytest.raises(UserError, match="line 2"):
        rows_of("1,2,3\n4,5,6" + "," * 100_000 + "x\n7,8,9\n")


def test_an_archive_out_of_all_proportion(monkeypatch):
    monkeypatch.setattr(sources, "ALWAYS_UNPACKED", 2**16)
    Path("r.gz").write_bytes(gzip.compress(b"1,2,3\n" + b"\n" * 2**20))
    with pytest.raises(UserError, match="over 200 times"):
        read_ratings("r.gz")


def test_an_outlier_is_named_when_training_diverges():
    users, items, values = planted()
    values = np.append(values[1:].clip(1, 5), 900)
    model = MatrixFactorization(factors=16, backend="cpu", lr=5.0)
    with (
        pytest.warns(DataWarning, match="900"),
        pytest.raises(DivergedError, match="900.*max_rating"),
    ):
        model.fit(users, items, values)


def test_new_users_after_a_time_split_are_not_blamed_on_the_columns():
    Path("r.csv").write_text("".join(f"{n},{n % 3},{n % 5},{n}\n" for n in range(50)))
    dataset = load_dataset(Request(DatasetSettings(name="file", path="r.csv", split="time"), "", 0))
    (warning,) = dataset.metadata.warnings
    assert "The split leaves many users" in warning and "columns" not in warning
