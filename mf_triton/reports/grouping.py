"""Grouping runs: the repeats of one experiment, and the experiments that may be compared."""

from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from mf_triton.reports.finding import Metrics
from mf_triton.reports.folds import rows_read, with_folds
from mf_triton.runs import DIGITS, OF_THE_MACHINE, REPEATS, short_name
from mf_triton.settings import RECIPES, DatasetSettings, Settings, flatten, method_label
from mf_triton.training.methods.definitions import DEFINITIONS

_INCIDENTAL = ("save_held_out", "tracking.", "checkpoint.", "resume", "dataset.cache_", *REPEATS)
_BY_METHOD = {"method.interval", "method.threshold", "method.lookup", "method.policy"}
_BY_METHOD |= {"method.rule", "method.headroom", "method.stochastic", "precision"}
# For each of Hydra's groups, the prefixes of the settings that a choice in it makes.
_CHOICES = {
    "method": ("method.", "precision"),
    "train": ("train.",),
    "distributed": ("distributed.",),
}
# The settings of the data that leave the held-out part as it is.
_NOT_OF_THE_TEST = (*_INCIDENTAL, "dataset.user_features", "dataset.item_features")
# The defaults of settings that older runs lack.
_USUAL = flatten(asdict(Settings())) | {"train.prior": 0.0}

Groups = dict[str, list[Metrics]]


def settings_of(run: Metrics) -> dict[str, Any]:
    """Return all of a run's settings as it ran them, under dotted keys."""
    return (
        _USUAL
        | flatten(run["settings"])
        | {"precision": precision_of(run)}
        | run.get("as_fold", {})
    )


def precision_of(run: Metrics) -> str:
    """Return the format that ran, which may not be the one that the settings asked for."""
    return DEFINITIONS[run["method"]].precision_run(run["settings"]["precision"])


def method_of(run: Metrics) -> str:
    return method_label(run["settings"]["method"])


def repeat_of(run: Metrics) -> tuple[int, int, int]:
    """Return what tells a run from the other repeats of its experiment: its seeds and its fold."""
    seed, of_data, fold = (settings_of(run)[key] for key in REPEATS)
    is_drawn_apart = of_data is not None and run.get("split_is_random", True)
    return seed, of_data if is_drawn_apart else seed, -1 if fold is None else fold


def recipe_of(run: Metrics) -> str:
    """Return the name of the recipe from which a run's settings differ least."""
    return min(RECIPES, key=lambda name: len(_departures(run, name)))


def _departures(run: Metrics, recipe: str) -> set[str]:
    """Return the keys of the settings in which a run differs from a recipe."""
    own, usual = settings_of(run), flatten(asdict(RECIPES[recipe]), "train.")
    return {key for key, value in usual.items() if own[key] != value}


def group_runs(runs: list[Metrics]) -> Groups:
    """Group the runs that differ only in seed, fold or incidental settings, such as tracking.

    A run that was made again with the same seeds is no new repeat, so only the last one counts.
    Each run gets `parts`, the choices and settings that its label names.
    """
    runs = with_folds(runs)
    runs = [run | {"parts": parts} for run, parts in zip(runs, _parts(runs), strict=True)]
    kinds = len({_label(run, 17) for run in runs})
    digits = next(n for n in range(DIGITS, 18) if len({_label(run, n) for run in runs}) == kinds)
    groups: dict[str, dict[Any, Metrics]] = {}
    for run in runs:
        groups.setdefault(_label(run, digits), {})[repeat_of(run)] = run
    return {label: list(repeats.values()) for label, repeats in groups.items()}


def _label(run: Metrics, digits: int) -> str:
    words = run["settings"]["tracking"]["run_name"], short_name(run["parts"], digits)
    return " ".join(filter(None, words)) or method_of(run)


def _parts(runs: list[Metrics]) -> list[dict[str, Any]]:
    """Return each run's choices and settings that were swept, or that differ between runs."""
    settings, choices = list(map(settings_of, runs)), _choices(runs)
    swept = {key for run in runs for key in run["varied"]}

    @cache
    def values_of(key: str, causes: tuple[str, ...]) -> dict[tuple[str, ...], set[Any]]:
        """Return the values that a setting has under each combination of choices of `causes`."""
        found: dict[tuple[str, ...], set[Any]] = {}
        for own, choice in zip(settings, choices, strict=True):
            found.setdefault(tuple(choice[cause] for cause in causes), set()).add(own[key])
        return found

    def differs(key: str, choice: dict[str, str]) -> bool:
        """Return whether a setting differs among the runs whose choices should make it the same."""
        causes = tuple(causes_of(key))
        return len(values_of(key, causes)[tuple(choice[cause] for cause in causes)]) > 1

    @cache
    def causes_of(key: str) -> list[str]:
        """Return the choices that explain a setting: a swept one, the recipe, or the method."""
        named = {x for x in _CHOICES if all(x in run["varied"] for run in runs)} | {"train"}
        return [x for x in named if key.startswith(_CHOICES[x])] + ["method"] * (key in _BY_METHOD)

    unnamed = [*_INCIDENTAL, "method.name", "method.policy"]
    if swept and len({run["sweep"].get("id") for run in runs}) == 1:
        unnamed += {*OF_THE_MACHINE} - swept  # A sweep that was resumed elsewhere is still one.
    keys = [x for x in _USUAL if not x.startswith(tuple(unnamed))]
    varying = {key for key in keys if len({own[key] for own in settings}) > 1}
    chosen = [x for x in _CHOICES if x in swept or len({own[x] for own in choices}) > 1]
    found = []
    for run, own, choice in zip(runs, settings, choices, strict=True):
        own_keys = {x for x in keys if differs(x, choice) or x.removesuffix(".name") in swept}
        # A recipe's name does not say where a run departs from it.
        own_keys |= _departures(run, recipe_of(run)) & varying
        parts = {x: choice[x] for x in chosen if choice[x]}
        parts |= {key.removesuffix(".name"): own[key] for key in keys if key in own_keys}
        found.append(parts)
    return found


