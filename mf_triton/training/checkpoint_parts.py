"""Saves a distributed run's rows with `torch.distributed.checkpoint`, in one file for each worker.

Each `Piece` of rows is one saved item, and is built only when it is about to be written. The
checkpoint's header says where each item lies, so reading needs neither the same workers nor that
library's pickled index.
"""

import io
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mf_triton.errors import UserError
from mf_triton.files import writing
from mf_triton.model.matrices import Piece, pack_snapshot, unpack_snapshot
from mf_triton.model.tensor_files import checksum

PREFIX, DIGITS = "checkpoint-", 12


class Part(NamedTuple):
    """The location of one saved `Piece`, as a range of bytes in a file."""

    file: str  # relative to the run's folder
    offset: int
    length: int


def new_place(folder: Path) -> Path:
    """Create and return a folder for a new checkpoint's parts, leaving the last one's intact."""
    place = folder / f"{PREFIX}{secrets.token_hex(DIGITS // 2)}"
    with writing(place):
        place.mkdir()
    return place


def remove_parts(folder: Path, but: list[Part]) -> None:
    """Delete every folder of checkpoint parts, except those that hold a part in `but`."""
    kept = {Path(part.file).parts[0] for part in but}
    for place in folder.glob(PREFIX + "[0-9a-f]" * DIGITS):
        if place.name not in kept:
            shutil.rmtree(place, ignore_errors=True)


def write_parts(
    place: Path, rank: int, count: int, pieces: Iterator[Piece], *, together: bool
) -> list[Part]:
    """Write this worker's `count` pieces to the folder `place`, and return every worker's parts.

    If `together` is true, all workers must make this call. Otherwise this worker writes alone.
    """
    import torch
    import torch.distributed.checkpoint as dcp

    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, write_item: Any, object: Any) -> Any:
            table, rows, values = next(pieces)
            arrays = pack_snapshot("values", values) | {"rows": rows}
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            item = table, tensors, checksum(place.name + table, arrays)
            return super().transform_object(write_item, item)

    items: dict[str, Any] = {f"{rank}/{n}": None for n in range(count)}
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns if a worker writes alone.
            saved = dcp.save(items, checkpoint_id=place, planner=Planner(), no_dist=not together)
    except dcp.CheckpointException as failed:
        shutil.rmtree(place, ignore_errors=True)
        worker, (error, _) = min(failed.failures.items())
        with writing(f"worker {worker}'s part of {place}"):
            raise error from None
    found = saved.storage_data.values()
    return sorted(Part(f"{place.name}/{x.relative_path}", x.offset, x.length) for x in found)


def read_part(folder: Path, part: Part) -> Piece:
    """Read one piece and verify its checksum. Raise `UserError` if it is missing or damaged."""
    import torch

    path = folder / part.file
    remedy = "Copy the run's folder again, or start a new run."
    if not path.is_file():
        raise UserError(f"Cannot resume: the checkpoint's part {path} is missing. {remedy}")
    damaged = UserError(f"Cannot resume: the checkpoint's part {path} is damaged. {remedy}")
    try:
        with path.open("rb") as file:
            file.seek(part.offset)
            table, tensors, signed = torch.load(
                io.BytesIO(file.read(part.length)), weights_only=True
            )
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        is_whole = checksum(path.parent.name + table, arrays) == signed
    except Exception as error:  # PyTorch raises whatever its parsers do.
        raise damaged from error
    if not is_whole:
        raise damaged
    return Piece(table, arrays["rows"], unpack_snapshot("values", arrays))
