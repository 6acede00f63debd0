"""Arrays that may be larger than memory: mapped from files, and read or written in pieces."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .files import writing
from .machine import resident_memory

Arrays = dict[str, NDArray[Any]]
PIECE = 2**21  # the default number of values in a piece
COPY_SHARE = 0.1  # A copy in a spool may add this share to the process's memory.
MAPPED_AT_ONCE = 2**21  # the most bytes that the kernel maps in around a byte that is touched


def pieces(*arrays: NDArray[Any], size: int = 0) -> Iterator[slice]:
    """Yield consecutive slices that cover the rows of equally long arrays.

    Each slice has `size` rows, or by default about `PIECE` values of the first array. When the
    caller has finished with a slice, its rows of every array are passed to `release`.
    """
    size = size or PIECE // max(math.prod(arrays[0].shape[1:]), 1)
    for first in range(0, len(arrays[0]), size):
        yield (part := slice(first, first + size))
        release(*(array[part] for array in arrays))


def release(*arrays: NDArray[Any]) -> None:
    """Drop from resident memory the pages of those arrays that are read-only memory maps.

    The arrays stay valid: their pages are read from the file again when they are next touched.
    """
    for array in arrays:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if array.size and isinstance(owner, mmap.mmap) and hasattr(owner, "madvise"):
            whole = np.frombuffer(owner, np.uint8)
            start = max(0, array.ctypes.data - whole.ctypes.data - MAPPED_AT_ONCE)
            if not whole.flags.writeable:
                start -= start % mmap.PAGESIZE
                owner.madvise(mmap.MADV_DONTNEED, start, array.nbytes + 3 * MAPPED_AT_ONCE)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of the array that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


def nameless_file(folder: Path | None) -> IO[bytes]:
    """Open an unbuffered temporary file that vanishes when this process ends, even if killed.

    It is in `folder`, or in the system's temporary folder if that is None.
    """
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def write_all(file: IO[bytes], array: NDArray[Any]) -> None:
    """Write all of an array's bytes to an unbuffered file, which may accept only some per call."""
    left = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    while len(left):
        left = left[file.write(left.data) :]


class Column:
    """An array that is built by appending values, and grows without being copied."""

    def __init__(self, dtype: Any) -> None:
        self._room, self._size = np.empty(0, dtype), 0

    def __len__(self) -> int:
        return self._size

    def room_for(self, count: int) -> NDArray[Any]:
        """Return the place of the next `count` values. It is valid until the column next grows.

        To ask for all the room at first saves time, since NumPy then gets huge pages.
        """
        end = self._size + count
        if not self._size and end > len(self._room):
            self._room = np.empty(end, self._room.dtype)
        elif end > len(self._room):
            self._room.resize(end, refcheck=False)
        return self._room[self._size : end]

    def advance(self, count: int) -> None:
        """Append the `count` values that were written to the place that `room_for` returned."""
        self._size += count

    def append(self, values: NDArray[Any]) -> None:
        self.room_for(len(values))[:] = values
        self.advance(len(values))

    def finish(self) -> NDArray[Any]:
        return self._room[: self._size]


class Spool:
    """Named arrays that are built by appending rows.

    They are kept in temporary files in `folder`, or in memory if that is None.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stores: dict[str, Any] = {}
        self._kinds: Arrays = {}  # an empty array for each name, to keep its dtype and row shape

    def append(self, arrays: Arrays) -> None:
        with writing(self._folder):
            for name, array in arrays.items():
                if name not in self._stores:
                    self._kinds[name] = array[:0].copy()
                    self._stores[name] = (
                        nameless_file(self._folder) if self._folder else bytearray()
                    )
                if self._folder:
                    write_all(self._stores[name], array)
                else:
                    self._stores[name] += np.ascontiguousarray(array).data

    def finish(self) -> Arrays:
        """Return the complete arrays by name. Those kept on disk are read-only memory maps."""
        arrays = self._kinds
        for name, store in self._stores.items():
            kind = arrays[name]
            if store.tell() if self._folder else store:
                flat = (
                    np.memmap(store, kind.dtype, "r")
                    if self._folder
                    else np.frombuffer(store, kind.dtype)
                )
                arrays[name] = np.asarray(flat).reshape(-1, *kind.shape[1:])
            if self._folder:
                store.close()
        return arrays


def spool_for(size: int, folder: Path | None) -> Spool:
    """Return a spool for a copy of `size` bytes: in memory if that is little, else in `folder`."""
    return Spool(folder if size > COPY_SHARE * resident_memory() else None)
