"""Factor matrices on the host, each row in its own format. Needs neither PyTorch nor Numba."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .formats import INT8_TOP, Format

Floats = NDArray[np.float32]
Selection = slice | np.ndarray  # some rows, as a slice or as positions
BATCH = 2**21  # values per batch, where a copy of a whole matrix would be large
SCALES = "scales"
KINDS = {"fp32": np.float32, "fp16": np.float16, "bf16": np.uint16, "int8": np.int8}
_NAMES = {int(format): format.name.lower() for format in Format}


class Matrix:
    """A (rows, k) matrix in mixed formats. Indexing by a slice or by positions gives fp32 rows.

    Attributes:
        formats: (rows,) uint8, each a `Format`.
        pools: by format name, the (rows, k) values in that format, in row order. bf16 is stored as
            its bits, in uint16. The key `SCALES` holds the int8 rows' scales, (int8 rows,) fp32.
        places: (rows,) int32, each row's index in its pool.
    """

    def __init__(self, formats: NDArray[np.uint8], pools: dict[str, Any]) -> None:
        self.formats, self.pools = formats, pools
        self.shape = len(formats), max(pools[x].shape[1] for x in pools.keys() - {SCALES})
        self._present = [format for format in Format if format.name.lower() in pools]
        self.places = np.full(len(formats), -1, np.int32)
        for format in self._present:
            places, name = np.flatnonzero(formats == format), format.name.lower()
            if (pools[name].shape, pools[name].dtype) != (
                (len(places), self.shape[1]),
                KINDS[name],
            ):
                raise ValueError(f"its {name} rows do not fit their formats")
            self.places[places] = np.arange(len(places))
        if self.places.min(initial=0) < 0 or len(pools.get(SCALES, ())) != len(
            pools.get("int8", ())
        ):
            raise ValueError("some of its rows are missing")

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix, (self.formats, self.pools)

    @classmethod
    def of(cls, values: Any) -> "Matrix":
        """Wrap a (rows, k) array as a matrix of fp32 rows. A `Matrix` is returned unchanged."""
        if isinstance(values, Matrix):
            return values
        return cls(np.zeros(len(values), np.uint8), {"fp32": np.asarray(values, np.float32)})

    @classmethod
    def blank(cls, formats: NDArray[np.uint8], k: int) -> "Matrix":
        """Return an uninitialised matrix of k columns, whose rows have the given formats."""
        counts = np.bincount(formats, minlength=len(Format))
        names = {x.name.lower(): counts[x] for x in Format if counts[x]} or {"fp32": 0}
        pools: dict[str, Any] = {name: np.empty((n, k), KINDS[name]) for name, n in names.items()}
        if "int8" in pools:
            pools[SCALES] = np.empty(names["int8"], np.float32)
        return cls(formats, pools)

    @classmethod
    def joined(cls, parts: Sequence["Matrix"]) -> "Matrix":
        """Concatenate the rows of several matrices."""
        names = dict.fromkeys(name for part in parts for name in part.pools)
        pools = {n: np.concatenate([x.pools[n] for x in parts if n in x.pools]) for n in names}
        return cls(np.concatenate([part.formats for part in parts]), pools)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return self[:].astype(dtype or np.float32, copy=False)

    def __getitem__(self, rows: Selection) -> Floats:
        formats, places = self.formats[rows], self.places[rows]
        values = np.empty((len(formats), self.shape[1]), np.float32)
        for format in self._present:
            chosen = formats == format
            if not chosen.any():
                continue
            stored = self._stored(format, places[chosen])
            if len(stored) == len(values):
                return stored.astype(np.float32, copy=False)
            values[chosen] = stored
        return values

    def row(self, at: int) -> np.ndarray:
        """Return one row as a (k,) array of fp16 or fp32, either of which fp32 holds exactly."""
        return self._stored(self.formats.item(at), self.places.item(at))

    def _stored(self, format: int, places: Any) -> np.ndarray:
        """Return the rows at `places` in one format's pool, with bf16 and int8 decoded to fp32."""
        stored = self.pools[_NAMES[format]][places]
        if format == Format.BF16:
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored * self.pools[SCALES][places, None] if format == Format.INT8 else stored

    def take(self, rows: Selection) -> "Matrix":
        """Return a matrix of the given rows (a slice or positions), bit for bit."""
        formats, places = self.formats[rows], self.places[rows]
        kinds = {name: Format[name.upper().replace("SCALES", "INT8")] for name in self.pools}
        return Matrix(formats, {n: x[places[formats == kinds[n]]] for n, x in self.pools.items()})

    def mapped(self, change: Callable[[Floats], Floats] | None = None, to: Any = None) -> "Matrix":
        """Return the matrix with `change` applied to its rows, rounded to nearest.

        `change` is given batches of fp32 rows. `to` is the result's format: one `Format`, an array
        with one for each row, or None to keep each row's own. If there is nothing to do, this
        matrix itself is returned.
        """
        formats = np.broadcast_to(self.formats if to is None else to, len(self)).astype(np.uint8)
        if change is None and np.array_equal(formats, self.formats):
            return self
        result = Matrix.blank(formats, self.shape[1])
        for rows in self.batches():
            result._write(rows, self[rows] if change is None else change(self[rows]))
        return result

    def scaled(self, by: float | np.ndarray) -> "Matrix":
        """Return the matrix times `by`, a number or a (rows,) array, rounded to nearest."""
        result, by = Matrix.blank(self.formats, self.shape[1]), np.broadcast_to(by, len(self))
        for rows in self.batches():
            result._write(rows, self[rows] * by[rows, None].astype(np.float32))
        return result

    def batches(self) -> Iterator[slice]:
        """Return slices that cover the rows, about `BATCH` values at a time."""
        size = BATCH // max(self.shape[1], 1)
        return (slice(first, first + size) for first in range(0, len(self), size))

    def _write(self, rows: slice, values: Floats) -> None:
        """Store fp32 values in a slice of rows, rounding to nearest in each row's format."""
        for format in self._present:
            chosen = self.formats[rows] == format
            places, stored = self.places[rows][chosen], values[chosen]
            if format == Format.BF16:
                bits = stored.view(np.uint32)
                stored = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            elif format == Format.INT8:
                scales = self.pools[SCALES][places] = abs(stored).max(axis=1, initial=0) / INT8_TOP
                stored = np.rint(stored / np.maximum(scales, np.finfo(np.float32).tiny)[:, None])
            self.pools[format.name.lower()][places] = stored


