"""What a trained model answers: scores, lists, neighbours and reasons.

A logged MLflow model carries this module and all that it imports, so none of them may import
PyTorch, Triton or Numba when it is loaded.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.ids import appended, find
from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.errors import UserError
from mf_triton.machine import usable_cores
from mf_triton.model import export, one_user, tastes
from mf_triton.model.basis import basis_of, basis_of_items, is_marked
from mf_triton.model.factors import Factors
from mf_triton.model.filters import Filter, as_filter, as_id_list
from mf_triton.model.history import as_history, read_history
from mf_triton.model.inputs import as_pairs, check_length, positions, warn_of_unknown
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.lists import Positions


class NotFittedError(UserError, AttributeError):
    """Raised when a model is used before it is fitted.

    It is also an AttributeError, as in scikit-learn, so that `hasattr` is false before `fit`.
    """


class Recommender:
    """The methods of the estimator that only read its model.

    Where a table may have results that do not rest on training, it has one more column, `basis`.
    That is so if the model has features, or if a `history` is given.
    """

    _factors: Factors | None = None
    backend: str = "cpu"
    threads: int | None = None

    def predict(self, users: Any, items: Any = None) -> NDArray[np.float32]:
        """Return a score for each pair, given as two columns or as one source of pairs.

        If one id of a pair is unknown, the score is the mean plus the other id's bias.
        """
        model = self._model
        return tastes.scores(model, *pair_positions(model, *as_pairs(users, items)))

    def predict_table(self, users: Any, items: Any = None) -> pa.Table:
        """Return `predict`'s scores in a table of user, item, score, known_user and known_item."""
        model, (users, items) = self._model, as_pairs(users, items)
        u, i = pair_positions(model, users, items)
        columns = {"user": users, "item": items, "score": tastes.scores(model, u, i)}
        columns |= {"known_user": u >= 0, "known_item": i >= 0}
        if is_marked(model):
            columns["basis"] = basis_of(model, u, np.arange(len(u)), i)
        return pa.table(columns)

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        *,
        exclude_rated: bool | None = None,
        candidates: Any = None,
        exclude: Any = None,
        history: Any = None,
    ) -> pa.Table:
        """Return up to n items for each of the given users, or for every user if none is given.

        The table's columns are user, item, score, rank and known_user. A user's own items are left
        out, unless the model was trained with `recipe="next"` on a log that has repeats.
        `exclude_rated` overrides that.

        `candidates` are the only items that may be recommended, and `exclude` are items that may
        not be. Each can be one list of items for all users. To give each user their own, pass a
        mapping from users to lists, or (user, item) pairs such as the table that this returns. A
        `Path` names a file that holds a list or pairs.

        `history` has the users' events since training, which add to their tastes: a mapping from
        users to lists of items, oldest first, or pairs. The model does not change.
        """
        check_length(n)
        model = self._model
        with suppress(one_user.NotPlain):
            return one_user.recommendations(
                model, users, n, exclude_rated, candidates, exclude, history
            )
        users, found, events = _users(model, users, history)
        allowed, banned = _filters(model, users, candidates, exclude)
        lists = self._ranker(model).recommend(
            found, n, allowed, banned, exclude_rated=exclude_rated, history=events
        )
        columns = {"user": users.take(lists.queries), "item": model.items.ids.take(lists.items)}
        columns |= {"score": lists.scores, "rank": lists.ranks}
        columns["known_user"] = found[lists.queries] >= 0
        if events or is_marked(model):
            columns["basis"] = basis_of(model, found, lists.queries, lists.items, events)
        return pa.table(columns)

    def similar_items(
        self, items: Any, n: int = 10, *, candidates: Any = None, exclude: Any = None
    ) -> pa.Table:
        """Return up to n other items for each given item, by the cosine of their factors.

        The table's columns are item, similar_item, score and rank. An unknown item is an error. The
        filters are those of `recommend`, with the given items in the place of the users.
        """
        check_length(n)
        model = self._model
        with suppress(one_user.NotPlain):
            return one_user.neighbours(model, items, n, candidates, exclude)
        items = as_id_list(items, "item")
        found = _known(model, "item", items)
        lists = self._ranker(model).similar(found, n, *_filters(model, items, candidates, exclude))
        columns = {"item": items.take(lists.queries)}
        columns["similar_item"] = model.items.ids.take(lists.items)
        columns |= {"score": lists.scores, "rank": lists.ranks}
        if is_marked(model):
            columns["basis"] = basis_of_items(model, found[lists.queries], lists.items)
        return pa.table(columns)

    def explain(self, user: Any, item: Any, n: int = 10, *, history: Any = None) -> pa.Table:
        """Return up to n of the user's own items that add most to this item's score.

        The table's columns are `because`, the item, and `share`, its part of all that the user's
        events add. Popularity is no one's event, and so has no share.
        """
        check_length(n)
        model = self._model
        users, items = as_id_list(user, "user"), as_id_list(item, "item")
        if (len(users), len(items)) != (1, 1):
            raise UserError("explain takes one user and one item.")
        events = None
        if history is not None:
            events = as_history(model, read_history(model, history), users)
        is_visitor = events is not None and len(events.items) > 0
        (found,) = find(users, model.users.ids) if is_visitor else _known(model, "user", users)
        (target,) = _known(model, "item", items)
        causes, shares = tastes.reasons(model, found, target, events, all_liked=model.of_events)
        return pa.table({"because": model.items.ids.take(causes[:n]), "share": shares[:n]})

    def user_vectors(self, users: Any = None, *, history: Any = None) -> pa.Table:
        """Return a table of user and vector, for searching an index of `item_vectors`."""
        model = self._model
        return export.user_vectors(model, *_users(model, users, history))

    def item_vectors(self) -> pa.Table:
        """Return a table of item and vector. Its inner product with a user's is their score."""
        return export.item_vectors(self._model)

    @property
    def _model(self) -> Factors:
        """Return the fitted factors, or raise `NotFittedError`."""
        if self._factors is None:
            raise NotFittedError("This model is not fitted yet. Call fit, or use load.")
        return self._factors

    def _ranker(self, model: Factors) -> Ranker:
        return Ranker(model, usable_cores(self.threads), self.backend)


