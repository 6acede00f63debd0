"""A model of ratings, as it is used after training."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.cleaning import MOST_STARS, UNRATED_ABOVE, UNRATED_BELOW
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import LARGEST_RATING
from mf_triton.errors import NoRatingsError, UserError
from mf_triton.model.factors import Factors
from mf_triton.model.inputs import as_ratings, positions
from mf_triton.objective.losses import SquaredLoss
from mf_triton.settings import Settings, TrainSettings
from mf_triton.tasks.rating.fold_in import solve_by_ridge
from mf_triton.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

SETTLED_SCALE = 100  # A model with fewer ratings than this may not have seen their whole range.
UNBOUNDED: dict[str, Any] = {"min_rating": -LARGEST_RATING, "max_rating": LARGEST_RATING}
FAR = 10  # With no known range, a rating is refused this many typical sizes away from the mean.
NO_BETTER = 0.995  # An RMSE above this share of the mean baseline's is reported as no better.
JUDGED_LENGTH = 10  # the default length of the lists that `evaluate` makes


class RatingTask(Task):
    recipe = "default"
    implicit = False
    learns_biases = True
    sign = SquaredLoss.sign
    rows = "ratings"
    loss = "the squared loss"
    baseline = "the users' and items' biases"
    overlap_effect = "flatters the RMSE, and makes them misses"
    speed_digits = 1

    def training(self, settings: Settings) -> "TaskTraining":
        from mf_triton.tasks.rating.training import RatingTraining

        return RatingTraining(settings)

    def read_later(self, model: Factors, *given: Any, **options: Any) -> Ratings:
        """Read ratings for a fitted model, and refuse values that seem to mean "not rated".

        The model's rating range identifies such placeholders better than a small batch can.
        """
        is_bounded = any(options.get(x) is not None for x in UNBOUNDED)
        if isinstance(given[0], Ratings) or is_bounded or not _has_a_scale(model):
            return as_ratings(*given, **options)
        try:
            ratings = as_ratings(*given, **options | UNBOUNDED)
        except NoRatingsError:  # Without bounds, the message says what else the data may be for.
            return as_ratings(*given, **options)
        marks = [*UNRATED_BELOW * (model.low >= 0), *UNRATED_ABOVE * (model.high <= MOST_STARS)]
        if len(odd := ratings.values[np.isin(ratings.values, marks)]):
            raise UserError(
                f'A rating of {odd[0]:g} often means "not rated", and is far off the model\'s '
                f"scale, which is {model.low:g} to {model.high:g}. Leave such rows out; or, if "
                "they are ratings, read them with a min_rating and a max_rating that allow them."
            )
        return ratings

    def read_judged(
        self, model: Factors, *given: Any, relevant_from: float | None, **options: Any
    ) -> Ratings:
        """Read the ratings to evaluate on, just as `read_later` does."""
        return self.read_later(model, *given, **options)

    def check_batch(self, model: Factors, batch: Ratings) -> None:
        _refuse_far_ratings(model, batch)

    def default_length(self, settings: Callable[[], Settings]) -> int:
        return JUDGED_LENGTH

    def lowest_relevant(self, model: Factors) -> float | None:
        return model.mean

    def prediction_errors(self, model: Factors, users: Any, items: Any, values: Any) -> Metrics:
        """Return the RMSE and MAE of the model, and of predicting the mean."""
        metrics = {}
        for prefix, guesses in (("", model.predict(users, items)), ("mean_baseline_", model.mean)):
            errors = values.astype(np.float64) - guesses
            metrics[f"{prefix}rmse"] = float(np.sqrt(np.mean(errors**2)))
            metrics[f"{prefix}mae"] = float(np.mean(np.abs(errors)))
        return metrics

    def score(
        self, model: Factors, given: Ratings, evaluate: Callable[[Ratings], Metrics]
    ) -> float:
        """Return the negated RMSE."""
        users = positions(given.user_ids, model.users.ids, "users")[given.users]
        items = positions(given.item_ids, model.items.ids, "items")[given.items]
        errors = model.predict(users, items) - given.values
        return -float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))

    def solve_users(
        self, model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
    ) -> NDArray[np.float32]:
        return solve_by_ridge(model, offsets, items, values, train)

    def describe_epoch(self, record: Metrics, train: TrainSettings) -> list[str]:
        return [
            f"{part} RMSE {value:.4f}"
            for part in ("train", "valid", "test")
            if (value := record.get(f"{part}_rmse")) is not None
        ]

    def describe_accuracy(self, metrics: Metrics) -> str:
        text = "no test ratings to score"
        test, valid, baseline = (metrics[f"{part}_rmse"] for part in ("test", "valid", "baseline"))
        if test is not None:
            text = f"test RMSE {test:.4f} (predicting the mean: {baseline:.4f})"
        if valid is not None:
            text += f", validation RMSE {valid:.4f} at epoch {metrics['kept_epoch']}"
        if test is not None and test > NO_BETTER * baseline:
            text += ". The model does no better than the mean"
        return text


def _has_a_scale(model: Factors) -> bool:
    """Return whether the model has a finite rating range, and enough ratings to rely on it."""
    return len(model.rated_items) >= SETTLED_SCALE and 0 < model.high - model.low < math.inf


def _refuse_far_ratings(model: Factors, ratings: Ratings) -> None:
    """Raise if a rating lies outside the model's range by more than the range's width.

    Such a rating is a mistake, or is on another scale.
    """
    if len(model.rated_items) < SETTLED_SCALE or model.low == model.high:
        return
    low, high, margin = model.low, model.high, model.high - model.low
    if math.isinf(margin):  # Without clipping, the model has not kept its range.
        low, high, margin = model.mean, model.mean, FAR * max(abs(model.mean), model.unit)
    for value in (ratings.values.min(), ratings.values.max()):
        if not low - margin <= value <= high + margin:
            scale = f"{low:g} to {high:g}" if low < high else f"around {low:g}"
            raise UserError(
                f"A rating of {value:g} is far off the model's scale, which is {scale}, so the "
                "model was not changed. Mend it or, if the scale has changed, call fit."
            )
