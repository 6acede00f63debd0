"""The checkpoint file, and the test of whether a run may continue from it. Needs no PyTorch."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mf_triton.errors import UserError
from mf_triton.model.matrices import Matrix, Piece, Snapshot, pack_snapshot, unpack_snapshot
from mf_triton.model.tensor_files import read_tensors, write_tensors
from mf_triton.pieces import Arrays, pieces, release
from mf_triton.settings import Settings, flatten
from mf_triton.training.checkpoint_parts import Part, read_part, remove_parts

FILE_NAME = "checkpoint.safetensors"
FORMAT_VERSION = 2

# A run cannot resume if a setting with one of these prefixes has changed, unless it is in _FREE:
# the rest of the run would be another experiment. The data is compared by its fingerprint.
_DECISIVE = ("method.", "precision", "train.", "seed", "distributed.mode", "warm_start")
_FREE = (
    "train.epochs",
    "train.lanes",
    "train.warps",
    "train.stream",
    "train.safeguard",
    "method.lookup",
    "method.stochastic",  # `precision` says the same
)


def side_of(table: str) -> str:
    """Return the side of a table, from a name such as "user" or "best.user"."""
    return table.removeprefix("best.")


def write_checkpoint(
    folder: Path, header: dict[str, Any], rows: dict[str, Snapshot], parts: list[Part] | None = None
) -> None:
    """Write the checkpoint file, with either the rows or the list of parts that already hold them.

    The parts of earlier checkpoints are deleted only after the file is written.
    """
    arrays: Arrays = {}
    for name, snapshot in rows.items():
        arrays |= pack_snapshot(name, snapshot)
    header = header | {"parts": parts or []}
    write_tensors(folder / FILE_NAME, "checkpoint", FORMAT_VERSION, header, arrays)
    remove_parts(folder, but=header["parts"])


def read_header(folder: str | Path) -> dict[str, Any]:
    """Return the header of the checkpoint in a folder, converted to the current format."""
    path = Path(folder).expanduser() / FILE_NAME
    if not path.is_file():
        finished = (
            " The run there has finished." if path.with_name("model.safetensors").exists() else ""
        )
        raise UserError(f"Cannot resume: there is no {FILE_NAME} in {folder}.{finished}")
    header = read_tensors(path, "checkpoint", FORMAT_VERSION, header_only=True)[0]
    header["settings"]["train"].setdefault("prior", 0.0)  # An older checkpoint has no prior.
    if "promoted" in (state := header["trainer"] or {}):  # Version 1 has two tiers.
        state["tiers"] = {side: list(map(int, x)) for side, x in state.pop("promoted").items()}
    return header


def read_rows(folder: str | Path) -> Iterator[Piece]:
    """Yield the rows of the checkpoint in a folder, a piece at a time, from any format version."""
    folder = Path(folder).expanduser()
    header, arrays = read_tensors(folder / FILE_NAME, "checkpoint", FORMAT_VERSION, mode="r")
    yield from (read_part(folder, Part(*part)) for part in header.get("parts", ()))
    for name, array in arrays.items():
        if name.endswith(".columns"):
            whole = unpack_snapshot(table := name.removesuffix(".columns"), arrays)
            for part in whole.factors.batches():
                yield Piece(table, np.arange(*part.indices(len(array))), whole.take(part))
                release(*arrays.values())
        elif "." not in side_of(name):  # Version 1 has each row in fp32, followed by its column.
            for part in pieces(array):
                rows = Snapshot(Matrix.of(array[part, :-1]), array[part, -1:])
                yield Piece(name, np.arange(*part.indices(len(array))), rows)


def check_settings(header: dict[str, Any], settings: Settings) -> None:
    """Raise `UserError` if the settings have changed in a way that forbids resuming."""
    # A setting that an earlier release lacked has a default that behaves as that release did.
    before = flatten(asdict(Settings())) | flatten(header["settings"])
    now = flatten(asdict(settings))
    changes = [
        f"{key.removesuffix('.name')} was {value} and is now {now[key]}"
        for key, value in before.items()
        if key.startswith(_DECISIVE) and key not in _FREE and now[key] != value
    ]
    done = len(header["trainer"]["history"]) if header["trainer"] else 0
    if done > settings.train.epochs:
        changes.append(f"train.epochs is {settings.train.epochs}, but {done} are done")
    if changes:
        raise UserError(
            f"Cannot resume: {'; '.join(changes)}. Undo the change, or start a new run."
        )


def check_data(header: dict[str, Any], settings: Settings, data: dict[str, Any]) -> None:
    """Raise `UserError`, naming the differences, if the data is not what the run started on."""
    if all(header["data"].get(key) == data.get(key) for key in ("fingerprint", "features")):
        return
    before = (
        {"features": None} | header["data"] | flatten(header["settings"]["dataset"], "dataset.")
    )
    now = {"features": None} | data | flatten(asdict(settings.dataset), "dataset.")
    changes = [
        f"{key} was {value} and is now {now[key]}"
        for key, value in before.items()
        if now[key] != value
    ]
    raise UserError(f"Cannot resume: the data has changed ({'; '.join(changes)}). Start a new run.")
