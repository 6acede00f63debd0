import gc
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from mf_triton.ops.devices import triton_device

GPU, LACK = triton_device("auto")
if GPU is None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The tests start many processes.
# For `helpers.WARM`, which is not given this process's path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
torch.set_num_threads(1)
gc.set_threshold(200_000)  # as the command line does; compiling makes many objects

SLOWEST = "compilation contract clusters methods families exchange sweeps jobs runs"
SLOWEST += " trusted_sweeps manual servers tracking resume threads folders next_runs real_logs"
REAL_FILES = {"ml-latest-small": "csv", "movietweetings": "dat", "jester": "parquet"}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail rather than interpret Triton")


def pytest_configure(config):
    if config.getoption("require_gpu") and GPU is None:
        lack = LACK or f"an NVIDIA GPU, and PyTorch {torch.__version__} in {sys.prefix} uses none"
        raise pytest.UsageError(f"These tests need {lack}.")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that the two processes end together."""
    first = {f"test_{name}": at for at, name in enumerate(SLOWEST.split())}
    items.sort(key=lambda item: first.get(item.path.stem, len(first)))


def pytest_runtest_setup(item):
    if LACK and item.get_closest_marker("gpu"):  # Triton is imported, so it cannot interpret.
        pytest.skip(f"needs {LACK}")


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """Most of the interpreter's time goes on two things that have no bearing on a result.

    It works out whether integers overflow, which only debug mode then looks at; and at every call
    of a helper it patches Triton's language again, as the launch has just done.
    """
    if GPU is not None or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, call, patched = (
        interpreter.interpreter_builder,
        interpreter.InterpretedFunction.__call__,
        set(),
    )
    builder.options = replace(builder.options, sanitize_overflow=False)

    def call_patching_once(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call_patching_once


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
