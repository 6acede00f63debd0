"""Converting a table of user or item attributes to sparse `Features`.

Each column of the feature matrix is a *term*: either one category of a table's column, or one
*knot* of a numeric column. Knots are the points between which a number is interpolated. A numeric
column's *spelling* is the way its numbers or dates are written.
"""

import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.features import Features
from mf_triton.data.readers.columns import names_ids
from mf_triton.data.readers.numbers import as_numbers, as_times
from mf_triton.data.readers.whole import read_table
from mf_triton.errors import UserError, warn
from mf_triton.model.ids import TEXT, as_ids, encode, find, is_missing, lengths, typed_like
from mf_triton.model.sides import Vocabulary

if TYPE_CHECKING:  # A saved model is used without Numba.
    from mf_triton.data.dataset import Dataset

# The most terms in the regression, and the most for one id. The commonest terms are kept.
MOST_COLUMNS, MOST_OF_A_ROW = 512, 64
KNOTS = 8  # A number's weight is divided between the two nearest of this many quantiles.
# A column is numeric if over this fraction of its values are numbers. The rest count as missing.
NUMERIC_SHARE = 0.9
SAMPLED = 1000  # values that are examined to decide whether a column is numeric
# "plain" is a number or an ISO date, "point" and "comma" are decimal marks, and the rest are dates.
SPELLINGS = ["plain", "point", "comma"]
SPELLINGS += ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"]
AROUND_NUMBERS = r"[\p{Sc}\p{Zs}%]"  # currency signs, spaces and per cent
UNNAMED = re.compile(r"Unnamed: \d+|index|level_0|__index_level_\d+__")  # pandas' row labels


class Description(NamedTuple):
    """A table of features whose column of ids has been identified and separated from the rest."""

    ids: pa.Array  # distinct
    owners: np.ndarray  # (rows,) int32: the position in `ids` of each row's id
    columns: dict[str, pa.Array]
    where: str  # names the column of ids and its source, for messages


class _Entries(NamedTuple):
    """One column of a table as a sparse matrix, which has a column for each of its terms.

    `rows`, `terms` and `values` are (entries,) arrays of row indices, column indices and weights.
    """

    rows: np.ndarray
    terms: np.ndarray
    values: np.ndarray
    labels: pa.Array  # each term's name: a category, or a knot's index as text


def describe(dataset: "Dataset", sources: dict[str, Any], encoding: str) -> None:
    """Read the features of each side that has a source, and store them in `dataset.features`."""
    for side, source in sources.items():
        if source is not None:
            dataset.features[side] = read_features(source, side, dataset.ids[side], encoding)


def read_features(source: Any, side: str, known: pa.Array, encoding: str = "utf-8") -> Features:
    """Read one side's features from a file or a table that has a column of ids.

    `side` is "user" or "item", and `known` holds that side's ids that have ratings.
    """
    return learn_features(read_description(source, side, known, encoding), side, known)


def read_description(source: Any, side: str, known: pa.Array, encoding: str) -> Description:
    """Read a table of features and find its column of ids.

    Rows without an id are dropped, and so are columns that hold pandas' row labels.
    """
    where = str(source) if isinstance(source, str | Path) else f"{side}_features"

    def is_id(text: str) -> bool:
        return bool(find(pa.array([text], TEXT), known)[0] >= 0)

    columns = read_table(source, where, encoding, is_id)
    if len(columns) < 2:
        raise UserError(f"{where} must have ids and features, in two columns or more.")
    key = _column_of_ids(columns, side, known, where)
    written = _as_written_ids(columns.pop(key), side)
    named = lengths(written.cast(TEXT)) > 0
    owners, ids = encode(written.filter(named))
    kept = {name: x.filter(named) for name, x in columns.items() if not UNNAMED.fullmatch(name)}
    if not kept:
        raise UserError(f"{where} must have ids and features, in two columns or more.")
    return Description(typed_like(ids, known), owners, kept, f"the column {key} of {where}")


def learn_features(table: Description, side: str, known: pa.Array) -> Features:
    """Build a vocabulary from a table, and return the table's features in that vocabulary.

    The terms are the `MOST_COLUMNS` categories and knots that are commonest among the `known` ids.
    A term must belong to at least two of those ids.
    """
    if not (is_known := find(table.ids, known) >= 0).any():
        raise UserError(f"No {side} in {table.where} has a rating. Is it the ids?")
    vocabulary = Vocabulary([], {}, {})
    for name, column in table.columns.items():
        if spelling := _spelling_of(column, name):
            vocabulary.spellings[name] = spelling
            vocabulary.knots[name] = _knots_of(column, name, spelling)
    parts = [_entries(column, name, vocabulary) for name, column in table.columns.items()]
    starts = np.cumsum([0, *(len(part.labels) for part in parts)])
    rows, terms, values = _joined(
        table, parts, [x.terms + at for x, at in zip(parts, starts, strict=False)]
    )
    counts = np.bincount(terms[is_known[rows]], minlength=starts[-1])
    commonest = np.argsort(-counts, kind="stable")
    kept = commonest[: min(MOST_COLUMNS, np.count_nonzero(counts > 1))]
    if not len(kept):
        warn(f"No feature beside {table.where} is shared by two {side}s with ratings.")
    names, origins = list(table.columns), np.searchsorted(starts, kept, "right") - 1
    for at, n in zip(kept, origins, strict=True):
        vocabulary.terms.append((names[n], parts[n].labels[at - starts[n]].as_py()))
    return _padded(table.ids, vocabulary, rows, np.argsort(commonest)[terms], values)


