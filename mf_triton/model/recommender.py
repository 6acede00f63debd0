"""What a trained model answers: scores, lists, neighbours and reasons."""

from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import UserError, check_choice, warn
from ..machine import usable_cores
from . import export, one_user
from .base import Model
from .basis import basis_of, basis_of_items, is_marked
from .events import Events
from .ids import appended, as_ids, find, paired, pairs_of_lists, positions, warn_of_unknown
from .lists import ItemSets, Positions, check_length
from .ranker import Filter, Ranker
from .timelines import Timelines

# A filter as it was read: item ids for all users, or parallel user and item ids.
Listed: TypeAlias = pa.Array | tuple[pa.Array, pa.Array]
EXPLAINED = 10  # events, by default


class NotFittedError(UserError, AttributeError):
    """Raised when a model is used before it is fitted.

    It is also an AttributeError, as in scikit-learn, so that `hasattr` is false before `fit`.
    """


class Recommender:
    """The methods of the estimator that only read its model.

    Where a table may have results that do not rest on training, it has one more column, `basis`.
    That is so if the model has features, or if a `history` is given.

    This class alone is what a logged model serves. It takes plain ids, in lists and columns. The
    estimator overrides the `_read` methods, and so also takes files and tables.
    """

    _fitted: Model | None = None

    def predict(self, users: Any, items: Any = None) -> NDArray[np.float32]:
        """Return a score for each pair, given as two columns or as one source of pairs.

        If one id of a pair is unknown, the score is the mean plus the other id's bias.
        """
        model = self._model
        return model.predict(*pair_positions(model, *self._read_pairs(users, items)))

    def predict_table(self, users: Any, items: Any = None) -> pa.Table:
        """Return `predict`'s scores in a table of user, item, score, known_user and known_item."""
        model, (users, items) = self._model, self._read_pairs(users, items)
        u, i = pair_positions(model, users, items)
        columns = {"user": users, "item": items, "score": model.predict(u, i)}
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
        users, found, events = self._users(model, users, history)
        allowed, banned = self._filters(model, users, candidates, exclude)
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
        items = self._read_ids(items, "items")
        found = _known(model, "item", items)
        lists = self._ranker(model).similar(
            found, n, *self._filters(model, items, candidates, exclude)
        )
        columns = {"item": items.take(lists.queries)}
        columns["similar_item"] = model.items.ids.take(lists.items)
        columns |= {"score": lists.scores, "rank": lists.ranks}
        if is_marked(model):
            columns["basis"] = basis_of_items(model, found[lists.queries], lists.items)
        return pa.table(columns)

    def explain(
        self, user: Any, item: Any, n: int | None = None, *, history: Any = None, by: str = "event"
    ) -> pa.Table:
        """Return what a user's score of an item comes from, by "event" or by "term".

        By event, the table has up to n (by default 10) of the user's own items that add most. Its
        columns are `because`, the item, and `share`, its part of all that the user's events add.

        By term it has every `term` of the score, popularity too, and its `part`. The parts add up
        to the score, and the user may be unknown.
        """
        check_choice("by", by, ("event", "term"))
        if by == "term" and n is not None:
            raise UserError("By term, every part of the score is given. Leave out n.")
        check_length(n := EXPLAINED if n is None else n)
        model = self._model
        users, items = self._read_ids(user, "users"), self._read_ids(item, "items")
        if (len(users), len(items)) != (1, 1):
            raise UserError("explain takes one user and one item.")
        events = (
            None if history is None else as_history(model, self._history(model, history), users)
        )
        if by == "term":
            asked = (
                find(users, model.users.ids)
                if events
                else positions(users, model.users.ids, "users")
            )
            terms = model.terms(asked, _known(model, "item", items), events)
            return pa.table(
                {"term": [*terms], "part": np.concatenate([*terms.values()], dtype=float)}
            )
        is_visitor = events is not None and len(events.items) > 0
        (found,) = find(users, model.users.ids) if is_visitor else _known(model, "user", users)
        (target,) = _known(model, "item", items)
        had, parts = model.item_parts(np.array([found]), target, events)
        causes, places = np.unique(had, return_inverse=True)
        added = np.bincount(places, parts)
        best = np.argsort(-added, kind="stable")[: np.count_nonzero(added > 0)]
        shares = (added[best] / added[best].sum()).astype(np.float32)
        return pa.table({"because": model.items.ids.take(causes[best[:n]]), "share": shares[:n]})

    def user_vectors(self, users: Any = None, *, history: Any = None) -> pa.Table:
        """Return a table of user and vector, for searching an index of `item_vectors`."""
        model = self._model
        return export.user_vectors(model, *self._users(model, users, history))

    def item_vectors(self) -> pa.Table:
        """Return a table of item and vector. Its inner product with a user's is their score."""
        return export.item_vectors(self._model)

    @property
    def _model(self) -> Model:
        """Return the fitted model, or raise `NotFittedError`."""
        if self._fitted is None:
            raise NotFittedError("This model is not fitted yet. Call fit, or use load.")
        return self._fitted

    def _ranker(self, model: Model) -> Ranker:
        return Ranker(model, usable_cores())

    def _read_ids(self, given: Any, what: str) -> pa.Array:
        return as_ids(given, what)

    def _read_pairs(self, users: Any, items: Any) -> tuple[pa.Array, pa.Array]:
        return paired(users, items)

    def _read_filter(self, model: Model, given: Any) -> Listed:
        return as_ids(given, "items")

    def _read_history(self, model: Model, given: Any) -> Events:
        return Events.of_ids(*pairs_of_lists(given))

    def _history(self, model: Model, given: Any) -> Events:
        model.check_history()
        return self._read_history(model, given)

    def _users(
        self, model: Model, given: Any, history: Any
    ) -> tuple[pa.Array, Positions, Timelines | None]:
        """Return the ids of the users asked about, their positions in the model, and their history.

        If none is given they are the model's users, followed by any others in the history.
        """
        known = model.users.ids
        events = None if history is None else self._history(model, history)
        if given is not None:
            users = self._read_ids(given, "users")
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
        self, model: Model, owners: pa.Array, candidates: Any, exclude: Any
    ) -> tuple[Filter | None, Filter | None]:
        """Return the allowed and the banned items of the lists that are made for `owners`."""
        allowed, banned = (
            None
            if given is None
            else _as_filter(self._read_filter(model, given), owners, model.items.ids, what)
            for given, what in ((candidates, "candidates"), (exclude, "exclusions"))
        )
        return allowed, banned


