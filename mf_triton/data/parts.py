"""A folder of parts, and each worker's share of it."""

import re
from pathlib import Path

import numpy as np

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
    """A run of them, so that the workers have about as many bytes each."""
    parts = parts_of(path)
    _doubt_gaps(path, parts)
    sizes = np.array([part.stat().st_size for part in parts])
    readers = (sizes.cumsum() - sizes // 2) * peers.size // (sizes.sum() + 1)
    return [part for part, reader in zip(parts, readers, strict=True) if reader == peers.rank]


def blind_workers(paths: list[Path], peers: Peers) -> list[int]:
    """Those that lack any of the paths. One that has a folder must see all that the first does."""
    listed = [
        (part.relative_to(path), n, part.stat().st_size)
        for n, path in enumerate(paths if peers.rank == 0 else ())
        for part in parts_of(path)
    ]
    listed, sees = peers.first(listed), peers.gather(all(path.exists() for path in paths))
    if not all(sees):
        return [worker for worker, does in enumerate(sees) if not does]
    with peers.together():
        wanted = {(paths[n] / name, size) for name, n, size in listed}
        found = {(part, part.stat().st_size) for path in paths for part in parts_of(path)}
        for part, _ in sorted(wanted ^ found):
            raise UserError(
                f"The part {part} is missing on worker 0 or worker {peers.rank}, or differs "
                "between them. Give every worker the same folder, or give it to worker 0 alone."
            )
    return []


def _doubt_gaps(path: Path, parts: list[Path]) -> None:
    numbers = {int(x[1]) for part in parts if (x := re.match(r"part\D*(\d{1,6})(?!\w)", part.name))}
    if gaps := sorted(set(range(min(numbers, default=0), max(numbers, default=0))) - numbers):
        more = f", nor {len(gaps) - 1:,} others" * (len(gaps) > 1)
        warn(f"{path} has parts up to number {max(numbers)}, but no part {gaps[0]}{more}.")