def _choices(runs: list[Metrics]) -> list[dict[str, str]]:
    """Return each run's choice in each of Hydra's groups: as all swept it, or else as it seems."""
    policies = [settings_of(run)["method.policy"] or "" for run in runs]
    classes = [policy.rpartition(".")[2] for policy in set(policies)]
    swept = [x for x in _CHOICES if all(x in run["varied"] for run in runs)]
    found = []
    for run, policy in zip(runs, policies, strict=True):
        choice = {"method": method_of(run), "train": recipe_of(run), "distributed": ""}
        choice |= {x: run["varied"][x] for x in swept}
        if policy:
            name = policy.rpartition(".")[2]
            choice["method"] = name if classes.count(name) == 1 else policy
        found.append(choice)
    return found


class Score(NamedTuple):
    """What a run is judged by: its validation part if it has one, since a ranking is a choice.

    Only runs with equal scores may be ranked together.
    """

    metric: str  # "rmse" or "ndcg"
    part: str  # "test", "valid" or "train"
    cut_off: int | None  # the length of the lists
    rule: str  # in words, which held-out rows count and in which units, if that is unusual
    data: tuple[tuple[str, Any], ...]  # the settings that choose the held-out rows
    rows: int | None  # how many they were chosen from, since a file may change under its name

    @classmethod
    def of(cls, run: Metrics) -> "Score":
        own, metric = settings_of(run), run["metric"]
        held = (x for x in ("valid", "test") if run["epochs"][0].get(f"{x}_{metric}") is not None)
        is_rescaled = DatasetSettings(name=own["dataset.name"]).published.scale is not None
        rules = {
            "without pairs that have an unseen id": own["train.unseen"] == "skip",
            "on the published scale": own["train.scale"] == "published" and is_rescaled,
            f"by {run.get('horizon')}, with new users and repeats": own["train.sequential"],
        }
        part = next(held, "train")
        has_own_file = part == "test" and bool(own["dataset.test_path"])
        others = _NOT_OF_THE_TEST + ("dataset.path",) * has_own_file
        rows = run["data"]["test"] if has_own_file else rows_read(run)
        data = (
            x for x in own.items() if x[0].startswith("dataset.") and not x[0].startswith(others)
        )
        cut_off = None if metric == "rmse" else own["train.top_n"]
        rule = ", ".join(words for words, holds in rules.items() if holds)
        return cls(metric, part, cut_off, rule, tuple(data), None if "as_fold" in run else rows)

    @property
    def key(self) -> str:
        """Return the score's name in `metrics.json`. Lists are not judged on training pairs."""
        return "train_loss" if self.is_loss else f"{self.part}_{self.metric}"

    @property
    def is_loss(self) -> bool:
        return self.part == "train" and self.cut_off is not None

    @property
    def name(self) -> str:
        """Return the score's name for a reader, such as "test NDCG@20"."""
        part = {"test": "test", "valid": "validation", "train": "training"}[self.part]
        if self.is_loss:
            return "training loss"
        return f"{part} {self.metric.upper()}" + (f"@{self.cut_off}" if self.cut_off else "")

    @property
    def in_words(self) -> str:
        return ", ".join(filter(None, [self.name, self.rule]))

    @property
    def sign(self) -> int:
        """Return 1 if lower is better, and -1 if higher is."""
        return -1 if self.key.endswith("ndcg") else 1

    def final(self, run: Metrics) -> float:
        """Return a run's closing value of this score."""
        return run.get(self.key) or run["epochs"][run["kept_epoch"] - 1][self.key]


def by_score(groups: Groups) -> dict[Score, Groups]:
    """Split the groups into those that may be compared with one another."""
    found: dict[Score, Groups] = {}
    for label, runs in groups.items():
        found.setdefault(Score.of(runs[0]), {})[label] = runs
    return found


def is_tuned(groups: Groups) -> bool:
    """Return whether the groups are the trials of a tuning."""
    return all(runs[0]["sweep"].get("tuning") for runs in groups.values())


def swept_numbers(groups: Groups) -> list[str]:
    """Return the keys of the numeric settings in which the groups differ."""
    parts = [runs[0]["parts"] for runs in groups.values()]
    return [
        key
        for key in parts[0]
        if all(type(own.get(key)) in (int, float) for own in parts)
        and len({own[key] for own in parts}) > 1
    ]