def pair_positions(model: Model, users: pa.Array, items: pa.Array) -> tuple[Any, Any]:
    """Return the users' and the items' positions in the model, with -1 for unknown ids."""
    return positions(users, model.users.ids, "users"), positions(items, model.items.ids, "items")


def _known(model: Model, side: str, ids: pa.Array) -> Positions:
    """Return the positions of users or of items, and raise if one is unknown."""
    own = model.side(side).ids
    found = find(ids, own)
    if len(unknown := ids.filter(found < 0)):
        raise UserError(
            f"The {side} {unknown[0].as_py()!r} is unknown to the model, "
            f"whose {side}s look like {own[0].as_py()!r}."
        )
    return found


def _as_filter(given: Listed, users: pa.Array, items: pa.Array, what: str) -> Filter:
    """Convert a `candidates` or `exclude` argument to positions among the model's `items`.

    A list of items gives one ascending array. Pairs give a set
    for each of `users`. Unknown items are dropped. `what` names the argument in warnings.
    """
    named = given[1] if isinstance(given, tuple) else given
    found = positions(named, items, what)
    if not isinstance(given, tuple):
        return np.unique(found[found >= 0])
    if len(given[0]) and len(users) and (find(given[0], users) < 0).all():
        warn(f"The {what} are all for other users, such as {given[0][0].as_py()!r}.")
    firsts = find(users, users)  # A user may be asked about twice.
    keys = find(given[0], users).astype(np.int64)
    keys = np.unique((keys * len(items) + found)[(keys >= 0) & (found >= 0)])
    starts, ends = (np.searchsorted(keys // len(items), firsts, side) for side in ("left", "right"))
    return ItemSets(keys % len(items), starts, ends)


def as_history(model: Model, events: Events, users: pa.Array) -> Timelines:
    """Return a timeline of the events for each of these user ids, and warn if none is of use."""
    if len(events) and len(users) and (find(users, events.user_ids) < 0).all():
        warn(f"The history is all of other users, such as {events.user_ids[0].as_py()!r}.")
    positions(events.item_ids, model.items.ids, "items of the history")
    return events.timelines_for(users, model.items.ids)
