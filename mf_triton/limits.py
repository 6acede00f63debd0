"""What each kind of model refuses: settings that it would ignore, and methods that it lacks."""

from dataclasses import asdict, fields
from typing import Any, NamedTuple

from mf_triton.errors import UserError
from mf_triton.settings import (
    MODES,
    RECIPES,
    GuardSettings,
    ListSettings,
    NextSettings,
    RankingSettings,
    RatingSettings,
    Settings,
    flatten,
    validate,
)


class Limits(NamedTuple):
    """What one kind of model cannot do."""

    unread: tuple[str, ...]  # settings that must stay as its recipe has them
    refused: dict[str, tuple[Any, ...]]  # values that other settings may not have
    remedy: str


def _keys(*groups: type) -> tuple[str, ...]:
    return tuple(f"train.{setting.name}" for group in groups for setting in fields(group))


_OF_EVENTS = ("dataset.count_column", "dataset.positive_from", "dataset.event_weights")
_OF_THE_SQUARED_LOSS = {"method.name": ("mpt", "muppet", "afp"), "train.schedule": ("bold_driver",)}
LIMITS = {
    "default": Limits(
        (*_keys(ListSettings, RankingSettings, NextSettings), *_OF_EVENTS),
        {"dataset.split": ("latest",)},
        "Add train=ranking",
    ),
    "ranking": Limits(
        _keys(RatingSettings, NextSettings),
        _OF_THE_SQUARED_LOSS | {"dataset.split": ("latest",)},
        "Start from train=ranking, and leave it out",
    ),
    "next": Limits(
        _keys(RatingSettings, RankingSettings, GuardSettings),
        _OF_THE_SQUARED_LOSS | {"train.loss": ("squared",), "distributed.mode": MODES[1:]},
        "Leave it out",
    ),
}
# The messages that say more than that a setting has no meaning.
REASONS = {
    "method.name": "method={} quantises the squared loss's arithmetic, so it cannot train with a "
    "ranking loss. Choose one of mascot, mascot_naive, fp32, mem_quant, switching.",
    "train.horizon": "train.horizon={} needs train=next.",
    "dataset.split": "dataset.split={} needs train=next. Choose time or last.",
    "train.loss": "train=next needs a ranking loss: train.loss=softmax or bpr.",
    "distributed.mode": "train=next runs in one process, since its weights are fitted by a first "
    "training on the whole log. Leave out distributed={}, or use train=ranking.",
}


def check_limits(settings: Settings) -> None:
    """Raise a `UserError` for a setting that is out of range, or that its kind cannot follow."""
    validate(settings)
    if settings.method.policy and settings.method.rule == "busiest":
        raise UserError("method.policy and method.rule=busiest both choose the groups. Give one.")
    train, given = settings.train, flatten(asdict(settings))
    limits, usual = LIMITS[train.recipe], flatten(asdict(Settings(train=RECIPES[train.recipe])))
    wrong = [key for key, values in limits.refused.items() if given[key] in values]
    wrong += [key for key in limits.unread if given[key] != usual[key]]
    if wrong:
        key = wrong[0]
        kind = "train=next" if train.sequential else f"train.loss={train.loss}"
        meaningless = f"{key}={{}} has no meaning under {kind}. {limits.remedy}."
        raise UserError(REASONS.get(key, meaningless).format(given[key]))