def pair_positions(model: Factors, users: pa.Array, items: pa.Array) -> tuple[Any, Any]:
    """Return the users' and the items' positions in the model, with -1 for unknown ids."""
    return positions(users, model.users.ids, "users"), positions(items, model.items.ids, "items")


def _users(
    model: Factors, given: Any, history: Any
) -> tuple[pa.Array, Positions, Timelines | None]:
    """Return the ids of the users asked about, their positions in the model, and their history.

    If none is given they are the model's users, followed by any others in the history.
    """
    known = model.users.ids
    events: Ratings | None = None if history is None else read_history(model, history)
    if given is not None:
        users = as_id_list(given, "user")
        found = find(users, known)
    else:
        visitors = known[:0] if events is None else events.user_ids
        users = appended(known, visitors.filter(find(visitors, known) < 0))
        found = np.pad(np.arange(len(known)), (0, len(users) - len(known)), constant_values=-1)
    timelines = None if events is None else as_history(model, events, users)
    if len(users) and (found < 0).all() and not (timelines and len(timelines.items)):
        warn_of_unknown(users[0].as_py(), known, "users")
    return users, found, timelines


def _filters(
    model: Factors, owners: pa.Array, candidates: Any, exclude: Any
) -> tuple[Filter | None, Filter | None]:
    """Return the allowed and the banned items of the lists that are made for `owners`."""
    allowed, banned = (
        None if given is None else as_filter(given, owners, model.items.ids, what)
        for given, what in ((candidates, "candidates"), (exclude, "exclusions"))
    )
    return allowed, banned


def _known(model: Factors, side: str, ids: pa.Array) -> Positions:
    """Return the positions of users or of items, and raise if one is unknown."""
    own = model.side(side).ids
    found = find(ids, own)
    if len(unknown := ids.filter(found < 0)):
        raise UserError(
            f"The {side} {unknown[0].as_py()!r} is unknown to the model, "
            f"whose {side}s look like {own[0].as_py()!r}."
        )
    return found
