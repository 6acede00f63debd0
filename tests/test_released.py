"""What earlier releases stored."""

import copy
import csv
import pickle
import re
import shutil
from pathlib import Path

import pytest

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main

V1 = Path(__file__).parent / "fixtures" / "v1"


def assert_recommends_as_it_did(found, folder=V1):
    wanted = list(csv.DictReader((folder / "recommendations.csv").read_text("utf-8").splitlines()))
    assert [(x["user"], x["item"]) for x in found] == [(x["user"], x["item"]) for x in wanted]
    assert [x["score"] for x in found] == pytest.approx(
        [float(x["score"]) for x in wanted], abs=1e-5
    )


def test_a_model_of_version_1():
    model = MatrixFactorization.load(V1 / "model.safetensors")
    assert_recommends_as_it_did(model.recommend().to_pylist())


@pytest.mark.parametrize("name", ["v2", "v2/ranking", "v3", "v4"])
def test_a_model_and_a_pickle_of_a_later_version(name):
    folder = V1.parent / name
    for model in (
        MatrixFactorization.load(folder),
        pickle.loads((folder / "estimator.pickle").read_bytes()),
    ):
        assert_recommends_as_it_did(model.recommend().to_pylist(), folder)


def test_a_pickled_estimator_of_version_1():
    model = pickle.loads((V1 / "estimator.pickle").read_bytes())
    assert_recommends_as_it_did(model.recommend().to_pylist())
    assert model.get_params() == MatrixFactorization.load(V1).get_params()
    assert "new" in model.partial_fit([("new", "x", 3.0)]).user_factors()["user"].to_pylist()


@pytest.mark.parametrize("name", ["v1", "v2/ranking"])
def test_a_logged_mlflow_model(name):
    import mlflow.pyfunc

    folder = V1.parent / name
    users = MatrixFactorization.load(folder).user_factors().select(["user"]).to_pandas()
    served = mlflow.pyfunc.load_model(str(folder / "mlflow"))
    assert_recommends_as_it_did(served.predict(users).to_dict("records"), folder)


def test_metrics_of_version_1_are_reported():
    Path("run").mkdir()
    shutil.copy(V1 / "metrics.json", "run")
    assert main(["report", "run"]) == 0
    assert "<th>test RMSE</th>" in Path("run/report.html").read_text("utf-8")


def test_a_new_pickle_holds_the_model_file_and_names_no_class_but_the_estimator():
    model = MatrixFactorization.load(V1.parent / "v2")
    stored = pickle.dumps(model)
    assert re.findall(rb"mf_triton\.[a-z_.]+", stored) == [b"mf_triton.estimator"]
    assert_recommends_as_it_did(pickle.loads(stored).recommend().to_pylist(), V1.parent / "v2")
    assert copy.copy(model)._model is model._model
