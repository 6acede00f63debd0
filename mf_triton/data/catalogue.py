"""The data sets that `dataset=` names: where each comes from, and how it is split."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mf_triton.data import contests, movielens
from mf_triton.data.assembly import RepeatsFound, assemble_together, fingerprint
from mf_triton.data.cache import cache_key, cached
from mf_triton.data.dataset import Dataset
from mf_triton.data.describing import describe
from mf_triton.data.logs import as_log, split_log
from mf_triton.data.ordering import settle_repeats
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings, as_events, order_warnings, select
from mf_triton.data.readers import read_file
from mf_triton.data.readers.collector import Collector, collector_for
from mf_triton.data.readers.columns import NO_COLUMN, PAIR, RATED
from mf_triton.data.sources import Source, existing
from mf_triton.data.splits import (
    TEST,
    TRAIN,
    VALID,
    has_own_test,
    is_random,
    kind_of_split,
    split,
    without_later_repeats,
)
from mf_triton.data.synthetic import SHAPES, generate
from mf_triton.errors import UserError, check_choice, recorded_warnings
from mf_triton.model.ids import find
from mf_triton.model.timelines import FEWEST_REPEATS, LATEST, Clock, Timelines
from mf_triton.settings import DatasetSettings, Settings

NAMES = ("file", *SHAPES, *movielens.EDITIONS, "netflix", "yahoo")
_NOT_DECISIVE = dict.fromkeys(("cache_gb", "user_features", "item_features"))


@dataclass(frozen=True)
class Origin:
    """A data set's files, and how to read its ratings and, if it has its own, its test set."""

    files: list[Path]
    read: Callable[[], tuple[Ratings, Ratings | None]]


@dataclass(frozen=True)
class Request:
    """A data set to load.

    With `implicit`, its rows are counted as events. With `ordered` as well, their order is kept,
    and `horizon` is `train.horizon`.
    """

    settings: DatasetSettings
    data_dir: str = Settings.data_dir
    seed: int = 0
    implicit: bool = False
    ordered: bool = False
    horizon: str | None = None

    @classmethod
    def of(cls, settings: Settings, *, implicit: bool, ordered: bool) -> "Request":
        """Return the request for a run's data.

        A split that draws nothing at random gets the seed 0, so that all seeds share one data set.
        """
        data = settings.dataset
        seed = settings.seed if data.seed is None else data.seed
        horizon = settings.train.horizon
        return cls(
            data, settings.data_dir, seed if is_random(data) else 0, implicit, ordered, horizon
        )

    def key(self) -> str:
        """Return a digest of all that decides the data set, but for its features."""
        decisive = asdict(self) | {"settings": asdict(self.settings) | _NOT_DECISIVE}
        return cache_key(self.origin().files, decisive)

    @property
    def one_by_one(self) -> bool:
        """Return whether events must be split before the repeats of a pair are added up.

        That is so in a split by time, where a pair's total count would leak its future events into
        training.
        """
        adds_up = self.settings.duplicates in ("first", "last")
        return (
            self.implicit and adds_up and (self.ordered or kind_of_split(self.settings) == "time")
        )

    def origin(self, peers: Peers = ALONE) -> Origin:
        """Locate the data. If `one_by_one` is true, its repeated pairs will be read unmerged."""
        if self.ordered and (kind := kind_of_split(self.settings)) in ("random", "kfold"):
            raise UserError(
                f"A {kind} split would train on events that follow the test's. Under train=next, "
                "choose dataset.split=time or last."
            )
        reading = replace(self.settings, duplicates="keep") if self.one_by_one else self.settings
        return find_origin(reading, self.data_dir, implicit=self.implicit, peers=peers)


