"""Asking for memory before it is needed."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.cpu.jit import inlined
from mf_triton.cpu.rows import is_narrow, vector_lanes, width_of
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
def prefetch(storage: Any, address: Any) -> None:
    """A whole row."""
    if is_narrow(storage, address):
        for offset in range(0, min(2 * width_of(storage), LONGEST), CACHE_LINE):
            _line(address + offset)
    else:
        for offset in range(0, min(4 * width_of(storage), LONGEST), CACHE_LINE):
            _line(address + offset)


@inlined
def prefetch_vector(storage: Any, address: Any, index: Any) -> None:
    """One vector of a row. Requests that are spread through a loop do not stall as a burst does."""
    _line(address + index * vector_lanes(storage) * (2 if is_narrow(storage, address) else 4))
