"""Answering the requests of a logged MLflow model. `docs/serving.md` describes them.

The logged model carries a copy of this module under another name, so its imports are relative.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from ..errors import DataWarning, UserError
from ..model.file import load_model
from ..model.ids import LONGEST_ID, TEXT, as_ids, find, is_row
from ..model.lists import check_length
from ..model.recommender import Recommender, as_history

# A filter can be given for one row as a field, or for all rows as a parameter.
FILTERS = ("candidates", "exclude")
NOT_GIVEN = [""]  # No id is empty, so this tells a filter that is absent from one that is empty.
# The fields that each kind of row needs, and those that it may have as well.
PAIR, NEIGHBOURS, LIST = ("user", "item"), ("similar_to",), ("user",)
OPTIONS = {
    PAIR: ("explain",),
    NEIGHBOURS: FILTERS,
    LIST: (*FILTERS, "history", "exclude_rated", "explain"),
}
FIELDS = (*PAIR, *NEIGHBOURS, *OPTIONS[LIST])
# The largest request. Its entries are the results that it asks for, and the ids in its lists.
LIMITS = {"most_rows": 10_000, "most_entries": 200_000}

MOST_TERMS = 10  # An explained result counts as this many entries.

Row = dict[str, Any]


class Refusal(MlflowException, ValueError):
    """A mistake in a request, which MLflow's server answers with status 400 and this message."""

    def __init__(self, message: str) -> None:
        super().__init__(message, INVALID_PARAMETER_VALUE)


class _Loaded(Recommender):
    """A model from its file, without the estimator's means of training."""

    def __init__(self, path: str) -> None:
        self._fitted = load_model(path)[0]

    def by_term(self, answer: pa.Table, history: Any) -> pa.Table:
        """Return one user's results with a row for each term of each, and its part of the score."""
        model, users = self._model, as_ids(answer["user"][:1], "users")
        items = find(as_ids(answer["item"], "items"), model.items.ids)
        if len(items) and items.min() >= 0:
            events = history and as_history(model, self._history(model, history), users)
            terms = model.terms(find(users, model.users.ids), items, events)
        else:
            terms = {"fallback": answer["score"].to_numpy()}
        answer = answer.take(np.arange(len(items)).repeat(len(terms)))
        parts = np.column_stack([*terms.values()]).ravel().astype(float)
        answer = answer.append_column("term", pa.array([*terms] * len(items), TEXT))
        return answer.append_column("part", pa.array(parts))


class Served:
    """The pyfunc model, which scores pairs, makes users' lists and finds similar items."""

    def __init__(self, path: str, limits: Mapping[str, int] | None = None) -> None:
        self._model, self._limits = _Loaded(path), limits or {}
        # Earlier releases logged models whose filters are empty when they are not given.
        specs = Model.load(path).signature.params if Path(path, "MLmodel").exists() else ()
        self._not_given = dict.fromkeys(FILTERS, NOT_GIVEN) | {x.name: x.default for x in specs}

    def predict(self, request: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the answers to a request's rows, in their order.

        `request` is a DataFrame or what converts to one, with columns from `FIELDS`. `params` may
        give the lists' length `n`, and filters and `exclude_rated` for every row.
        """
        params = params or {}
        n, shared = params.get("n", 10), {"exclude_rated": params.get("exclude_rated")}
        for name in FILTERS:
            if name in params and list(params[name]) != self._not_given[name]:
                shared[name] = list(params[name])
        try:
            check_length(n)
            batches = self._batches(request, n, shared)
            return _as_frame([self._answer(rows, n, shared) for rows in batches])
        except UserError as error:
            raise Refusal(str(error)) from None

    def _batches(self, request: Any, n: int, shared: Row) -> list[list[Row]]:
        """Return a request's rows in the groups that one call answers, or raise if it is too big.

        Rows go together if they are all of one kind, and none has options of its own.
        """
        table = _as_table(request)
        self._check_size("most_rows", len(table), "rows")
        if not len(table):
            raise UserError("The request has no rows.")
        rows = _rows_of(table)
        kinds = [_kind_of(row) for row in rows]
        is_plain = len(set(kinds)) == 1 and all(len(row) == len(kinds[0]) for row in rows)
        batches = [rows] if is_plain else [[row] for row in rows]
        sizes = (MOST_TERMS if _is_explained(row) else 1 for row in rows)
        results = sum(x * (1 if kind == PAIR else n) for x, kind in zip(sizes, kinds, strict=True))
        named = sum(map(_count_ids, rows)) + len(batches) * _count_ids(shared)
        self._check_size("most_entries", results + named, "results and listed ids")
        for row in (*rows, shared):
            _check_ids(row)
        return batches

    def _check_size(self, limit: str, size: int, what: str) -> None:
        if size > (most := self._limits.get(limit, size)):
            raise UserError(
                f"The request has {size:,} {what}, and may have {most:,}. Send it in parts."
            )

    def _answer(self, rows: list[Row], n: int, shared: Row) -> pa.Table:
        """Return the answer to rows of one kind, which have the same options."""
        kind = _kind_of(rows[0])
        ids = [[row[name] for row in rows] for name in kind]
        options = _options(rows[0], shared)
        if kind == NEIGHBOURS:
            return self._model.similar_items(ids[0], n, **options)
        if kind == PAIR:
            answer = self._model.predict_table(*ids)
        else:
            options["exclude_rated"] = rows[0].get("exclude_rated", shared["exclude_rated"])
            if "history" in rows[0]:
                (user,) = as_ids(ids[0], "users").to_pylist()
                options["history"] = {user: rows[0]["history"]}
            answer = self._model.recommend(ids[0], n, **options)
        if _is_explained(rows[0]):
            return self._model.by_term(answer, options.get("history"))
        return answer


def _is_explained(row: Row) -> bool:
    if is_row(asked := row.get("explain", False)) or asked not in (True, False):
        raise UserError(f"explain must be true or false, not {asked!r:.60}.")
    return bool(asked)


def _as_table(request: Any) -> pd.DataFrame:
    if isinstance(request, list | np.ndarray):  # rows
        request = [_plain(row) for row in request]
    elif isinstance(request, dict):  # one row, or columns
        request = _plain(request)
        is_columns = is_row(request.get("user", request.get("similar_to")))
        request = request if is_columns else [request]
    return request if isinstance(request, pd.DataFrame) else pd.DataFrame(request)


def _plain(row: Any) -> Row:
    """Return a row with Python's values, where MLflow has made arrays of them."""
    if not isinstance(row, dict):
        raise UserError("Each row must be an object, such as {'user': 'ann'}.")
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in row.items()}