def apply_vocabulary(table: Description, vocabulary: Vocabulary) -> Features:
    """Return a table's features in a vocabulary that was learnt from an earlier table.

    Categories that the vocabulary lacks are ignored.
    """
    parts, terms = [], []
    for name in dict.fromkeys(name for name, _ in vocabulary.terms):
        if name not in table.columns:
            raise UserError(
                f"The model was fitted with the feature {name}, which is not beside {table.where}. "
                f"Its columns are {', '.join(table.columns)}."
            )
        if name in vocabulary.spellings:
            _readable_numbers(table.columns[name], name, vocabulary.spellings[name])
        parts.append(_entries(table.columns[name], name, vocabulary))
        own = [at for at, term in enumerate(vocabulary.terms) if term[0] == name]
        found = find(parts[-1].labels, pa.array([vocabulary.terms[at][1] for at in own], TEXT))
        terms.append(np.append(own, len(vocabulary.terms))[found][parts[-1].terms])
    return _padded(table.ids, vocabulary, *_joined(table, parts, terms))


def _as_written_ids(column: pa.Array, side: str) -> pa.Array:
    """Convert a column to ids, and trim the white space around text ids."""
    ids = as_ids(column, f"{side} ids")
    return pc.utf8_trim_whitespace(ids) if ids.type == TEXT else ids


def _column_of_ids(columns: dict[str, pa.Array], side: str, known: pa.Array, where: str) -> str:
    """Return the name of the column that holds this side's ids.

    The expected column is one with a usual name for ids, or else the first. If it matches the
    `known` ids badly, another column that holds over half of them may be chosen instead.
    """
    named = [name for name in columns if names_ids(name, side)]
    named.sort(key=lambda name: not names_ids(name, side, plain_id=False))
    # pandas' row numbers match small integer ids by chance, so they come last.
    rest = sorted(columns, key=lambda name: bool(UNNAMED.fullmatch(name)))
    expected = named or rest[:1]
    distinct, matches = {}, {}
    for name in dict.fromkeys([*expected, *rest]):
        try:
            distinct[name] = _as_written_ids(columns[name], side).unique()
        except UserError:
            continue
        size = len(distinct[name])
        matches[name] = np.count_nonzero(find(distinct[name], known) >= 0)
        if name in expected:
            if 2 * matches[name] > min(size, len(known)):
                return name
        elif 2 * matches[name] > len(known) and not any(map(matches.get, named)):
            # Ages may cover small ids by chance, but they have fewer distinct values than ids.
            rivals = [x for x in expected if x in distinct and not UNNAMED.fullmatch(x)]
            if all(size >= len(distinct[x]) and _may_be_titles(x, distinct[x]) for x in rivals):
                return name
    if not named and matches.get(expected[0]):
        raise UserError(
            f"Only {matches[expected[0]]:,} of the rated {side}s are in the column {expected[0]} "
            f"of {where}, which may not be the ids. If it is, give it the header {side}."
        )
    return max(expected, key=lambda name: matches.get(name, 0))


def _may_be_titles(name: str, values: pa.Array) -> bool:
    """Return whether a column that matches few known ids may hold something other than ids.

    A column named "movie" may hold titles, for example. One that has a usual name for ids, and is
    numeric or ends in "id", is taken to hold ids that are merely new.
    """
    is_text = not np.isfinite(as_numbers(values)).all()
    return not names_ids(name) or (is_text and not name.lower().endswith("id"))


def _normalised(text: pa.Array) -> pa.Array:
    """Return text in Unicode NFKC form, so that an accented or wide letter has one spelling.

    Arrow's own normalisation is not used, since it leaves accents as separate characters.
    """
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array([x and unicodedata.normalize("NFKC", x) for x in text.to_pylist()], TEXT)


def _text_of(column: pa.Array, name: str) -> pa.Array:
    """Return a column as trimmed, normalised text, with null where a value is missing."""
    try:
        text = pc.utf8_trim_whitespace(_normalised(column.cast(TEXT)))
    except pa.ArrowException as error:
        raise UserError(f"{name} must be numbers, text or lists, not {column.type}.") from error
    return pc.if_else(is_missing(text), None, text)


def _numbers(text: pa.Array, spelling: str) -> np.ndarray:
    """Parse text in one of the `SPELLINGS` to a float64 array, with NaN where it is unreadable."""
    if spelling in ("point", "comma"):
        return as_numbers(pc.replace_substring_regex(text, AROUND_NUMBERS, ""), spelling)
    return as_times(text, None if spelling == "plain" else spelling)


