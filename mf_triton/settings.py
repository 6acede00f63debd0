"""Every setting, with its default and its range. The library and Hydra both start from here."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from mf_triton.errors import UserError, suggestion

METHODS = ("mascot", "mascot_naive", "fp32", "mem_quant", "switching", "mpt", "muppet", "afp")
PRECISIONS = ("fp16", "fp16_sr", "bf16", "bf16_sr", "int8")
LOOKUPS = ("cache", "search", "direct")
LOSSES = ("squared", "softmax", "bpr")
MODES = ("none", "gasgd", "parameter_server", "model_average")
COLDEST = 0.03  # the lowest temperature; below it the softmax's terms could overflow fp32


def _one_of(*choices: Any) -> Any:
    """Declare a setting that takes one of `choices`, of which the first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


def _within(default: Any, low: float, high: float = math.inf, ends: str = "[]") -> Any:
    """Declare a numeric setting in an interval. A round bracket in `ends` excludes that end."""
    return field(default=default, metadata={"interval": (low, high, ends)})


@dataclass
class MethodSettings:
    """The settings of all the methods. Each reads only its own, so one sweep can mix methods."""

    name: str = _one_of(*METHODS)
    policy: str | None = None  # package.module.Class, which replaces mascot's own policy
    sample: float = _within(0.05, 0, 1, "(]")
    budget_bytes: float | None = _within(None, 0, ends="(]")  # a cap on the factors' memory
    headroom: float | None = _within(None, 1)  # the same, as a multiple of their least size
    rule: str = _one_of("gradients", "busiest")  # how mascot chooses the groups to promote
    # mascot and switching
    groups: int = _within(100, 1, 1024)
    item_groups: int | None = _within(None, 1, 1024)
    first_check: int = _within(6, 1)
    interval: int | None = _within(None, 1)
    threshold: float | None = _within(None, 0)
    # mascot with int8 rows
    popular: float = _within(32.0, 0, ends="(]")
    noise_threshold: float = _within(1.0, 0, ends="(]")
    # mpt
    loss_scale: float = _within(1000.0, 0, ends="(]")
    # muppet
    start_bits: int | None = _one_of(None, 8, 12, 14, 16, 32)
    window: int = _within(3, 1)
    violations: int = _within(1, 1)
    margin: float = _within(1.5, 0)
    margin_decay: float = _within(0.3, 0)
    # afp
    tolerance: float = _within(0.0005, 0)
    momentum: float = _within(0.04, 0, 1)
    check_scale: float = _within(0.1, 0, ends="(]")
    eager_share: float = _within(0.1, 0, 1)
    # how the Triton kernel finds a row when both pools are in use
    lookup: str | None = _one_of(None, *LOOKUPS)


@dataclass
class TrainSettings:
    factors: int = _within(128, 1, 1024)
    epochs: int = _within(20, 1)
    lr: float = _within(0.05, 0, ends="(]")
    decay: float = _within(0.1, 0)
    reg: float = _within(0.04, 0)
    biases: bool = _one_of(True, False)
    prior: float = _within(0.7, 0, 1)
    schedule: str = _one_of("balanced", "decay", "constant", "bold_driver")
    run_length: int = _within(8, 1, 64)
    conflicts: str = _one_of("add", "overwrite")
    scale: str = _one_of("standard", "raw", "published")
    clip: bool = _one_of(True, False)
    unseen: str = _one_of("baseline", "skip")
    init: str = _one_of("normal", "uniform")
    init_scale: float = _within(0.01, 0, ends="(]")
    safeguard: bool = _one_of(True, False)
    patience: int | None = _within(None, 1)
    lanes: int | None = _within(None, 1, 2**20)
    warps: int | None = _one_of(None, 1, 2, 4, 8, 16)
    # Whether to stream the ratings. None streams them only if they do not fit in memory.
    stream: bool | None = _one_of(None, True, False)
    loss: str = _one_of(*LOSSES)
    # softmax and bpr
    temperature: float | None = _within(None, COLDEST)
    negatives: int = _one_of(256, 64, 128, 512, 1024, 2048, 4096)
    popularity: float = _within(0.5, 0)
    weighting: str = _one_of("log", "linear", "none")
    top_n: int = _within(20, 1)
    # Whether the order of events is modelled, and what "next" then means.
    sequential: bool = _one_of(False, True)
    horizon: str | None = _one_of(None, "period", "event")

    @property
    def ranks(self) -> bool:
        """Return whether the loss is a ranking loss rather than the squared error."""
        return self.loss != "squared"

    @property
    def recipe(self) -> str:
        """Return the name of the usual recipe for the kind of model that these settings train."""
        if self.sequential:
            return "next"
        return "ranking" if self.ranks else "default"


