"""The file format of models and checkpoints: safetensors, with a versioned JSON header."""

import json
import math
import zlib
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import UserError
from ..files import replacing
from ..pieces import Arrays, pieces

# In bytes: the size from which a file is memory-mapped, and how much is read at a time.
MAPPED_FROM, PIECE = 2**26, 2**22


def checksum(text: str, arrays: Arrays) -> str:
    """Return, in hex, the CRC-32 of `text` followed by each array's name, type, shape and bytes."""
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), crc)
        for piece in _bytes_of(array):
            crc = zlib.crc32(piece, crc)
    return f"{crc:08x}"


def _bytes_of(array: NDArray[Any]) -> Iterator[Any]:
    """Yield an array's bytes in C order, as a series of buffers.

    An `np.memmap` must be a whole map, not a slice of one. It is read from its file, so that its
    pages do not stay in this process's memory.
    """
    if isinstance(array, np.memmap):
        with open(array.filename or "", "rb") as file:
            file.seek(array.offset)
            for done in range(0, array.nbytes, PIECE):
                yield file.read(min(PIECE, array.nbytes - done))
    else:
        yield from (np.ascontiguousarray(array[part]).data for part in pieces(array))


def _mapped(path: Path, file: Any, mode: Any) -> Arrays:
    """Return the arrays of an open safetensors `file` as memory maps in the `np.memmap` `mode`.

    The offsets are computed backwards, since the arrays lie back to back up to the end of the file.
    """
    arrays, end = {}, path.stat().st_size
    for name in reversed(file.offset_keys()):
        part = file.get_slice(name)
        shape = tuple(part.get_shape())
        arrays[name] = part[:0] if all(shape) else file.get_tensor(name)
        if size := math.prod(shape) * arrays[name].itemsize:
            end -= size
            arrays[name] = np.memmap(path, arrays[name].dtype, mode, end, shape)
    return arrays


def write_tensors(
    path: Path, kind: str, version: int, header: dict[str, Any], arrays: Arrays
) -> None:
    """Write the header and the arrays atomically to a safetensors file, with checksums."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(serialised(kind, version, header, arrays))


def serialised(kind: str, version: int, header: dict[str, Any], arrays: Arrays) -> Iterator[Any]:
    """Yield the bytes of such a file.

    They come a piece at a time, where the safetensors library's own writer would hold them all.
    """
    metadata = {
        "format": f"mf_triton {kind}",
        "format_version": str(version),
        "header": json.dumps(header, default=np.generic.item),
    }
    metadata["checksum"] = checksum(metadata["header"], arrays)
    metadata["header_checksum"] = checksum(metadata["header"], {})
    # The widest types go first, so that every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    index: dict[str, Any] = {"__metadata__": metadata}
    for name, end in zip(names, accumulate(arrays[name].nbytes for name in names), strict=True):
        array = arrays[name]
        index[name] = {
            "dtype": f"{array.dtype.kind.upper()}{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [end - array.nbytes, end],
        }
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from _bytes_of(arrays[name])


def deserialised(data: bytes, version: int) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays from the bytes that `serialised` gave, as in a pickle."""
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    _refuse_newer(metadata, version, "The pickle")
    return json.loads(metadata["header"]), safetensors.numpy.load(data)


def _refuse_newer(metadata: dict[str, str], version: int, source: object) -> None:
    if int(metadata["format_version"]) > version:
        raise UserError(
            f"{source} was written by a newer mf_triton: it has format version "
            f"{metadata['format_version']}, and this one reads up to {version}. Upgrade."
        )


def read_tensors(
    path: Path, kind: str, version: int, *, header_only: bool = False, mode: str = "c"
) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays of a `kind` file of format `version` or earlier.

    Raises a `UserError` if the file is missing, of another kind, newer or damaged. A file of
    `MAPPED_FROM` bytes or more is memory-mapped, and `mode` is passed to `np.memmap`.
    """
    if not path.is_file():
        raise UserError(f"There is no {kind} file at {path}.")
    foreign = UserError(f"{path} is not an mf_triton {kind} file.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"mf_triton {kind}":
                raise foreign
            _refuse_newer(metadata, version, path)
            if header_only or path.stat().st_size < MAPPED_FROM:
                arrays = {
                    name: file.get_tensor(name) for name in ([] if header_only else file.keys())
                }
            else:
                arrays = _mapped(path, file, mode)
            found = checksum(metadata["header"], arrays)
            # The earliest files have no checksums.
            if metadata.get("header_checksum" if header_only else "checksum", found) != found:
                raise UserError(f"{path} is damaged: its checksum is wrong. Copy or save it again.")
            return json.loads(metadata["header"]), {n: np.asarray(x) for n, x in arrays.items()}
    except UserError:
        raise
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        with path.open("rb") as file:
            opening = file.read(10)[8:]  # the header's length is followed by its JSON
        if not b'{"'.startswith(opening):
            raise foreign from error
        raise UserError(f"{path} is truncated or damaged. Copy or save it again.") from error
