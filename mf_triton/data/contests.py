"""The Netflix Prize and Yahoo! Music data, which the user supplies as it was distributed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT, find
from mf_triton.data.ordering import locate_pairs, order_by
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.delimited import Rows, split
from mf_triton.data.readers.dialect import Dialect
from mf_triton.data.sources import Source
from mf_triton.errors import UserError

_MISSING = """The {title} files are not in {folder}. Expected there:
{expected}
{origin}
To try the same shape without them, use dataset=synthetic_{name}."""


def _present(folder: Path, *names: str) -> list[Path]:
    """Return a path for each named file, or an empty list if any is missing.

    A file may be gzipped, and may be up to three folders below `folder`.
    """
    patterns = [
        ["*/" * down + name + ending for down in range(4) for ending in ("", ".gz")]
        for name in names
    ]
    found = [[path for pattern in group for path in folder.glob(pattern)] for group in patterns]
    return [paths[0] for paths in found] if all(found) else []


def netflix_files(folder: Path) -> tuple[list[Path], Path]:
    """Return the Netflix training files, and either the probe file or a Matrix Market test set."""
    combined = [f"combined_data_{part}.txt" for part in range(1, 5)]
    movies = [
        path for sets in _present(folder, "training_set") for path in sorted(sets.rglob("mv_*.txt"))
    ]
    if (training := _present(folder, *combined) or movies) and (
        probe := _present(folder, "probe.txt")
    ):
        return training, probe[0]
    if pair := _present(folder, "netflix_mm", "netflix_mme"):
        return pair[:1], pair[1]
    raise UserError(
        _MISSING.format(
            title="Netflix Prize",
            name="netflix",
            folder=folder.absolute(),
            expected="  training_set/mv_*.txt and probe.txt, or\n"
            "  combined_data_1.txt to combined_data_4.txt and probe.txt, or\n"
            "  netflix_mm and netflix_mme",
            origin="There is no official download; Kaggle lists it as 'Netflix Prize data'. "
            "Unpack your copy there, or set data_dir.",
        )
    )


def yahoo_files(folder: Path) -> tuple[list[Path], Path]:
    """Return a list of the one Yahoo! Music training file, and the validation file to test on."""
    if pair := _present(folder, "trainIdx1.txt", "validationIdx1.txt"):
        return pair[:1], pair[1]
    raise UserError(
        _MISSING.format(
            title="Yahoo! Music",
            name="yahoo",
            folder=folder.absolute(),
            expected="  trainIdx1.txt and validationIdx1.txt",
            origin="It is track 1 of KDD Cup 2011, which Yahoo licenses through its Webscope "
            "program. Unpack your copy there, or set data_dir.",
        )
    )


def _under_heads(
    source: Source, dialect: Dialect, encoding: str, mark: str
) -> Iterator[tuple[pa.Array, Any, Rows]]:
    """Read a file whose rows are grouped under heading lines, such as `movie:` or `user|count`.

    A heading, or head, is a line of one field that contains `mark`. For each block of the file,
    yield its heads, the index of each row's head, and the rows. A block's first head is carried
    over from the block before, and is null in the first block.
    """
    carried = pa.nulls(1, TEXT)
    for rows in split(source, dialect, encoding, lambda rows: rows):
        firsts, lone = next(iter(rows.columns.values())), np.flatnonzero(rows.sizes == 1)
        is_head = np.zeros(len(firsts), bool)
        is_head[lone] = pc.match_substring(firsts.take(lone), mark)
        if len(firsts) and carried.null_count and not is_head[0]:
            raise UserError(f"{source}, line {rows.lines[0]}: expected a head with '{mark}' first.")
        heads = pa.concat_arrays([carried, firsts.filter(is_head)])
        carried = heads[-1:]
        yield heads, np.cumsum(is_head)[~is_head], rows.only(~is_head)


def _dialect(delimiter: str, roles: tuple[str, ...], width: int, collector: Collector) -> Dialect:
    """Return the dialect of rows with the fields `roles`, keeping those that `collector` wants."""
    columns = {role: at for at, role in enumerate(roles) if role in collector.roles}
    return Dialect(delimiter, 0, columns, 1 + max(columns.values()), width)


def read_netflix(paths: list[Path], collector: Collector) -> Ratings:
    """Read Netflix Prize files, which have `user,rating,date` lines under each `movie:` line.

    The probe file has the same layout, but its lines hold only the user.
    """
    dialect = _dialect(",", ("user", "rating", "time"), 3, collector)
    for source in map(Source, paths):
        for heads, owners, rows in _under_heads(source, dialect, collector.settings.encoding, ":"):
            rows.columns["item"] = pc.ascii_rtrim(heads, ": ").take(owners)
            collector.add(rows.check(collector, source, dialect))
    return collector.finish(paths[0].parent if len(paths) > 1 else paths[0])


def probe_mask(ratings: Ratings, probe: Ratings, path: Path) -> np.ndarray:
    """Return a mask of the ratings whose pair is in the probe. Every pair must be found."""
    users = find(probe.user_ids, ratings.user_ids)[probe.users]
    items = find(probe.item_ids, ratings.item_ids)[probe.items]
    known = (users >= 0) & (items >= 0)
    # The files are in movie order, so grouping by movie is the cheap way round.
    order, offsets = order_by(ratings.items, len(ratings.item_ids))
    wanted = order_by(items[known], len(ratings.item_ids))
    found = locate_pairs(offsets, ratings.users[order], len(ratings.user_ids), wanted, users[known])
    if missing := len(probe) - np.count_nonzero(found >= 0):
        raise UserError(
            f"{missing:,} of the {len(probe):,} pairs in {path} are not in the training files, "
            "which must be incomplete. Unpack them again."
        )
    mask = np.zeros(len(ratings), bool)
    mask[order[found]] = True
    return mask


def read_yahoo(path: Path, collector: Collector) -> Ratings:
    """Read a Yahoo! Music file, which has `item<TAB>score` lines under each `user|count` line.

    A rating's line may also have a day and a time.
    """
    source, promised = Source(path), 0
    dialect = _dialect(" ", ("item", "rating", "time"), 4, collector)
    for heads, owners, rows in _under_heads(source, dialect, collector.settings.encoding, "|"):
        if len(
            bad := heads.filter(pc.invert(pc.match_substring_regex(heads, r"^[^|]+\|\d{1,9}$")))
        ):
            raise UserError(f"{path}: the head '{bad[0]}' is not of the form user|count.")
        parts = pc.split_pattern(heads, "|")
        promised += pc.sum(pc.list_element(parts[1:], 1).cast(pa.int64())).as_py() or 0
        rows.columns["user"] = pc.list_element(parts, 0).take(owners)
        collector.add(rows.check(collector, source, dialect))
    if promised != (found := collector.rows) and collector.settings.bad_rows == "error":
        raise UserError(
            f"The heads in {path} promise {promised:,} ratings, but it has {found:,}. "
            "It is probably truncated."
        )
    return collector.finish(path)
