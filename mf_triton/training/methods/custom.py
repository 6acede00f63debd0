"""The public base class for a user-defined policy. It needs neither PyTorch nor Numba."""

import json
import math
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pkgutil import resolve_name
from typing import Any

from mf_triton.errors import UserError

# Classes that were passed in directly, by name. One defined in a notebook cannot be imported.
_GIVEN: dict[str, type["Policy"]] = {}


@dataclass(frozen=True, eq=False)
class Group:
    """A group of rows with similar numbers of ratings, as a policy sees it at a check."""

    side: str  # "user" or "item"
    number: int  # the group's index on its side; group 0 has the least rated rows
    rows: int
    ratings: float  # the mean number of ratings per row
    bits: int  # 8 or 16
    gradient: Any  # (k,) float64: the sum of its rows' gradients, over the sampled steps
    squares: float  # the sum of their squared norms; 0 if none was sampled


class Policy:
    """Decides which groups are promoted. A subclass defines `promote`, and takes no arguments.

    Attributes:
        state: everything that the policy remembers between checks, in values that JSON can hold.
            Checkpoints save it.
        metrics: numbers by name, to record for this check as `policy/NAME`.
    """

    state: dict[str, Any]
    metrics: dict[str, float]

    def promote(self, epoch: int, groups: list[Group]) -> Iterable[Group]:
        """Return the groups to move up one tier after this epoch. Epochs count from 1.

        `groups` holds the groups that are not yet in fp32. If the budget cannot pay for all that
        are returned, the earlier ones have priority.
        """
        raise NotImplementedError


def name_of(policy: Any) -> str:
    """Register a subclass of `Policy`, and return the name by which `find_policy` finds it."""
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise UserError(f"A method is a name, or a subclass of mf_triton.Policy, not {policy!r}.")
    _GIVEN[name := f"{policy.__module__}.{policy.__qualname__}"] = policy
    return name


def find_policy(name: str) -> type[Policy]:
    """Return the registered or importable policy class with this name.

    The working folder is searched for modules too.
    """
    sys.path += [""] * ("" not in sys.path and name not in _GIVEN)
    try:
        found = _GIVEN.get(name) or resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"method.policy={name} cannot be imported: {error}.") from error
    if (
        not (isinstance(found, type) and issubclass(found, Policy))
        or found.promote is Policy.promote
    ):
        raise UserError(f"method.policy={name} must subclass mf_triton.Policy, and define promote.")
    return found


def ask(policy: Policy, epoch: int, groups: list[Group]) -> tuple[list[Group], dict[str, float]]:
    """Call a policy's `promote`, and return its chosen groups, without repeats, and its metrics.

    Raise `UserError` if the answer, the state or the metrics are invalid. NumPy scalars in the
    state are replaced by plain Python values.
    """
    import numpy as np

    def refusal(rule: str, found: object) -> UserError:
        return UserError(f"{type(policy).__qualname__} must {rule}, and not {found!r:.80}.")

    policy.metrics = {}
    offered, answer = set(groups), policy.promote(epoch, groups)
    chosen = list(answer) if isinstance(answer, Iterable) else [] if answer is None else None
    if chosen is None or not all(isinstance(x, Group) and x in offered for x in chosen):
        raise refusal("return a list of some of the groups that it is given", chosen or answer)
    for key, value in policy.state.items():
        plain = None
        with suppress(TypeError, ValueError):
            plain = json.loads(json.dumps({key: value}, default=np.generic.item))
        if plain is None or plain != {key: value}:
            raise refusal("keep a state of text keys, numbers, text, lists and dicts", {key: value})
        policy.state[key] = plain[key]
    for name, value in policy.metrics.items():
        if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise refusal("record finite numbers", {name: value})
        if not re.fullmatch(r"[\w -]+([./][\w -]+)*", str(name)):
            raise refusal("name its metrics in letters, digits, spaces and _-./", name)
    return list(dict.fromkeys(chosen)), {name: float(x) for name, x in policy.metrics.items()}
