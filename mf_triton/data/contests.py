"""The Netflix Prize and Yahoo! Music data, which the user supplies as it was distributed."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import find
from mf_triton.data.ordering import locate_pairs, order_by
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.text import (
    Place,
    Source,
    line_blocks,
    lines_of,
    mask_of,
    only,
    place_in,
    read_ahead,
)
from mf_triton.errors import UserError

_MISSING = """The {title} files are not in {folder}. Expected there:
{expected}
{origin}
To try the same shape without them, use dataset=synthetic_{name}."""


def _present(folder: Path, *names: str) -> list[Path]:
    """The named files, perhaps gzipped or up to three folders down; or none, if one is missing."""
    patterns = [
        ["*/" * down + name + ending for down in range(4) for ending in ("", ".gz")]
        for name in names
    ]
    found = [[path for pattern in group for path in folder.glob(pattern)] for group in patterns]
    return [paths[0] for paths in found] if all(found) else []


def netflix_files(folder: Path) -> tuple[list[Path], Path]:
    """The training files, and either the probe or a Matrix Market test set."""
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


class _Block(NamedTuple):
    """Rows under heads. The first head is the one carried over from the block before."""

    heads: pa.Array
    owners: np.ndarray  # each row's head
    rows: pa.Array  # lists of fields
    place: Place


def _blocks(
    paths: list[Path], encoding: str, mark: str, split: Callable[[pa.Array], pa.Array]
) -> Iterator[_Block]:
    """The blocks of files in which a head is a line that contains a mark."""
    for source in map(Source, paths):
        carried = pa.nulls(1, pa.large_string())
        with source.open(encoding) as stream:
            for text, first in line_blocks(stream, source):
                lines, numbers = lines_of(text, first, source)
                is_head = mask_of(pc.match_substring(lines, mark))
                if len(lines) and carried.null_count and not is_head[0]:
                    raise UserError(
                        f"{source}, line {numbers[0]}: expected a head with '{mark}' first."
                    )
                heads = pa.concat_arrays([carried, lines.filter(is_head)])
                carried, (lines, numbers) = heads[-1:], only(~is_head, lines, numbers)
                yield _Block(
                    heads, np.cumsum(is_head)[~is_head], split(lines), place_in(source, numbers)
                )


def read_netflix(paths: list[Path], collector: Collector) -> Ratings:
    """Blocks of `user,rating,date` lines, each under its `movie:`. The probe has users alone."""
    columns = {"user": 0, "rating": 1, "time": 2}
    widths = 1 + max(columns.get(role, 0) for role in collector.roles), 3
    split = partial(pc.split_pattern, pattern=",")
    for heads, owners, rows, place in read_ahead(
        _blocks(paths, collector.settings.encoding, ":", split)
    ):
        collector.add_rows(
            rows, columns, widths, place, item=pc.ascii_rtrim(heads, ": ").take(owners)
        )
    return collector.finish(paths[0].parent if len(paths) > 1 else paths[0])


def probe_mask(ratings: Ratings, probe: Ratings, path: Path) -> np.ndarray:
    """Which of the ratings the probe names."""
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
    """Blocks of `item<TAB>score` lines, perhaps with a day and a time, each under `user|count`."""
    columns, promised, found = {"item": 0, "rating": 1, "time": 2}, 0, 0
    widths = 1 + max(columns.get(role, 0) for role in collector.roles), 4
    blocks = _blocks([path], collector.settings.encoding, "|", pc.ascii_split_whitespace)
    for heads, owners, rows, place in read_ahead(blocks):
        if len(
            bad := heads.filter(pc.invert(pc.match_substring_regex(heads, r"^[^|]+\|\d{1,9}$")))
        ):
            raise UserError(f"{path}: the head '{bad[0]}' is not of the form user|count.")
        parts = pc.split_pattern(heads, "|")
        promised += pc.sum(pc.list_element(parts[1:], 1).cast(pa.int64())).as_py() or 0
        found += len(rows)
        collector.add_rows(
            rows, columns, widths, place, user=pc.list_element(parts, 0).take(owners)
        )
    if promised != found and collector.settings.bad_rows == "error":
        raise UserError(
            f"The heads in {path} promise {promised:,} ratings, but it has {found:,}. "
            "It is probably truncated."
        )
    return collector.finish(path)
