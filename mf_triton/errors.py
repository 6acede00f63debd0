"""The errors and warnings whose messages are written for the user."""

import difflib
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

TRY_RANKING = (
    "To recommend from clicks, purchases or plays, use train=ranking (in Python, give the data "
    'to MatrixFactorization(recipe="ranking").fit).'
)


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy."""


class DivergedError(UserError):
    """Training diverged, for example to infinite or NaN values."""


class WorkerLostError(UserError):
    """Another worker of a distributed job stopped answering."""


class OutOfRangeError(UserError, IndexError):
    """An index names no row of its table."""


class MissingColumnError(UserError):
    """The data lacks a required column, which has the given `role` if that is known."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class UnnamedColumnError(MissingColumnError):
    """A required column was not found, but may be among those with unrecognised names."""


class NoRatingsError(MissingColumnError):
    """The data has user-item pairs, perhaps with times or counts, but no column of ratings."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The arguments are a message and the exit status."""


class NoEventsError(UserError):
    """The data has rows, and none of them counts as an event."""


class DataWarning(UserWarning):
    """The data can be used, but is probably not what the user meant."""


def warn(message: str) -> None:
    """Issue a `DataWarning`."""
    warnings.warn(message, DataWarning, stacklevel=3)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Collect a block's `DataWarning` messages instead of showing them.

    The yielded list is filled when the block ends. Warnings of other kinds are discarded.
    """
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is DataWarning]


def check_choice(key: str, value: Any, choices: Any) -> None:
    """Raise a `UserError`, with a suggestion, if the setting's value is not among `choices`."""
    if value not in choices:
        names = ["null" if choice is None else str(choice) for choice in choices]
        hint = suggestion(str(value), names)
        raise UserError(f"{key}={value} is not one of {', '.join(names)}.{hint}")


def check_number(
    key: str,
    value: Any,
    low: float,
    high: float = math.inf,
    ends: str = "[]",
    *,
    whole: bool = False,
) -> None:
    """Raise a `UserError` unless the value is finite, in range and, if `whole`, an integer.

    A round bracket in `ends` excludes that end.
    """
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