def load_dataset(request: Request, peers: Peers = ALONE, scratch: Path | None = None) -> Dataset:
    """Load a data set, from the cache if it is there, and attach its features.

    Any other readers in `peers` must be waiting in `Peers.help_load`. The shares that they read are
    joined on disk in the folder `scratch`.
    """
    settings, origin = request.settings, request.origin()
    notes: list[str] = []

    def build() -> Dataset:
        is_folder = settings.name == "file" and origin.files[0].is_dir()
        readers = peers.readers_of(request, notes) if is_folder else ALONE
        dataset = build_dataset(request, readers, scratch)
        assert dataset
        return dataset

    if settings.cache_dir is None:
        dataset = build()
    else:
        entry = Path(settings.cache_dir).expanduser() / f"{settings.name}-{request.key()}"
        dataset = cached(entry, build, settings.cache_gb * 1e9)
    peers.dismiss()
    with recorded_warnings() as messages:
        sources = {"user": settings.user_features, "item": settings.item_features}
        describe(dataset, sources, settings.encoding)
    dataset.metadata.warnings += notes + messages
    return dataset


def build_dataset(request: Request, peers: Peers, scratch: Path | None) -> Dataset | None:
    """Read, split and assemble a data set. All readers call this; all but the first get None."""
    settings = request.settings
    with recorded_warnings() as messages:
        ratings, test = request.origin(peers).read()
    messages = [message for own in peers.gather(messages) for message in own]
    skipped = 0 if test is None else test.skipped
    dataset: Dataset | None
    if request.ordered:
        messages += order_warnings(ratings) if settings.time_column is None else []
        dataset = split_log(as_log(ratings), settings, request.seed, request.horizon, test)
    elif request.one_by_one:
        dataset = _events_split_by_time(request, ratings, test, peers, scratch)
    else:
        if kind_of_split(settings) == "last" and ratings.times is None:
            messages.append(
                "No time column was found, so each user's last ratings are those last in the file."
            )
        dataset, settled = None, ratings.settled
        with suppress(RepeatsFound):
            dataset = _split_and_assembled(request, ratings, test, peers, scratch)
        if settled and not dataset:
            del ratings
            with recorded_warnings():  # They are those of the first reading.
                ratings = settled()
            dataset = _split_and_assembled(request, ratings, test, peers, scratch)
    if dataset:
        dataset.metadata.fingerprint = fingerprint(dataset)
        dataset.metadata.warnings += [*dict.fromkeys(messages)]
        dataset.metadata.skipped += skipped
    return dataset


def _split_and_assembled(
    request: Request, ratings: Ratings, test: Ratings | None, peers: Peers, scratch: Path | None
) -> Dataset | None:
    parts = split(ratings, request.settings, request.seed, test=test is None, peers=peers)
    held: dict[str, Ratings | None] = {
        "valid": select(ratings, parts == VALID),
        "test": select(ratings, parts == TEST) if test is None else test,
    }
    return assemble_together(ratings, parts == TRAIN, held, peers, scratch)


def _events_split_by_time(
    request: Request, events: Ratings, test: Ratings | None, peers: Peers, scratch: Path | None
) -> Dataset | None:
    """Split events by time, and only then add up the repeats of each training pair.

    The held-out parts leave out the pairs of earlier parts. The data set also gets what its
    baselines need: every pair of the test period, and the items' recent popularity.
    """
    parts = split(events, request.settings, request.seed, test=test is None, peers=peers)
    later = select(events, parts == TEST) if test is None else test
    parts = without_later_repeats(events, parts)
    held: dict[str, Ratings | None] = {
        "valid": select(events, parts == VALID),
        "test": select(events, parts == TEST) if test is None else test,
        "later": later,
    }
    training = select(events, parts == TRAIN)
    trend = _trend(training, peers)
    pairs = settle_repeats(training, request.settings.duplicates, peers)
    has_repeats = pairs.duplicates >= FEWEST_REPEATS * peers.sum(len(training))
    pairs = replace(pairs, duplicates=events.duplicates)
    del training
    dataset = assemble_together(pairs, None, held, peers, scratch, unchecked=["later"])
    if dataset:
        dataset.later = dataset.held_out.pop("later", None)
        dataset.trend = trend[find(dataset.item_ids, events.item_ids)].astype(np.float32)
        dataset.metadata.has_repeats = bool(has_repeats)
        if dataset.later and "test" not in dataset.held_out:
            message = "There is no test set: every later event repeats an earlier pair."
            dataset.metadata.warnings.append(message)
    return dataset


