"""Atomic file writes, so that a failure leaves the previous file intact."""

import csv
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import UserError


@contextmanager
def writing(where: object) -> Iterator[None]:
    """Turn an `OSError` in the block, such as a full disk, into a `UserError` naming `where`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {where}: {error.strerror or error}. Earlier files are unharmed. "
            "Free some space, or choose a folder that you can write to."
        ) from error


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"Cannot write {path}: it is a folder. Name a file.")
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_temporaries(path: Path) -> None:
    """Delete the temporary files that `replacing(path)` left when its process was killed.

    No other process may be writing `path` at the time.
    """
    for temporary in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}.tmp"):
        temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows to a CSV file atomically.

    Text that a spreadsheet would take for a formula gets an apostrophe before it.
    """
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [f"'{x}" if isinstance(x, str) and x.startswith(tuple("=+-@\t\r")) else x for x in row]
            for row in rows
        )
