"""`mf-triton update`, and logging a model from a program."""

import signal
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import mf_triton
from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from mf_triton.errors import UserError
from mf_triton.experiment.folder import RunFolder
from mf_triton.tracking.served import Served
from mf_triton.tracking.store import tracking_uri
from tests import logs
from tests.helpers import metrics_in


def first_night(recipe="next"):
    log = logs.own_favourites().assign(rating=lambda x: 1 + x["item"].astype(int) % 5)
    log = log.assign(user="user<" + log["user"] + ">").drop(
        columns=[] if recipe == "default" else "rating"
    )
    log.loc[5990:, "user"] = "user<new>"
    model = MatrixFactorization(recipe=recipe, factors=16, epochs=3, backend="cpu").fit(log[:5800])
    model.save("monday/model.safetensors")
    log[5800:].to_csv("today.csv", index=False)
    Path("gone.txt").write_text(f"user<7>\n{log['user'][5800]}\nuser<new>\n")
    return model


@pytest.mark.filterwarnings("ignore:.*also in training")
@pytest.mark.parametrize(
    ("recipe", "metric"), [("default", "rmse"), ("ranking", "ndcg"), ("next", "ndcg")]
)
def test_an_update_judges_then_trains_forgets_and_logs_a_servable_model(
    train, store, recipe, metric
):
    model, before = first_night(recipe), Path("monday/model.safetensors").read_bytes()
    said = train("update", "monday", "-o", "tuesday", "today.csv", "--forget-users", "gone.txt")
    (run,), metrics = store[1](), metrics_in("tuesday")
    assert run.info.status == "FINISHED" and f"runs:/{run.info.run_id}/model" in said
    assert run.data.metrics[f"before/{metric}"] == pytest.approx(
        model.evaluate("today.csv")[metric]
    )
    assert metrics["update"]["forgotten_users"] == run.data.metrics["update/forgotten_users"] == 2
    gone, today = (
        Path("gone.txt").read_text().split(),
        pd.read_csv("today.csv", dtype={"item": str}),
    )
    model.forget(gone[:2]).partial_fit(today[~today["user"].isin(gone)])
    assert MatrixFactorization.load("tuesday").recommend() == model.recommend()
    served = mlflow.pyfunc.load_model(store[0].download_artifacts(run.info.run_id, "model"))
    assert (
        served.predict([{"user": "user<1>"}])["item"].tolist()
        == model.recommend("user<1>")["item"].to_pylist()
    )
    written = [
        x.read_bytes()
        for top in ("tuesday", "outputs")
        for x in Path(top).rglob("*")
        if x.is_file()
    ]
    assert not any(id.encode() in data for id in gone for data in written)
    assert Path("monday/model.safetensors").read_bytes() == before


def test_an_update_may_only_retire_items_and_follow_another(train):
    first_night()
    Path("items.txt").write_text("item\n3\n", encoding="utf-16")
    retiring = "--forget-items", "items.txt", "--encoding", "utf-16"
    train("update", "monday", *retiring, "-o", "tuesday", "--untracked")
    train("update", "tuesday/model.safetensors", "today.csv", "-o", "wednesday", "--untracked")
    assert "3" not in MatrixFactorization.load("tuesday").item_factors()["item"].to_pylist()
    assert "user<new>" in MatrixFactorization.load("wednesday").user_factors()["user"].to_pylist()
    assert not Path("outputs").exists()


def test_bad_input_and_a_signal_leave_no_model_and_harm_none(train, monkeypatch):
    first_night()
    before = Path("monday/model.safetensors").read_bytes()
    Path("bad.csv").write_text("user,item,time\nann,3,yesterday\n")
    Path("link").symlink_to("monday")
    for words, arguments in {
        "would do nothing": ["-o", "out"],
        "does not exist": ["today.csv", "--forget-items", "none.txt", "-o", "out"],
        "yesterday": ["bad.csv", "-o", "out"],
        "holds the model": ["today.csv", "-o", "link"],
        "are for EVENTS": ["--forget-users", "gone.txt", "--epochs", "2", "-o", "out"],
        "--epochs=0": ["today.csv", "--epochs", "0", "-o", "out"],
    }.items():
        assert words in train("update", "monday", *arguments, "--untracked", status=1)
    monkeypatch.setattr(RunFolder, "publish", lambda _: signal.raise_signal(signal.SIGTERM))
    train("update", "monday", "today.csv", "-o", "out", "--untracked", status=143)
    assert not [*Path("out").rglob("*.safetensors")]
    assert [x.read_bytes() for x in Path("monday").iterdir()] == [before]


def test_a_program_logs_a_model_in_its_own_run(store):
    model = first_night()
    with pytest.raises(UserError, match="needs an active run"):
        mf_triton.log_model(model)
    mlflow.set_tracking_uri(tracking_uri())
    try:
        with mlflow.start_run(
            experiment_id=store[0].get_experiment_by_name("mf_triton").experiment_id
        ):
            uri = mf_triton.log_model(model)
            with pytest.raises(UserError, match="has a model already"):
                mf_triton.log_model(model)
        assert len(mlflow.pyfunc.load_model(uri).predict([{"user": "user<1>"}])) == 10
    finally:
        mlflow.set_tracking_uri(None)


def test_the_command_and_the_server_explain_by_term(capfd):
    model, history = first_night(), ["5", "9"]
    wanted = model.explain("user<1>", "5", by="term").to_pandas()
    assert main(["explain", "monday", "--user", "user<1>", "--item", "5", "--by", "term"]) == 0
    assert capfd.readouterr().out.splitlines()[1] == "{},{!r}".format(*wanted.values[0])
    served = Served("monday")
    pair = served.predict([{"user": "user<1>", "item": "5", "explain": True}])
    assert pair[["term", "part"]].equals(wanted)
    rows = [
        {"user": "kim", "history": history, "explain": True},
        {"user": "user<1>", "explain": False},
    ]
    answer = served.predict(rows, {"n": 3})
    sums = answer[:-3].astype({"part": float}).groupby("rank")["part"].sum().tolist()
    assert sums == pytest.approx(
        model.recommend("kim", 3, history={"kim": history})["score"].to_pylist(), abs=1e-5
    )
    assert answer["term"][-3:].isna().all()
    with pytest.raises(ValueError, match="true or false"):
        served.predict([{"user": "kim", "explain": "yes"}])


def test_a_second_file_to_forget_and_a_folder_of_a_sweep_are_refused(train, capfd):
    first_night("default")
    update = "update", "monday", "--untracked", "--forget-users", "gone.txt"
    with pytest.raises(SystemExit):
        main([*update, "--forget-users", "more.txt"])
    assert "--forget-users: may be given only once" in capfd.readouterr().err
    for empty in ("",), ("--item-features", ""), ("--forget-items=",):
        with pytest.raises(SystemExit):
            main([*update, *empty])
        assert "an argument is empty" in capfd.readouterr().err
    Path("sweep/0").mkdir(parents=True)
    Path("sweep/0/job.json").write_text("{}")
    assert "belongs to a sweep" in train(*update, "-o", "sweep/0", status=1)
    assert "is a file" in train(*update, "-o", "today.csv", status=1)
    assert "takes ratings" in train(*update, "today.csv", "--positive-from", "4", status=1)
