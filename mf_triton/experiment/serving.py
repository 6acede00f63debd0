"""The loader that the logged MLflow models of earlier releases name, so the name must stay."""

from mf_triton.tracking.served import Served


def _load_pyfunc(path: str) -> Served:
    """Load the logged model at `path`. MLflow calls this function by name."""
    return Served(path)
