"""Asking for memory before it is needed."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.kernels.cpu.aliases import (
    Address,
    Builder,
    Context,
    Lowering,
    Position,
    Signature,
    Value,
    Values,
)
from mf_triton.kernels.cpu.jit import inlined, rarely
from mf_triton.kernels.cpu.rows import I64, Row, is_narrow, narrow, size_of, wide
from mf_triton.kernels.cpu.vectors import I32, call

CACHE_LINE = 64
LONGEST = 16 * CACHE_LINE  # Past this many bytes of a row, the hardware follows by itself.
POINTER = ir.IntType(8).as_pointer()


def _fetch(builder: Builder, pointer: Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic
def _line(_: Context, address: types.Type) -> Lowering:
    return types.void(types.int64), lambda _, b, __, args: _fetch(b, b.inttoptr(args[0], POINTER))


@intrinsic
def prefetch_record(_: Context, record: types.Type) -> Lowering:
    return types.void(record), lambda _, b, __, args: _fetch(b, b.bitcast(args[0], POINTER))


@intrinsic
def _lines(_: Context, row: Row, done: Row) -> Lowering:
    """What a row has beyond the size of another."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        offsets = list(range(done.size, min(row.size, done.size + LONGEST), CACHE_LINE))
        if row.size % CACHE_LINE:  # Such rows straddle lines.
            offsets.append(row.size - 1)
        for offset in offsets:
            _fetch(builder, builder.inttoptr(builder.add(args[0], I64(offset)), POINTER))

    return types.void(row, done), lower


@inlined
def prefetch_part(storage: Row, address: Address, c: Position) -> None:
    """Part of a row, in each pass of a loop over vectors: a burst of requests would stall.

    The parts add up to a row of the storage's format. `prefetch_rest` does what may be left.
    """
    offset = c * (size_of(storage) // len(storage))
    if offset % CACHE_LINE == 0:
        _line(address + offset)


@inlined
def prefetch_rest(storage: Row, address: Address) -> None:
    if rarely(not is_narrow(storage, address)):
        _lines(wide(storage, address), storage)
    else:
        _lines(narrow(storage, address), storage)


@inlined
def prefetch_row(storage: Row, address: Address) -> None:
    for c in range(len(storage)):
        prefetch_part(storage, address, c)
    prefetch_rest(storage, address)
