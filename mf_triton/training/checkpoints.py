"""The checkpoint file, and the test of whether a run may continue from it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mf_triton.errors import UserError
from mf_triton.settings import Settings, flatten
from mf_triton.storage.matrices import Matrix, Snapshot, pack_matrix, unpack_matrix
from mf_triton.tensor_files import Arrays, read_tensors, write_tensors

FILE_NAME = "checkpoint.safetensors"
FORMAT_VERSION = 2

# A change to these would make the rest of the run another experiment. The data has a fingerprint.
_DECISIVE = ("method.", "precision", "train.", "seed", "distributed.mode", "warm_start")
_FREE = ("train.epochs", "train.lanes", "train.warps", "method.lookup")


def write_checkpoint(folder: Path, header: dict[str, Any], rows: dict[str, Snapshot]) -> None:
    arrays: Arrays = {}
    for name, (factors, columns) in rows.items():
        arrays |= pack_matrix(f"{name}.factors", factors) | {f"{name}.columns": columns}
    write_tensors(folder / FILE_NAME, "checkpoint", FORMAT_VERSION, header, arrays)


def read_checkpoint(
    folder: str | Path, *, header_only: bool = False
) -> tuple[dict[str, Any], dict[str, Snapshot]]:
    path = Path(folder).expanduser() / FILE_NAME
    if not path.is_file():
        finished = (
            " The run there has finished." if path.with_name("model.safetensors").exists() else ""
        )
        raise UserError(f"Cannot resume: there is no {FILE_NAME} in {folder}.{finished}")
    header, arrays = read_tensors(path, "checkpoint", FORMAT_VERSION, header_only=header_only)
    header["settings"]["train"].setdefault("prior", 0.0)  # as it was before there was one
    if "promoted" in (state := header["trainer"] or {}):
        # Version 1 has two tiers, and every row in fp32, followed by its one column.
        state["tiers"] = {side: list(map(int, x)) for side, x in state.pop("promoted").items()}
        return header, {n: Snapshot(Matrix.of(x[:, :-1]), x[:, -1:]) for n, x in arrays.items()}
    names = (name.removesuffix(".columns") for name in arrays if name.endswith(".columns"))
    return header, {
        name: Snapshot(unpack_matrix(f"{name}.factors", arrays), arrays[f"{name}.columns"])
        for name in names
    }


def check_settings(header: dict[str, Any], settings: Settings) -> None:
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
    """Compare a data set's sizes and fingerprint with those that the run started on."""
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
