"""The data sets that `dataset=` names: where each comes from, and how it is split."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mf_triton.data import contests, movielens
from mf_triton.data.cache import cache_key, cached
from mf_triton.data.dataset import Dataset, assemble
from mf_triton.data.ratings import Ratings, select
from mf_triton.data.readers import read_file
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import PAIR, RATED
from mf_triton.data.readers.text import Source, existing
from mf_triton.data.splits import TEST, TRAIN, VALID, kind_of_split, split
from mf_triton.data.synthetic import SHAPES, generate
from mf_triton.errors import UserError, recorded_warnings
from mf_triton.settings import DatasetSettings, check_choice

NAMES = ("file", *SHAPES, *movielens.EDITIONS, "netflix", "yahoo")


@dataclass(frozen=True)
class Origin:
    """A data set's files, and how to read its ratings and, if it has its own, its test set."""

    files: list[Path]
    read: Callable[[], tuple[Ratings, Ratings | None]]


def load_dataset(settings: DatasetSettings, data_dir: str, seed: int) -> Dataset:
    origin = find_origin(settings, data_dir)
    seed = seed if settings.seed is None else settings.seed

    def build() -> Dataset:
        with recorded_warnings() as messages:
            ratings, test = origin.read()
        if kind_of_split(settings) == "last" and ratings.times is None:
            messages.append(
                "No time column was found, so each user's last ratings are those last in the file."
            )
        parts = split(ratings, settings, seed, test=test is None)
        valid = select(ratings, parts == VALID)
        held = select(ratings, parts == TEST) if test is None else test
        dataset = assemble(ratings, parts == TRAIN, valid=valid, test=held)
        dataset.metadata.warnings += messages
        dataset.metadata.skipped += 0 if test is None else test.skipped
        return dataset

    if settings.cache_dir is None:
        return build()
    key = cache_key(origin.files, asdict(settings) | {"seed": seed})
    return cached(Path(settings.cache_dir).expanduser() / f"{settings.name}-{key}", build)


def find_origin(settings: DatasetSettings, data_dir: str) -> Origin:
    """Locate a data set's files, or say what is missing. Reads nothing yet."""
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
    if kind in ("last", "kfold") and (settings.test_path or name in ("netflix", "yahoo")):
        raise UserError(f"This data comes with its test set, so it cannot have a {kind} split.")
    roles = (*RATED, "time") if kind in ("time", "last") else RATED
    optional = ("time",) if kind == "last" and settings.time_column is None else ()

    def collector() -> Collector:
        return Collector(settings, roles, optional)

    def read(source: Source) -> Ratings:
        return read_file(source, collector())

    if name in SHAPES:
        if kind == "time":
            raise UserError("Synthetic ratings have no times. Choose another dataset.split.")
        return Origin([], lambda: (generate(SHAPES[name]), None))
    if name in movielens.EDITIONS:
        source = movielens.obtain(name, folder)
        return Origin([source.path], lambda: (read(source), None))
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
    return Origin(
        paths, lambda: (read(Source(paths[0])), read(Source(paths[1])) if paths[1:] else None)
    )


def _netflix(training: list[Path], probe: Path, collector: Collector) -> tuple[Ratings, Ratings]:
    pairs = contests.read_netflix([probe], Collector(collector.settings, PAIR))
    ratings = contests.read_netflix(training, collector)
    in_probe = contests.probe_mask(ratings, pairs, probe)
    return select(ratings, ~in_probe), replace(select(ratings, in_probe), skipped=0)
