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

# Inside a kernel, where NumPy's rules for scalars, which a type checker would apply, do not hold.
Float: TypeAlias = Any  # an fp32 number
Position: TypeAlias = Any  # in an array; unsigned, so that Numba does not test for a negative one
Address: TypeAlias = Any  # of a row: an int64, whose low bits are `index.TAGS`
Key: TypeAlias = Any  # a uint32 of rounding noise
Record: TypeAlias = Any  # an `index.RECORD`
Records: TypeAlias = Any  # an array of them
Kind: TypeAlias = Any  # a named tuple for an arithmetic, whose class picks the code
Rule: TypeAlias = Any  # a named tuple from `sgd.backward`, likewise

# In the functions that emit LLVM code.
Context: TypeAlias = BaseContext
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Values: TypeAlias = Sequence[ir.Value]
Lowering: TypeAlias = tuple[Signature, Callable[..., ir.Value]]
