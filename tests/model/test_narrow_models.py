"""Rows keep their precision from training to the file, and from there to recommendations."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.numpy import load_file

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from mf_triton.errors import DataWarning, UserError
from mf_triton.model import host, matrices, tensor_files
from mf_triton.model.formats import Format
from mf_triton.model.matrices import Matrix
from tests import reference
from tests.helpers import clicks, planted
from tests.rig import table_of

DATA = planted()
MIXING = {"groups": 6, "threshold": 1.5, "budget_bytes": 7500}


@pytest.fixture(scope="module")
def model():
    return MatrixFactorization(precision="int8", factors=16, method_options=MIXING).fit(DATA)


def factor_bytes(path):
    arrays = load_file(path).items()
    return sum(x.nbytes for name, x in arrays if ".factors." in name and "formats" not in name)


def test_the_file_takes_what_training_reported(model):
    model.save("m")
    assert {name.split(".")[-1] for name in load_file("m")} > {"int8", "scales", "fp16", "fp32"}
    assert factor_bytes("m") == model.history_[-1]["factor_bytes"] <= MIXING["budget_bytes"]
    assert MatrixFactorization.load("m").recommend() == model.recommend()


@pytest.mark.parametrize(
    ("precision", "size", "error"), [("int8", 20, 0.03), ("fp16", 32, 0.003), ("fp32", 64, 0)]
)
def test_a_model_is_saved_in_one_precision(model, precision, size, error):
    model.save("m")
    model.save("saved", precision=precision)
    assert main(["export", "m", "out", "--format", "model", "--precision", precision]) == 0
    assert (
        Path("out").read_bytes() == Path("saved").read_bytes() and factor_bytes("out") == 280 * size
    )
    scores = MatrixFactorization.load("out").predict(*DATA[:2])
    assert np.abs(scores - model.predict(*DATA[:2])).max() <= error


@pytest.mark.parametrize("ids", [lambda x: x, lambda x: np.char.add("é", x.astype(str))])
def test_one_user_gets_the_list_that_they_get_among_others(ids):
    model = MatrixFactorization(precision="int8", factors=16, method_options=MIXING)
    model.fit(ids(DATA[0]), ids(DATA[1]), DATA[2])
    users = ids(np.unique(DATA[0])).tolist()
    for options in ({"n": 3}, {"n": 500}, {"exclude_rated": False}):
        together = model.recommend(users, **options)
        alone = pa.concat_tables(model.recommend(user, **options) for user in users)
        alone.validate(full=True)
        assert alone.drop_columns("score") == together.drop_columns("score")
        np.testing.assert_allclose(alone["score"], together["score"], rtol=0, atol=2e-6)
    assert model.recommend(str(users[7]))["item"] == model.recommend(users[7])["item"]
    with pytest.warns(DataWarning, match="unknown"):
        assert model.recommend("nobody")["known_user"].to_pylist() == [False] * 10
    assert b"IdIndex" not in pickle.dumps(model)


def test_what_cannot_be_honoured_is_refused(model):
    with pytest.raises(UserError, match="precision=int4 is not one of"):
        model.save("m", precision="int4")
    with pytest.raises(UserError, match="needs format=model"):
        model.export("m", precision="int8")
    with pytest.raises(UserError, match="budget_bytes=7500 is less than the 8960.*fp16"):
        MatrixFactorization(factors=16, method_options=MIXING).fit(DATA)
    assert not list(Path().iterdir())


def test_a_large_model_is_mapped_and_ranked_a_block_at_a_time(monkeypatch):
    ratings = np.arange(20_000) % 50, np.arange(20_000), np.arange(20_000) % 5
    model = MatrixFactorization(precision="int8", epochs=1).fit(ratings)
    model.save("m")
    wanted = model.recommend([1, 2]), model.similar_items(7)
    for module, name in (
        (tensor_files, "MAPPED_FROM"),
        (tensor_files, "PIECE"),
        (host, "MOST_COLUMNS"),
    ):
        monkeypatch.setattr(module, name, 700)
    tracemalloc.start()
    loaded = MatrixFactorization.load("m")
    found = loaded.recommend([1, 2]), loaded.similar_items(7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 128  # the int8 rows alone
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.drop_columns("score") == theirs.drop_columns("score")
    assert loaded.partial_fit([(1, 2, 3)]).save("m") is None and loaded.predict(1, 5)
    Path("bad").write_bytes(Path("m").read_bytes()[:-9] + b"different")
    with pytest.raises(UserError, match="checksum"):
        MatrixFactorization.load("bad")


def test_a_ranking_model_keeps_narrow_rows_of_unit_length():
    model = MatrixFactorization(recipe="ranking", precision="int8", factors=16).fit(clicks())
    model.partial_fit([(0, 1), (999, 3)]).save("m")
    assert len(load_file("m")["user.factors.int8"]) > 200
    assert np.linalg.norm(model.user_factors()["factors"].to_pylist(), axis=1) == pytest.approx(
        1, abs=1e-3
    )
    lists = model.recommend(range(300), 5)
    assert (lists["user"].to_numpy() % 3 == lists["item"].to_numpy() % 3).mean() > 0.9


def test_a_matrix_rounds_each_row_to_nearest(monkeypatch):
    monkeypatch.setattr(matrices, "BATCH", 50)
    values, formats = (
        np.random.default_rng(0).normal(size=(41, 7)).astype(np.float32),
        np.arange(41) % 4,
    )
    values[3] = 0
    matrix, names = Matrix.of(values).mapped(to=formats), [Format(x).name.lower() for x in formats]
    bounds = reference.spacings(values, names) * np.where(formats == Format.INT8, 0.501, 1)[:, None]
    assert (np.abs(matrix[:] - values) <= bounds).all()
    assert np.array_equal(
        Matrix.joined([matrix.take([5, 2]), matrix.take([7])])[:], matrix[[5, 2, 7]]
    )


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_snapshot_holds_a_table_bit_for_bit(precision):
    table, other = (
        table_of([3, 5, 8, 12], "mixed", 13, precision, torch.device("cpu")) for _ in "ab"
    )
    rows = torch.arange(12)
    table.write(rows, torch.randn(12, 14))
    assert np.array_equal(table.snapshot(rows[4:]).factors[:], table.read(rows[4:])[:, :-1])
    other.restore(table.snapshot(), rows)
    assert all(map(torch.equal, table.pools, other.pools)) and torch.equal(
        other.read(rows), table.read(rows)
    )
    other.promote([0, 1])
    assert torch.allclose(other.read(rows), table.read(rows), rtol=2**-11, atol=0)


def test_updates_keep_to_a_budget_and_to_the_stored_formats():
    def formats(model):
        return np.concatenate([x.factors.formats for x in (model._model.users, model._model.items)])

    data, eager = planted(), {"threshold": 0, "first_check": 1, "interval": 1}
    some = tuple(column[data[0] < 5] for column in data)
    model = MatrixFactorization(factors=16, backend="cpu", method_options=eager).fit(data)
    wide = formats(model)
    assert (wide == Format.FP32).any()
    assert (formats(model.partial_fit(data, epochs=1))[wide == Format.FP32] == Format.FP32).all()

    capped = eager | {"budget_bytes": 40 * len(wide)}
    before = formats(model.set_params(method_options=capped).fit(data))
    assert np.array_equal(formats(model.partial_fit(some)), before)

    model.save("m", precision="int8")
    small = MatrixFactorization.load("m").partial_fit(data).partial_fit([(10**6, 0, 3)])
    assert formats(small).tolist() == [Format.INT8] * (len(wide) + 1)
