"""The logged model, which answers as the library does, and without it."""

import json
import os
import shutil
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mf_triton import MatrixFactorization
from mf_triton.tracking.served import Served
from mf_triton.tracking.store import tracking_uri
from tests.helpers import MLFLOW, free_port, metrics_in, running, wait_for, write_clicks

ABSENT = "mf_triton", "torch", "triton", "numba", "hydra"


def test_a_logged_model_is_served_alone_with_the_librarys_numbers(train, store):
    Path("pyproject.toml").write_text("[project]\nname = 'private'\n")
    Path("uv.lock").write_text("version = 1\n")
    write_clicks()
    data = "dataset=file", "dataset.path=clicks.csv", "train.factors=16"
    train(*data, "train=next", "hydra.run.dir=run")
    run_id = metrics_in("run")["run_id"]
    logged = {Path(file.path).name for file in store[0].list_artifacts(run_id, "model")}
    files = "MLmodel", "model.safetensors", "conda.yaml", "python_env.yaml", "requirements.txt"
    assert logged == {*files, "code"}
    model, port = MatrixFactorization.load("run"), free_port()
    shutil.rmtree("run")
    Path("absent").mkdir()
    for name in ABSENT:
        Path(f"absent/{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": tracking_uri(),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path("absent").absolute()),
    }
    options = "-m", f"runs:/{run_id}/model", "--env-manager", "local", "-h", "127.0.0.1", "-p", port

    def post(**body):
        url, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as answer:
            rows = json.load(answer)["predictions"]
        return [{name: x for name, x in row.items() if x is not None} for row in rows]

    def ask(*rows, **params):
        return post(dataframe_records=rows, params=params)

    with running(*MLFLOW, "models", "serve", *options, env=environment) as server:
        wait_for(f"http://127.0.0.1:{port}/ping", server)
        pairs = ask({"user": "u1", "item": "007"}, {"user": "new", "item": "007"})
        assert pairs == model.predict_table(["u1", "new"], "007").to_pylist()
        lists = ask({"user": "u1"}, {"user": "u2"}, n=3, exclude_rated=False)
        assert lists == model.recommend(["u1", "u2"], 3, exclude_rated=False).to_pylist()
        clicks = ["001", "nothing", "004", "001"]
        visitor = ask({"user": "kim", "history": clicks})
        assert visitor == model.recommend("kim", history={"kim": clicks}).to_pylist() != []
        alike = ask({"similar_to": "001", "exclude": ["004"]})
        assert alike == model.similar_items("001", exclude="004").to_pylist()

        rows = [{"user": "u1", "exclude": "071"}, {"user": "u2", "item": "007"}]
        rows.append({"user": "u3", "candidates": ["072", "074"]})
        wanted = model.recommend("u1", candidates=["072", "073"]).to_pylist()
        wanted += model.predict_table("u2", "007").to_pylist()
        wanted += model.recommend("u3", candidates=["072"]).to_pylist()
        assert ask(*rows, candidates=["071", "072", "073"]) == wanted
        assert ask({"user": "u1"}, candidates=[]) == []

        assert post(inputs={"user": "u1", "item": "007"}) == pairs[:1]
        assert post(inputs={"user": ["u1"], "item": ["007"]}) == pairs[:1]
        columns = {"columns": ["user", "item"], "data": [["u1", "007"]]}
        assert post(dataframe_split=columns) == pairs[:1]
        with pytest.warns(UserWarning, match="unknown to the model, such as 7"):
            assert ask({"user": "u1", "item": 7}) == model.predict_table("u1", 7).to_pylist()
        for row, cause in (
            ({"user": None}, "needs a user"),
            ({"user": "u1", "clicks": ["001"]}, "has the field 'clicks'"),
            ({"user": "u1", "item": "007", "history": ["001"]}, "takes no history"),
            ({"similar_to": "nothing"}, "unknown to the model"),
            ({"user": "u1", "history": ["001"] * 200_000}, "Send it in parts"),
        ):
            with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
                ask({"user": "u2"}, row)
            assert cause in refusal.value.read().decode()


def test_rows_as_mlflow_passes_inputs_are_answered_and_long_ids_refused():
    served = Served(str(Path(__file__).parents[1] / "fixtures" / "v3"))
    user, *_ = served._model._model.users.ids.to_pylist()
    wanted = served.predict(pd.DataFrame([{"user": user}]))
    assert served.predict([{"user": np.array(user)}]).equals(wanted)
    assert served.predict(np.array([{"user": user}])).equals(wanted)
    long = "é" * 513
    for row, params in (
        ({"user": long}, {}),
        ({"user": "a", "history": [long]}, {}),
        ({"user": "a"}, {"exclude": [long]}),
    ):
        with pytest.raises(ValueError, match="1,024 bytes"):
            served.predict([row], params)
