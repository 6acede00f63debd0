"""Columns that are not what their place or their name suggests."""

import ast
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_triton
from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.inputs import as_ratings
from mf_triton.data.readers import read_events_in_order
from mf_triton.errors import DataWarning, UserError
from mf_triton.settings import Settings, flatten


def written(*lines):
    Path("f.csv").write_text("\n".join(lines) + "\n")
    return "f.csv"


@pytest.mark.parametrize(
    "spelling",
    [
        "%d-%m-%Y",
        "%m/%d/%y",
        "%Y/%m/%d",
        "%Y.%m.%d %H:%M",
        "%d-%b-%y",
        "%d %B %Y",
        '"%b %d, %Y"',
        "%d%b%Y",
    ],
)
def test_dates_in_any_spelling_are_not_taken_for_items(spelling):
    days = pd.date_range("2015-03-01", periods=30).strftime(spelling)
    file = written(*(f"{n % 7},{day},food{n % 5}" for n, day in enumerate(days)))
    with pytest.raises(UserError, match="dataset.item_column"):
        read_ratings(file, implicit=True, delimiter=",")


def test_codes_that_only_resemble_dates_are_items():
    assert len(read_ratings(written("1,40-77-2015,3", "2,99-1-12,4", "3,mar12,4"))) == 3


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize(
    "lines",
    [
        ["customerId,101,102,103", "10,1,1,1", "11,2,3,4", "12,3,5,2"],
        ["who,1,2,3", "10,1,,1", "11,2,3,4", "12,3,5,2"],
        [",1,2,3,4", "ann,1,1,2,2", "bo,2,3,1,1", "cy,3,5,4,1"],
        ["person,101,102,103", "ann,1,1,1", "bo,2,3,4", "cy,3,5,2"],
    ],
)
def test_a_table_of_users_by_items_is_refused(lines, implicit):
    with pytest.raises(UserError, match="table of users by items"):
        read_ratings(written(*lines), implicit=implicit)


CLOCKS = ["user,item,date,time", "u,a,2024-03-01,20:15:00", "u,b,2024-03-02,7:15:00"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_column": "time"},
        *({"time_format": x} for x in ("%H:%M:%S", "%Y-%m-%d", "%Y-%m-%d %H:%M:%S")),
    ],
    ids=str,
)
def test_a_date_and_a_clock_are_both_read(options):
    wanted = [pd.Timestamp(x).timestamp() for x in ("2024-03-01 20:15", "2024-03-02 07:15")]
    assert read_events_in_order(written(*CLOCKS), **options).times.tolist() == wanted


def test_a_clock_alone_is_refused():
    with pytest.raises(UserError, match="has no date"):
        read_events_in_order(written(*CLOCKS[1:]), time_format="%H:%M:%S")


def test_seconds_spent_beside_a_date_are_ambiguous():
    file = written("user,item,time,date", "u,a,40,2024-03-01", "u,b,7,2024-03-02")
    with pytest.raises(UserError, match="also date. Set dataset.time_column"):
        read_events_in_order(file)
    assert np.diff(read_events_in_order(file, time_column="date").times) == 86_400
    assert read_events_in_order(file, time_column="time").times.tolist() == [40, 7]
    with pytest.raises(UserError, match="Some times are missing"):
        as_ratings(read_ratings(file, implicit=True), implicit=True, ordered=True)


@pytest.mark.parametrize("name", ["y", "target"])
@pytest.mark.parametrize("values", [5, 64, 65])
def test_a_name_that_may_be_a_labels_drops_no_row(name, values):
    file = written(f"user,item,x,{name}", *(f"u{n},i{n},1,{n % values}" for n in range(200)))
    assert len(read_ratings(file, implicit=True)) == 200


@pytest.mark.parametrize("name", ["y", "target"])
def test_such_a_column_of_zeros_and_ones_needs_a_setting(name):
    file = written(f"user,item,{name}", *(f"u{n},i{n},{n % 2}" for n in range(20)))
    with pytest.raises(UserError, match=f"dataset.count_column={name}"):
        read_ratings(file, implicit=True)
    with pytest.warns(DataWarning):
        assert len(read_ratings(file, count_column=name)) == 10
    assert len(read_ratings(file, count_column="none")) == 20


@pytest.mark.parametrize("values", [64, 65])
def test_a_label_is_one_however_many_values_it_has(values):
    file = written("user,item,clicked", *(f"u{n},i{n},{n % values}" for n in range(2 * values)))
    with pytest.warns(DataWarning):
        assert len(read_ratings(file, implicit=True)) == 2 * values - 2


@pytest.mark.parametrize("rows", [1, 50])
def test_skipping_drops_a_missing_id_however_often_it_occurs(rows):
    file = written("user,item,rating", "a,x,1", "b,x,2", *(f"NA,{n},3" for n in range(rows)))
    with pytest.warns(DataWarning):
        assert read_ratings(file, bad_rows="skip").user_ids.to_pylist() == ["a", "b"]


def test_a_model_remembers_its_columns_of_ids_and_times():
    log = pd.DataFrame({"card": np.arange(60) % 6, "user": "web", "item": np.arange(60) % 11})
    log["when"] = pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y")
    events = read_ratings(
        log, implicit=True, user_column="card", time_column="when", time_format="%d/%m/%Y"
    )
    MatrixFactorization(recipe="next", factors=16, epochs=1).fit(events).save("m")
    later = {"card": [77, 77], "user": "web", "item": [1, 2], "when": ["02/05/2024", "03/04/2024"]}
    for batch in (
        later,
        {"user": [77, 77], "item": [1, 2], "time": [1.8e9, 1.75e9]},
        {"user": [77, 77], "item": [2, 1]},
    ):
        model = MatrixFactorization.load("m").partial_fit(pd.DataFrame(batch))._model
        assert model.users.ids[-1].as_py() == 77
        assert model.items.ids.take(model.recency.timelines.items[-2:]).to_pylist() == [2, 1]


def test_nested_events_are_told_to_be_flattened():
    Path("e.jsonl").write_text('{"session": 0, "events": [{"aid": 0, "ts": 1}]}\n')
    for options in ({}, {"item_column": "events"}):
        with pytest.raises(UserError, match="more fields inside events") as error:
            read_ratings("e.jsonl", implicit=True, **options)
        assert "item_column" not in str(error.value)


def test_every_setting_that_a_message_names_exists():
    with pytest.warns(DataWarning) as caught:
        read_ratings(written(*(f"{n},{n},900,pv,1700000000" for n in range(9))), implicit=True)
    texts = [str(warning.message) for warning in caught]
    for file in Path(mf_triton.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        texts += [x.value for x in nodes if isinstance(x, ast.Constant) and " " in str(x.value)]
    groups = "dataset|train|method|distributed|tracking|checkpoint"
    named = {x for text in texts for x in re.findall(rf"(?<![\w.`/])(?:{groups})\.\w+", str(text))}
    assert named - flatten(asdict(Settings())).keys() == set() and len(named) > 30
