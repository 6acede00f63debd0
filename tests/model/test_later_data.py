"""Later data is read as a model's training data was, for every kind of model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.inputs import as_later
from mf_triton.errors import DataWarning, UserError

RECIPES = ["default", "ranking", "next"]
pytestmark = pytest.mark.filterwarnings("ignore:Nothing was learnt", "ignore:Little was learnt")


def log(rows=400, seed=0):
    random = np.random.default_rng(seed)
    users, items = np.divmod(random.choice(30 * 40, rows, replace=False), 40)
    return pd.DataFrame(
        {
            "user": [f"u{x}" for x in users],
            "item": [f"i{x}" for x in items],
            "rating": 1 + items % 5,
            "time": 1_700_000_000 + 10_000 * seed + np.arange(rows),
        }
    )


def saved_model(recipe, source, **options):
    model = MatrixFactorization(recipe=recipe, factors=16, epochs=1, backend="cpu")
    model.fit(read_ratings(source, **options)).save("model.safetensors")
    return MatrixFactorization.load("model.safetensors")


def rows_read(model, source, **options):
    rows = as_later(source, **model._model.reading, **options).to_arrow()
    return sorted(zip(*rows.to_pydict().values(), strict=True))


def written(frame, name="later.csv", **options):
    frame.to_csv(name, index=False, **options)
    return name


def test_a_model_of_ratings_keeps_its_named_columns():
    def renamed(frame):
        return frame.assign(food=frame["rating"], dish=frame["item"], rating=3, item="menu")

    model = saved_model("default", renamed(log()), rating_column="food", item_column="dish")
    later = log(50, 1)
    wanted = sorted(later[["user", "item", "rating"]].itertuples(index=False, name=None))
    assert rows_read(model, renamed(later)) == rows_read(model, written(renamed(later))) == wanted
    assert rows_read(model, later) == rows_read(model, wanted) == wanted
    assert {row[2] for row in rows_read(model, renamed(later), rating_column="rating")} == {3}
    scores = model.predict(later["user"], later["item"])
    assert (model.predict(renamed(later)) == scores).all()
    assert model.score(renamed(later), later["rating"]) == model.score(later)
    model.partial_fit(renamed(later))
    assert rows_read(model, renamed(later)) == wanted and len(model.item_factors()) == 40


def test_a_model_of_ratings_keeps_its_bounds():
    first = log().assign(rating=lambda x: x["rating"] * (x.index % 5 > 0))
    with pytest.warns(DataWarning, match="Skipped 80"):
        model = saved_model("default", first, min_rating=1, bad_rows="skip")
    with pytest.warns(DataWarning, match="Skipped 1"):
        assert rows_read(model, [("u1", "i1", 0), ("u2", "i1", 4)]) == [("u2", "i1", 4)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_numbered_columns_apply_to_later_files_of_the_same_shape(recipe):
    order, later = ["item", "user", "rating", "time"], log(50, 1)
    first = written(log()[order], "first.csv", header=False)
    model = saved_model(recipe, first, user_column=2, item_column=1, time_column=4)
    wanted = rows_read(model, later)
    assert {row[:2] for row in wanted} == {*zip(later["user"], later["item"], strict=True)}
    assert rows_read(model, written(later[order], header=False)) == wanted
    assert rows_read(model, written(later)) == wanted
    plain = written(later, header=False)
    assert rows_read(model, plain, user_column=1, item_column=2) == wanted
    narrower = rows_read(model, written(later[["user", "item", "rating"]], header=False))
    assert narrower == wanted
    Path("none").mkdir()
    for empty in ("none", written(later[:0], header=False)):
        with pytest.raises(UserError):
            rows_read(model, empty)


def test_a_number_under_a_header_is_kept_as_that_columns_name():
    first = log().rename(columns={"rating": "seconds"})
    model = saved_model("ranking", written(first, "first.csv"), count_column=3)
    assert rows_read(model, pd.DataFrame({"seconds": [7], "user": "a", "item": "b", "n": 2})) == [
        ("a", "b", 7)
    ]


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_a_layout_of_sequences_applies_to_later_files_that_may_have_it(recipe):
    lines = log().groupby("user")["item"].agg(" ".join)
    Path("first.txt").write_text("".join(f"{user} {items}\n" for user, items in lines.items()))
    model = saved_model(recipe, "first.txt", layout="sequences")
    wanted = [(user, item, 1) for user in "ab" for item in ("5", "8", "9")]
    rows = "".join(f"{user},{item},{1_700_000_000 + int(item)}\n" for user, item, _ in wanted)
    for text in ("a 5 8 9\nb 5 8 9\n", "user,items\na,5 8 9\nb,5 8 9\n", "user,item,time\n" + rows):
        Path("later.txt").write_text(text)
        assert rows_read(model, "later.txt") == wanted
    assert rows_read(model, [row[:2] for row in wanted]) == wanted


def test_a_named_rating_is_no_count_for_a_model_that_took_each_rating_as_one_event():
    frame = log().rename(columns={"rating": "food"})
    model = saved_model("ranking", frame, rating_column="food")
    assert {row[2] for row in rows_read(model, frame)} == {1}


def test_an_empty_name_is_not_the_working_folder():
    written(log())
    with pytest.raises(UserError, match="is empty"):
        read_ratings("")


@pytest.mark.parametrize("dates_first", [False, True])
def test_dates_written_as_numbers_are_another_unit_than_unix_times(dates_first):
    both = [log(), log().assign(time=lambda x: 20231101 + x.index % 28)]
    first, later = both[:: -1 if dates_first else 1]
    with pytest.raises(UserError, match="another unit"):
        saved_model("next", first).partial_fit(later)


def test_a_model_saved_in_int8_stays_so_when_it_is_fitted_afresh():
    saved_model("next", log()).save("small.safetensors", precision="int8")
    model = MatrixFactorization.load("small.safetensors").partial_fit(log(600, 1))._model
    assert model.recency.fitted_events == 1000
    assert all(x.pools["int8"].shape == x.shape for x in model.matrices())