def _spelling_of(column: pa.Array, name: str) -> str | None:
    """Return the spelling that parses the most of a column, or None if it is not numeric.

    Dates count as numeric. A tie goes to the spelling that is first in `SPELLINGS`.
    """
    if hasattr(column, "flatten") or re.search(r":token(_seq)?$", name):  # RecBole's categories
        return None
    text = _text_of(column, name).drop_null()
    sample = text.take(np.arange(0, len(text), len(text) // SAMPLED + 1))
    best, most = None, NUMERIC_SHARE * len(sample)
    for spelling in SPELLINGS if pc.any(pc.match_substring_regex(sample, r"\d")).as_py() else ():
        if (count := np.isfinite(_numbers(sample, spelling)).sum()) > most:
            best, most = spelling, count
        if most == len(sample):
            break
    return best


def _readable_numbers(column: pa.Array, name: str, spelling: str) -> np.ndarray:
    """Return the finite numbers in a column as a float64 array, and warn of unreadable values.

    Raise `UserError` if over half of the values that are present are unreadable.
    """
    text = _text_of(column, name).drop_null()
    numbers = _numbers(text, spelling)
    is_number = np.isfinite(numbers)
    if len(others := text.filter(~is_number)) > len(text) / 2:
        raise UserError(
            f"The feature {name} has values such as '{others[0]}'. Write them as the numbers or "
            "dates that the model was fitted with were written."
        )
    if len(others):
        what = f"{len(others):,} values such as '{others[0]}'"
        warn(f"The feature {name} is numeric, so {what} count as missing.")
    return numbers[is_number]


def _knots_of(column: pa.Array, name: str, spelling: str) -> list[float]:
    """Return a numeric column's distinct values, or `KNOTS` quantiles if it has more than that."""
    numbers = _readable_numbers(column, name, spelling)
    knots = np.unique(numbers)
    if len(knots) > KNOTS:
        knots = np.unique(np.quantile(numbers, np.linspace(0, 1, KNOTS)))
    return knots.tolist()


def _entries(column: pa.Array, name: str, vocabulary: Vocabulary) -> _Entries:
    """Encode one column of a table as sparse entries.

    A number's weight is divided between the knots on either side of it, so its effect is piecewise
    linear whatever its scale and outliers. Any other column holds categories, each with a weight of
    1. Text is split into categories at "|", or at spaces if the column's name ends in "_seq".
    """
    if (knots := vocabulary.knots.get(name)) is not None:
        numbers = _numbers(_text_of(column, name), vocabulary.spellings[name])
        rows = np.flatnonzero(np.isfinite(numbers))
        below, share = np.divmod(np.interp(numbers[rows], knots, np.arange(len(knots))), 1)
        terms, labels = np.append(below, below + 1).astype(int), np.arange(len(knots) + 1)
        values = np.append(1 - share, share)
        return _Entries(np.tile(rows, 2), terms, values, pa.array(labels).cast(TEXT))
    if not hasattr(column, "flatten"):
        column = pc.split_pattern(_text_of(column, name), " " if name.endswith("_seq") else "|")
    labels = pc.utf8_rtrim(pc.utf8_lower(_text_of(pc.list_flatten(column), name)), ".")
    rows = pc.list_parent_indices(column).to_numpy()[lengths(labels) > 0]
    terms, distinct = encode(labels.filter(lengths(labels) > 0))
    return _Entries(rows, terms, np.ones(len(rows)), distinct)


def _joined(
    table: Description, parts: list[_Entries], terms: list[Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Concatenate the columns' entries into (entries,) arrays of id positions, terms and values.

    `terms` has an array for each part, which gives its entries' terms in a common numbering. Zeros
    are dropped, and where an id has the same term twice, the first is kept.
    """
    nothing = np.zeros(0, np.int64)
    rows = table.owners[np.concatenate([nothing, *(part.rows for part in parts)])].astype(np.int64)
    columns = np.concatenate([nothing, *terms])
    values = np.concatenate([nothing, *(part.values for part in parts)])
    given = np.flatnonzero(values > 0)
    keys = rows[given] * (columns.max(initial=0) + 1) + columns[given]
    firsts = given[np.unique(keys, return_index=True)[1]]
    return rows[firsts], columns[firsts], values[firsts]


def _padded(
    ids: pa.Array, vocabulary: Vocabulary, rows: np.ndarray, terms: np.ndarray, values: np.ndarray
) -> Features:
    """Pack sparse entries into `Features`, whose rows are padded with zeros to one length.

    Entries whose term is past the end of the vocabulary are left out, and each id keeps only its
    `MOST_OF_A_ROW` commonest terms.
    """
    order = np.lexsort((terms, rows))
    order = order[terms[order] < len(vocabulary.terms)]
    rows, terms, values = rows[order], terms[order], values[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = places < MOST_OF_A_ROW
    shape = len(ids) + 1, min(MOST_OF_A_ROW, places.max(initial=-1) + 1)
    features = Features(ids, np.zeros(shape, np.int16), np.zeros(shape, np.float16), vocabulary)
    features.columns[rows[kept], places[kept]] = terms[kept]
    features.values[rows[kept], places[kept]] = values[kept]
    return features
