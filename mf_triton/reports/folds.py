"""Recognising the runs whose pairs of training and test files are folds of one data set."""

import re
from collections import defaultdict

from mf_triton.reports.finding import Metrics

ROWS = ("train", "valid", "test", "duplicates", "skipped")  # the sizes that add up to the files'


def with_folds(runs: list[Metrics]) -> list[Metrics]:
    """Return the runs, giving `as_fold` to such folds: the settings that make them repeats.

    Pairs are folds if their names differ only in digits, no two share a file, and either they have
    the same number of rows or a sweep over `dataset.fold` chose them.
    """
    families: dict[object, set[tuple[str, str]]] = defaultdict(set)
    for run in runs:
        families[_family(run)].add(_files(run))
    found = []
    for run in runs:
        pairs, files = sorted(families[_family(run)]), _files(run)
        if files[1] and len(pairs) > 1 and len({*sum(pairs, ())}) == 2 * len(pairs):
            paths, test_paths = (
                f"{first} to {last}" for first, *_, last in zip(*pairs, strict=True)
            )
            fold = int(run["varied"].get("dataset.fold", pairs.index(files)))
            settings = {
                "dataset.path": paths,
                "dataset.test_path": test_paths,
                "dataset.fold": fold,
            }
            run = run | {"as_fold": settings}
        found.append(run)
    return found


def _files(run: Metrics) -> tuple[str, str]:
    data = run["settings"]["dataset"]
    return data["path"] or "", data["test_path"] or ""


def _family(run: Metrics) -> object:
    names = tuple(re.sub(r"\d+", "", path) for path in _files(run))
    if "dataset.fold" in run["varied"]:
        return names, run["varied"].get("dataset.path"), run["sweep"].get("id")
    return names, rows_read(run)


def rows_read(run: Metrics) -> int:
    return sum(run["data"].get(size, 0) for size in ROWS)
