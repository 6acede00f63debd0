"""The errors and warnings that are meant for the user's eyes."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

TRY_RANKING = (
    "To recommend from clicks, purchases or plays, use train=ranking (in Python, give the data "
    'to MatrixFactorization(recipe="ranking").fit).'
)


class UserError(ValueError):
    """A fault that the user can mend. The message names the cause and the remedy."""


class DivergedError(UserError):
    """Training left the finite numbers."""


class WorkerLostError(UserError):
    """Another worker of a distributed job stopped answering."""


class MissingColumnError(UserError):
    """A column that is needed is not there."""


class UnnamedColumnError(MissingColumnError):
    """A column that is needed is not there, unless it is one whose name we do not know."""


class NoRatingsError(MissingColumnError):
    """The data has pairs, and perhaps their times or counts, and nothing that could be a rating."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The arguments are a message and the exit status."""


class NoEventsError(UserError):
    """The data has rows, and none of them counts as an event."""


class DataWarning(UserWarning):
    """The data can be used, but is probably not what the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to the typed one, if any is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Hold back the data warnings of a block, as a list that is filled when the block ends."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is DataWarning]
