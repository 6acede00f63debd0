"""The public base class for a policy of one's own. Needs neither PyTorch nor Numba."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from mf_triton.errors import UserError

_GIVEN: dict[str, type["Policy"]] = {}  # by name; a notebook's class cannot be imported


@dataclass(frozen=True, eq=False)
class Group:
    """Rows with similar numbers of ratings, as they are at a check."""

    side: str  # "user" or "item"
    number: int  # from 0, for the least rated
    rows: int
    ratings: float  # of an average row
    bits: int  # 8 or 16
    gradient: Any  # (k,) float64: the sum of its rows' gradients, over the sampled steps
    squares: float  # the sum of their squared norms; 0 if none was sampled


class Policy:
    """Decides which groups are promoted. A subclass defines `promote`, and takes no arguments.

    Attributes:
        state: all that it remembers between checks, in values that JSON can hold. Checkpoints
            keep it.
        metrics: numbers by name, to record for this check as `policy/NAME`.
    """

    state: dict[str, Any]
    metrics: dict[str, float]

    def promote(self, epoch: int, groups: list[Group]) -> Iterable[Group]:
        """Of the groups not yet in fp32, those to move up a tier after this epoch, from 1.

        If the budget cannot pay for all of them, the earlier come first.
        """
        raise NotImplementedError


def name_of(policy: Any) -> str:
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise UserError(f"A method is a name, or a subclass of mf_triton.Policy, not {policy!r}.")
    _GIVEN[name := f"{policy.__module__}.{policy.__qualname__}"] = policy
    return name


def find_policy(name: str) -> type[Policy]:
    """Modules are looked for in the working folder too."""
    if name in _GIVEN:
        return _GIVEN[name]
    sys.path += [""] * ("" not in sys.path)
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"method.policy={name} cannot be imported: {error}.") from error
    if (
        not (isinstance(found, type) and issubclass(found, Policy))
        or found.promote is Policy.promote
    ):
        raise UserError(f"method.policy={name} must subclass mf_triton.Policy, and define promote.")
    return found
