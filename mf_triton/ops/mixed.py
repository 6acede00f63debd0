"""`MixedTable`, and the kernels' view of it or of a plain tensor."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from mf_triton.errors import UserError, check_choice, check_number
from mf_triton.model.formats import MOST_GROUPS, Format, Precision, padded_width
from mf_triton.ops.checks import (
    FLOATS,
    INDICES,
    NUMBERS,
    check_device,
    check_finite,
    check_indices,
    check_size,
    check_tensor,
)
from mf_triton.ops.devices import kernels_on
from mf_triton.ops.optimisers import RowStep
from mf_triton.ops.tables import DTYPES, Table

Given = ParamSpec("Given")
R = TypeVar("R")

NAMES = {format.name.lower(): format for format in DTYPES}
ALIGNMENT = 16  # bytes; the kernels load whole vectors, and keep tags in an address's low bits


class Stored(NamedTuple):
    """Rows in memory, as the pools of a `Table` have them."""

    pools: Mapping[Format, Tensor]
    ends: list[int]
    formats: list[Format]
    factors: int

    @classmethod
    def of(cls, name: str, given: "Tensor | MixedTable") -> "Stored":
        """Return a table's rows, or a tensor's. Those are copied only if they need padding."""
        if isinstance(given, MixedTable):
            return given._stored
        check_tensor(name, given, FLOATS, (None, None))
        check_size(name, *given.shape)
        (rows, factors), pool = given.shape, given.detach()
        if factors < padded_width(factors):
            pool = torch.nn.functional.pad(pool, (0, padded_width(factors) - factors))
        if pool.data_ptr() % ALIGNMENT or not pool.is_contiguous():
            pool = pool.clone(memory_format=torch.contiguous_format)
        format = next(format for format, dtype in DTYPES.items() if dtype == pool.dtype)
        return cls({format: pool}, [rows], [format], factors)

    @classmethod
    def of_table(cls, table: Table) -> "Stored":
        pools = dict(zip(table.precision.tiers, table.pools, strict=True))
        return cls(pools, table.ends, table.formats, table.factors)

    @property
    def device(self) -> torch.device:
        return next(iter(self.pools.values())).device

    def table(self, precision: Precision | None = None, columns: Sequence[str] = ()) -> Table:
        """Return the kernels' view of these rows. The `precision` must have all their formats."""
        precision = precision or precision_for(self.formats)
        tiers = [precision.tiers.index(format) for format in self.formats]
        return Table(
            self.ends, tiers, self.factors, precision, self.device, columns, pools=self.pools
        )

    def gather(self, rows: Tensor) -> Tensor:
        """Return the fp32 values of (n,) int64 rows, which are in range."""
        if not len(rows):
            return rows.new_empty(0, self.factors, dtype=torch.float32)
        with current(self.device):
            return kernels_on(self.device, "lookups").gather(self.table(), rows.contiguous())

    def scatter(
        self,
        rows: Tensor,
        values: Tensor,
        key: int,
        *,
        stochastic: bool,
        step: RowStep | None = None,
    ) -> None:
        """Sum each row's values. Add that to the row, or take `step` against it."""
        if len(rows):
            table = self.table(precision_for(self.formats, stochastic))
            arguments = rows.contiguous(), values.float().contiguous(), key, step
            with current(self.device):
                kernels_on(self.device, "lookups").scatter(table, *arguments)


def precision_for(formats: Collection[Format], stochastic: bool = False) -> Precision:
    """Return the precision whose tiers have all these formats."""
    narrowest = min({*formats} - {Format.FP32}, key=lambda x: x.bits, default=Format.FP16)
    precision = Precision(narrowest, bool(stochastic))
    if not {*formats} <= {*precision.tiers}:
        raise UserError("Rows in bf16 go only with rows in fp32, and not with fp16 or int8.")
    return precision


def blank_table(
    formats: list[Format], ends: list[int], factors: int, device: torch.device
) -> Table:
    """Return a zeroed table, whose groups have these formats and ends."""
    check_size("The table", ends[-1], factors)
    check_device("The table", device)
    precision = precision_for(formats)
    return Table(ends, [*map(precision.tiers.index, formats)], factors, precision, device, ())


def current(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which kernels are launched on a device, and on its current stream."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def untraced(function: Callable[Given, R]) -> Callable[Given, R]:
    """Make `torch.compile` call a function as it is. Its own decorator is slow to import."""

    @wraps(function)
    def call(*arguments: Given.args, **options: Given.kwargs) -> R:
        may_trace = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if may_trace else function)(*arguments, **options)

    return call


