"""Building a data set from a log whose order matters, and holding out its latest events."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.assembly import assemble_together
from mf_triton.data.dataset import Dataset
from mf_triton.data.ordering import settle_repeats
from mf_triton.data.peers import ALONE
from mf_triton.data.ratings import (
    Ratings,
    in_time_order,
    select,
    without_unused_ids,
)
from mf_triton.data.splits import TEST, TRAIN, VALID, kind_of_split, split
from mf_triton.errors import UserError
from mf_triton.model.ids import find
from mf_triton.model.timelines import Clock, Timelines, votes_of
from mf_triton.settings import DatasetSettings

LAST_PERIOD = 0.1  # the share of a log that stands for the time after it, where none is held out


def as_log(events: Ratings) -> Ratings:
    """Return the events in order of time, or raise if they have no order to learn from."""
    events = in_time_order(events)
    if np.bincount(events.users).max() < 2:
        raise UserError(
            "Every user has one event, so there is no order to learn from. Check "
            "dataset.user_column: it must name who or which session an event belongs to."
        )
    if events.times is not None:
        others = len(events) - np.unique(events.times, return_counts=True)[1].max()
        if others <= len(events) // 100 + (len(events) > 10):  # A few stray times are no order.
            but = f", but for {others:,}" if others else ""
            raise UserError(
                f"Every event has the same time{but}, so there is no order to learn from. Check "
                "dataset.time_column, or set it to none to go by the order of the rows."
            )
    return events


def horizon_for(log: Ratings, asked: str | None) -> str:
    """Return the horizon that was asked for, or else "period" for a log of users with times.

    A log without times, and one of anonymous visits, are for the next event.
    """
    if asked == "period" and log.times is None:
        raise UserError(
            "train.horizon=period needs times, and none were found. Set dataset.time_column, or "
            "train.horizon=event."
        )
    return asked or ("event" if log.times is None or is_of_visitors(log.by_user()[0]) else "period")


def in_last_period(events: Timelines) -> NDArray[np.bool_]:
    """Return a mask of the events in the last period, which never has those of the first time."""
    assert events.times is not None
    clock = Clock.of(events.times, votes_of(events.lengths)[events.owners()])
    return (clock.age(events.times) < LAST_PERIOD) & (events.times > events.times.min())


def is_of_visitors(events: Timelines) -> bool:
    """Return whether the last period has more newcomers who click on than users who came back.

    A test by period would judge such people with none of their clicks.
    """
    owners, is_late = events.owners(), in_last_period(events)
    late, early = (np.bincount(owners, x, events.users) > 0 for x in (is_late, ~is_late))
    goes_on = np.bincount(owners, events.visits_since(), events.users) > 0
    return bool(np.count_nonzero(late & ~early & goes_on) > np.count_nonzero(late & early))


def split_log(
    log: Ratings, settings: DatasetSettings, seed: int, horizon: str | None, test: Ratings | None
) -> Dataset:
    """Hold out a log's latest events as the settings say, and return the data set.

    `test` is a test set from elsewhere, if there is one.
    """
    kind = kind_of_split(settings)
    horizon = horizon_for(log, horizon or ("event" if kind == "last" else None))
    if kind == "latest":
        kind = "time" if horizon == "period" else "last"
    if kind == "time":
        parts = split(log, replace(settings, split=kind), seed, test=test is None)
    else:
        parts = _by_last_visits(log, settings, seed, tested=test is None)
    held = select(log, parts == TEST) if test is None else in_time_order(test)
    valid = select(log, parts == VALID)
    return assemble_log(select(log, parts == TRAIN), horizon, valid=valid, test=held)


def _by_last_visits(
    log: Ratings, settings: DatasetSettings, seed: int, *, tested: bool
) -> NDArray[np.uint8]:
    """Assign each user's last visits to TEST, and the one before them to VALID.

    If that would be more than `dataset.valid_fraction` of the events, a random share of the users
    has a validation visit.
    """
    parts = np.full(len(log), TRAIN, np.uint8)
    if tested and settings.test_fraction:
        parts[log.in_last_visits(settings.last)] = TEST
    if wanted := int(len(log) * settings.valid_fraction):
        left = np.flatnonzero(parts == TRAIN)
        last = left[select(log, left).in_last_visits()]
        users = np.random.default_rng(seed).permutation(len(log.user_ids))
        sizes = np.bincount(log.users[last], minlength=len(users))[users]
        parts[last[np.isin(log.users[last], users[sizes.cumsum() - sizes < wanted])]] = VALID
    return parts


def assemble_log(log: Ratings, horizon: str, **parts: Ratings | None) -> Dataset:
    """Build a data set that has the log's timelines beside its pairs.

    `parts` gives the later events by name, such as `valid` and `test`, each in order of time.
    """
    pairs = settle_repeats(log, "last")
    dataset = assemble_together(pairs, None, parts, ALONE, None, unchecked=parts.keys())
    assert dataset
    users = find(log.user_ids, dataset.user_ids)[log.users]
    items = find(log.item_ids, dataset.item_ids)[log.items]
    dataset.timelines = Timelines.of_events(
        len(dataset.user_ids), users, items, log.values, log.times
    )
    dataset.held_events = {name: without_unused_ids(x) for name, x in parts.items() if x}
    dataset.metadata.horizon = horizon
    dataset.metadata.has_repeats = dataset.timelines.has_repeats()
    return dataset