class Snapshot(NamedTuple):
    """The factors and columns of some rows of a table, as NumPy arrays on the host."""

    factors: Matrix
    columns: Floats  # (rows, the table's columns)

    def take(self, rows: Selection) -> "Snapshot":
        return Snapshot(self.factors.take(rows), self.columns[rows])


class Piece(NamedTuple):
    """Some rows of one of a run's tables, with the table's name and their row numbers."""

    table: str  # a side, with the prefix "best." for early stopping's copy of the best epoch
    rows: NDArray[np.integer]  # global row numbers
    values: Snapshot


def pack_snapshot(name: str, snapshot: Snapshot) -> dict[str, Any]:
    return pack_matrix(f"{name}.factors", snapshot.factors) | {f"{name}.columns": snapshot.columns}


def unpack_snapshot(name: str, arrays: dict[str, Any]) -> Snapshot:
    return Snapshot(unpack_matrix(f"{name}.factors", arrays), arrays[f"{name}.columns"])


def pack_matrix(name: str, matrix: Matrix) -> dict[str, Any]:
    """Return a matrix as plain arrays for a file, with keys that start with `name`."""
    pools = {f"{name}.{key}": pool for key, pool in matrix.pools.items()}
    return pools | {f"{name}.formats": matrix.formats}


def unpack_matrix(name: str, arrays: dict[str, Any]) -> Matrix:
    """Rebuild the matrix that `pack_matrix` stored under `name`."""
    pools = {key: arrays[f"{name}.{key}"] for key in (*KINDS, SCALES) if f"{name}.{key}" in arrays}
    return Matrix(arrays[f"{name}.formats"], pools)
