"""Every setting, with its default and its range. The library and Hydra both start from here."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

from mf_triton.errors import UserError, check_choice, check_number, suggestion
from mf_triton.model.formats import COLDEST, MOST_FACTORS, MOST_GROUPS

WARM_SPEED_UP = 3  # After a warm start, the rate decays this many times as fast.
METHODS = ("mascot", "mascot_naive", "fp32", "mem_quant", "switching", "mpt", "muppet", "afp")
# Methods that are another with some settings. The last that fits a run gives it its name.
VARIANTS: dict[str, dict[str, Any]] = {
    "stochastic": {"name": "mem_quant", "stochastic": True},
    "mascot_capped": {"name": "mascot", "headroom": 1.24},
    "busiest": {"name": "mascot", "rule": "busiest", "headroom": 1.24},
}
PRECISIONS = ("fp16", "fp16_sr", "bf16", "bf16_sr", "int8")
LOOKUPS = ("cache", "search", "direct")
LOSSES = ("squared", "softmax", "bpr")
MODES = ("none", "gasgd", "parameter_server", "model_average")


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
    stochastic: bool = _one_of(False, True)  # makes `precision` fp16_sr or bf16_sr
    sample: float = _within(0.05, 0, 1, "(]")
    budget_bytes: float | None = _within(None, 0, ends="(]")  # a cap on the factors' memory
    headroom: float | None = _within(None, 1)  # the same, as a multiple of their least size
    rule: str = _one_of("gradients", "busiest")  # how mascot chooses the groups to promote
    # mascot and switching
    groups: int = _within(100, 1, MOST_GROUPS)
    item_groups: int | None = _within(None, 1, MOST_GROUPS)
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


def method_label(method: Mapping[str, Any]) -> str:
    """Return what to call the method of some `method.*` settings: its policy, variant or name."""
    fitting = [name for name, own in VARIANTS.items() if own.items() <= method.items()]
    return (method.get("policy") or [method["name"], *fitting][-1]).rpartition(".")[2]


@dataclass
class RatingSettings:
    """The `train.*` settings that only a model of ratings reads."""

    reg: float = _within(0.04, 0)
    biases: bool = _one_of(True, False)
    prior: float = _within(0.7, 0, 1)
    run_length: int = _within(8, 1, 64)
    conflicts: str = _one_of("add", "overwrite")
    scale: str = _one_of("standard", "raw", "published")
    clip: bool = _one_of(True, False)
    unseen: str = _one_of("baseline", "skip")
    init_scale: float = _within(0.01, 0, ends="(]")


@dataclass
class ListSettings:
    """Those that `train=ranking` and `train=next` read."""

    temperature: float | None = _within(None, COLDEST)
    negatives: int = _one_of(256, 64, 128, 512, 1024, 2048, 4096)
    weighting: str = _one_of("log", "linear", "none")
    top_n: int = _within(20, 1)


@dataclass
class RankingSettings:
    """That which only `train=ranking` reads, since `train=next` fits its own weights."""

    popularity: float = _within(0.5, 0)


@dataclass
class NextSettings:
    """That which only `train=next` reads."""

    horizon: str | None = _one_of(None, "period", "event")


@dataclass
class GuardSettings:
    """That which all but `train=next` read."""

    safeguard: bool = _one_of(True, False)


@dataclass
class TrainSettings(NextSettings, RankingSettings, ListSettings, GuardSettings, RatingSettings):
    """The settings of every kind of model, and those that they all read."""

    factors: int = _within(128, 1, MOST_FACTORS)
    epochs: int = _within(20, 1)
    lr: float = _within(0.05, 0, ends="(]")
    decay: float = _within(0.1, 0)
    schedule: str = _one_of("balanced", "decay", "constant", "bold_driver")
    init: str = _one_of("normal", "uniform")
    patience: int | None = _within(None, 1)
    lanes: int | None = _within(None, 1, 2**20)
    warps: int | None = _one_of(None, 1, 2, 4, 8, 16)
    # Whether to stream the ratings. None streams them only if they do not fit in memory.
    stream: bool | None = _one_of(None, True, False)
    loss: str = _one_of(*LOSSES)
    sequential: bool = _one_of(False, True)  # whether the order of events is modelled

    @property
    def recipe(self) -> str:
        """Return the name of the usual recipe for the kind of model that these settings train."""
        if self.sequential:
            return "next"
        return "default" if self.loss == "squared" else "ranking"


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

    def __post_init__(self) -> None:
        if self.method.stochastic and self.precision in ("fp16", "bf16"):
            self.precision += "_sr"


def check_names(kind: type, options: dict[str, Any], prefix: str) -> None:
    """Raise a `UserError` if `options` has a key that is not a field of the dataclass `kind`."""
    names = [setting.name for setting in fields(kind)]
    if unknown := options.keys() - names:
        name = min(unknown)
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
            whole = setting.type in (int, int | None)
            check_number(key, value, *setting.metadata["interval"], whole=whole)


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
