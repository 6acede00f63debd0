"""Choosing the test and validation ratings."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.compiled import compiled
from mf_triton.data.ordering import by_user_in_time, pair_numbers
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.numbers import as_numbers, as_times
from mf_triton.errors import UserError
from mf_triton.ops.cpu.shuffle import draw, draw_below
from mf_triton.settings import DatasetSettings

TRAIN, VALID, TEST, UNUSED = range(4)
TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)  # Unix times may be in s, ms, us or ns


def kind_of_split(settings: DatasetSettings) -> str:
    """Return the kind of split to make, and refuse settings that contradict each other.

    It is `dataset.split`, except that `dataset.fold` implies "kfold" and `dataset.test_from`
    implies "time".
    """
    if settings.test_from is not None:
        if settings.split not in ("random", "time", "latest") or settings.fold is not None:
            raise UserError("dataset.test_from splits by time, so it takes no other split or fold.")
        if settings.test_fraction != DatasetSettings.test_fraction:
            raise UserError("dataset.test_from decides the test set, so it takes no test_fraction.")
        return "time"
    if settings.fold is not None and settings.split not in ("random", "kfold"):
        raise UserError(f"dataset.fold cannot be combined with dataset.split={settings.split}.")
    if (settings.fold or 0) >= settings.folds:
        raise UserError(
            f"dataset.fold={settings.fold} is out of range: with dataset.folds={settings.folds} "
            f"the folds are 0 to {settings.folds - 1}."
        )
    return settings.split if settings.fold is None else "kfold"


def split(
    ratings: Ratings, settings: DatasetSettings, seed: int, *, test: bool, peers: Peers = ALONE
) -> NDArray[np.uint8]:
    """Assign each rating to TRAIN, VALID or TEST.

    Pass `test=False` if the test set comes from elsewhere, so that no rating is assigned to it.
    """
    kind, total = kind_of_split(settings), peers.sum(len(ratings))
    tested, validated = (
        int(total * settings.test_fraction) * test,
        int(total * settings.valid_fraction),
    )
    parts = np.full(len(ratings), TRAIN, np.uint8)

    def choose(wanted: int, label: int, state: np.ndarray) -> None:
        """Give `label` to `wanted` ratings, drawn from all the shares' training ratings."""
        if wanted:
            left, positions = parts == TRAIN, ratings.positions
            ranks = None if positions is None else peers.ranks(positions[left])
            _draw(parts, ranks, peers.sum(np.count_nonzero(left)), wanted, label, state)

    test_state, valid_state = np.random.SeedSequence(seed).generate_state(2, np.uint64)[:, None]
    if kind == "time":
        assert ratings.times is not None
        if settings.test_from is not None:
            tested = _count_from(ratings.times, settings.test_from, peers)
            if tested + validated >= total:
                raise UserError(
                    f"Only {total - tested:,} rows are before dataset.test_from, and "
                    "dataset.valid_fraction takes them all. Choose a later date."
                )
        ranks = peers.ranks(ratings.times, ratings.positions)
        for label, wanted in ((TEST, tested), (VALID, validated)):
            if wanted:
                parts[_latest(ratings.times, ranks, parts == TRAIN, wanted, peers)] = label
        return parts
    if kind == "last" and test and settings.test_fraction:
        parts[last_of_each_user(ratings, settings.last)] = TEST
    elif kind == "kfold" and test:
        # Draw the folds in turn up to the wanted one, always from the same initial state, so that
        # they partition the ratings. VALID marks the earlier folds meanwhile.
        for fold in range((settings.fold or 0) + 1):
            parts[parts == TEST] = VALID
            choose((total + fold) // settings.folds, TEST, test_state)
        parts[parts == VALID] = TRAIN
    else:
        choose(tested, TEST, test_state)
    choose(validated, VALID, valid_state)
    return parts


def _latest(
    times: np.ndarray, ranks: np.ndarray, left: np.ndarray, wanted: int, peers: Peers
) -> np.ndarray:
    """Return a mask of about the `wanted` latest ratings among those in the mask `left`.

    Ratings with equal times stay together: all those at the boundary's time are taken, unless that
    would leave under half of the earlier ratings that were meant to stay, in which case none is.
    `times`, `ranks` and `left` are (ratings,) arrays, and `ranks` gives the order in time over all
    shares.
    """

    def earliest(among: np.ndarray) -> float:
        return min(peers.gather(times.min(initial=np.inf, where=among)))

    staying = peers.sum(np.count_nonzero(left)) - wanted
    start = earliest(left & (ranks >= staying))
    if 2 * peers.sum(np.count_nonzero(left & (times < start))) < staying:
        start = earliest(left & (times > start))
    if start == np.inf:
        raise UserError(
            "The ratings have too few different times to be split by time. Check "
            "dataset.time_column, or choose another dataset.split."
        )
    return left & (times >= start)


def _count_from(times: np.ndarray, start: str, peers: Peers) -> int:
    """Count the times, over all shares, that are at or after `start`.

    `start` is a date, or a number in the times' own unit. For a date, the times are taken as Unix
    times in the first unit that puts the date within their range.
    """
    (moment,) = as_times(pa.array([start]))
    first = min(peers.gather(times.min(initial=np.inf)))
    last = max(peers.gather(times.max(initial=-np.inf)))
    if np.isnan(moment):
        raise UserError(f"dataset.test_from={start} is not a number, or a date such as 2024-06-30.")
    is_date = np.isnan(as_numbers(pa.array([start]))[0])
    for unit in TICKS_PER_SECOND if is_date else (1,):
        if first < moment * unit <= last:
            return int(peers.sum(np.count_nonzero(times >= moment * unit)))
    span = f"{first:.0f} to {last:.0f}"
    if is_date:
        unit = next((unit for unit in TICKS_PER_SECOND if last < unit * 1e11), 1e9)
        days = (np.array([first, last]) / unit).astype("datetime64[s]").astype("datetime64[D]")
        span += f", which as Unix times is {days[0]} to {days[1]}"
    raise UserError(f"dataset.test_from={start} does not split the times, which run from {span}.")


def without_later_repeats(events: Ratings, parts: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a time split's parts, with UNUSED for each event whose pair is in an earlier part."""
    pairs = pair_numbers(events)
    earliest = np.full(pairs.max(initial=0) + 1, TEST, np.uint8)
    np.minimum.at(earliest, pairs, parts)
    return np.where(parts == earliest[pairs], parts, np.uint8(UNUSED))


@compiled
def _draw(
    parts: np.ndarray,
    ranks: np.ndarray | None,
    left: int,
    wanted: int,
    label: int,
    state: np.ndarray,
) -> None:
    """Give `label` to exactly `wanted` of the `left` training ratings, chosen uniformly.

    `parts` is this share's (ratings,) uint8 array, and is changed in place. `left` counts the
    training ratings of all shares. Every share makes all the draws, and uses those at `ranks`, the
    ascending positions of its own training ratings among them. A lone reader passes None.
    """
    at = own = 0
    for rank in range(left):
        rest = left - rank
        drawn = (
            draw_below(rest, state) if rest <= 2**32 else np.int64(draw(state) % np.uint64(rest))
        )
        if ranks is None or (own < len(ranks) and ranks[own] == rank):
            while parts[at] != TRAIN:
                at += 1
            parts[at] = label if drawn < wanted else TRAIN
            at, own = at + 1, own + 1
        wanted -= 1 if drawn < wanted else 0


def last_of_each_user(ratings: Ratings, last: int) -> np.ndarray:
    """Return the positions of each user's `last` latest ratings, but leave each one to train on."""
    order, offsets = by_user_in_time(ratings)
    counts = np.diff(offsets)
    taken = [
        offsets[1:][counts > back] - back for back in range(1, min(last, counts.max(initial=1)) + 1)
    ]
    return order[np.concatenate(taken)]


def names_no_split(settings: DatasetSettings) -> bool:
    """Return whether the test set is the one that a run makes if it is told nothing of one."""
    return (
        kind_of_split(settings) in ("random", "latest")
        and settings.test_fraction == DatasetSettings.test_fraction
        and not has_own_test(settings)
    )


def is_random(settings: DatasetSettings) -> bool:
    """Return whether a seed can change the split."""
    draws_test = kind_of_split(settings) in ("random", "kfold") and not has_own_test(settings)
    return draws_test or bool(settings.valid_fraction)


def has_own_test(settings: DatasetSettings) -> bool:
    return bool(settings.test_path) or settings.name in ("netflix", "yahoo")
