"""The original ids of users and items, which are either text or integers.

The integer 7 and the text `7` are the same id.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized, ValuesView
from itertools import chain
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import UserError, warn

TEXT = pa.large_string()
LONGEST_ID = 1024  # bytes
# What programs write for a missing value, in lower case.
MISSING = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "-", "?"], TEXT
)
FEW_IDS = 4  # For up to this many ids, a scan for each is quicker than building a hash table.
HASHED_AT_ONCE = 2**16
# By a float's width, the number of bits of an integer that it holds exactly.
EXACT_FLOAT_BITS = {16: 11, 32: 24, 64: 53}


def as_column(values: Any, what: str) -> pa.Array:
    """Convert any sequence, array, series or tensor to one Arrow array.

    A single value becomes an array of length one. `what` names the values in error messages.
    """
    if isinstance(values, Mapping):
        raise UserError(f"The {what} must be a list or a column, and not a mapping.")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    elif isinstance(values, Set | range | Iterator | ValuesView):
        values = list(values)
    elif hasattr(values, "to_arrow"):
        values = values.to_arrow()
    elif hasattr(values, "detach"):
        values = np.atleast_1d(values.detach().cpu().numpy())
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if getattr(values, "ndim", 1) != 1:
            raise UserError(f"The {what} must have one dimension, but the shape is {values.shape}.")
        try:
            values = pa.array(values)
        except (pa.ArrowException, OverflowError):  # mixed kinds, or integers past 64 bits
            values = pa.array([_as_text(x, what) for x in values], TEXT)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _as_text(value: Any, what: str) -> str | None:
    """Return one value from a column of mixed types as text, or None if it is missing.

    A whole float loses its ".0", so that it matches the same id given as an integer. A value that
    is not text, a number or a UUID counts as missing.
    """
    if isinstance(value, Sized) and not isinstance(value, str | bytes):
        raise UserError(f"The {what} must be single values, but one is {value!r:.60}.")
    if isinstance(value, float | np.floating) and value.is_integer() and abs(int(value)) < 2**53:
        return str(int(value))
    return str(value) if isinstance(value, str | Real | UUID) and value == value else None


def as_ids(values: Any, what: str) -> pa.Array:
    """Convert values to an array of int64 or text ids. Missing values stay null."""
    # Arrow would take longer to infer the type than the model takes to make one user's list.
    if type(values) is str:
        return pa.array([values], TEXT)
    column = as_column(values, what)
    if (kind := column.type) in (TEXT, pa.int64()):
        return column
    if kind in (pa.uuid(), pa.binary(16)):  # Parquet's UUIDs; callers look them up as text.
        encoded = getattr(column, "storage", column).dictionary_encode()
        texts = [str(UUID(bytes=value)) for value in encoded.dictionary.to_pylist()]
        return pa.array(texts, TEXT).take(encoded.indices)
    if pa.types.is_floating(kind):
        # A data frame turns integers into floats as soon as one is missing.
        numbers = column.to_numpy(zero_copy_only=False)
        exact = (numbers == np.floor(numbers)) & (
            abs(numbers) < 2.0 ** EXACT_FLOAT_BITS[kind.bit_width]
        )
        if len(wrong := numbers[~exact & ~np.isnan(numbers)]):
            raise UserError(
                f"The {what} are floating-point numbers such as {wrong[0]}, which cannot name an "
                "id exactly. Store ids as integers or text."
            )
        return pa.array(numbers, from_pandas=True).cast(pa.int64())
    if pa.types.is_integer(kind) and (pc.max(column).as_py() or 0) < 2**63:
        return column.cast(pa.int64())
    try:
        return column.cast(TEXT)
    except pa.ArrowException as error:
        raise UserError(f"The {what} are {kind}; ids must be integers or UTF-8 text.") from error


def alike(*columns: pa.Array) -> list[pa.Array]:
    """Cast columns of ids to one type, which is text unless all are integers."""
    same = len({column.type for column in columns}) == 1
    return [column if same else column.cast(TEXT) for column in columns]


def typed_like(ids: pa.Array, known: pa.Array) -> pa.Array:
    """Cast text ids to integers if `known` holds integers and all are plainly written integers.

    Otherwise return them unchanged.
    """
    if ids.type != TEXT or known.type == TEXT:
        return ids
    is_plain = pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,17})$")
    return ids.cast(known.type) if pc.all(is_plain, min_count=0).as_py() else ids


def appended(known: pa.Array, more: pa.Array) -> pa.Array:
    """Return the `known` ids followed by `more`, as integers if they all are integers."""
    return pa.concat_arrays(alike(known, typed_like(more, known)))


def is_missing(values: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the values that are null, or a placeholder for "missing" such as NA."""
    if values.type != TEXT:
        return values.is_null().to_numpy(zero_copy_only=False)
    return pc.is_in(pc.ascii_lower(values.fill_null("")), MISSING).to_numpy(zero_copy_only=False)


