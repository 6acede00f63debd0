import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
torch.set_num_threads(1)

REAL_FILES = {"ml-latest-small": "csv", "movietweetings": "dat", "jester": "parquet"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(scope="session")
def real_files():
    """A function from a real data set's name to its training and test files."""
    folder = os.environ.get("MF_TRITON_TEST_DATA")
    if not folder:
        pytest.skip("MF_TRITON_TEST_DATA names no folder of real ratings")
    return lambda name: [
        Path(folder, name, f"{part}.{REAL_FILES[name]}") for part in ("train", "test")
    ]
