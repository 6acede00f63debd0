"""The public base class for a policy of one's own. Needs neither PyTorch nor Numba."""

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
    """The groups that it chooses, each once, and its metrics. Its state is left as plain values."""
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