def lengths(text: pa.Array) -> NDArray[np.int64]:
    """Return each string's length in bytes, or 0 for a null."""
    sizes = pc.binary_length(text)
    return (sizes.fill_null(0) if sizes.null_count else sizes).to_numpy()


def find(ids: pa.Array, among: pa.Array) -> NDArray[np.int32]:
    """Return each id's position in `among`, or -1 if it is not there."""
    ids, among = alike(ids, among)
    if len(ids) <= FEW_IDS:
        return np.array([pc.index(among, id).as_py() for id in ids], np.int32)
    return pc.index_in(ids, among).fill_null(-1).to_numpy()


class IdIndex:
    """A sorted table of hashes that finds one id without a scan, and takes 12 bytes an id.

    It is valid only in the process that built it, since Python's hashes differ between processes.
    """

    def __init__(self, ids: pa.Array) -> None:
        parts = (ids[at : at + HASHED_AT_ONCE] for at in range(0, len(ids), HASHED_AT_ONCE))
        texts = chain.from_iterable(part.cast(TEXT).to_pylist() for part in parts)
        hashes = np.fromiter(map(hash, texts), np.int64, len(ids))
        self._ids, self._order = ids, hashes.argsort().astype(np.int32)
        self._hashes = hashes[self._order]

    def position(self, id: str | int) -> int | None:
        """Return the id's position, or None if it is unknown or hidden by a hash collision."""
        at = self._order.item(self._hashes.searchsorted(hash(str(id)), "right") - 1)
        return at if str(self._ids[at].as_py()) == str(id) else None


def encode(ids: pa.Array) -> tuple[NDArray[np.int32], pa.Array]:
    """Return each id's code from 0, and the distinct ids in order of first appearance."""
    encoded = ids.dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary


def pack_ids(name: str, ids: pa.Array) -> dict[str, NDArray[Any]]:
    """Return ids as NumPy arrays for a file: integers as they are, text as bytes and offsets."""
    if ids.type != TEXT:
        return {name: ids.to_numpy()}
    ends = np.frombuffer(ids.buffers()[1], np.int64)[ids.offset :][: len(ids) + 1]
    text = np.frombuffer(ids.buffers()[2], np.uint8)[ends[0] : ends[-1]]
    return {f"{name}.utf8": text, f"{name}.offsets": ends - ends[0]}


def unpack_ids(name: str, arrays: dict[str, NDArray[Any]]) -> pa.Array:
    """Rebuild the ids that `pack_ids` stored under `name`, and validate any text."""
    if name in arrays:
        return pa.array(arrays[name])
    buffers = [pa.py_buffer(arrays[f"{name}.{part}"]) for part in ("offsets", "utf8")]
    ids = pa.Array.from_buffers(TEXT, len(arrays[f"{name}.offsets"]) - 1, [None, *buffers])
    ids.validate(full=True)
    return ids


def is_row(value: Any) -> bool:
    """Return whether the value is a collection, such as a tuple, and not a single id."""
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def positions(ids: pa.Array, among: pa.Array, what: str) -> np.ndarray:
    """Return an integer array of each id's position in `among`, or -1 if it is not there.

    If every id is unknown, this warns, and calls the ids `what`.
    """
    found = find(ids, among)
    if len(found) and (found < 0).all():
        warn_of_unknown(ids[0].as_py(), among, what)
    return found


def warn_of_unknown(example: object, among: pa.Array, what: str) -> None:
    """Warn that none of the ids called `what` is `among` the model's."""
    warn(
        f"All the {what} asked about are unknown to the model, such as {example!r}. "
        f"Its own look like {among[0].as_py()!r}."
    )


def paired(users: Any, items: Any) -> tuple[pa.Array, pa.Array]:
    """Return two columns as parallel ids. A single id is paired with every id in the other."""
    users, items = as_ids(users, "users"), as_ids(items, "items")
    if len(users) == 1 or len(items) == 1:
        size = len(users) * len(items)
        users, items = (
            ids.take(np.zeros(size, int)) if len(ids) == 1 else ids for ids in (users, items)
        )
    if len(users) != len(items):
        raise UserError(
            f"There are {len(users):,} users but {len(items):,} items; they must pair up."
        )
    return users, items


def pairs_of_lists(
    given: Any, read: Callable[[Any, str], pa.Array] = as_ids
) -> tuple[pa.Array, pa.Array]:
    """Return the user and item ids of each entry, in order, of a mapping to lists."""
    keys, lists = [], [pa.array([], TEXT)]
    for user, own in given.items():
        keys.append(user)
        lists.append(read(own, "items").cast(TEXT))
    owners = np.repeat(np.arange(len(keys)), np.array([len(x) for x in lists[1:]], int))
    return as_ids(keys, "users").take(owners), pa.concat_arrays(lists)
