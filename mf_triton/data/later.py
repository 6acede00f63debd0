"""Reading later data as a model's training data was read.

A *definition* holds the options of that reading which decide what the rows mean. It names its
columns. Only if the training data had no header does it number them, and it then says `headerless`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mf_triton.data.parts import parts_of
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.columns import PAIR
from mf_triton.data.readers.dialect import detect, is_json, opening_lines
from mf_triton.data.readers.rating_dialect import names_pair
from mf_triton.data.sources import Source, existing
from mf_triton.errors import MissingColumnError, UnnamedColumnError, UserError
from mf_triton.settings import ReadSettings

Options = dict[str, Any]  # of `read_ratings`
Read = Callable[..., Ratings]  # reads one source, given options

NAMING = ("user_column", "item_column", "time_column", "time_format")
BOUNDING = ("min_rating", "max_rating", "bad_rows")


def fitted_to(data: Any, definition: Options, options: Options) -> Options:
    """Return the definition, less any numbers or layout that are not those of this data."""
    if not definition.get("headerless"):
        return definition
    numbers = {k: x for k, x in definition.items() if k.endswith("_column") and x.isdecimal()}
    shape = numbers or {k: definition[k] for k in ("layout", "delimiter") if k in definition}
    rest = {k: x for k, x in definition.items() if k not in (*shape, "headerless")}
    if "layout" in options or not isinstance(data, str | Path):
        return rest
    source = next((Source(x) for x in parts_of(existing(data)) if x.stat().st_size), None)
    if source is None or source.is_parquet():
        return rest
    head = opening_lines(source, options.get("encoding", ReadSettings.encoding))
    needed = max(map(int, numbers.values()), default=len(PAIR))
    (opening, *_), header = detect(head, partial(names_pair, ReadSettings()), needed)
    if numbers:
        is_alike = header is None and opening.width >= needed
    else:  # A file of sequences may have a header, such as "user,items".
        is_alike = header is None or len(opening.names(header)) == len(PAIR)
    return rest | shape if is_alike and not is_json(head) else rest


def pairs_as_defined(read: Read, definition: Options, options: Options) -> Ratings:
    """Read pairs from the columns of ids that the definition names, where the data has them."""
    chosen = {key: definition[key] for key in ("user_column", "item_column") if key in definition}
    return _as_named(read, {key: x for key, x in chosen.items() if not x.isdecimal()}, options)


def ratings_as_defined(read: Read, definition: Options, options: Options) -> Ratings:
    """Read ratings within the definition's bounds, and from its columns where the data has them."""
    bounds = {key: x for key, x in definition.items() if key in BOUNDING}
    naming = {key: x for key, x in definition.items() if key in (*NAMING, "rating_column")}
    return _as_named(read, naming, bounds | options)


def events_as_defined(read: Read, definition: Options, options: Options) -> Ratings:
    """Read events, applying as much of the definition as the data has the columns for."""
    naming = {key: x for key, x in definition.items() if key in NAMING}
    rest = {key: x for key, x in definition.items() if key not in NAMING}
    return _as_named(partial(_with_thresholds, read, rest), naming, options)


def _as_named(read: Read, naming: Options, options: Options) -> Ratings:
    """Read by the columns and the format of times in `naming`, less any that the data lacks."""
    naming = {key: x for key, x in naming.items() if key not in options}
    try:
        return read(**naming | options)
    except UserError as error:
        cause = error.__cause__ or error
        key = f"{cause.role}_column" if isinstance(cause, MissingColumnError) else "time_format"
        if key not in naming:
            raise
        del naming[key]
        if key != "time_format":
            return _as_named(read, naming, options)
        with suppress(UserError):  # If the usual spellings fail too, the first error says more.
            return _as_named(read, naming, options)
        raise


def _with_thresholds(read: Read, definition: Options, **options: Any) -> Ratings:
    """Read events by a definition's thresholds, counts and kinds.

    The whole definition is tried first. If a column that it names is missing, its thresholds are
    applied to ratings under their usual column name. Plain pairs all count as events.
    """
    thresholds = {key: x for key, x in definition.items() if not key.endswith("_column")}
    if thresholds != definition:
        try:
            return read(**definition | options)
        except MissingColumnError as error:
            if f"{error.role}_column" in NAMING:
                raise
    if thresholds:
        try:
            return read(**thresholds | options)
        except UnnamedColumnError as error:
            raise UserError(
                f"The model tells its events by a rating or a kind. {error} If all these rows are "
                "events, pass them as read_ratings(data, implicit=True), or with no other column."
            ) from error
        except MissingColumnError:
            pass
    return read(**options)
