"""Evaluating a next-pick model's lists during a run, on a fixed sample of users."""

from collections.abc import Callable

from mf_triton.data.dataset import Dataset
from mf_triton.model.metrics import evaluate, trial_of
from mf_triton.model.next import NextModel
from mf_triton.model.quality import METRICS
from mf_triton.model.trials import Metrics, Trial
from mf_triton.scorers import ranker_for
from mf_triton.settings import Settings
from mf_triton.training.closing import as_recorded
from mf_triton.training.ranking.evaluator import SAMPLED_USERS


def trials_of(model: NextModel, dataset: Dataset) -> dict[str, Trial]:
    """Return a trial for each held-out part, in which every user counts.

    By the time of the test the validation events have happened, so they are its users' history.
    """
    pairs = dataset.held_events
    histories = {"test": pairs.get("valid")}
    return {
        name: trial_of(model, own, newcomers=True, history=histories.get(name))
        for name, own in pairs.items()
    }


class NextEvaluator:
    """Measures recall and NDCG after each epoch, on the model that `current` builds."""

    measures_objective = False

    def __init__(
        self, dataset: Dataset, current: Callable[[], NextModel], settings: Settings
    ) -> None:
        self._dataset, self._current, self._settings = dataset, current, settings
        self._trials: dict[str, Trial] = {}
        self._baselines: dict[str, Metrics] = {}  # by part; training does not change them

    def measure(self) -> dict[str, float | None]:
        """Return each held-out part's recall and NDCG, and those of the baselines."""
        metrics = dict.fromkeys(f"test_{name}" for name in ("rmse", *METRICS))
        if not self._dataset.held_out:
            return metrics
        model, settings = self._current(), self._settings
        if not self._trials:
            trials = trials_of(model, self._dataset)
            self._trials = {name: trial.sample(SAMPLED_USERS) for name, trial in trials.items()}
        ranker = ranker_for(model, settings.backend, settings.threads)
        for name, trial in self._trials.items():
            found = evaluate(ranker, trial, settings.train.top_n, rules=name not in self._baselines)
            metrics |= as_recorded(name, self._baselines.setdefault(name, found) | found, METRICS)
        return metrics

    def closing(self) -> dict[str, float | None]:
        """Return no metrics, since `NextTraining.closing_metrics` evaluates the final model."""
        return {}
