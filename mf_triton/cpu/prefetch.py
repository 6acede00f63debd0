"""Asking for memory before it is needed."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.cpu.jit import inlined
from mf_triton.cpu.rows import address_of, either_pool, size_of
from mf_triton.cpu.vectors import I32, call

CACHE_LINE = 64
LONGEST = 16 * CACHE_LINE  # Past this many bytes of a row, the hardware follows by itself.
POINTER = ir.IntType(8).as_pointer()


def _fetch(builder: ir.IRBuilder, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic
def _line(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, b, __, args: _fetch(b, b.inttoptr(args[0], POINTER))


@intrinsic
def prefetch_record(_: Any, record: Any) -> Any:
    return types.void(record), lambda _, b, __, args: _fetch(b, b.bitcast(args[0], POINTER))


@inlined
def _lines(address: Any, start: int, end: int) -> None:
    for offset in range(start, min(end, start + LONGEST), CACHE_LINE):
        _line(address + offset)
    if end % CACHE_LINE:  # Such rows straddle lines.
        _line(address + end - 1)


@either_pool
def prefetch(storage: Any, row: Any) -> None:
    """A whole row."""
    _lines(address_of(row), 0, size_of(row))


@inlined
def prefetch_part(storage: Any, address: Any, c: Any) -> None:
    """Part of a row, in each turn of a loop over vectors: a burst of requests would stall.

    The parts add up to a row of the storage's format. `prefetch_rest` does what may be left.
    """
    offset = c * (size_of(storage) // len(storage))
    if offset % CACHE_LINE == 0:
        _line(address + offset)


@either_pool
def prefetch_rest(storage: Any, row: Any) -> None:
    _lines(address_of(row), size_of(storage), size_of(row))