def _trend(events: Ratings, peers: Peers) -> Any:
    """Return each item's recent popularity: its users over all shares, by their latest events."""
    timelines = Timelines.of_events(
        len(events.user_ids), events.users, events.items, events.values, events.times
    )
    assert timelines.times is not None
    latest = timelines.latest_of_pairs()[0]
    times = timelines.times[latest]
    own, sizes = np.unique(times, return_counts=True)
    everyones = map(np.concatenate, zip(*peers.gather((own, sizes)), strict=True))
    weights = Clock.of(*everyones).faded(times, LATEST)
    return peers.sum(np.bincount(timelines.items[latest], weights, len(events.item_ids)))


def find_origin(
    settings: DatasetSettings, data_dir: str, *, implicit: bool = False, peers: Peers = ALONE
) -> Origin:
    """Locate a data set's files, or raise an error that says what is missing.

    MovieLens is downloaded if need be, but no ratings are read yet.
    """
    check_choice("dataset", settings.name, NAMES)
    name, folder, kind = settings.name, Path(data_dir).expanduser(), kind_of_split(settings)
    if settings.test_fraction + settings.valid_fraction >= 1:
        raise UserError(
            "dataset.test_fraction and dataset.valid_fraction leave nothing to train on."
        )
    if name != "file" and (settings.path or settings.test_path):
        raise UserError(
            f"dataset={name} does not read dataset.path or test_path. Add dataset=file."
        )
    if has_own_test(settings) and (kind in ("last", "kfold") or settings.test_from):
        how = "dataset.test_from" if settings.test_from else f"a {kind} split"
        raise UserError(f"This data comes with its test set, so it cannot have {how}.")
    timed = kind in ("time", "last", "latest")
    time_optional = kind != "time" and timed and settings.time_column in (None, NO_COLUMN)

    collector = partial(
        collector_for,
        settings,
        implicit=implicit,
        timed=timed,
        time_optional=time_optional,
        peers=peers,
    )

    def read(source: Source, test: Path | None = None) -> tuple[Ratings, Ratings | None]:
        ratings = read_file(source, collector(to_assemble=True))
        return ratings, None if test is None else read_file(Source(test), collector())

    if name in SHAPES:
        if kind == "time":
            raise UserError("Synthetic ratings have no times. Choose another dataset.split.")
        as_read = partial(as_events, positive_from=settings.positive_from) if implicit else replace
        return Origin([], lambda: (as_read(generate(SHAPES[name])), None))
    if name in movielens.EDITIONS:
        source = movielens.obtain(name, folder)
        return Origin([source.path], lambda: read(source))
    if name == "yahoo":
        (train,), test = contests.yahoo_files(folder / name)
        return Origin(
            [train, test],
            lambda: (
                contests.read_yahoo(train, collector()),
                contests.read_yahoo(test, collector()),
            ),
        )
    if name == "netflix":
        training, test = contests.netflix_files(folder / name)
        if test.name.startswith("probe"):
            return Origin([*training, test], lambda: _netflix(training, test, collector()))
        paths = [training[0], test]
    elif settings.path is None:
        raise UserError("dataset=file needs dataset.path=YOUR_FILE.")
    else:
        paths = [existing(path) for path in (settings.path, settings.test_path) if path is not None]
    return Origin(paths, lambda: read(Source(paths[0]), *paths[1:]))


def _netflix(training: list[Path], probe: Path, collector: Collector) -> tuple[Ratings, Ratings]:
    """Read the Netflix ratings, and return those outside the probe and those in it.

    The probe's pairs must be found among all the ratings, so `positive_from` is applied last.
    """
    settings, roles = collector.settings, tuple(dict.fromkeys(RATED + collector.roles))
    pairs = contests.read_netflix([probe], Collector(settings, PAIR))
    rated = Collector(settings, tuple(role for role in roles if role != "count"))
    ratings = contests.read_netflix(training, rated)
    in_probe = contests.probe_mask(ratings, pairs, probe)
    train, test = select(ratings, ~in_probe), replace(select(ratings, in_probe), skipped=0)
    if "count" in roles:
        return as_events(train, settings.positive_from), as_events(test, settings.positive_from)
    return train, test
