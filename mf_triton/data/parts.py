"""Listing the files of a data set that is stored as a folder of parts."""

import re
from pathlib import Path

from mf_triton.data.peers import Peers
from mf_triton.errors import UserError, warn


def parts_of(path: Path) -> list[Path]:
    """Return the data files under a folder, sorted by path, or just `path` if it is a file."""
    if not path.is_dir():
        return [path]
    # Spark and similar programs leave markers and checksums whose names start with _ or a dot.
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
    """Return the parts that this reader is to read, and warn if the numbering has a gap."""
    parts = parts_of(path)
    _check_gaps(path, parts)
    return peers.own_files(parts)


def _check_gaps(path: Path, parts: list[Path]) -> None:
    """Warn if a number is missing among files with names such as `part-00003`."""
    numbers = {int(x[1]) for part in parts if (x := re.match(r"part\D*(\d{1,6})(?!\w)", part.name))}
    if gaps := sorted(set(range(min(numbers, default=0), max(numbers, default=0))) - numbers):
        more = f", nor {len(gaps) - 1:,} others" * (len(gaps) > 1)
        warn(f"{path} has parts up to number {max(numbers)}, but no part {gaps[0]}{more}.")
