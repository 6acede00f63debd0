"""A next-pick model, as it is used after training."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors
from mf_triton.model.inputs import as_ratings
from mf_triton.model.metrics import Trial, evaluate_rules
from mf_triton.objective.losses import RankingLoss
from mf_triton.settings import Settings, TrainSettings
from mf_triton.tasks.ranking.task import RankingTask
from mf_triton.tasks.task import Metrics

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

OTHER_UNIT = 100  # Unix times that are this many times larger or smaller are in another unit.
UNIX_TIMES_FROM = 1e8


class NextTask(RankingTask):
    recipe = "next"
    ordered = True
    loss = 'recipe="next"'

    def training(self, settings: Settings) -> "TaskTraining":
        from mf_triton.tasks.next.training import NextTraining

        return NextTraining(settings)

    def read_later(self, model: Factors, *given: Any, **options: Any) -> Ratings:
        """Read events in order of time, by the model's definition of an event."""
        definition = model.definition
        return as_ratings(*given, implicit=True, ordered=True, definition=definition, **options)

    def check_batch(self, model: Factors, batch: Ratings) -> None:
        """Raise if the batch's times cannot be on the clock of the model's."""
        assert model.recency
        if (period := model.recency.period) is None or batch.times is None:
            return
        low, high = sorted([period.end, float(np.median(batch.times))])
        if high > max(OTHER_UNIT * low, UNIX_TIMES_FROM):
            raise UserError(
                f"These times are around {np.median(batch.times):.0f}, and the model's end at "
                f"{period.end:.0f}, so they are in another unit. Convert them, or leave them out."
            )

    def other_baselines(self, model: Factors, trial: Trial, n: int) -> Metrics:
        recency = model.recency
        assert recency
        trend = None if recency.period is None else np.expm1(recency.popularity[-1])
        own = recency.timelines.take(trial.users) if recency.has_repeats else None
        return evaluate_rules(model, trial, n, trend, own)

    def solve_users(
        self, model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
    ) -> NDArray[np.float32]:
        """Solve as for a ranking model, whose biases say how often to draw each negative."""
        assert model.temperature
        biases = RankingLoss.at(model.temperature, train).biases(model.popularity)
        as_ranking = replace(model, items=replace(model.items, biases=biases))
        return super().solve_users(as_ranking, offsets, items, values, train)

    def with_folded_events(self, model: Factors, folded: Factors, events: Timelines) -> Factors:
        assert model.recency
        earlier = model.recency.timelines.take(find(folded.users.ids, model.users.ids))
        return replace(
            folded, recency=replace(model.recency, timelines=earlier.followed_by(events))
        )

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        weights = ", ".join(f"{x.replace('_', ' ')} {w:.2f}" for x, w in metrics["weights"].items())
        return super().describe_lists(metrics) | {
            "Goes by": metrics["weights_in_words"],
            "Weights": weights,
        }


def in_words(influences: dict[str, float], *, has_times: bool) -> str:
    """Return a sentence on what decides the lists, given each cause's share."""
    if not influences:
        return "The latest events were too few to fit the weights, which keep their usual values."
    names = {"popularity": "recent popularity"} if has_times else {}
    first, *others, last = (
        f"{names.get(cause, cause)} ({share:.0%})"
        for cause, share in sorted(influences.items(), key=lambda entry: -entry[1])
    )
    return f"The lists go most by {first}, and then by {', '.join(others)} and {last}."
