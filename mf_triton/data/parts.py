"""A folder of parts."""

import re
from pathlib import Path

from mf_triton.data.peers import Peers
from mf_triton.errors import UserError, warn


def parts_of(path: Path) -> list[Path]:
    """A folder's files in the order of their names, or else the one file."""
    if not path.is_dir():
        return [path]
    # Spark and its kin leave markers and checksums whose names start with _ or a dot.
    parts = [
        file
        for file in sorted(path.rglob("*"))
        if not file.is_dir() and not any(name[0] in "_." for name in file.relative_to(path).parts)
    ]
    for part in parts:
        if not part.is_file():
            raise UserError(f"The part {part} is missing: it is a broken link, or not a file.")
    return parts


def own_parts(path: Path, peers: Peers) -> list[Path]:
    """Return those that are read here, with a warning if their numbers have a gap."""
    parts = parts_of(path)
    _check_gaps(path, parts)
    return peers.own_files(parts)


def _check_gaps(path: Path, parts: list[Path]) -> None:
    numbers = {int(x[1]) for part in parts if (x := re.match(r"part\D*(\d{1,6})(?!\w)", part.name))}
    if gaps := sorted(set(range(min(numbers, default=0), max(numbers, default=0))) - numbers):
        more = f", nor {len(gaps) - 1:,} others" * (len(gaps) > 1)
        warn(f"{path} has parts up to number {max(numbers)}, but no part {gaps[0]}{more}.")