_AS_PUBLISHED: dict[str, Any] = {
    "biases": False,
    "run_length": 1,
    "clip": False,
    "unseen": "skip",
    "prior": 0.0,
    "safeguard": False,
}
RECIPES = {
    "default": TrainSettings(),
    "paper": TrainSettings(
        epochs=50, lr=0.01, reg=0.015, schedule="decay", scale="published", **_AS_PUBLISHED
    ),
    "gasgd": TrainSettings(
        factors=50,
        epochs=30,
        lr=0.004,
        reg=0.05,
        schedule="bold_driver",
        scale="raw",
        init="uniform",
        init_scale=0.5,
        **_AS_PUBLISHED,
    ),
    "ranking": TrainSettings(
        loss="softmax", lr=1.5, decay=0.03, reg=0.0, prior=0.0, schedule="decay"
    ),
}
RECIPES["next"] = replace(
    RECIPES["ranking"], sequential=True, epochs=6, lr=1.0, top_n=10, safeguard=False
)
# The settings that only the squared loss reads, and those that only the ranking losses read.
_FOR_RATINGS = (
    "reg",
    "biases",
    "run_length",
    "conflicts",
    "scale",
    "clip",
    "unseen",
    "init_scale",
    "prior",
)
_FOR_RANKING = ("temperature", "negatives", "popularity", "weighting", "top_n")
# The settings that `train=next` does not read, since it fits the weight of popularity itself.
_NOT_FOR_NEXT = ("popularity", "safeguard")
_QUANTISING = ("mpt", "muppet", "afp")


@dataclass
class ReadSettings:
    """How to read a file of ratings."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    user_column: str | None = None
    item_column: str | None = None
    rating_column: str | None = None
    time_column: str | None = None
    count_column: str | None = None
    event_column: str | None = None
    event_weights: Any = None  # a mapping from kinds to weights, or text such as {view:1,buy:5}
    layout: str = _one_of("rows", "sequences")
    time_format: str | None = None  # as for strptime
    decimal: str | None = _one_of(None, "point", "comma")
    positive_from: float | None = _within(None, -math.inf)
    min_rating: float | None = _within(None, -math.inf)
    max_rating: float | None = _within(None, -math.inf)
    bad_rows: str = _one_of("error", "skip")
    duplicates: str = _one_of("last", "first", "keep", "error")

    def __post_init__(self) -> None:
        """Keep `event_weights` as text, so that it is one setting like any other."""
        if isinstance(self.event_weights, Mapping):
            weights = {str(kind): weight for kind, weight in self.event_weights.items()}
            self.event_weights = json.dumps(weights, default=float)


class Published(NamedTuple):
    """The conventions of a data set's published results, where they differ from the defaults."""

    scale: tuple[float, float] | None = None  # (a, b), to rescale ratings to (rating - a) / b
    start_bits: int | None = None  # the bits that muppet starts with


_PUBLISHED = dict.fromkeys(("yahoo", "synthetic_yahoo"), Published((-25.0, 25.0), 12))


@dataclass
class DatasetSettings(ReadSettings):
    name: str = "synthetic"
    path: str | None = None
    test_path: str | None = None
    user_features: str | None = None
    item_features: str | None = None
    split: str = _one_of("random", "last", "time", "kfold", "latest")
    test_fraction: float = _within(0.1, 0, 1, "[)")
    valid_fraction: float = _within(0.0, 0, 1, "[)")
    test_from: str | None = None
    last: int = _within(1, 1)
    folds: int = _within(5, 2, 100)
    fold: int | None = _within(None, 0)
    seed: int | None = _within(None, 0, 2**32 - 1)
    cache_dir: str | None = "outputs/cache"
    cache_gb: float = _within(20.0, 0)

    @property
    def published(self) -> Published:
        return _PUBLISHED.get(self.name, Published())


@dataclass
class DistributedSettings:
    mode: str = _one_of(*MODES)
    workers: int | None = _within(None, 1, 255)
    partition: str = _one_of("by_user", "by_item", "greedy")
    syncs_per_epoch: int = _within(16, 1)
    timeout_seconds: float = _within(60.0, 1)
    # gasgd
    merge: str = _one_of("damped", "mean")
    # parameter_server
    sync_period: int | None = _within(None, 1)
    pipeline: bool = _one_of(True, False)
    warmup: str = _one_of("none", "linear", "staircase")
    warmup_start: float = _within(0.2, 0, 1, "(]")
    warmup_syncs: int = _within(600, 1)


@dataclass
class CheckpointSettings:
    every_seconds: float = _within(60.0, 0)


@dataclass
class TrackingSettings:
    enabled: bool = _one_of(True, False)
    uri: str | None = None
    experiment: str = "mf_triton"
    run_name: str | None = None


