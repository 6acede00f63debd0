"""Reading ratings from files and from objects in memory."""

from functools import partial
from pathlib import Path
from typing import Any

from mf_triton.data.parts import own_parts
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Collector, collector_for
from mf_triton.data.readers.columns import NO_COLUMN
from mf_triton.data.readers.delimited import read_delimited
from mf_triton.data.readers.dialect import is_json, opening_lines
from mf_triton.data.readers.json_lines import read_json_lines
from mf_triton.data.readers.rating_dialect import matrix_market, rating_dialect
from mf_triton.data.readers.sequences import read_sequences
from mf_triton.data.readers.tables import read_object, read_parquet
from mf_triton.data.sources import Source, existing
from mf_triton.errors import NoRatingsError, UserError
from mf_triton.settings import ReadSettings, check_names, validate


def read_ratings(source: Any, *, implicit: bool = False, **options: Any) -> Ratings:
    """Read ratings from a file, a folder of parts, a data frame or a sparse matrix.

    The options are the `dataset.*` settings that concern reading: encoding, delimiter,
    user_column, item_column, rating_column, time_column, count_column, event_column,
    event_weights, layout, time_format, decimal, positive_from, min_rating, max_rating, bad_rows
    and duplicates.

    The rows are counted as events, for a ranking model, with `implicit`, count_column,
    event_weights, positive_from or a layout of sequences, and if the header shows that there is no
    rating. The result keeps their order, times and repeats, so that any recipe can be fitted to it.
    """
    return read_rows(source, implicit=implicit, for_any_recipe=True, **options)


def read_rows(
    source: Any,
    *,
    implicit: bool = False,
    for_any_recipe: bool = False,
    to_assemble: bool = False,
    **options: Any,
) -> Ratings:
    """Read as `read_ratings` does, but keep the times and repeats only `for_any_recipe`.

    `to_assemble` is that of `collector_for`.
    """
    settings = _settings(options)
    of_events = settings.count_column, settings.positive_from, settings.event_weights
    implicit = implicit or any(x is not None for x in of_events) or settings.layout == "sequences"

    def read(implicit: bool) -> Ratings:
        collector = collector_for(settings, implicit=implicit, to_assemble=to_assemble)
        if for_any_recipe:
            collector = collector.with_any_times()
            collector.keeps_log = True
        return _read(source, collector)

    try:
        return read(implicit)
    except NoRatingsError:
        if implicit or (settings.min_rating, settings.max_rating) != (None, None):
            raise
        return read(implicit=True)


def read_events_in_order(source: Any, **options: Any) -> Ratings:
    """Read every event on its own, with its time if the source has times."""
    settings = _settings({"duplicates": "keep"} | options)
    is_optional = settings.time_column in (None, NO_COLUMN)
    collector = collector_for(settings, implicit=True, timed=True, time_optional=is_optional)
    return _read(source, collector)


def read_roles(source: Any, roles: tuple[str, ...], **options: Any) -> Ratings:
    """Read only the columns with the given roles, such as user and item for pairs to predict."""
    return _read(source, Collector(_settings(options), roles))


def _settings(options: dict[str, Any]) -> ReadSettings:
    check_names(ReadSettings, options, "dataset.")
    settings = ReadSettings(**options)
    validate(settings, "dataset.")
    return settings


def _read(source: Any, collector: Collector) -> Ratings:
    if isinstance(source, str | Path):
        return read_file(Source(existing(source)), collector)
    return read_object(source, collector)


def read_file(source: Source, collector: Collector) -> Ratings:
    """Read ratings from a file, or from this reader's share of a folder's parts."""
    return collector.run(partial(_read_parts, source))


def _read_parts(source: Source, collector: Collector) -> Ratings:
    """Read this reader's parts, check that all parts are of one kind, and return the ratings."""
    peers, kinds, firsts = collector.peers, dict[str, Source](), dict[str, Source]()
    with peers.together():
        for path in own_parts(source.path, peers):
            part, before = Source(path, source.member), collector.rows
            if path.stat().st_size or path == source.path or path.suffix == ".parquet":
                kind = _read_part(part, collector)
                if collector.rows > before:
                    kinds.setdefault(kind, part)
    for own in peers.gather(kinds):
        for kind, part in own.items():
            firsts.setdefault(kind, part)
    if len(firsts) > 1:
        said = " but ".join(f"{part} is {kind}" for kind, part in [*firsts.items()][:2])
        raise UserError(f"A folder's parts must be alike, and {said}. Mend or remove the odd one.")
    return collector.finish(source)


def _read_part(source: Source, collector: Collector) -> str:
    """Detect a file's format from its start, and read its rows into the collector.

    Return its kind: "Parquet", "text" or "text without a header".
    """
    if source.is_parquet():
        read_parquet(source.path, collector)
        return "Parquet"
    before, note, collector.note = collector.rows, collector.note, ""
    head = opening_lines(source, collector.settings.encoding)
    if collector.settings.layout == "sequences":
        read_sequences(source, collector)
    elif "".join(head).lstrip().lower().startswith("%%matrixmarket"):
        dialect, promised = matrix_market(head, source, collector)
        read_delimited(source, dialect, collector)
        found = collector.rows - before
        if found != promised and collector.settings.bad_rows == "error":
            raise UserError(f"{source} promises {promised:,} entries but has {found:,}. Is it cut?")
    elif is_json(head):
        read_json_lines(head, source, collector)
    else:
        read_delimited(source, rating_dialect(head, source, collector), collector)
    kind = "text without a header" if collector.note else "text"
    collector.note = note or collector.note
    return kind
