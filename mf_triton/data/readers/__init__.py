"""Reading ratings from files and from objects in memory."""

from pathlib import Path
from typing import Any

from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import RATED
from mf_triton.data.readers.delimited import read_delimited, read_matrix_market
from mf_triton.data.readers.json_lines import read_json_lines
from mf_triton.data.readers.tables import read_object, read_parquet
from mf_triton.data.readers.text import Source, existing, line_blocks
from mf_triton.errors import UserError
from mf_triton.settings import ReadSettings, check_names, validate


def read_ratings(source: Any, **options: Any) -> Ratings:
    """Read ratings from a file, a folder of Parquet parts, a data frame or a sparse matrix.

    The options are the `dataset.*` settings that concern reading: encoding, delimiter,
    user_column, item_column, rating_column, min_rating, max_rating, bad_rows and duplicates.
    """
    return read_roles(source, RATED, **options)


def read_roles(source: Any, roles: tuple[str, ...], **options: Any) -> Ratings:
    check_names(ReadSettings, options, "dataset.")
    settings = ReadSettings(**options)
    validate(settings, "dataset.")
    collector = Collector(settings, roles)
    if isinstance(source, str | Path):
        return read_file(Source(existing(source)), collector)
    read_object(source, collector)
    return collector.finish("The data")


def read_file(source: Source, collector: Collector) -> Ratings:
    """Read a file in the format that its opening shows."""
    if source.is_parquet():
        read_parquet(source.path, collector)
        return collector.finish(source)
    with source.open(collector.settings.encoding) as stream:
        opening = next(line_blocks(stream, source, size=1024), ("", 0))[0].lstrip().lower()
    if "\0" in opening:
        raise UserError(
            f"{source} is not {collector.settings.encoding} text. If it is text in another "
            "encoding, such as utf-16, set dataset.encoding."
        )
    if opening.startswith("%%matrixmarket"):
        read_matrix_market(source, collector)
    elif opening.removeprefix("[").lstrip().startswith(('{"', "{ ", "{\n")):
        read_json_lines(source, collector)
    else:
        read_delimited(source, collector)
    return collector.finish(source)
