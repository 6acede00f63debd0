"""Names for what the Numba code passes around. Numba infers the types; these are for the reader."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating]
Ints: TypeAlias = NDArray[np.integer]
Flags: TypeAlias = NDArray[np.bool_]

# These values exist inside a kernel. They are `Any` because a type checker would apply NumPy's
# rules for scalars, which do not hold there.
Float: TypeAlias = Any  # an fp32 number
Position: TypeAlias = Any  # an array index, unsigned so that Numba skips its test for negatives
Address: TypeAlias = Any  # a row's int64 address, with one of `index.TAGS` in its low bits
Key: TypeAlias = Any  # a uint32 of rounding noise
Record: TypeAlias = Any  # an `index.RECORD`
Records: TypeAlias = Any  # an array of records
Kind: TypeAlias = Any  # a named tuple for an arithmetic, whose class picks the code
Rule: TypeAlias = Any  # a named tuple from `sgd.backward`, whose class also picks the code

# These types are used by the functions that emit LLVM code.
Context: TypeAlias = BaseContext
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Values: TypeAlias = Sequence[ir.Value]
Lowering: TypeAlias = tuple[Signature, Callable[..., ir.Value]]