def _check_ids(row: Row) -> None:
    for name, value in row.items():
        for id in value if is_row(value) else [value]:
            if isinstance(id, str) and len(id.encode(errors="replace")) > LONGEST_ID:
                raise UserError(f"An id in {name} is past the limit of {LONGEST_ID:,} bytes.")


def _rows_of(table: pd.DataFrame) -> list[Row]:
    """Return each row's fields that are not null, and raise if a field is unknown."""
    names = table.columns.tolist()
    if others := [name for name in names if name not in FIELDS]:
        raise UserError(
            f"A row has the field {others[0]!r}, and may have only {', '.join(FIELDS)}."
        )
    return [
        {name: x for name, x in zip(names, values, strict=True) if is_row(x) or pd.notna(x)}
        for values in table.to_numpy(object).tolist()
    ]


def _kind_of(row: Row) -> tuple[str, ...]:
    """Return the fields that say what a row asks for, and raise if the others do not fit."""
    kind = NEIGHBOURS if "similar_to" in row else PAIR if "item" in row else LIST
    if kind[0] not in row:
        raise UserError(
            "Every row needs a user, or else an item in similar_to. For a visitor, any id that "
            "the model does not know will do."
        )
    if others := [name for name in row if name not in kind and name not in OPTIONS[kind]]:
        raise UserError(f"A row with {kind[-1]} takes no {others[0]}.")
    return kind


def _count_ids(row: Row) -> int:
    return sum(len(value) for value in row.values() if is_row(value))


def _options(row: Row, shared: Row) -> Row:
    """Return a row's filters joined with everyone's: exclusions add up, and candidates narrow."""
    own = {name: _texts(row[name], name) for name in FILTERS if name in row}
    filters = {name: shared[name] for name in FILTERS if name in shared} | own
    if "exclude" in own:
        filters["exclude"] = own["exclude"] + shared.get("exclude", [])
    if "candidates" in own.keys() & shared.keys():
        filters["candidates"] = list(set(own["candidates"]) & set(shared["candidates"]))
    return filters


def _texts(ids: Any, what: str) -> list[str]:
    return as_ids(ids, what).cast(TEXT).to_pylist()


def _as_frame(answers: list[pa.Table]) -> pd.DataFrame:
    """Return the answers one below another, with None in the columns that an answer lacks."""
    if len(answers) == 1:
        return answers[0].to_pandas()
    found = pd.DataFrame([row for answer in answers for row in answer.to_pylist()], dtype=object)
    return found.where(found.notna(), None)


def _load_pyfunc(path: str, model_config: Mapping[str, int] | None = None) -> Served:
    """Load the logged model at `path`. MLflow calls this function by name, in the model's copy.

    A server gives no warnings about unknown ids. They would fill its log and its memory with
    visitors' ids, and the answers say which are known. A program that also uses the library still
    gets its warnings, since the model's copy of the code has its own class of them.
    """
    warnings.filterwarnings("ignore", category=DataWarning)
    return Served(path, model_config)