def key_of(*seeds: int) -> int:
    """Return the 31 bits that a kernel draws its order and its noise from."""
    check_number("seed", seeds[0], 0, whole=True)
    return int(np.random.SeedSequence(seeds).generate_state(1)[0] >> 1)


class MixedTable:
    """A (rows, k) table whose groups of consecutive rows each have a number format.

    Args:
        values: what the rows start as, rounded to nearest. The table is on their device.
        formats: "int8", "fp16", "bf16" or "fp32", for all groups or for each. An int8 row has a
            scale of its own. bf16 goes only with fp32.
        ends: the row after each group's last. By default there is one group.
    """

    def __init__(
        self,
        values: Tensor,
        formats: str | Sequence[str] = "fp16",
        ends: Iterable[int] | None = None,
    ) -> None:
        check_tensor("values", values, NUMBERS, (None, None))
        ends = [len(values)] if ends is None else torch.as_tensor([*ends]).tolist()
        names = [formats] * len(ends) if isinstance(formats, str) else [*formats]
        is_whole = ends[-1:] == [len(values)] and all(isinstance(end, int) for end in ends)
        if not is_whole or [0, *ends] != sorted([0, *ends]) or len(ends) > MOST_GROUPS:
            raise UserError(f"ends must rise to {len(values)}, in up to {MOST_GROUPS:,} groups.")
        if len(names) != len(ends):
            raise UserError(f"There are {len(names)} formats, and ends makes {len(ends)} groups.")
        for name in names:
            check_choice("format", name, NAMES)
        table = blank_table([NAMES[x] for x in names], ends, values.shape[1], values.device)
        table.fill(values.detach().__getitem__)
        if not table.is_finite():
            raise UserError("values has some that are NaN, or too large for their format.")
        self._stored = Stored.of_table(table)

    def __len__(self) -> int:
        return self.ends[-1]

    def __repr__(self) -> str:
        return f"MixedTable(shape={tuple(self.shape)}, formats={self.formats}, ends={self.ends})"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self._stored.factors])

    @property
    def device(self) -> torch.device:
        return self._stored.device

    @property
    def ends(self) -> list[int]:
        return [*self._stored.ends]

    @property
    def formats(self) -> list[str]:
        return [format.name.lower() for format in self._stored.formats]

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._stored.pools.values())

    def read(self, rows: Tensor | None = None) -> Tensor:
        """Return a copy in fp32 of the rows at indices of any shape, or of all rows."""
        rows = torch.arange(len(self), device=self.device) if rows is None else rows
        check_tensor("rows", rows, INDICES, device=self.device)
        check_indices("rows", rows, len(self))
        return self._stored.gather(rows.flatten().long()).view(*rows.shape, self.shape[1])

    @untraced
    def add_(
        self, rows: Tensor, values: Tensor, *, stochastic: bool = True, seed: int | None = None
    ) -> Self:
        """Add (n, k) values to (n,) rows. A repeated row gets their sum, and is rounded once.

        Rows in int8 are always rounded stochastically. The default seed is drawn from PyTorch's.
        """
        check_tensor("rows", rows, INDICES, (None,), self.device)
        check_tensor("values", values, NUMBERS, (len(rows), self.shape[1]), self.device)
        check_indices("rows", rows, len(self))
        check_finite("values", values := values.detach().float())
        key = key_of(int(torch.randint(2**31, (), device="cpu")) if seed is None else seed)
        self._stored.scatter(rows.long(), values, key, stochastic=stochastic)
        return self

    def promote(self, groups: Iterable[int]) -> Self:
        """Move groups, by their numbers, from int8 to fp16 or from 16 bits to fp32."""
        chosen = torch.as_tensor([*groups] or torch.zeros(0, dtype=torch.int64))
        check_tensor("groups", chosen, INDICES, (None,))
        for group in chosen.tolist():
            check_number("group", group, 0, len(self.ends) - 1, whole=True)
        table = self._stored.table()
        table.promote(chosen.tolist())
        if not table.is_finite():
            raise UserError("Some values are NaN, or too large for fp16, so nothing was promoted.")
        self._stored = Stored.of_table(table)
        return self

    def to(self, device: torch.device | str) -> "MixedTable":
        """Return a copy of the table on a device, or the table itself if it is there."""
        check_device("The table", torch.device(device))
        pools = {format: pool.to(device) for format, pool in self._stored.pools.items()}
        moved = object.__new__(MixedTable)
        moved._stored = self._stored._replace(pools=pools)
        return self if moved.device == self.device else moved
