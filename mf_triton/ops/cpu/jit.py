"""How the CPU kernels are compiled, specialised and cached."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from numba import njit, types
from numba.extending import intrinsic, overload

from mf_triton.compiled import compiled
from mf_triton.ops.cpu.aliases import Builder, Context, Lowering, Signature, Value, Values
from mf_triton.ops.cpu.vectors import call

# Numba's cache notices edits to a kernel's own file only. Every cached kernel closes over this
# number, so that an edit to anything it inlines makes a new cache entry.
_INLINED_FROM = (
    "*.py",
    "../contract.py",
    "../arithmetics.py",
    "../optimisers.py",
    "../../model/formats.py",
)
_SOURCES = [path for pattern in _INLINED_FROM for path in Path(__file__).parent.glob(pattern)]
SOURCE_HASH = zlib.crc32(b"".join(map(Path.read_bytes, sorted(_SOURCES))))

# Without Numba's runtime (NRT), arrays are not reference-counted, and nothing can be allocated.
_BARE: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_CALLED = _BARE | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INLINED = _CALLED | {"forceinline": True}

kernel: Callable[[Callable[..., Any]], Any] = partial(compiled, **_BARE)
called: Callable[[Callable[..., Any]], Any] = njit(**_CALLED)
inlined: Callable[[Callable[..., Any]], Any] = njit(**_INLINED)


@intrinsic
def rarely(_: Context, condition: types.Type) -> Lowering:
    """Return the condition, marked as unlikely so that its branch takes no registers elsewhere."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        (flag,) = args
        return call(builder, "llvm.expect.i1", flag.type, flag, flag.type(0))

    return types.boolean(types.boolean), lower


def by_kind(default: Any) -> Any:
    """Make a function dispatch at compile time on the class of its first argument, a named tuple.

    This is `functools.singledispatch` for Numba: the decorated function is the default, and
    `@function.register(SomeTuple)` adds an implementation.
    """
    kinds: dict[type, Callable[..., Any]] = {}

    @overload(default, jit_options=_INLINED, strict=False)
    def choose(kind: Any, *_: Any) -> Callable[..., Any]:
        return kinds.get(kind.instance_class, default)

    default.register = lambda kind: lambda function: kinds.setdefault(kind, function)
    return default


def specialised(choose: Callable[[Any], Callable[..., Any]]) -> Any:
    """Return an inlined function whose body is `choose(the Numba type of its first argument)`."""

    def function(*_: Any) -> None:
        """Do nothing. This is a placeholder, which Numba replaces with the chosen body."""

    overload(function, jit_options=_INLINED, strict=False)(lambda first, *_: choose(first))
    return function
