"""Input that was once taken for something that it is not."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.errors import UserError
from mf_triton.settings import DatasetSettings

pytestmark = pytest.mark.filterwarnings("ignore::mf_triton.errors.DataWarning")


def rows_of(source, **options):
    if isinstance(source, str):
        Path("r.csv").write_text(source)
        source = "r.csv"
    return sorted(tuple(x.values()) for x in read_ratings(source, **options).to_arrow().to_pylist())


def dataset_of(text, implicit=False, **settings):
    Path("r.csv").write_text(text)
    settings = DatasetSettings(name="file", path="r.csv", cache_dir=None, **settings)
    return load_dataset(Request(settings, "", 0, implicit=implicit))


def held_out(dataset, name="test"):
    return sorted(tuple(row.values()) for row in dataset.as_table(name).to_pylist())


RERATED = ["a,x,5,100", "a,y,4,150", "a,x,1,200", "b,x,2,120", "b,y,3,110"]


@pytest.mark.parametrize("header", ["user,item,rating,timestamp\n", ""])
@pytest.mark.parametrize("step", [1, -1])
def test_times_and_not_the_order_of_rows_tell_which_rating_is_the_later(header, step):
    text = header + "\n".join(RERATED[::step])
    assert rows_of(text)[0] == ("a", "x", 1) and rows_of(text, duplicates="first")[0][2] == 5
    assert rows_of(text, positive_from=4) == [("a", "y", 1)]
    assert held_out(dataset_of(text, split="last")) == [("a", "x", 1), ("b", "x", 2)]
    assert held_out(dataset_of(text, True, split="last")) == [("a", "x", 2), ("b", "x", 1)]
    assert rows_of(text, time_column="none")[0][2] == (1 if step == 1 else 5)
    assert rows_of(pd.read_csv("r.csv", header=0 if header else None))[0] == ("a", "x", 1)


def test_dates_that_are_not_iso_matter_only_where_a_pair_repeats():
    text = "user,item,rating,date\na,x,1,02/03/2024\nb,x,2,never\n"
    assert len(rows_of(text)) == 2
    with pytest.raises(UserError, match=r"dataset\.time_format"):
        rows_of(text := text + "a,x,5,03/02/2024\n")
    assert rows_of(text, time_format="%d/%m/%Y")[0] == ("a", "x", 1)
    assert rows_of(text, time_format="%m/%d/%Y")[0] == ("a", "x", 5)


@pytest.mark.parametrize("name", ["label", "clicked", "is_click", "rating", "value", None])
@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("-1", "1.0"), ("False", "True")])
def test_the_zeros_of_a_label_are_no_events(name, no, yes):
    rows = f"1,7,{yes}\n1,8,{no}\n2,8,{no}\n2,8,{yes}\n3,9,{no}\n"
    text = (f"user,item,{name}\n" if name else "") + rows
    assert rows_of(text, implicit=True) == [("1", "7", 1), ("2", "8", 1)]
    assert len(rows_of(text, count_column="none")) == 4


def test_ratings_of_zero_on_a_longer_scale_are_still_events():
    assert len(rows_of("user,item,rating\n1,7,0\n1,8,1\n2,8,9\n", implicit=True)) == 3


def test_ratings_that_are_already_read_may_be_labels_too():
    ratings = read_ratings({"user": [1, 1, 2], "item": [7, 8, 8], "rating": [1, 0, 1]})
    model = MatrixFactorization(recipe="ranking", factors=16, epochs=1).fit(ratings)
    assert model.recommend(1)["item"].to_pylist() == [8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item,clicked,purchased\n1,2,1,0\n", "clicked and purchased.*count_column"),
        ("user,item,label\n1,2,1\n1,3,\n1,4,0\n", "1 rows label is neither"),
        ("user,item,rating\n1,2,1\n1,3,#DIV/0!\n1,4,0\n", "1 rows rating is neither"),
    ],
)
def test_labels_that_could_mean_either_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        rows_of(text, implicit=True)


def test_a_data_set_says_which_columns_it_used():
    said = dataset_of("uid,sku,rating,shop\n1,7,1,a\n1,8,0,a\n", True).metadata.columns
    assert said == "uid as the user, sku as the item, rating as the label; not used: shop"


@pytest.mark.parametrize("mark", ["NA", "null", "\\N", "-1"])
def test_a_mark_for_missing_with_far_more_rows_than_any_id_is_a_bad_row(mark):
    real = "user,item\n" + "".join(f"{n % 4},{n}\n" for n in range(12))
    assert len(rows_of(real + "".join(f"{mark},{n}\n" for n in range(4)))) == 16
    text = real + "".join(f"{mark},{n}\n" for n in range(18))
    with pytest.raises(UserError, match="in 18 rows.*bad_rows=skip"):
        rows_of(text)
    found = read_ratings("r.csv", bad_rows="skip")
    assert (len(found), found.skipped, len(found.user_ids), len(found.item_ids)) == (12, 18, 4, 12)


def test_ids_with_no_event_are_not_counted():
    found = read_ratings(
        {"user": list("aabbcd"), "item": list("xyxzyx"), "qty": [1, 2, 1, 0, 1, 0]}
    )
    assert repr(found) == "<4 pairs: 3 users, 2 items>"


@pytest.mark.parametrize(("mark", "bound"), [(-1, "min_rating"), (99, "max_rating")])
def test_a_mark_for_not_rated_is_refused_until_a_bound_settles_it(mark, bound):
    data = range(7), range(7), [6, 7, 8, 9, 10, mark, mark]
    with pytest.raises(UserError, match=f"ratings of {mark}, .*{bound}"):
        read_ratings(data)
    assert len(read_ratings(data, **{bound: mark})) == 7
    assert len(read_ratings(data, min_rating=1, max_rating=10, bad_rows="skip")) == 5


@pytest.mark.parametrize("scale", [[-1, 1], [-1, 0, 1], [-2, -1, 0, 1, 2, 3, 4]])
def test_minus_one_on_a_scale_with_signs_is_a_rating(scale):
    assert len(read_ratings((scale, range(len(scale)), scale))) == len(scale)


def test_times_in_the_items_place_are_refused():
    text = "".join(f"{n % 2},2021-03-04T10:0{n}:07.120Z,{500 + n},0\n" for n in range(4))
    with pytest.raises(UserError, match=r"dataset\.item_column"):
        rows_of(text, implicit=True)
    assert rows_of(text, implicit=True, item_column=3, time_column=2)[0] == ("0", "500", 1)


@pytest.mark.parametrize(
    ("written", "settings"),
    [
        ("2021-03-0{} 10:00:00 UTC", {}),
        ("2021-03-0{} 10:00:00 +0100", {}),
        ("2021-03-0{} 10:00:00+00", {}),
        ("2021-03-0{}T10:00:00.123456789Z", {}),
        ("2021/03/0{}", {}),
        ("{} Mar 2021 10:00:00.5", {"time_format": "%d %b %Y %H:%M:%S.%f"}),
    ],
)
def test_spellings_of_dates(written, settings):
    text = "time,user,item\n" + "".join(f"{written.format(n)},u,{n}\n" for n in (3, 1, 2))
    dataset = dataset_of(text, True, test_from="2021-03-03", **settings)
    assert held_out(dataset) == [("u", "3", 1)]


def test_skipping_is_advised_only_when_few_rows_are_bad():
    good = "".join(f"u,{n},3,{n}\n" for n in range(30))
    with pytest.raises(UserError, match="bad_rows=skip"):
        dataset_of(good + "u,x,3,noon\n", split="time")
    with pytest.raises(UserError, match="time_format") as refusal:
        dataset_of(good.replace("\n", " March\n"), split="time", delimiter="comma")
    assert "skip" not in str(refusal.value)


@pytest.mark.parametrize("between", [" ", ",", "\t"])
def test_a_line_for_each_user(between):
    lines = [
        [1, 11, 12, 13],
        [2, 12, 14, 15, 16, 11],
        [3, 13, 11, 16],
        [4, 15, 12, 14, 13],
        [5, 11, 9],
    ]
    text = "".join(between.join(map(str, line)) + "\r\n" for line in lines)
    for bad_rows in ("error", "skip"):
        with pytest.raises(UserError, match=r"dataset\.layout=sequences"):
            rows_of(text, implicit=True, bad_rows=bad_rows)
    wanted = sorted((str(user), str(item), 1) for user, *items in lines for item in items)
    assert rows_of("user items\n\n" + text, layout="sequences") == wanted
    last = held_out(dataset_of(text, True, layout="sequences", split="last"))
    assert [item for _, item, _ in last] == ["13", "11", "16", "13", "9"]
    with pytest.raises(UserError, match="train=ranking"):
        dataset_of(text, layout="sequences")


@pytest.mark.parametrize("shape", [(5, 4), (60, 3)])
@pytest.mark.parametrize("kind", [np.array, pd.DataFrame])
def test_a_dense_matrix_is_not_triples(shape, kind):
    with pytest.raises(UserError, match="matrix of users and items"):
        read_ratings(kind(np.random.default_rng(0).integers(6, size=shape)))


def test_a_point_that_may_part_thousands_is_refused_until_the_decimal_mark_is_given():
    text = "user;item;count\na;x;1.200\na;y;3\n"
    with pytest.raises(UserError, match=r"line 2.*'1\.200'.*dataset\.decimal"):
        rows_of(text, bad_rows="skip")
    assert rows_of(text, decimal="comma")[0][2] == 1200
    assert rows_of(text, decimal="point")[0][2] == pytest.approx(1.2)
    assert rows_of(text + "a;z;0.5\n")[0][2] == pytest.approx(1.2)
    assert rows_of("user;item;rating\na;x;4.500\na;y;3.000\n")[0][2] == 4.5
    assert rows_of('user,item,count\na,x,"1,200.5"\n', decimal="point")[0][2] == 1200.5


def test_rows_as_dictionaries_and_ids_in_an_index():
    rows = [{"item": 7, "user": "a", "rating": 4.0}, {"user": "b", "item": 8, "rating": 2.0}]
    wanted = [("a", 7, 4), ("b", 8, 2)]
    assert rows_of(rows) == rows_of(pd.DataFrame(rows).set_index(["user", "item"])) == wanted


def test_uuids_are_ids_by_their_text():
    ids = [uuid.UUID(int=n) for n in (1, 2, 1)]
    users = pa.array([x.bytes for x in ids], pa.uuid())
    pq.write_table(pa.table({"user": users, "item": [1, 2, 3], "rating": [1, 2, 3]}), "r.parquet")
    model = MatrixFactorization(factors=16, epochs=1).fit("r.parquet")
    for asked in (ids[1], str(ids[1])):
        assert model.predict_table(asked, 2)["known_user"].to_pylist() == [True]


def test_one_time_is_never_on_both_sides_of_a_split():
    text = "user,item,date\n" + "".join(
        f"{u},{d},2024-03-0{d}\n" for u in range(9) for d in range(1, 6)
    )
    dataset = dataset_of(text, True, split="time", valid_fraction=0.1)
    for name, day in (("test", "5"), ("valid", "4")):
        assert held_out(dataset, name) == [(str(user), day, 1) for user in range(9)]
    mostly_first = "".join(f"{n},{n},3,{1 + (n == 0)}\n" for n in range(50))
    assert held_out(dataset_of(mostly_first, split="time")) == [("0", "0", 3)]
    with pytest.raises(UserError, match="too few different times"):
        dataset_of(mostly_first.replace(",2\n", ",1\n"), split="time")


def test_a_spreadsheets_row_of_totals_is_a_bad_row():
    text = "user,item,rating\na,1,4\nb,2,3\nTotal,3,7\n"
    with pytest.raises(UserError, match="row of totals"):
        rows_of(text)
    assert len(rows_of(text, bad_rows="skip")) == 2 and len(rows_of(text + "a,3,1\n")) == 4
