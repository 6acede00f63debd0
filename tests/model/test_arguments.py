"""The forms that arguments take, and that none is ignored."""

import csv
import io
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import threadpoolctl
import torch
from scipy import sparse

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.cli.main import main, program
from mf_triton.errors import DataWarning, UserError
from mf_triton.model import host
from tests.helpers import WARM, planted

pytestmark = pytest.mark.filterwarnings("error::mf_triton.errors.DataWarning")
DATA = planted()
PAIRS = [(1, 5), (1, 7), (2, 9), (3, 5)]
FRAME = pd.DataFrame(PAIRS, columns=["user", "item"])


@pytest.fixture(scope="module")
def model():
    return MatrixFactorization(factors=16, epochs=2, backend="cpu").fit(DATA)


def offered(model, **options):
    table = model.recommend([2, 1, 4, 1], 99, exclude_rated=False, **options)
    return sorted(zip(table["user"].to_pylist(), table["item"].to_pylist(), strict=True))


def in_a_file(text):
    Path("list.txt").write_text(text, encoding="utf-8")
    return Path("list.txt")


def in_parquet(table):
    pq.write_table(table, "list.parquet")
    return Path("list.parquet")


@pytest.mark.parametrize(
    "form",
    [
        lambda: {1: [5, 7], "2": {9}, 3: 5, 4: []},
        lambda: PAIRS,
        lambda: set(PAIRS),
        lambda: tuple(PAIRS),
        lambda: np.array(PAIRS),
        lambda: FRAME,
        lambda: FRAME.to_dict("list"),
        lambda: FRAME.groupby("user")["item"].agg(list),
        lambda: pl.from_pandas(FRAME).lazy(),
        lambda: pa.table(FRAME.assign(score=0.5, rank=1)),
        lambda: sparse.coo_array(([1] * 4, tuple(zip(*PAIRS, strict=True)))),
        lambda: read_ratings(FRAME),
        lambda: in_a_file(FRAME.to_csv(index=False)),
        lambda: in_a_file(FRAME.to_csv(index=False, header=False)),
        lambda: in_parquet(pa.table(FRAME)),
    ],
)
def test_each_users_own_candidates_and_exclusions(model, form):
    own = [(1, 5), (1, 5), (1, 7), (1, 7), (2, 9)]
    assert offered(model, candidates=form()) == own
    assert offered(model, exclude=form()) == [pair for pair in offered(model) if pair not in own]


@pytest.mark.parametrize(
    "form",
    [
        lambda: [5, "7", 999],
        lambda: {5.0, 7.0},
        lambda: {"a": 5, "b": 7}.values(),
        lambda: pd.Series([5, 7], index=[1, 2]),
        lambda: pl.DataFrame({"movieId": [5, 7], "title": ["a", "b"]}),
        lambda: pd.DataFrame({"sold out": [5, 7]}),
        lambda: in_a_file('\ufeffitem\r\n5\r\n\r\n"7"\r\n'),
        lambda: in_parquet(pa.table({"item": [5, 7]})),
    ],
)
def test_everyones_candidates_and_exclusions(model, form):
    assert {item for _, item in offered(model, candidates=form())} == {5, 7}
    assert {item for _, item in offered(model, exclude=form())} == set(range(80)) - {5, 7}


def test_a_second_page_leaves_out_the_first(model):
    first, both = model.recommend([1, 2], 3), model.recommend([1, 2], 6).to_pandas()
    second = model.recommend(first.slice(2, 2), 3, exclude=first)
    assert second["item"].to_pylist() == both["item"][both["rank"] > 3].tolist()
    assert model.recommend([1, 2], exclude=first[:0]).equals(model.recommend([1, 2]))


def test_filters_that_can_have_no_effect_are_pointed_out(model):
    with pytest.warns(DataWarning, match="All the exclusions.*'5,7'"):
        model.recommend(1, exclude="5,7")
    with pytest.warns(DataWarning, match="for other users"):
        model.recommend(1, exclude={2: [5]})
    for users in ({1: [5]}, [1, [2]], pd.DataFrame({"a": [1], "b": [2]})):
        with pytest.raises(UserError, match="The users must be"):
            model.recommend(users)


def test_lists_from_files_on_the_command_line(model, capsys):
    model.save("m")
    Path("users").write_text("1\n2\n")
    Path("candidates").write_text("5\n7\n9\n")
    FRAME.to_csv("exclude", index=False)
    flags = [
        word for name in ("users", "candidates", "exclude") for word in (f"--{name}-from", name)
    ]
    assert main(["recommend", "m", "--include-rated", *flags]) == 0
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))[1:]
    assert sorted(row[:2] for row in rows) == [["1", "9"], ["2", "5"], ["2", "7"]]
    assert main(["recommend", "m", "--delimiter", "tab"]) == 1
    assert "--delimiter is for the file of --fold-in" in capsys.readouterr().err


def test_output_is_utf8_and_one_row_to_an_entry(monkeypatch):
    ids = ["c\rd", "日本", "e\nf"]
    MatrixFactorization(factors=16, epochs=1).fit(ids, ["x", "y", "z"], [1, 2, 3]).save("m")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    monkeypatch.setattr(sys, "argv", ["mf-triton", "recommend", "m", "-n", "1"])
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(SystemExit, match="0"):
        program()
    sys.stdout.flush()
    rows = csv.reader(io.StringIO(written.getvalue().decode(), newline=""))
    assert [row[0] for row in rows] == ["user", *ids]


def test_evaluating_on_the_training_ratings_is_pointed_out(model):
    with pytest.warns(DataWarning, match="6,000 of the 6,000 pairs are also in training"):
        model.evaluate(DATA)


def test_a_known_user_who_is_folded_in_keeps_their_rated_items(model):
    rated = set(DATA[1][DATA[0] == 1])
    new = min(set(range(80)) - rated)
    items = model.fold_in([(1, new, 4.0)]).recommend(1, 80)["item"].to_pylist()
    assert set(items) == set(range(80)) - rated - {new}


def test_numpys_numbers_are_parameters_like_any(model):
    options = {"method_options": {"groups": np.int32(100)}, "seed": np.uint8(0)}
    again = MatrixFactorization(factors=np.int64(16), epochs=np.int64(2), backend="cpu", **options)
    assert again.fit(DATA).item_factors().equals(model.item_factors())


def test_recommending_from_many_threads_leaves_blas_as_it_was(model, monkeypatch):
    monkeypatch.setattr(host, "MOST_QUERIES", 20)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: model.recommend(range(1 + n % 2 * 99)), range(32)))
        assert threadpoolctl.threadpool_info() == before


def fit_on_two_threads():
    return (
        MatrixFactorization(factors=16, epochs=1, backend="cpu")
        .fit(planted(5000, 80, 20000))
        .score(DATA)
    )


def fit_and_fit_again_in_a_fork():
    from mf_triton.training import fitting

    fitting._IMPORTED_BY = os.getpid()
    torch.set_num_threads(2)
    first = fit_on_two_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fit_on_two_threads).get(100) == first


def test_fitting_again_in_a_forked_process():
    process = WARM.Process(target=fit_and_fit_again_in_a_fork)
    process.start()
    process.join()
    assert process.exitcode == 0
