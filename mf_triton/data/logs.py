"""Building a data set from a log whose order matters, and holding out its latest events."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.assembly import assemble_together
from mf_triton.data.dataset import Dataset
from mf_triton.data.ids import find
from mf_triton.data.ordering import number_in_order, pair_numbers, settle_repeats
from mf_triton.data.peers import ALONE
from mf_triton.data.ratings import Ratings, in_time_order, select
from mf_triton.data.splits import TEST, TRAIN, VALID, kind_of_split, last_of_each_user, split
from mf_triton.data.timelines import FEWEST_REPEATS, Timelines
from mf_triton.errors import UserError
from mf_triton.settings import DatasetSettings

HORIZONS = {"time": "period", "last": "event"}  # the horizon that each kind of split tests


def as_log(events: Ratings) -> Ratings:
    """Return the events in order of time, or raise if they have no order to learn from.

    Ids are renumbered as they first appear in that order, so the order of a file's rows matters
    only among equal times.
    """
    if np.bincount(events.users).max() < 2:
        raise UserError(
            "Every user has one event, so there is no order to learn from. Check "
            "dataset.user_column: it must name who or which session an event belongs to."
        )
    if events.times is None:
        return events
    if events.times.min() == events.times.max():
        raise UserError(
            "Every event has the same time, so there is no order to learn from. Check "
            "dataset.time_column, or set it to none to go by the order of the rows."
        )
    events = in_time_order(events)
    changes: dict[str, Any] = {}
    for side in ("user", "item"):
        codes, ids = getattr(events, f"{side}s").copy(), getattr(events, f"{side}_ids")
        table = np.zeros(len(ids), np.int32)
        used = number_in_order(codes, table, 0)
        changes |= {f"{side}s": codes, f"{side}_ids": ids.take(table.argsort()[len(ids) - used :])}
    return replace(events, **changes)


def horizon_for(log: Ratings, asked: str | None) -> str:
    """Return the horizon that was asked for, or else "period" if the log has times."""
    if asked == "period" and log.times is None:
        raise UserError(
            "train.horizon=period needs times, and none were found. Set dataset.time_column, or "
            "train.horizon=event."
        )
    return asked or ("event" if log.times is None else "period")


def split_log(
    log: Ratings, settings: DatasetSettings, seed: int, horizon: str | None, test: Ratings | None
) -> Dataset:
    """Hold out a log's latest events as the settings say, and return the data set.

    `test` is a test set from elsewhere, if there is one.
    """
    kind = kind_of_split(settings)
    horizon = horizon_for(log, horizon or HORIZONS.get(kind))
    if kind == "latest":
        kind = "time" if horizon == "period" else "last"
    if kind == "time":
        parts = split(log, replace(settings, split=kind), seed, test=test is None)
    else:
        parts = _by_last_events(log, settings, seed, tested=test is None)
    held = select(log, parts == TEST) if test is None else test
    valid = select(log, parts == VALID)
    return assemble_log(select(log, parts == TRAIN), horizon, valid=valid, test=held)


def _by_last_events(
    log: Ratings, settings: DatasetSettings, seed: int, *, tested: bool
) -> NDArray[np.uint8]:
    """Assign each user's last events to TEST, and the one before them to VALID.

    If that would be more than `dataset.valid_fraction` of the events, a random share of the users
    has a validation event.
    """
    parts = np.full(len(log), TRAIN, np.uint8)
    if tested and settings.test_fraction:
        parts[last_of_each_user(log, settings.last)] = TEST
    if wanted := int(len(log) * settings.valid_fraction):
        left = np.flatnonzero(parts == TRAIN)
        last = left[last_of_each_user(select(log, left), 1)]
        parts[np.random.default_rng(seed).permutation(last)[:wanted]] = VALID
    return parts


def assemble_log(log: Ratings, horizon: str, **parts: Ratings | None) -> Dataset:
    """Build a data set that has the log's timelines beside its pairs.

    `parts` gives the later events by name, such as `valid` and `test`.
    """
    later = {name: x and in_time_order(x) for name, x in parts.items()}
    pairs = settle_repeats(log, "last")
    dataset = assemble_together(pairs, None, later, ALONE, None, unchecked=later.keys())
    assert dataset
    users = find(log.user_ids, dataset.user_ids)[log.users]
    items = find(log.item_ids, dataset.item_ids)[log.items]
    dataset.timelines = Timelines.of_events(
        len(dataset.user_ids), users, items, log.values, log.times
    )
    dataset.metadata.horizon = horizon
    dataset.metadata.has_repeats = _repeats(log) >= FEWEST_REPEATS * len(log)
    return dataset


def _repeats(log: Ratings) -> int:
    """Count the events whose pair came earlier. Lines that share a time are not repeats."""
    pairs = pair_numbers(log)
    if log.times is None:
        return len(log) - int(pairs.max()) - 1
    firsts = np.full(pairs.max() + 1, np.inf)
    np.minimum.at(firsts, pairs, log.times)
    return int(np.count_nonzero(log.times > firsts[pairs]))
