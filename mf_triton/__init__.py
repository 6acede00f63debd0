"""Matrix factorization for ratings and clicks, with a precision for each group of rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mf_triton.data.readers import read_ratings
    from mf_triton.methods.custom import Policy
    from mf_triton.model.estimator import MatrixFactorization

__all__ = ["MatrixFactorization", "Policy", "read_ratings"]
_MODULES = {
    "MatrixFactorization": "model.estimator",
    "Policy": "methods.custom",
    "read_ratings": "data.readers",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'mf_triton' has no attribute {name!r}")
    return getattr(import_module(f"mf_triton.{_MODULES[name]}"), name)
