"""Evaluating a next-pick model's lists during a run, on a fixed sample of users."""

from collections.abc import Callable

from mf_triton.data.dataset import Dataset
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors
from mf_triton.model.metrics import Trial, evaluate
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.quality import METRICS
from mf_triton.settings import Settings
from mf_triton.tasks.closing import as_recorded, held_out_pairs
from mf_triton.tasks.ranking.evaluator import SAMPLED_USERS


def trials_of(model: Factors, dataset: Dataset) -> dict[str, Trial]:
    """Return a trial for each held-out part, in which every user counts.

    By the time of the test the validation events have happened, so they are its users' history.
    """
    pairs = {name: held_out_pairs(dataset, name) for name in dataset.held_out}
    histories = {"test": pairs.get("valid")}
    return {
        name: Trial.of_pairs(model, own, newcomers=True, history=histories.get(name))
        for name, own in pairs.items()
    }


class NextEvaluator:
    """Measures recall and NDCG after each epoch, on the model that `current` builds."""

    measures_objective = False

    def __init__(
        self, dataset: Dataset, current: Callable[[], Factors], settings: Settings
    ) -> None:
        self._dataset, self._current, self._settings = dataset, current, settings
        self._trials: dict[str, Trial] = {}

    def measure(self) -> dict[str, float | None]:
        """Return each held-out part's recall and NDCG, and those of the popularity baseline."""
        metrics = dict.fromkeys(f"test_{name}" for name in ("rmse", *METRICS))
        if not self._dataset.held_out:
            return metrics
        model, settings = self._current(), self._settings
        if not self._trials:
            trials = trials_of(model, self._dataset)
            self._trials = {name: trial.sample(SAMPLED_USERS) for name, trial in trials.items()}
        ranker = Ranker(model, usable_cores(settings.threads), settings.backend)
        for name, trial in self._trials.items():
            metrics |= as_recorded(name, evaluate(ranker, trial, settings.train.top_n), METRICS)
        return metrics

    def closing(self) -> dict[str, float | None]:
        """Return no metrics, since `NextTraining.closing_metrics` evaluates the final model."""
        return {}
