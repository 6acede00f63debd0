"""Writing files so that a failure leaves what was there before."""

import csv
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mf_triton.errors import UserError


@contextmanager
def writing(where: object) -> Iterator[None]:
    """Name the place, if the disk is full or refuses."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {where}: {error.strerror or error}. Earlier files are unharmed. "
            "Free some space, or choose a folder that you can write to."
        ) from error


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A temporary path which, once it is written whole, takes the place of `path`."""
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
    """Those that `replacing` left when its process was killed. Nothing else may be writing it."""
    for temporary in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}.tmp"):
        temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [f"'{x}" if isinstance(x, str) and x.startswith(tuple("=+-@\t\r")) else x for x in row]
            for row in rows
        )
