"""The container of models and checkpoints: safetensors, with a versioned JSON header."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mf_triton.errors import UserError
from mf_triton.files import replacing

Arrays = dict[str, NDArray[Any]]


def checksum(text: str, arrays: Arrays) -> str:
    """The CRC-32 of a text, and then of each array's name, type, shape and bytes."""
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"


def write_tensors(
    path: Path, kind: str, version: int, header: dict[str, Any], arrays: Arrays
) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {
        "format": f"mf_triton {kind}",
        "format_version": str(version),
        "header": json.dumps(header, default=np.generic.item),
    }
    metadata["checksum"] = checksum(metadata["header"], arrays)
    metadata["header_checksum"] = checksum(metadata["header"], {})
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would leave the file private to its owner
        try:
            save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        _sort_metadata(temporary)
        temporary.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """safetensors writes the metadata in a different order each time."""
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        index = json.loads(file.read(length))
        index["__metadata__"] = dict(sorted(index["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(index, separators=(",", ":")).encode().ljust(length))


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
            arrays = {name: file.get_tensor(name) for name in names}
            found = checksum(metadata["header"], arrays)
            # The earliest files have no checksums.
            if metadata.get("header_checksum" if header_only else "checksum", found) != found:
                raise UserError(f"{path} is damaged: its checksum is wrong. Copy or save it again.")
            return json.loads(metadata["header"]), arrays
    except UserError:
        raise
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        with path.open("rb") as file:
            opening = file.read(10)[8:]  # the header's length is followed by its JSON
        if not b'{"'.startswith(opening):
            raise foreign from error
        raise UserError(f"{path} is truncated or damaged. Copy or save it again.") from error
