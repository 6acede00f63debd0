"""The manual's example of a policy, in a file outside the package."""

import re
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from mf_triton import MatrixFactorization, Policy
from mf_triton.errors import DataWarning, UserError
from tests.helpers import SMALL, UNTRACKED, metrics_in, outcome, planted, write_ratings

MANUAL = Path(__file__).parents[2] / "docs" / "methods.md"
OWN = [
    "method.policy=aligned.Aligned",
    "method.first_check=1",
    "method.interval=1",
    "method.sample=1",
    "method.groups=3",
]


@pytest.fixture(autouse=True)
def _example(_in_an_empty_folder, monkeypatch):
    Path("aligned.py").write_text(
        re.search("```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)[1]
    )
    monkeypatch.syspath_prepend(".")
    yield
    sys.modules.pop("aligned", None)


def test_it_trains_is_tracked_and_resumes(train, store, backend):
    write_ratings(users=20, items=12, count=120)
    settings = *SMALL, *OWN, f"backend={backend}"
    train(*settings, "train.epochs=4", "hydra.run.dir=whole")
    shares = [epoch["fp32_share"] for epoch in metrics_in("whole")["epochs"]]
    assert (
        0 == shares[0] < shares[1] < shares[2]
        and "chosen by the policy" in Path("whole/groups.csv").read_text()
    )
    run = store[1]()[0]
    assert run.info.run_name.endswith(" Aligned file") and run.data.metrics["policy/highest"] > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mf_triton.experiment.job.Job._checkpoint", stopping_after(1))
        train(
            *settings,
            "train.epochs=4",
            "checkpoint.every_seconds=0",
            "hydra.run.dir=cut",
            status=130,
        )
    train("resume=cut")
    assert outcome("cut") == outcome("whole")


def stopping_after(epochs):
    from mf_triton.experiment.job import Job

    def checkpoint(job, trainer, usual=Job._checkpoint):
        usual(job, trainer)
        if len(trainer.history) == epochs:
            raise KeyboardInterrupt

    return checkpoint


def test_a_class_is_a_method_and_its_model_opens_without_it():
    model = MatrixFactorization(import_module("aligned").Aligned, factors=16).fit(planted())
    assert model.history_[-1]["fp32_share"] > 0
    model.save("m")
    Path("aligned.py").write_text("raise SystemExit")
    del sys.modules["aligned"]
    loaded = MatrixFactorization.load("m")
    assert loaded.recommend() == model.recommend()
    assert not any(
        "policy" in key for epoch in loaded.partial_fit(planted()).history_ for key in epoch
    )


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda self, groups: [0], "return a list"),
        (lambda self, groups: groups[0], "return a list"),
        (lambda self, groups: self.state.update({1: 2}), "keep a state"),
        (lambda self, groups: self.state.update(x=groups[0].gradient), "keep a state"),
        (lambda self, groups: self.metrics.update(x="y"), "record finite"),
        (lambda self, groups: self.metrics.update({"share (%)": 1}), "name its metrics"),
    ],
)
def test_a_policys_mistakes_are_named(mistake, rule):
    class Wrong(Policy):
        def promote(self, epoch, groups):
            return mistake(self, groups)

    with pytest.raises(UserError, match=f"Wrong must {rule}"):
        MatrixFactorization(Wrong, factors=16).fit(planted())


@pytest.mark.parametrize(
    ("name", "cause"), [("nowhere.X", "cannot be imported"), ("pathlib.Path", "must subclass")]
)
def test_a_name_that_is_no_policy(train, name, cause):
    assert cause in train(*SMALL, f"method.policy={name}", status=1)


def test_an_array_of_groups_is_an_answer_and_a_short_run_says_that_it_asks_for_none():
    class All(Policy):
        def promote(self, epoch, groups):
            return np.array(groups)

    assert MatrixFactorization(All, factors=16).fit(planted()).history_[-1]["fp32_share"] == 1
    with pytest.warns(DataWarning, match="never be asked"):
        MatrixFactorization(All, factors=16, epochs=3).fit(planted())


def test_policies_with_one_class_name_are_not_repeats(train, monkeypatch):
    Path("other.py").write_text(Path("aligned.py").read_text())
    policies = "method.policy=aligned.Aligned,other.Aligned"
    train("-m", *UNTRACKED, *OWN[1:], policies, "train.epochs=2", "hydra.sweep.dir=s")
    labels = [line.split(",")[0] for line in Path("s/summary.csv").read_text().splitlines()]
    assert labels == ["run", "aligned.Aligned", "other.Aligned"]