@dataclass
class Settings:
    method: MethodSettings = field(default_factory=MethodSettings)
    precision: str = _one_of(*PRECISIONS)
    train: TrainSettings = field(default_factory=TrainSettings)
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    backend: str = _one_of("auto", "triton", "cpu")
    seed: int = _within(0, 0, 2**32 - 1)
    threads: int | None = _within(None, 1, 1024)
    data_dir: str = "data"
    resume: str | None = None
    warm_start: str | None = None
    save_held_out: bool = _one_of(False, True)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)


def check_choice(key: str, value: Any, choices: Any) -> None:
    """Raise a `UserError`, with a suggestion, if the setting's value is not among `choices`."""
    if value not in choices:
        names = ["null" if choice is None else str(choice) for choice in choices]
        hint = suggestion(str(value), names)
        raise UserError(f"{key}={value} is not one of {', '.join(names)}.{hint}")


def check_names(kind: type, options: dict[str, Any], prefix: str) -> None:
    """Raise a `UserError` if `options` has a key that is not a field of the dataclass `kind`."""
    names = [setting.name for setting in fields(kind)]
    for name in options.keys() - names:
        raise UserError(f"There is no setting {prefix}{name}.{suggestion(name, names)}")


def validate(settings: Any, prefix: str = "") -> None:
    """Raise a `UserError` naming the first setting that is out of range, in any nested group."""
    for setting in fields(settings):
        key, value = prefix + setting.name, getattr(settings, setting.name)
        if is_dataclass(value):
            validate(value, key + ".")
        elif "choices" in setting.metadata:
            check_choice(key.removesuffix(".name"), value, setting.metadata["choices"])
        elif "interval" in setting.metadata and not (value is None and setting.default is None):
            _check_number(
                key, value, setting.type in (int, int | None), *setting.metadata["interval"]
            )


def check_loss(settings: Settings) -> None:
    """Raise a `UserError` for a method that the loss cannot use, or a setting it would ignore."""
    train, method = settings.train, settings.method.name
    if train.ranks and method in _QUANTISING:
        others = ", ".join(name for name in METHODS if name not in _QUANTISING)
        raise UserError(
            f"method={method} quantises the squared loss's arithmetic, so it cannot train with "
            f"train.loss={train.loss}. Choose one of {others}."
        )
    if settings.method.policy and settings.method.rule == "busiest":
        raise UserError("method.policy and method.rule=busiest both choose the groups. Give one.")
    _check_order(settings)
    usual = RECIPES[train.recipe]
    unread = _FOR_RATINGS + _NOT_FOR_NEXT * train.sequential if train.ranks else _FOR_RANKING
    given = {
        f"train.{name}": getattr(train, name)
        for name in unread
        if getattr(train, name) != getattr(usual, name)
    }
    if train.ranks and train.schedule == "bold_driver":
        given["train.schedule"] = train.schedule
    for name in () if train.ranks else ("count_column", "positive_from", "event_weights"):
        if (value := getattr(settings.dataset, name)) is not None:
            given[f"dataset.{name}"] = value
    for key, value in given.items():
        if train.sequential:
            raise UserError(f"{key}={value} has no meaning under train=next. Leave it out.")
        remedy = (
            "Start from train=ranking, and leave it out" if train.ranks else "Add train=ranking"
        )
        raise UserError(f"{key}={value} has no meaning under train.loss={train.loss}. {remedy}.")


def _check_order(settings: Settings) -> None:
    """Raise a `UserError` for what needs `train=next` without it, or cannot be done with it."""
    train = settings.train
    if not train.sequential:
        if train.horizon is not None:
            raise UserError(f"train.horizon={train.horizon} needs train=next.")
        if settings.dataset.split == "latest":
            raise UserError("dataset.split=latest needs train=next. Choose time or last.")
    elif not train.ranks:
        raise UserError("train=next needs a ranking loss: train.loss=softmax or bpr.")
    elif settings.distributed.mode != "none":
        raise UserError(
            "train=next runs in one process, since its weights are fitted by a first training on "
            f"the whole log. Leave out distributed={settings.distributed.mode}, or use "
            "train=ranking."
        )


def _check_number(key: str, value: Any, whole: bool, low: float, high: float, ends: str) -> None:
    """Raise a `UserError` unless the value is finite, in range and, if `whole`, an integer."""
    if isinstance(value, Integral if whole else Real) and math.isfinite(value):
        number = float(value)
        above = number > low if ends[0] == "(" else number >= low
        below = number < high if ends[1] == ")" else number <= high
        if above and below:
            return
    bounds = [f"{'above' if ends[0] == '(' else 'at least'} {low}"] * math.isfinite(low)
    bounds += [f"{'below' if ends[1] == ')' else 'at most'} {high}"] * math.isfinite(high)
    wanted = f"a {'whole' if whole else 'finite'} number {' and '.join(bounds)}".rstrip()
    raise UserError(f"{key}={value} is out of range: it must be {wanted}.")


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one flat dictionary with dotted keys, such as "train.lr"."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat
