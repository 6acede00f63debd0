"""The kernels, on a caller's own tensors. `docs/kernels.md` describes them.

CUDA tensors take the back end in `triton`, and CPU tensors the one in `cpu`, which is in Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mf_triton.ops.best import top_k
    from mf_triton.ops.epochs import Batch, prepare, sampled_softmax_, sgd_
    from mf_triton.ops.mixed import MixedTable

__all__ = ["Batch", "MixedTable", "prepare", "sampled_softmax_", "sgd_", "top_k"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, since reading data needs `split` and not PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'mf_triton.ops' has no attribute {name!r}")
    module = {"MixedTable": "mixed", "top_k": "best"}.get(name, "epochs")
    return getattr(import_module(f"mf_triton.ops.{module}"), name)


def __dir__() -> list[str]:
    return __all__
