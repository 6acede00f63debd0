"""A ranking model, as it is used after training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.ratings import Ratings, select
from mf_triton.errors import TRY_RANKING, UserError
from mf_triton.model.factors import Factors
from mf_triton.model.inputs import as_ratings
from mf_triton.objective.losses import RankingLoss
from mf_triton.scoring.lists import Positions
from mf_triton.scoring.quality import METRICS, baseline_key
from mf_triton.settings import Settings, TrainSettings
from mf_triton.tasks.ranking.fold_in import solve_by_softmax
from mf_triton.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

RULES = {"recent": "recently popular", "favourites": "own favourites"}


class RankingTask(Task):
    recipe = "ranking"
    implicit = True
    learns_biases = False
    sign = RankingLoss.sign
    rows = "pairs"
    loss = "a ranking loss"
    baseline = "popularity"
    overlap_effect = "makes them misses"
    speed_digits = 2

    def training(self, settings: Settings) -> "TaskTraining":
        from mf_triton.tasks.ranking.training import RankingTraining

        return RankingTraining(settings)

    def read_later(self, model: Factors, *given: Any, **options: Any) -> Ratings:
        """Read events, using the definition of an event that the model was trained with."""
        return as_ratings(*given, implicit=True, definition=model.definition, **options)

    def read_judged(
        self, model: Factors, *given: Any, relevant_from: float | None, **options: Any
    ) -> Ratings:
        """Read ratings if `relevant_from` is given, or else events without duplicate pairs."""
        if relevant_from is not None:
            try:
                return as_ratings(*given, **options)
            except UserError as error:
                if TRY_RANKING not in str(error):
                    raise
                raise UserError("relevant_from needs ratings, and the data has none.") from error
        events = as_ratings(*given, implicit=True, definition=model.definition, **options)
        if not events.duplicates:
            return events
        pairs = events.users.astype(np.int64) * len(events.item_ids) + events.items
        return select(events, np.sort(np.unique(pairs, return_index=True)[1]))

    def check_batch(self, model: Factors, batch: Ratings) -> None:
        """Accept any batch: rows keep their unit length, so no count can damage them."""

    def default_length(self, settings: Callable[[], Settings]) -> int:
        return settings().train.top_n

    def lowest_relevant(self, model: Factors) -> float | None:
        return None

    def prediction_errors(
        self, model: Factors, users: Positions, items: Positions, values: Any
    ) -> Metrics:
        return {}

    def score(
        self, model: Factors, given: Ratings, evaluate: Callable[[Ratings], Metrics]
    ) -> float:
        """Return the NDCG, or raise if the model knows almost none of the users."""
        found, users = evaluate(given), len(np.unique(given.users))
        # A fold of a log that is sorted by user shares at most two users with the others.
        if found["ranked_users"] <= min(2, users // 10):
            raise UserError(
                f"The model knows {found['ranked_users']} of these {users:,} users, so their "
                "lists cannot be judged. If the rows are sorted by user, shuffle them before "
                "splitting, as with cv=KFold(shuffle=True)."
            )
        return found["ndcg"]

    def solve_users(
        self, model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
    ) -> NDArray[np.float32]:
        return solve_by_softmax(model, offsets, items, values, train)

    def describe_epoch(self, record: Metrics, train: TrainSettings) -> list[str]:
        judged = [part for part in ("valid", "test") if record.get(f"{part}_ndcg") is not None]
        lists = [f"{part} {_lists(record, part, train.top_n)}" for part in judged]
        return [f"loss {record['train_loss']:.4f}", *lists]

    def describe_loss(self, metrics: Metrics, train: TrainSettings) -> str:
        return f"; {train.loss} at temperature {metrics['temperature']:g}"

    def describe_accuracy(self, metrics: Metrics) -> str:
        text, n = "no test pairs of known users to score", metrics["top_n"]
        if metrics["test_ndcg"] is not None:
            text = f"test {_lists(metrics, 'test', n)}"
        if metrics["valid_ndcg"] is not None:
            text += f", validation {_lists(metrics, 'valid', n)} at epoch {metrics['kept_epoch']}"
        if "sampled_users" in metrics:
            text += f", for a sample of {metrics['sampled_users']:,} users"
        part = "valid" if metrics["test_ndcg"] is None else "test"
        keys = {"recall": f"{part}_recall", "NDCG": f"{part}_ndcg"}
        worse = [
            x for x, key in keys.items() if (metrics[key] or 0) < (metrics[baseline_key(key)] or 0)
        ]
        if worse:
            text += (
                ". The model loses to recommending the most popular items, "
                f"in {' and '.join(worse)}"
            )
        return text

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        part = (
            "valid" if metrics["test_ndcg"] is None and "test_later_ndcg" not in metrics else "test"
        )
        return {"Baselines": _rules(metrics, part), "Lists": _reach(metrics, part)}


def _rules(metrics: Metrics, part: str) -> str:
    """Compare the model with the rules for a log, or return "" if it was not split by time."""
    n, own = metrics["top_n"], "test_later" if "test_later_ndcg" in metrics else part
    keys = {
        name: key
        for rule, name in RULES.items()
        if metrics.get((key := baseline_key(f"{part}_{rule}_")) + "ndcg") is not None
    }
    if not keys:
        return ""

    def figures(key: str) -> str:
        return f"recall@{n} {metrics[key + 'recall']:.4f}, NDCG@{n} {metrics[key + 'ndcg']:.4f}"

    text = "; ".join(f"{name} {figures(key)}" for name, key in keys.items())
    if RULES["favourites"] not in keys:
        text += f"; no {RULES['favourites']}, since the log has no repeats"
    if own != part:
        text = f"counting new users and repeats: the model {figures(own + '_')}; {text}"
    if better := [
        name for name, key in keys.items() if metrics[key + "ndcg"] > metrics[own + "_ndcg"]
    ]:
        text += f". The model loses to {' and to '.join(better)}"
        text += "; try train=next" if own != part else ""
    return text


def _reach(metrics: Metrics, part: str) -> str:
    """Say how much of the catalogue the lists reach, and how popular their items are."""
    if metrics[f"{part}_coverage"] is None:
        return ""
    keys = {"most popular": baseline_key(f"{part}_")}
    keys |= {name: baseline_key(f"{part}_{rule}_") for rule, name in RULES.items()}
    others = "; ".join(
        f"{name}: {metrics[key + 'coverage']:.1%}, {metrics[key + 'mean_popularity']:,.0f}"
        for name, key in keys.items()
        if metrics.get(key + "coverage") is not None
    )
    return (
        f"coverage {metrics[f'{part}_coverage']:.1%} of the items, mean popularity "
        f"{metrics[f'{part}_mean_popularity']:,.0f} users ({others})"
    )


def _lists(metrics: Metrics, part: str, n: int) -> str:
    """Format a held-out part's recall and NDCG at n, with the popularity baseline's."""
    keys = [f"{part}_{name}" for name in METRICS]
    own, popular = [metrics[key] for key in keys], [metrics[baseline_key(key)] for key in keys]
    return (
        f"recall@{n} {own[0]:.4f}, NDCG@{n} {own[1]:.4f} "
        f"(most popular: {popular[0]:.4f}, {popular[1]:.4f})"
    )
