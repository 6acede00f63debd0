"""The Netflix Prize and Yahoo! Music data, which the user supplies as it was distributed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.compiled import compiled
from mf_triton.data.ordering import order_by
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Checked, Collector
from mf_triton.data.readers.delimited import Block, Rows, blocks_of, making_room, plain, rows_of
from mf_triton.data.readers.dialect import Dialect
from mf_triton.data.readers.plain import HEAD
from mf_triton.data.sources import Source
from mf_triton.errors import UserError
from mf_triton.machine import ahead_in_threads
from mf_triton.model.ids import TEXT, find

_MISSING = """The {title} files are not in {folder}. Expected there:
{expected}
{origin}
To try the same shape without them, use dataset=synthetic_{name}."""
HEAD_LINE = re.compile(rb'[\s"]*([^,]*?)[\s"]*')  # a line of one field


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
    rows: Rows, carried: pa.Array, mark: str, source: Source
) -> tuple[pa.Array, np.ndarray, Rows]:
    """Return a block's heading lines, the index of each other row's head, and those rows.

    A heading, or head, is a line of one field that contains `mark`, such as `movie:` or
    `user|count`. The first is `carried` over from the block before, or is null at a file's start.
    """
    firsts, lone = next(iter(rows.columns.values())), np.flatnonzero(rows.sizes == 1)
    is_head = np.zeros(len(firsts), bool)
    is_head[lone] = pc.match_substring(firsts.take(lone), mark)
    if len(firsts) and carried.null_count and not is_head[0]:
        raise UserError(f"{source}, line {rows.lines[0]}: expected a head with '{mark}' first.")
    heads = pa.concat_arrays([carried, firsts.filter(is_head)])
    return heads, np.cumsum(is_head)[~is_head], rows.only(~is_head)


def _with_carried_heads(blocks: Iterable[Block], mark: str) -> Iterator[tuple[Block, pa.Array]]:
    """Yield each block with the last head above it, so that any thread can parse it."""
    carried = pa.nulls(1, TEXT)
    for block in blocks:
        yield block, carried
        data, end = block[0], len(block[0])
        while (at := data.rfind(mark.encode(), 0, end)) >= 0:
            end = data.rfind(b"\n", 0, at) + 1
            if head := HEAD_LINE.fullmatch(data, end, data.index(b"\n", at)):
                carried = pa.array([head[1].decode()], TEXT)
                break


def _dialect(delimiter: str, roles: tuple[str, ...], width: int, collector: Collector) -> Dialect:
    """Return the dialect of rows with the fields `roles`, keeping those that `collector` wants."""
    columns = {role: at for at, role in enumerate(roles) if role in collector.roles}
    return Dialect(delimiter, 0, columns, 1 + max(columns.values()), width)


def read_netflix(paths: list[Path], collector: Collector) -> Ratings:
    """Read Netflix Prize files, which have `user,rating,date` lines under each `movie:` line.

    The probe file has the same layout, but its lines hold only the user.
    """
    dialect = _dialect(",", ("user", "rating", "time"), 3, collector)
    collector.has_text_ids = True

    def check(source: Source, headed: tuple[Block, pa.Array]) -> Checked:
        block, carried = headed
        if (columns := plain(block, dialect, collector.settings, ":")) is not None:
            movies = columns.pop(HEAD).to_numpy()
            above = re.fullmatch(r"([1-9]\d{0,8}):", carried[0].as_py() or "")
            if above or movies.min(initial=0) >= 0:
                columns["item"] = pa.array(
                    np.where(movies < 0, int(above[1]) if above else -1, movies)
                )
                with suppress(UserError):  # The text's rows know their lines, for the message.
                    return collector.check(columns, str)
        heads, owners, rows = _under_heads(rows_of(block, source, dialect), carried, ":", source)
        rows.columns["item"] = pc.ascii_rtrim(heads, ": ").take(owners)
        return rows.check(collector, source, dialect)

    for source in map(Source, paths):
        blocks = making_room(
            blocks_of(source, dialect, collector.settings.encoding), paths, collector
        )
        for checked in ahead_in_threads(partial(check, source), _with_carried_heads(blocks, ":")):
            collector.add(checked)
    return collector.finish(paths[0].parent if len(paths) > 1 else paths[0])


def probe_mask(ratings: Ratings, probe: Ratings, path: Path) -> np.ndarray:
    """Return a mask of the ratings whose pair is in the probe. Every pair must be found."""
    users = find(probe.user_ids, ratings.user_ids)[probe.users]
    items = find(probe.item_ids, ratings.item_ids)[probe.items]
    known = (users >= 0) & (items >= 0)
    order, offsets = order_by(items[known], len(ratings.item_ids))
    mask, found = np.empty(len(ratings), bool), np.zeros(len(order), bool)
    wanted = offsets, users[known][order], np.full(len(ratings.user_ids), -1, np.int32)
    _mark_probed(ratings.users, ratings.items, *wanted, mask, found)
    if missing := len(probe) - np.count_nonzero(found):
        raise UserError(
            f"{missing:,} of the {len(probe):,} pairs in {path} are not in the training files, "
            "which must be incomplete. Unpack them again."
        )
    return mask


@compiled
def _mark_probed(
    users: np.ndarray,
    items: np.ndarray,
    offsets: np.ndarray,
    probed: np.ndarray,
    places: np.ndarray,
    mask: np.ndarray,
    found: np.ndarray,
) -> None:
    """Set `mask` for each rating that is in the probe, and `found` for each of the probe's pairs.

    Item i's users in the probe are `probed[offsets[i] : offsets[i + 1]]`, and `places` is -1 for
    each user. The ratings are in the order of their items, so an item's users are marked once.
    """
    start = 0
    while start < len(items):
        item, own = items[start], range(offsets[items[start]], offsets[items[start] + 1])
        for at in own:
            places[probed[at]] = at
        while start < len(items) and items[start] == item:
            place = places[users[start]]
            mask[start] = place >= 0
            if place >= 0:
                found[place] = True
            start += 1
        for at in own:  # A pair may be listed twice.
            found[at] |= found[places[probed[at]]]
        for at in own:
            places[probed[at]] = -1


def read_yahoo(path: Path, collector: Collector) -> Ratings:
    """Read a Yahoo! Music file, which has `item<TAB>score` lines under each `user|count` line.

    A rating's line may also have a day and a time.
    """
    source, promised = Source(path), 0
    dialect = _dialect(" ", ("item", "rating", "time"), 4, collector)
    parse, heads = partial(rows_of, source=source, dialect=dialect), pa.nulls(1, TEXT)
    for block in ahead_in_threads(parse, blocks_of(source, dialect, collector.settings.encoding)):
        heads, owners, rows = _under_heads(block, heads[-1:], "|", source)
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
