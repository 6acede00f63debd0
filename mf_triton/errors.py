"""The errors and warnings whose messages are written for the user."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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


class MissingColumnError(UserError):
    """The data lacks a required column."""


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
