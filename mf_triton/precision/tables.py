"""One side's factors, each row in either a 16-bit pool or an fp32 pool."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.precision.formats import Format, Precision, padded_width

DTYPES = {Format.FP16: torch.float16, Format.BF16: torch.bfloat16}
HUGE_PAGE = 2**21
STRETCH = 2**21  # values


class Stored(NamedTuple):
    """Some rows of a table, bit for bit."""

    biases: Tensor
    narrow: Tensor  # those of them that are in the 16-bit pool
    wide: Tensor


class FactorTable:
    """The rows and biases of the users, or of the items.

    Attributes:
        narrow, wide: the pools, (rows in the pool, width), 16-bit and fp32.
        biases: (rows,) fp32.
        ends: the row after each group's last. A group may be empty.
        promoted: whether each group lives in the wide pool.
        places: (rows,) int32. Row r is `narrow[p]` if p = places[r] >= 0, else `wide[~p]`.
    """

    def __init__(
        self,
        ends: Sequence[int],
        promoted: Sequence[bool],
        factors: int,
        precision: Precision,
        device: torch.device,
    ) -> None:
        self.ends = list(ends)
        self.factors = factors
        self.width = padded_width(factors)
        self.precision = precision
        self.device = device
        self.biases = torch.zeros(len(self), device=device)
        self._allocate(promoted)

    def __len__(self) -> int:
        return self.ends[-1]

    @property
    def nbytes(self) -> int:
        return self.narrow.nbytes + self.wide.nbytes

    def spans(self) -> Iterator[tuple[int, int]]:
        """Each group's first row and end."""
        return zip([0, *self.ends], self.ends, strict=False)

    def group(self, index: int) -> Tensor:
        """A view of one group's rows in their pool."""
        first = self.ends[index - 1] if index else 0
        pool = self.wide if self.promoted[index] else self.narrow
        return pool[self.offsets[index] :][: self.ends[index] - first]

    def promote(self, groups: Sequence[int]) -> None:
        """Move groups to the fp32 pool, exactly, and shrink the 16-bit pool."""
        if not groups:
            return
        before = [self.group(index) for index in range(len(self.ends))]
        self._allocate([wide or index in groups for index, wide in enumerate(self.promoted)])
        for index, rows in enumerate(before):
            self.group(index).copy_(rows)

    def read(self, rows: Tensor) -> Tensor:
        """The given rows in fp32, each with its bias after it: (len(rows), factors + 1)."""
        values = torch.empty(len(rows), self.factors + 1, device=self.device)
        for pool, chosen, indices in self._by_pool(rows):
            found = pool.index_select(0, indices)[:, : self.factors]
            # A slice converts as it copies, and an index does not.
            values[chosen, :-1] = found if isinstance(chosen, slice) else found.float()
        values[:, -1] = self.biases[rows]
        return values

    def write(self, rows: Tensor, values: Tensor, random: torch.Generator | None = None) -> None:
        """The reverse of `read`. Rounds to nearest, unless stochastic rounding has a generator."""
        for pool, chosen, indices in self._by_pool(rows):
            factors = values[chosen, :-1]
            if random is not None and self.precision.stochastic and pool is self.narrow:
                factors = _round_stochastically(factors, pool.dtype, random)
            pool[indices, : self.factors] = factors.to(pool.dtype)
        self.biases[rows] = values[:, -1]

    def is_narrow(self, rows: Tensor) -> Tensor:
        return self.places.index_select(0, rows) >= 0

    def extract(self, rows: Tensor, into: Stored | None = None) -> Stored:
        sources, indices = (self.biases, self.narrow, self.wide), (rows, *self._in_pools(rows))
        parts = zip(sources, indices, into or (None,) * 3, strict=True)
        return Stored(*(torch.index_select(x, 0, at, out=out) for x, at, out in parts))

    def insert(self, rows: Tensor, stored: Stored) -> None:
        """The reverse of `extract`, for rows that are in the same pools as they were there."""
        narrow, wide = self._in_pools(rows)
        self.biases.index_copy_(0, rows, stored.biases)
        _put_rows(self.narrow, narrow, stored.narrow)
        _put_rows(self.wide, wide, stored.wide)

    def subset(self, rows: Tensor) -> "FactorTable":
        """A copy of some ascending rows, in the same groups."""
        ends = torch.searchsorted(rows, rows.new_tensor(self.ends)).tolist()
        table = FactorTable(ends, self.promoted, self.factors, self.precision, self.device)
        table.insert(torch.arange(len(rows), device=self.device), self.extract(rows))
        return table

    def stretches(self) -> Iterator[Tensor]:
        """All the rows, few enough at a time that a copy of them is small."""
        return iter(torch.arange(len(self), device=self.device).split(STRETCH // self.width))

    def is_finite(self) -> bool:
        parts = (part for part in (self.narrow, self.wide, self.biases) if part.numel())
        return all(bool(torch.stack(torch.aminmax(part)).isfinite().all()) for part in parts)

    def _by_pool(self, rows: Tensor) -> list[tuple[Tensor, Any, Tensor]]:
        """Each pool in use, which of the rows it holds, and their indices in it."""
        places = self.places.index_select(0, rows)
        if not len(self.wide):
            return [(self.narrow, slice(None), places)]
        if not len(self.narrow):
            return [(self.wide, slice(None), ~places)]
        narrow, wide = (places >= 0).nonzero()[:, 0], (places < 0).nonzero()[:, 0]
        return [(self.narrow, narrow, places[narrow]), (self.wide, wide, ~places[wide])]

    def _in_pools(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of some rows in the 16-bit pool, and those of the rest in the fp32 pool."""
        found = {pool is self.wide: indices for pool, _, indices in self._by_pool(rows)}
        return found.get(False, rows[:0]), found.get(True, rows[:0])

    def _allocate(self, promoted: Sequence[bool]) -> None:
        """Make zeroed pools in which the groups of each precision lie back to back."""
        self.promoted = list(promoted)
        self.offsets: list[int] = []
        sizes = [0, 0]
        for (first, end), wide in zip(self.spans(), self.promoted, strict=True):
            self.offsets.append(sizes[wide])
            sizes[wide] += end - first
        self.narrow = _pool(sizes[False], self.width, DTYPES[self.precision.format], self.device)
        self.wide = _pool(sizes[True], self.width, torch.float32, self.device)
        wide_rows = self.per_row(self.promoted).bool()
        shifts = [at - first for at, (first, _) in zip(self.offsets, self.spans(), strict=True)]
        places = self.per_row(shifts) + torch.arange(len(self), device=self.device).int()
        self.places = torch.where(wide_rows, ~places, places)

    def per_row(self, values: Sequence[int]) -> Tensor:
        """One integer a group, spread over the groups' rows: (rows,) int32."""
        sizes = torch.tensor([end - first for first, end in self.spans()], device=self.device)
        return torch.tensor(values, dtype=torch.int32, device=self.device).repeat_interleave(sizes)


def _put_rows(pool: Tensor, indices: Tensor, rows: Tensor) -> None:
    """PyTorch scatters an element at a time, so give it 16-bit values in pairs."""
    pool.view(torch.int32).index_copy_(0, indices.long(), rows.view(torch.int32))


def _round_stochastically(values: Tensor, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    limits = torch.finfo(dtype)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=limits.smallest_normal) * limits.eps
    steps = values / spacing
    upwards = (
        torch.rand(values.shape, generator=random, device=values.device) < steps - steps.floor()
    )
    return (steps.floor() + upwards) * spacing


def _pool(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeroed rows. On the CPU they come from NumPy, which asks Linux for huge pages."""
    if device.type != "cpu" or rows == 0:
        return torch.zeros(rows, width, dtype=dtype, device=device)
    size = rows * width * dtype.itemsize
    memory = np.zeros(size + 2 * HUGE_PAGE, np.uint8)
    aligned = memory[-memory.ctypes.data % HUGE_PAGE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(rows, width)
