"""Matrix factorization for ratings and clicks, with a precision for each group of rows."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mf_triton.data.readers import read_ratings
    from mf_triton.estimator import MatrixFactorization
    from mf_triton.tracking.logged_model import log_model
    from mf_triton.training.methods.custom import Policy

__all__ = ["MatrixFactorization", "Policy", "log_model", "read_ratings"]
_MODULES = {
    "MatrixFactorization": "estimator",
    "Policy": "training.methods.custom",
    "log_model": "tracking.logged_model",
    "read_ratings": "data.readers",
}
# The pickles of earlier releases look for `MatrixFactorization` there.
sys.modules[f"{__name__}.model.estimator"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts quickly."""
    if name in ("nn", "ops"):
        return import_module(f"mf_triton.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'mf_triton' has no attribute {name!r}")
    return getattr(import_module(f"mf_triton.{_MODULES[name]}"), name)
