"""The container of models and checkpoints: safetensors, with a versioned JSON header."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mf_triton.errors import UserError
from mf_triton.files import replacing

Arrays = dict[str, NDArray[Any]]


def write_tensors(
    path: Path, kind: str, version: int, header: dict[str, Any], arrays: Arrays
) -> None:
    metadata = {
        "format": f"mf_triton {kind}",
        "format_version": str(version),
        "header": json.dumps(header, default=np.generic.item),
    }
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would leave the file private to its owner
        try:
            save_file({k: np.ascontiguousarray(v) for k, v in arrays.items()}, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(mode)


def read_tensors(
    path: Path, kind: str, version: int, *, header_only: bool = False
) -> tuple[dict[str, Any], Arrays]:
    """The header and arrays of a file of this kind, written in this version or an earlier one."""
    if not path.is_file():
        raise UserError(f"There is no {kind} file at {path}.")
    foreign = UserError(f"{path} is not an mf_triton {kind} file.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"mf_triton {kind}":
                raise foreign
            if int(metadata["format_version"]) > version:
                raise UserError(
                    f"{path} was written by a newer mf_triton: it has format version "
                    f"{metadata['format_version']}, and this one reads up to {version}. Upgrade."
                )
            names = [] if header_only else file.keys()
            return json.loads(metadata["header"]), {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        with path.open("rb") as file:
            opening = file.read(10)[8:]  # the header's length is followed by its JSON
        if not b'{"'.startswith(opening):
            raise foreign from error
        raise UserError(f"{path} is truncated or damaged. Copy or save it again.") from error
