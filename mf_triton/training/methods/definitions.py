"""Defines each method by how it stores rows and by the policy that changes precision."""

from dataclasses import dataclass, replace

from mf_triton.model.formats import Format, Precision
from mf_triton.settings import MethodSettings, Settings
from mf_triton.training.methods.budget import Budget
from mf_triton.training.methods.policies import (
    Afp,
    Busiest,
    Custom,
    EpochPolicy,
    Mascot,
    Mpt,
    Muppet,
    Switching,
)


@dataclass(frozen=True)
class Method:
    """One method's policy, storage and default settings."""

    policy: type[EpochPolicy]
    first_tier: int = -1  # the tier that rows start in: 0 is the narrowest, and -1 is fp32
    grouped: bool = False  # otherwise each side is one group
    lookup: str = "cache"
    uses: tuple[str, ...] = ("format", "rounding")  # the parts of `precision` that it obeys
    int8: bool = False  # whether it supports int8 rows; if not, `precision=int8` means fp16
    interval: int | None = None
    threshold: float | None = None

    def complete(self, settings: Settings) -> MethodSettings:
        """Return the method's settings, with gaps filled by its own and the data set's defaults."""
        given = settings.method
        # Rows that are rounded stochastically do not stall, so by default they are not tested.
        usual = None if self.precision(settings.precision).stochastic else self.threshold
        return replace(
            given,
            policy=given.policy if self.grouped else None,
            item_groups=given.item_groups or given.groups,
            interval=given.interval or self.interval,
            threshold=usual if given.threshold is None else given.threshold,
            start_bits=given.start_bits or settings.dataset.published.start_bits,
            lookup=given.lookup or self.lookup,
        )

    def make_policy(self, settings: Settings, budget: Budget) -> EpochPolicy:
        policy = self.policy
        if self.grouped and settings.method.policy:
            policy = Custom
        elif self.grouped and settings.method.rule == "busiest":
            policy = Busiest
        return policy(self.complete(settings), settings.train.epochs, budget)

    def precision(self, name: str) -> Precision:
        """Parse a `precision` setting, using the default for any part that the method ignores."""
        given = Precision.parse(name)
        if given.format == Format.INT8 and not self.int8:
            given = Precision()
        format = given.format if "format" in self.uses else Precision.format
        return Precision(format, given.stochastic and "rounding" in self.uses)

    def first_format(self, name: str) -> Format:
        """Return the format that rows start in, under a `precision` setting."""
        return self.precision(name).tiers[self.first_tier]

    def precision_run(self, name: str) -> str:
        """Return the format that the method runs in, under a `precision` setting.

        That is "fixed" for fixed-point arithmetic, and ends in "_sr" for stochastic rounding.
        """
        if not self.uses:
            return "fp32"
        used = self.precision(name)
        return (
            used.format.name.lower() if "format" in self.uses else "fixed"
        ) + "_sr" * used.stochastic

    def unused(self, name: str) -> str:
        """Return in words the parts of a `precision` setting that the method ignores, or ""."""
        if name == "int8" and self.uses and not self.int8:
            return "8-bit rows"
        return " and ".join(half for half in ("format", "rounding") if half not in self.uses)


_MASCOT = Method(Mascot, first_tier=0, grouped=True, int8=True, interval=2, threshold=5.0)
DEFINITIONS = {
    "mascot": _MASCOT,
    "mascot_naive": replace(_MASCOT, lookup="search"),
    "fp32": Method(EpochPolicy, uses=()),
    "mem_quant": Method(EpochPolicy, first_tier=0, int8=True),
    "switching": Method(Switching, first_tier=0, interval=4, threshold=3.0),
    "mpt": Method(Mpt, uses=("format",)),
    "muppet": Method(Muppet, uses=("rounding",)),
    "afp": Method(Afp, uses=("rounding",)),
}


def precision_run(settings: Settings) -> str:
    return DEFINITIONS[settings.method.name].precision_run(settings.precision)
