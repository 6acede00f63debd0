"""Logged MLflow models name this module as their loader, so the name must stay."""

from mf_triton.tracking.logged_model import Served


def _load_pyfunc(path: str) -> Served:
    """Load the logged model at `path`. MLflow calls this function by name."""
    return Served(path)
