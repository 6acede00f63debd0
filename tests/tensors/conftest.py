import pytest

from mf_triton.ops import devices
from mf_triton.training.backends import choose_backend


@pytest.fixture
def device(backend, monkeypatch):
    """Where a back end's tensors live. The interpreter's are on the CPU, yet go to Triton."""
    monkeypatch.setattr(devices, "takes_triton", lambda _: backend == "triton")
    return choose_backend(backend)[1]
