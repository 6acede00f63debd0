"""Reading and splitting clicks, purchases and plays."""

from pathlib import Path

import pytest
from scipy import sparse

from mf_triton import read_ratings
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.errors import DataWarning, UserError
from mf_triton.settings import DatasetSettings


def rows_of(table):
    return sorted(tuple(row.values()) for row in table.to_pylist())


def read(content, **options):
    Path("e.txt").write_text(content)
    return rows_of(read_ratings("e.txt", **{"implicit": True} | options).to_arrow())


def load(content, **settings):
    Path("e.txt").write_text(content)
    return load_dataset(
        Request(DatasetSettings(name="file", path="e.txt", **settings), "", 0, implicit=True)
    )


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,x\nb,x\na,x\n", {}),
        ("a\tx\t1700000000\nb\tx\t1700000001\na\tx\t1700000002\n", {}),
        ("a::x::0::1\nb::x::5::2\na::x::3::3\n", {}),
        ("time,item,user,event\n1,x,a,view\n2,x,b,view\n3,x,a,buy\n", {}),
        ("user,item,rating\na,x,\nb,x,5\na,x,-1\n", {}),
        ("user,item,plays\na,x,2\nb,x,1\n", {}),
        (
            "a,x,5,1700000004,2\nb,x,4,1700000001,1\nb,y,1,1700000002,7\n",
            {"count_column": 5, "positive_from": 4},
        ),
        ("a,x,1\nb,y,5\nb,x,5\na,x,5\nb,y,1\n", {"positive_from": 4}),
        ("user,item,Quantity\na,x,1.5\nb,x,1\na,x,0.5\n", {"implicit": False}),
        ("user,item,n\na,x,2\nb,x,1\n", {"count_column": "n", "implicit": False}),
        ("user,item,n\na,x,2\nb,x,1\n", {"rating_column": "n"}),
        ("a x 2 99\nb x 1 98\n", {"count_column": 3}),
        ("a,x,4\nb,x,5\nb,y,3.5\na,x,4.5\n", {"positive_from": 4, "implicit": False}),
        ("user,item,rating,plays\na,x,4,2\nb,x,5,1\nb,y,1,9\n", {"positive_from": 4}),
        ('{"user": "a", "item": "x", "clicks": 2}\n{"user": "b", "item": "x", "clicks": 1}\n', {}),
    ],
)
def test_events_are_counted(content, options):
    assert read(content, **options) == [("a", "x", 2), ("b", "x", 1)]


def test_sparse_matrices_hold_counts():
    found = read_ratings(sparse.csr_array([[0, 3], [1, 0]]), implicit=True)
    assert rows_of(found.to_arrow()) == [(0, 1, 3), (1, 0, 1)]
    banner = "%%MatrixMarket matrix coordinate {} general\n2 2 1\n"
    assert read(banner.format("integer") + "1 2 3\n") == [("1", "2", 3)]
    assert read(banner.format("pattern") + "1 2\n") == [("1", "2", 1)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("user,item,plays\na,x,1\nb,x,-2\n", {}, "line 3: the count field is '-2'"),
        ("user,item,plays\na,x,0\n", {}, "every count is 0"),
        ("user,item\na,x\n", {"count_column": "n"}, "no count column n"),
        ("user,item\na,x\n", {"positive_from": 4}, "no rating column"),
        ("a,x,3\n", {"positive_from": 4}, "the highest is 3"),
        ("a,x\na,x\n", {"duplicates": "error"}, "repeat a pair"),
        ("user,item,purchases,views\na,x,3,0\n", {}, "counts in purchases and views"),
        ("day,who,what\n2024-01-01,a,x\n2024-01-02,b,y\n", {}, "no user column"),
        ("article,shopper\nx,a\ny,b\n", {}, "no item column"),
        ("1,7,2024-01-01 10:00\n2,8,2024-01-01 11:00,x\n4,8,2024-01-01 12:00\n", {}, "line 2"),
        (
            "user,item,time\n1,7,2024-01-01 10:00\n2,8,2024-01-01 11:00,x\n3,8,2024-01-02,x\n",
            {},
            "line 3",
        ),
        ("a,x\nb,y\n", {"implicit": False}, "train=ranking"),
        ("1 2\n3 4\n", {"implicit": False}, "train=ranking"),
        ("user,item,event\na,x,view\n", {"implicit": False}, "rating_column.*train=ranking"),
        ("1,2,2024-01-01\n3,4,2024-01-02\n", {"implicit": False}, "train=ranking"),
    ],
)
def test_what_cannot_be_read_says_what_to_do(content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


def test_doubtful_counts_are_pointed_out():
    with pytest.warns(DataWarning, match="1 rows have a count of 0"):
        assert read("user,item,plays\na,x,2\nc,x,0\n") == [("a", "x", 2)]
    with pytest.warns(DataWarning, match="look like timestamps"):
        read_ratings([("a", "x", 1_700_000_000)], implicit=True)


def test_time_splits_that_cannot_be_made():
    with pytest.raises(UserError, match="Set dataset.time_column"):
        load("a,x,1\nb,y,2\na,x,3\n", test_from="3")
    (warning,) = load("a,x,1\nb,y,2\na,x,3\n", test_from="3", time_column="3").metadata.warnings
    assert "no test set" in warning
    with pytest.raises(UserError, match="takes no test_fraction"):
        load("a,x,1\n", test_from="3", test_fraction=0)


DAY, JUNE = 86400, 1717200000  # 2024-06-01


@pytest.mark.parametrize(
    "written",
    [
        lambda day: f"2024-06-{day:02}",
        lambda day: JUNE + (day - 1) * DAY,
        lambda day: (JUNE + (day - 1) * DAY) * 1000,
    ],
    ids=["dates", "seconds", "milliseconds"],
)
def test_a_split_at_a_date_keeps_the_future_out_of_training(written):
    events = [("a", "x", 9), ("a", "x", 1), ("a", "x", 2), ("b", "y", 4), ("a", "y", 5)]
    events += [("a", "y", 7), ("c", "z", 6), ("b", "x", 8)]
    content = "user,item,time\n" + "".join(f"{u},{i},{written(day)}\n" for u, i, day in events)
    for _ in ("read", "cached"):
        dataset = load(content, test_from="2024-06-05")
        assert dataset.values.tolist() == [2, 1]
        assert rows_of(dataset.as_table("test")) == [("a", "y", 2), ("b", "x", 1), ("c", "z", 1)]
    with pytest.raises(UserError, match="does not split.*2024-06-01 to 2024-06-09"):
        load(content, test_from="2025-01-01")
    with pytest.raises(UserError, match="not a number, or a date"):
        load(content, test_from="June")


def test_a_random_split_keeps_a_pairs_events_together():
    dataset = load("".join(f"{n % 50},{n % 7}\n" for n in range(1050)))
    assert set(dataset.values) == set(dataset.held_out["test"].values) == {3}
    assert dataset.sizes()["duplicates"] == 700 and not dataset.metadata.warnings
