"""Preparing a data set's held-out pairs for evaluation, and giving them to the model after it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from mf_triton.compiled import compiled
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.model.base import M, Model
from mf_triton.model.baselines import BASELINE
from mf_triton.model.formats import SIDES, Format
from mf_triton.model.ids import appended, encode, find
from mf_triton.model.lists import Positions
from mf_triton.model.matrices import Floats, Matrix
from mf_triton.model.quality import RULES, baseline_key
from mf_triton.model.sides import Side
from mf_triton.model.timelines import Timelines
from mf_triton.model.trials import Metrics
from mf_triton.ops.grouping import offsets_of
from mf_triton.ops.split import HeldOut
from mf_triton.pieces import pieces, read_only, spool_for
from mf_triton.settings import Settings
from mf_triton.training.methods.definitions import DEFINITIONS


def held_out_parts(model: Model, dataset: Dataset) -> dict[str, HeldOut]:
    """Return the validation and test pairs, with their ids as positions in the finished model.

    With features, the model may know ids that had no training rating, so they are looked up again.
    """
    if not dataset.features:
        return dataset.held_out
    parts = {}
    for name, part in dataset.held_out.items():
        table = dataset.as_table(name)
        users, items = (find(table[x].combine_chunks(), model.side(x).ids) for x in SIDES)
        parts[name] = HeldOut(users, items, part.values)
    return parts


def knowing_held_out(model: M, dataset: Dataset, settings: Settings, folder: Path) -> M:
    """Return the model with the data set's held-out pairs as seen, and with rows for their ids.

    A new user is folded in from those pairs. A new item has a blank row, and so is scored as an
    unknown one is. Both are stored in the format in which the method's rows start.
    """
    format = DEFINITIONS[settings.method.name].first_format(settings.precision)
    (new_users, user_codes), (new_items, item_codes) = (_added(model, dataset, x) for x in SIDES)
    first = len(model.users.ids)
    counts = np.zeros(first + len(new_users), np.int64)
    for batch in _batches(dataset, user_codes, item_codes):
        np.add.at(counts, batch.users, 1)
    offsets = offsets_of(counts)
    start, cursors = offsets[first], offsets[:-1].copy()
    picks, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1] - start, np.float32)
    for batch in _batches(dataset, user_codes, item_codes):
        _deal(batch.users, batch.items, read_only(batch.values), cursors, picks, values)
    new = Timelines(offsets[first:] - start, picks[start:], values)
    new = new.only(new.items < len(model.items.ids))
    user_rows, item_rows = (
        np.tile(np.append(model.blank_row(side), np.float32(0)), (len(ids), 1))
        for side, ids in zip(SIDES, (new_users, new_items), strict=True)
    )
    if len(solvable := np.flatnonzero(new.lengths)):
        user_rows[solvable] = model.solve_users(new.take(solvable), settings.train)
    return replace(
        model,
        users=_with_rows(model.users, new_users, user_rows, format, folder),
        items=_with_rows(model.items, new_items, item_rows, format, folder),
        rated_offsets=np.pad(model.rated_offsets, (0, len(new_users)), "edge"),
        held=(offsets, picks),
    )


def _added(model: Model, dataset: Dataset, side: str) -> tuple[pa.Array, Positions]:
    """Return the held-out ids that the model lacks, and the position that each code of -1 gets."""
    trained = len(dataset.ids[side])
    later = model.side(side).ids[trained:]  # such as the ids that have only features
    strangers = dataset.held_out_strangers(side)
    added = strangers.filter(find(strangers, later) < 0).unique()
    return added, trained + find(strangers, appended(later, added))


def _batches(dataset: Dataset, *positions: Positions) -> Iterator[HeldOut]:
    """Yield all the held-out pairs in batches, with each side's `positions` for its codes of -1."""
    left = list(positions)
    for batch in (x for part in dataset.held_out.values() for x in part.batches()):
        columns = batch.users.copy(), batch.items.copy()
        for side, codes in enumerate(columns):
            unknown = np.flatnonzero(codes < 0)
            codes[unknown], left[side] = np.split(left[side], [len(unknown)])
        yield HeldOut(*columns, batch.values)


@compiled
def _deal(
    users: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    cursors: np.ndarray,
    picks: np.ndarray,
    last: np.ndarray,
) -> None:
    """Write each item to `picks` at its user's cursor, and advance that.

    `last` gets the values of as many pairs as it has room for, at the end of `picks`.
    """
    start = len(picks) - len(last)
    for at, user in enumerate(users):
        place = cursors[user]
        picks[place], cursors[user] = items[at], place + 1
        if place >= start:
            last[place - start] = values[at]


def _with_rows(side: Side, ids: pa.Array, rows: Floats, format: Format, folder: Path) -> Side:
    """Return the side with more ids, given their (ids, k + 1) factors and biases.

    Many factors are mapped from a temporary file in `folder`, so as not to be in memory twice.
    """
    if not len(ids):
        return side
    parts = side.factors, Matrix.of(rows[:, :-1]).mapped(to=format)
    spool = spool_for(sum(pool.nbytes for pool in side.factors.pools.values()), folder)
    for name, pool in (pair for matrix in parts for pair in matrix.pools.items()):
        for piece in pieces(pool):
            spool.append({name: pool[piece]})
    factors = Matrix(np.concatenate([matrix.formats for matrix in parts]), spool.finish())
    return Side(appended(side.ids, ids), factors, np.append(side.biases, rows[:, -1]))


def held_out_pairs(dataset: Dataset, name: str) -> Ratings:
    """Return a held-out part's events under their own ids, which tell unknown users apart."""
    table = dataset.as_table(name)
    (users, user_ids), (items, item_ids) = (encode(table[x].combine_chunks()) for x in SIDES)
    return Ratings(users, items, dataset.parts[name].values, user_ids, item_ids, implicit=True)


def as_recorded(part: str, found: Metrics, names: Sequence[str]) -> Metrics:
    """Return some of `evaluate`'s metrics for the part "test" or "valid", under a run's keys.

    Those of the model and of the most popular items are None if they were not found.
    """
    metrics = {}
    for name in names:
        metrics[f"{part}_{name}"] = found.get(name)
        metrics[baseline_key(f"{part}_{name}")] = found.get(BASELINE + name)
        for rule in RULES:
            if (key := f"{rule}_baseline_{name}") in found:
                metrics[baseline_key(f"{part}_{rule}_{name}")] = found[key]
    return metrics
