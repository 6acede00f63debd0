"""`MatrixFactorization`: the library's one class."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.ids import find
from mf_triton.errors import TRY_RANKING, UserError
from mf_triton.machine import usable_cores
from mf_triton.model import export, metrics, one_user
from mf_triton.model.factors import Factors
from mf_triton.model.file import load_model, save_model
from mf_triton.model.filters import as_filter, as_id_list
from mf_triton.model.fold_in import fold_in
from mf_triton.model.inputs import as_pairs, as_ratings, check_length, positions
from mf_triton.model.params import Callback, Parameters
from mf_triton.model.ranking import Ranker
from mf_triton.settings import Settings, check_choice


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
        callback: Callback | None = None,
    ) -> Self:
        """Train from scratch. `callback` gets each epoch's metrics, and returns False to stop.

        Features are a table or a file, with the ids in one column. An id that has features and no
        rating is given factors too.
        """
        from mf_triton.model.fitting import fit  # Only training needs PyTorch.

        settings = self._settings()
        given = as_ratings(data, y, ratings, implicit=settings.train.ranks)
        valid = None if valid is None else as_ratings(valid, implicit=settings.train.ranks)
        self._factors, self.history_ = fit(
            given, valid, settings, callback, user=user_features, item=item_features
        )
        return self

    def partial_fit(
        self,
        data: Any,
        y: Any = None,
        ratings: Any = None,
        *,
        epochs: int | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Train on with these ratings, adding new users and items. Other rows stay as they are."""
        from mf_triton.model.fitting import fit
        from mf_triton.model.updating import update

        changes = {} if epochs is None else {"epochs": epochs}
        settings = copy.copy(self).set_params(**changes)._settings_of_model()
        settings.train.patience = None
        given, model = as_ratings(data, y, ratings, implicit=settings.train.ranks), self._factors
        if model is None:
            self._factors, self.history_ = fit(given, None, settings, callback)
            return self
        if model.k != settings.train.factors:
            raise UserError(f"The model has {model.k} factors; to change that, call fit.")
        if model.ranks and settings.train.temperature not in (None, model.temperature):
            raise UserError(
                f"The model's temperature is {model.temperature}; to change it, call fit."
            )
        self._factors, self.history_ = update(model, given, settings, callback)
        return self

    def fold_in(self, data: Any, y: Any = None, ratings: Any = None) -> Self:
        """A new model of just these ratings' users, solved against this model's items."""
        train, folded = self._settings_of_model().train, copy.copy(self)
        given = as_ratings(data, y, ratings, implicit=train.ranks)
        folded._factors = fold_in(self._model, given, train)
        return folded

    def predict(self, users: Any, items: Any = None) -> NDArray[np.float32]:
        """A score for each pair. An unknown id gives the mean plus the other id's bias."""
        return self._model.predict(*self._positions(*as_pairs(users, items)))

    def predict_table(self, users: Any, items: Any = None) -> pa.Table:
        """`predict` as a table: user, item, score, known_user, known_item."""
        users, items = as_pairs(users, items)
        u, i = self._positions(users, items)
        scores = self._model.predict(u, i)
        return pa.table(
            {
                "user": users,
                "item": items,
                "score": scores,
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
        lists = self._ranker.recommend(found, n, allowed, banned, exclude_rated=exclude_rated)
        columns = {"user": users.take(lists.queries), "item": model.items.ids.take(lists.items)}
        return pa.table(
            columns
            | {"score": lists.scores, "rank": lists.ranks, "known_user": found[lists.queries] >= 0}
        )

    def similar_items(self, items: Any, n: int = 10) -> pa.Table:
        """Up to n other items for each, by cosine: item, similar_item, score, rank."""
        check_length(n)
        ids, items = self._model.items.ids, as_id_list(items, "item")
        found = find(items, ids)
        if len(unknown := items.filter(found < 0)):
            raise UserError(
                f"The item {unknown[0].as_py()!r} is unknown to the model, "
                f"whose items look like {ids[0].as_py()!r}."
            )
        lists = self._ranker.similar(found, n)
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
    ) -> dict[str, Any]:
        """RMSE, MAE, and precision, recall and NDCG at n, beside the mean and popularity baselines.

        A rating is relevant if it is at least `relevant_from`, by default the training mean, and n
        is 10. A ranking model has no RMSE or MAE, and by default every pair is relevant and n is
        `train.top_n`.
        """
        ranks = self._model.ranks
        if n is None:
            n = self._settings().train.top_n if ranks else 10
        check_length(n)
        try:
            given = as_ratings(data, y, ratings, implicit=ranks and relevant_from is None)
        except UserError as error:
            if not ranks or TRY_RANKING not in str(error):
                raise
            raise UserError("relevant_from needs ratings, and the data has none.") from error
        users, items = self._positions(given.user_ids, given.item_ids)
        metrics.doubt_overlap(self._model, users[given.users], items[given.items])
        least = self._model.mean if relevant_from is None and not ranks else relevant_from
        return metrics.evaluate(
            self._ranker, users[given.users], items[given.items], given.values, n, least
        )

    def score(self, data: Any, y: Any = None, ratings: Any = None) -> float:
        """A ranking model's NDCG, or else the RMSE negated: scikit-learn takes higher as better."""
        if self._model.ranks:
            return self.evaluate(data, y, ratings)["ndcg"] or 0.0
        given = as_ratings(data, y, ratings)
        return -float(
            np.sqrt(np.mean(np.square(self.predict(given) - given.values, dtype=np.float64)))
        )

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
    def _ranker(self) -> Ranker:
        return Ranker(self._model, self.threads or usable_cores(), self.backend)

    def _positions(self, users: pa.Array, items: pa.Array) -> tuple[Any, Any]:
        model = self._model
        return positions(users, model.users.ids, "users"), positions(
            items, model.items.ids, "items"
        )

    def _settings_of_model(self) -> Settings:
        """The settings, which must still be for the kind of model that was fitted."""
        settings = self._settings()
        if self._factors is not None and self._factors.ranks != settings.train.ranks:
            kind = "a ranking loss" if self._factors.ranks else "the squared loss"
            raise UserError(f"The model was trained with {kind}; to change that, call fit.")
        return settings
