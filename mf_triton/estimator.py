"""`MatrixFactorization`, the library's public estimator."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, Self

import pyarrow as pa

from mf_triton.data.filters import as_id_list, read_filter, read_history
from mf_triton.data.inputs import as_judged, as_later, as_pairs, as_ratings
from mf_triton.data.removals import ids_to_forget
from mf_triton.errors import NoEventsError, UserError, check_choice, warn
from mf_triton.machine import capped_threads
from mf_triton.model import export
from mf_triton.model.base import Model
from mf_triton.model.events import Events
from mf_triton.model.file import load_model, model_from_bytes, model_to_bytes, save_model
from mf_triton.model.fold_in import fold_in
from mf_triton.model.forgetting import forget
from mf_triton.model.lists import check_length
from mf_triton.model.metrics import evaluate_given
from mf_triton.model.ranker import Ranker
from mf_triton.model.recommender import Listed, Recommender, as_history
from mf_triton.parameters import Parameters
from mf_triton.scorers import ranker_for
from mf_triton.settings import Settings
from mf_triton.training.cold import with_described_ids

Callback = Callable[[dict[str, Any]], object]


class MatrixFactorization(Parameters, Recommender):
    """Matrix factorization of ratings or, with `recipe="ranking"`, of clicks, purchases and plays.

    With `recipe="next"` it predicts what each user picks next, from the order of their events.

    The parameters are the settings in `docs/settings.md`. Those left as None take their values from
    the `recipe`. `method_options` and `train_options` take any other `method.*` or `train.*`
    setting.

    Methods that take ratings accept anything that `read_ratings` reads, or pairs and ratings (X,
    y), or three columns: users, items, ratings. A ranking model also accepts pairs alone, or two
    columns. It treats values that are not in a rating column as event counts.

    Attributes:
        history_: the metrics of each epoch of the latest `fit` or `partial_fit`.
    """

    history_: list[dict[str, Any]]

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
        """Train a model from scratch, and return this estimator.

        `valid` is validation data. `callback` receives each epoch's metrics, and may return False
        to stop training.

        `user_features` and `item_features` are each a table or a file, with the ids in one column.
        An id that has features but no rating is given factors too. `encoding` applies to the text
        files that are passed to this call.
        """
        from mf_triton.training.fitting import fit  # Only training needs PyTorch.
        from mf_triton.training.kinds import training_for

        kind = training_for(self._settings())
        options = {**kind.model.reads, "encoding": encoding}
        given = as_ratings(data, y, ratings, to_assemble=True, **options)
        if valid is not None:
            valid = as_ratings(valid, definition=given.definition, **options)
        features = {"user": user_features, "item": item_features}
        with self._lock, capped_threads(self.threads):
            self._fitted, self.history_ = fit(given, valid, kind, callback, features, encoding)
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
        """Add new users and items from any features, then continue training on any ratings.

        Rows with no new rating stay as they are. An unfitted model is trained from scratch, and so
        is one of `recipe="next"` whenever its log has doubled.
        Concurrent calls take turns, and threads that use the model meanwhile see it as it was
        before the call.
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
            changed = copy.copy(self).set_params(**changes)
            settings = changed._settings_of_model()
            settings.train.patience = None
            if self._fitted is None and data is not None:
                options = (self.train_options or {}) | {"patience": None}
                changed.set_params(patience=None, train_options=options)
                tables = {f"{side}_features": source for side, source in features.items()}
                changed.fit(data, y, ratings, **tables, encoding=encoding, callback=callback)
                self._fitted, self.history_ = changed._fitted, changed.history_
                return self
            model = self._model
            history: list[dict[str, Any]] = []
            for side, source in features.items():
                if source is not None:
                    model = with_described_ids(model, side, source, encoding)
            if data is not None:
                from mf_triton.training.kinds import training_for
                from mf_triton.training.updating import update

                try:
                    given = as_later(data, y, ratings, **model.reading, encoding=encoding)
                except NoEventsError as error:
                    warn(f"{error} Nothing was trained.")
                else:
                    if epochs is None:
                        settings.train.epochs = training_for(settings).epochs_of_update(
                            model, given
                        )
                    with capped_threads(self.threads):
                        model, history = update(model, given, training_for(settings), callback)
            _check_budget(self._model, model, settings.method.budget_bytes)
            self._fitted, self.history_ = model, history
        return self

    def forget(self, users: Any = None, items: Any = None) -> Self:
        """Remove these ids, their rows and their events from the model, and return it.

        Each is one id, a column, a table, or the `Path` of a file. The other rows stay as they were
        trained, beside the forgotten ones. Files that were saved earlier do not change.
        """
        if users is None and items is None:
            raise UserError("forget needs users or items.")
        with self._lock:
            model, given = self._model, (("user", users), ("item", items))
            ids = [None if own is None else ids_to_forget(own, side, model) for side, own in given]
            self._fitted = forget(model, *ids)
        return self

    def fold_in(self, data: Any, y: Any = None, ratings: Any = None) -> Self:
        """Return a new model of only these ratings' users, solved with the items held fixed.

        This model is not changed.
        """
        folded = copy.copy(self)
        model, train = folded._model, folded._settings_of_model().train
        folded._fitted = fold_in(model, as_later(data, y, ratings, **model.reading), train)
        return folded

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        ratings: Any = None,
        *,
        n: int | None = None,
        relevant_from: float | None = None,
        exclude: Any = None,
        history: Any = None,
    ) -> dict[str, Any]:
        """Return RMSE and MAE, and the accuracy and reach of lists of n, on held-out data.

        The lists' metrics are precision, recall, NDCG, coverage and mean popularity. The result
        also has those of the baselines, such as predicting the mean and the most popular items.

        A rating is relevant if it is at least `relevant_from`, which defaults to the training mean,
        and n defaults to 10. A ranking model has no RMSE or MAE; by default every pair is relevant
        and n is `train.top_n`. The lists are those of `recommend` with this `history`, without the
        pairs in `exclude`, such as a validation set.
        """
        model = self._model
        n = model.default_length(lambda: self._settings().train.top_n) if n is None else n
        check_length(n)
        given = as_judged(data, y, ratings, relevant_from=relevant_from, **model.reading)
        if history is not None:
            history = self._history(model, history)
            as_history(model, history, given.user_ids)  # This warns if it is of no use.
        banned = None if exclude is None else as_pairs(exclude, definition=model.definition)
        return evaluate_given(self._ranker(model), given, n, relevant_from, banned, history)

    def score(self, data: Any, y: Any = None, ratings: Any = None) -> float:
        """Return a ranking model's NDCG, or a rating model's negated RMSE.

        The RMSE is negated because scikit-learn takes a higher score as better.
        """
        model = self._model
        given = as_later(data, y, ratings, **model.reading)
        return model.judged(given, partial(self.evaluate, given))

    def user_factors(self) -> pa.Table:
        """Return a table of user, bias and factors, scaled to the ratings' units."""
        return export.as_table(self._model, "user")

    def item_factors(self) -> pa.Table:
        """Return a table of item, bias and factors, scaled to the ratings' units."""
        return export.as_table(self._model, "item")

    def export(
        self, path: str | Path, format: str = "parquet", *, precision: str | None = None
    ) -> list[Path]:
        """Write the model in the given format, and return the paths of the files written.

        "parquet" writes a folder with the tables of factors, "vectors" one with those of vectors,
        "libmf" a LIBMF model, and "model" the file that `save` writes. Only "model" accepts a
        `precision`.
        """
        check_choice("format", format, (*export.FORMATS, "model"))
        if format == "model":
            return [save_model(path, self._model, self._stored_params(), precision)]
        if precision is not None:
            raise UserError(f"The {format} format is always fp32; a precision needs format=model.")
        return export.FORMATS[format](self._model, Path(path))

    def save(self, path: str | Path, precision: str | None = None) -> None:
        """Write the model to a file that `load` reads.

        By default each row keeps the number format that it was trained in. A `precision` of "int8",
        "fp16" or "fp32" converts all rows.
        """
        self.export(path, "model", precision=precision)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a model from its file, or from the folder of a run.

        The saved `backend` and `threads` are reset, so the model uses this machine's devices.
        """
        fitted, params = load_model(path)
        if isinstance(options := params.get("method_options"), dict) and options.get("policy"):
            del options["policy"]  # Otherwise training would import whatever the file names.
        model = cls().set_params(**params | {"backend": Settings.backend, "threads": None})
        model._fitted = fitted
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @property
    def _lock(self) -> RLock:
        """Return the lock that is held while the model changes.

        It is created on first use, and is not copied or pickled.
        """
        return vars(self).setdefault("_changing", RLock())

    def __copy__(self) -> Self:
        """Return a copy that shares the factors, which are never changed in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).pop("_changing", None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model as the bytes of a model file, so as to depend on no private class."""
        state = vars(copy.copy(self))
        if (fitted := state.pop("_fitted", None)) is not None:
            state["model_file"] = model_to_bytes(fitted)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "model_file" in state:
            self._fitted = model_from_bytes(vars(self).pop("model_file"))
        elif "_factors" in state:  # The pickles of versions 1 and 2 hold the model itself.
            self._fitted = vars(self).pop("_factors")

    def _ranker(self, model: Model) -> Ranker:
        return ranker_for(model, self.backend, self.threads)

    def _read_ids(self, given: Any, what: str) -> pa.Array:
        return as_id_list(given, what)

    def _read_pairs(self, users: Any, items: Any) -> tuple[pa.Array, pa.Array]:
        return as_pairs(users, items, self._model.definition)

    def _read_filter(self, model: Model, given: Any) -> Listed:
        return read_filter(given, model.items.ids)

    def _read_history(self, model: Model, given: Any) -> Events:
        return read_history(given, model.definition)

    def _settings_of_model(self) -> Settings:
        """Return the settings, or raise if they are for another kind than the fitted model's."""
        settings = self._settings()
        if self._fitted is not None and self._fitted.recipe != settings.train.recipe:
            raise UserError(
                f"The model was trained with {self._fitted.loss}; to change that, call fit."
            )
        return settings


def _check_budget(before: Model, after: Model, budget: float | None) -> None:
    """Raise if an update has grown the factors, and they now exceed `budget` bytes."""
    if budget and after.factor_bytes() > max(budget, before.factor_bytes()):
        raise UserError(
            f"With the new rows the factors would take {after.factor_bytes():,} bytes, so the "
            f"model was not changed. Raise budget_bytes in method_options, which is {budget:,.0f}."
        )
