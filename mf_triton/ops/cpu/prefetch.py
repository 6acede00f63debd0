"""Prefetch rows and records into the cache before they are needed."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.ops.cpu.aliases import (
    Address,
    Builder,
    Context,
    Lowering,
    Position,
    Signature,
    Value,
    Values,
)
from mf_triton.ops.cpu.jit import inlined, rarely
from mf_triton.ops.cpu.rows import I64, Row, is_narrow, narrow, size_of, wide
from mf_triton.ops.cpu.vectors import I32, call

CACHE_LINE = 64
LONGEST = 16 * CACHE_LINE  # After this many bytes of a row, the hardware prefetcher takes over.
POINTER = ir.IntType(8).as_pointer()


def _fetch(builder: Builder, pointer: Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic
def _line(_: Context, address: types.Type) -> Lowering:
    """Prefetch the cache line at an address."""
    return types.void(types.int64), lambda _, b, __, args: _fetch(b, b.inttoptr(args[0], POINTER))


@intrinsic
def prefetch_record(_: Context, record: types.Type) -> Lowering:
    return types.void(record), lambda _, b, __, args: _fetch(b, b.bitcast(args[0], POINTER))


@intrinsic
def _lines(_: Context, row: Row, done: Row) -> Lowering:
    """Prefetch the part of `row` beyond the size of `done`, and its end if it straddles lines."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        offsets = list(range(done.size, min(row.size, done.size + LONGEST), CACHE_LINE))
        if row.size % CACHE_LINE:  # Such rows straddle lines.
            offsets.append(row.size - 1)
        for offset in offsets:
            _fetch(builder, builder.inttoptr(builder.add(args[0], I64(offset)), POINTER))

    return types.void(row, done), lower


@inlined
def prefetch_part(storage: Row, address: Address, c: Position) -> None:
    """Prefetch the part of a row that corresponds to its c-th vector.

    Call this in each iteration of a loop over vectors, since a burst of requests would stall the
    core. The parts add up to a row of the storage's format, and `prefetch_rest` covers any
    remainder.
    """
    offset = c * (size_of(storage) // len(storage))
    if offset % CACHE_LINE == 0:
        _line(address + offset)


@inlined
def prefetch_rest(storage: Row, address: Address) -> None:
    """Prefetch what `prefetch_part` leaves out, such as the rest of a row in a wider format."""
    if rarely(not is_narrow(storage, address)):
        _lines(wide(storage, address), storage)
    else:
        _lines(narrow(storage, address), storage)


@inlined
def prefetch_row(storage: Row, address: Address) -> None:
    for c in range(len(storage)):
        prefetch_part(storage, address, c)
    prefetch_rest(storage, address)
