"""`MatrixFactorization`: the library's one class."""

import copy
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.ids import find
from mf_triton.errors import NoEventsError, UserError, warn
from mf_triton.machine import usable_cores
from mf_triton.model import export, metrics, one_user
from mf_triton.model.factors import Factors
from mf_triton.model.file import load_model, model_from_bytes, model_to_bytes, save_model
from mf_triton.model.filters import as_filter, as_id_list
from mf_triton.model.inputs import (
    as_pairs,
    as_ratings,
    check_length,
    positions,
)
from mf_triton.model.params import Callback, Parameters
from mf_triton.model.ranking import Ranker
from mf_triton.settings import Settings, check_choice
from mf_triton.tasks import task_for, task_of
from mf_triton.tasks.cold import with_described_ids
from mf_triton.tasks.fold_in import fold_in


class NotFittedError(UserError, AttributeError):
    """Also an AttributeError, as in scikit-learn, so that `hasattr` is false before `fit`."""


class MatrixFactorization(Parameters):
    """Matrix factorization of ratings or, with `recipe="ranking"`, of clicks, purchases and plays.

    The parameters are the settings of `docs/settings.md`. Those left as None come from the
    `recipe`; `method_options` and `train_options` take any other `method.*` or `train.*` one.
    Wherever ratings are taken, they may be anything that `read_ratings` reads, or pairs and
    ratings (X, y), or three columns: users, items, ratings. A ranking model also takes pairs
    alone, or two columns, and takes values that are not in a rating column as counts.

    Attributes:
        history_: the metrics of each epoch of the latest `fit` or `partial_fit`.
    """

    history_: list[dict[str, Any]]
    _factors: Factors | None = None

    def fit(
        self,
        data: Any,
        y: Any = None,
        ratings: Any = None,
        *,
        valid: Any = None,
        user_features: Any = None,
        item_features: Any = None,
        encoding: str = "utf-8",
        callback: Callback | None = None,
    ) -> Self:
        """Train from scratch. `callback` gets each epoch's metrics, and returns False to stop.

        Features are a table or a file, with the ids in one column. An id that has features and no
        rating is given factors too. `encoding` is that of the text files that are given here.
        """
        from mf_triton.tasks.fitting import fit  # Only training needs PyTorch.

        settings = self._settings()
        task = task_for(settings.train)
        read = partial(as_ratings, implicit=task.implicit, encoding=encoding)
        given = read(data, y, ratings)
        valid = None if valid is None else read(valid, definition=given.definition)
        features = {"user": user_features, "item": item_features}
        with self._lock:
            self._factors, self.history_ = fit(
                given, valid, task.training(settings), callback, features, encoding
            )
        return self

    def partial_fit(
        self,
        data: Any = None,
        y: Any = None,
        ratings: Any = None,
        *,
        user_features: Any = None,
        item_features: Any = None,
        encoding: str = "utf-8",
        epochs: int | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Add new users and items by their features, and then train on with any ratings.

        Rows with no new rating stay as they are. Threads that call this take turns, and those that
        use the model meanwhile see it as it was.
        """
        changes = {} if epochs is None else {"epochs": epochs}
        features = {"user": user_features, "item": item_features}
        if data is None and user_features is None and item_features is None:
            raise UserError("partial_fit needs ratings, user_features or item_features.")
        if data is None and (epochs, callback) != (None, None):
            raise UserError(
                "With features alone nothing is trained: leave out epochs and callback."
            )
        with self._lock:
            settings = copy.copy(self).set_params(**changes)._settings_of_model()
            settings.train.patience = None
            task = task_for(settings.train)
            if self._factors is None and data is not None:
                from mf_triton.tasks.fitting import fit

                given = as_ratings(data, y, ratings, implicit=task.implicit, encoding=encoding)
                self._factors, self.history_ = fit(
                    given, None, task.training(settings), callback, features, encoding
                )
                return self
            model = self._model
            history: list[dict[str, Any]] = []
            for side, source in features.items():
                if source is not None:
                    model = with_described_ids(model, side, source, encoding)
            if data is not None:
                from mf_triton.tasks.updating import update

                try:
                    given = task.read_later(model, data, y, ratings, encoding=encoding)
                except NoEventsError as error:
                    warn(f"{error} Nothing was trained.")
                else:
                    model, history = update(model, given, task.training(settings), callback)
            _check_budget(self._model, model, settings.method.budget_bytes)
            self._factors, self.history_ = model, history
        return self

    def fold_in(self, data: Any, y: Any = None, ratings: Any = None) -> Self:
        """A new model of just these ratings' users, solved against this model's items."""
        folded = copy.copy(self)
        model, train = folded._model, folded._settings_of_model().train
        task = task_of(model)
        folded._factors = fold_in(task, model, task.read_later(model, data, y, ratings), train)
        return folded

    def predict(self, users: Any, items: Any = None) -> NDArray[np.float32]:
        """A score for each pair. An unknown id gives the mean plus the other id's bias."""
        model = self._model
        return model.predict(*_positions(model, *as_pairs(users, items)))

    def predict_table(self, users: Any, items: Any = None) -> pa.Table:
        """`predict` as a table: user, item, score, known_user, known_item."""
        model, (users, items) = self._model, as_pairs(users, items)
        u, i = _positions(model, users, items)
        return pa.table(
            {
                "user": users,
                "item": items,
                "score": model.predict(u, i),
                "known_user": u >= 0,
                "known_item": i >= 0,
            }
        )

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        *,
        exclude_rated: bool = True,
        candidates: Any = None,
        exclude: Any = None,
    ) -> pa.Table:
        """Up to n items for each user, or for all: user, item, score, rank, known_user.

        `candidates` are the only items that may be recommended, and `exclude` those that may not.
        Each is a list of items for everyone, or else each user's own: a mapping from users to
        lists, or pairs, such as the table that this returns. A `Path` is a file of either.
        """
        check_length(n)
        model = self._model
        is_plain = candidates is None and exclude is None
        if is_plain and (table := one_user.table_for(model, users, n, exclude_rated)) is not None:
            return table
        users = model.users.ids if users is None else as_id_list(users, "user")
        found = positions(users, model.users.ids, "users")
        allowed, banned = (
            None if given is None else as_filter(given, users, model.items.ids, what)
            for given, what in ((candidates, "candidates"), (exclude, "exclusions"))
        )
        lists = self._ranker(model).recommend(
            found, n, allowed, banned, exclude_rated=exclude_rated
        )
        columns = {"user": users.take(lists.queries), "item": model.items.ids.take(lists.items)}
        return pa.table(
            columns
            | {"score": lists.scores, "rank": lists.ranks, "known_user": found[lists.queries] >= 0}
        )

    def similar_items(self, items: Any, n: int = 10) -> pa.Table:
        """Up to n other items for each, by cosine: item, similar_item, score, rank."""
        check_length(n)
        model = self._model
        ids, items = model.items.ids, as_id_list(items, "item")
        found = find(items, ids)
        if len(unknown := items.filter(found < 0)):
            raise UserError(
                f"The item {unknown[0].as_py()!r} is unknown to the model, "
                f"whose items look like {ids[0].as_py()!r}."
            )
        lists = self._ranker(model).similar(found, n)
        columns = {"item": items.take(lists.queries), "similar_item": ids.take(lists.items)}
        return pa.table(columns | {"score": lists.scores, "rank": lists.ranks})

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        ratings: Any = None,
        *,
        n: int | None = None,
        relevant_from: float | None = None,
        exclude: Any = None,
    ) -> dict[str, Any]:
        """RMSE, MAE, and precision, recall and NDCG at n, beside the mean and popularity baselines.

        A rating is relevant if it is at least `relevant_from`, by default the training mean, and n
        is 10. A ranking model has no RMSE or MAE, and by default every pair is relevant and n is
        `train.top_n`. The lists leave out the pairs in `exclude`, such as a validation part.
        """
        model = self._model
        task = task_of(model)
        usual_n, usual_least = task.list_defaults(model, self._settings().train)
        n = usual_n if n is None else n
        check_length(n)
        given = task.read_judged(model, data, y, ratings, relevant_from=relevant_from)
        users, items = _positions(model, given.user_ids, given.item_ids)
        users, items = users[given.users], items[given.items]
        if count := metrics.overlap(model, users, items):
            warn(
                f"{count:,} of the {len(users):,} pairs are also in training, which "
                f"{task.overlap_effect}, since a list leaves out a user's training items."
            )
        least = usual_least if relevant_from is None else relevant_from
        earlier = None
        if exclude is not None:
            pairs = as_pairs(exclude)
            earlier = find(pairs[0], model.users.ids), find(pairs[1], model.items.ids)
        return {
            "ratings": len(given),
            "unknown": int(((users < 0) | (items < 0)).sum()),
            **task.errors(model, users, items, given.values),
            **metrics.evaluate(self._ranker(model), users, items, given.values, n, least, earlier),
        }

    def score(self, data: Any, y: Any = None, ratings: Any = None) -> float:
        """A ranking model's NDCG, or else the RMSE negated: scikit-learn takes higher as better."""
        model = self._model
        task = task_of(model)
        return task.score(model, task.read_later(model, data, y, ratings), self.evaluate)

    def user_factors(self) -> pa.Table:
        """user, bias and factors, in the ratings' units."""
        return export.as_table(self._model, "user")

    def item_factors(self) -> pa.Table:
        """item, bias and factors, in the ratings' units."""
        return export.as_table(self._model, "item")

    def export(
        self, path: str | Path, format: str = "parquet", *, precision: str | None = None
    ) -> list[Path]:
        """Write a folder of Parquet tables, a LIBMF model, or as `save` does. Returns the files."""
        check_choice("format", format, (*export.FORMATS, "model"))
        if format == "model":
            return [save_model(path, self._model, self._stored_params(), precision)]
        if precision is not None:
            raise UserError(f"The {format} format is always fp32; a precision needs format=model.")
        return export.FORMATS[format](self._model, Path(path))

    def save(self, path: str | Path, precision: str | None = None) -> None:
        """With each row as it was trained, or else with all in "int8", "fp16" or "fp32"."""
        self.export(path, "model", precision=precision)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a model file, or the one in a run's folder, on whatever devices this machine has."""
        factors, params = load_model(path)
        if isinstance(options := params.get("method_options"), dict) and options.get("policy"):
            del options["policy"]  # Or training on would import whatever the file names.
        model = cls().set_params(**params | {"backend": Settings.backend, "threads": None})
        model._factors = factors
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return self._factors is not None

    @property
    def _model(self) -> Factors:
        if self._factors is None:
            raise NotFittedError("This model is not fitted yet. Call fit, or use load.")
        return self._factors

    @property
    def _lock(self) -> RLock:
        """Held while the model changes. It is made on first use, and is not copied or pickled."""
        return vars(self).setdefault("_changing", RLock())

    def __copy__(self) -> Self:
        """The copy shares the factors, which are never changed in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).pop("_changing", None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bytes of the model file, so it depends on no private class."""
        state = vars(copy.copy(self))
        if (factors := state.pop("_factors", None)) is not None:
            state["model_file"] = model_to_bytes(factors)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # An earlier release's pickle has the factors themselves.
        if "model_file" in state:
            self._factors = model_from_bytes(vars(self).pop("model_file"))

    def _ranker(self, model: Factors) -> Ranker:
        return Ranker(model, self.threads or usable_cores(), self.backend)

    def _settings_of_model(self) -> Settings:
        """The settings, which must still be for the kind of model that was fitted."""
        settings = self._settings()
        if self._factors is not None and task_of(self._factors) is not task_for(settings.train):
            kind = task_of(self._factors).loss
            raise UserError(f"The model was trained with {kind}; to change that, call fit.")
        return settings


def _positions(model: Factors, users: pa.Array, items: pa.Array) -> tuple[Any, Any]:
    return positions(users, model.users.ids, "users"), positions(items, model.items.ids, "items")


def _check_budget(before: Factors, after: Factors, budget: float | None) -> None:
    if budget and after.factor_bytes() > max(budget, before.factor_bytes()):
        raise UserError(
            f"With the new rows the factors would take {after.factor_bytes():,} bytes, so the "
            f"model was not changed. Raise budget_bytes in method_options, which is {budget:,.0f}."
        )
