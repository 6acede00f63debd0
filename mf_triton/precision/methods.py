"""What each method is: a storage and a policy."""

from dataclasses import dataclass, replace

from mf_triton.precision.policies import Afp, Mascot, Mpt, Muppet, Policy, Switching
from mf_triton.settings import MethodSettings


@dataclass(frozen=True)
class Method:
    policy: type[Policy]
    narrow: bool = False  # rows start in 16 bits
    grouped: bool = False  # otherwise each side is one group
    lookup: str = "cache"
    uses: tuple[str, ...] = ("format", "rounding")  # these halves of `precision`
    interval: int | None = None
    threshold: float | None = None

    def complete(self, settings: MethodSettings) -> MethodSettings:
        """The settings, with this method's own defaults where the user gave none."""
        return replace(
            settings,
            item_groups=settings.item_groups or settings.groups,
            interval=settings.interval or self.interval,
            threshold=self.threshold if settings.threshold is None else settings.threshold,
        )

    @property
    def unused(self) -> str:
        return " and ".join(half for half in ("format", "rounding") if half not in self.uses)


_MASCOT = Method(Mascot, narrow=True, grouped=True, interval=2, threshold=5.0)
DEFINITIONS = {
    "mascot": _MASCOT,
    "mascot_naive": replace(_MASCOT, lookup="search"),
    "fp32": Method(Policy, uses=()),
    "mem_quant": Method(Policy, narrow=True),
    "switching": Method(Switching, narrow=True, interval=4, threshold=3.0),
    "mpt": Method(Mpt, uses=("format",)),
    "muppet": Method(Muppet, uses=("rounding",)),
    "afp": Method(Afp, uses=("rounding",)),
}
