"""Choosing the back end on machines that are pretended through Triton's driver."""

import subprocess
import sys
from pathlib import Path
from threading import get_ident

import pytest
import torch

from mf_triton.errors import DataWarning, UserError
from mf_triton.ops.transfers import pinned_bytes, threads_on
from mf_triton.training.backends import choose_backend
from mf_triton.training.memory import streamed_bytes

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.offline import pretended_driver  # noqa: E402
from mf_triton.ops.triton.device import Gpu  # noqa: E402


@pytest.fixture
def pretend(monkeypatch):
    """A function that makes a machine with a GPU, given a function that gives its driver."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = type(triton.runtime.driver)
    return lambda make: monkeypatch.setattr(config, "active", property(lambda _: make()))


def card(backend, arch):
    return lambda: pretended_driver(GPUTarget(backend, arch, 32))


def failing(error):
    def make():
        raise error

    return make


@pytest.mark.parametrize("arch", [75, 86, 90, 120])
def test_a_t4_and_everything_after_it_is_used(pretend, arch):
    pretend(card("cuda", arch))
    assert choose_backend("auto")[0] == choose_backend("triton")[0] == "triton"
    assert choose_backend("cpu")[0] == "cpu"


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        (card("hip", "gfx942"), "an NVIDIA GPU, and this one is gfx942"),
        (card("cuda", 70), "sm_75 or later, and this one is sm_70"),
        (failing(RuntimeError("Failed to find C compiler.")), "a C compiler and Python.h"),
        (failing(AssertionError("libcuda.so cannot found!")), "libcuda.so cannot found"),
        (failing(subprocess.CalledProcessError(1, "gcc")), "a C compiler and Python.h"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(pretend, driver, cause):
    pretend(driver)
    with pytest.warns(DataWarning, match=cause):
        assert choose_backend("auto") == ("cpu", torch.device("cpu"))
    with pytest.raises(UserError, match=cause):
        choose_backend("triton")


@pytest.mark.filterwarnings("error")
def test_having_no_gpu_is_no_cause_for_a_warning(pretend, monkeypatch):
    pretend(failing(RuntimeError("0 active drivers")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_backend("auto")[0] == "cpu"
    with pytest.raises(UserError, match="backend=triton needs an NVIDIA GPU, and PyTorch finds"):
        choose_backend("triton")


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "shared", "programs"),
    [
        (90, 1, 96, 0, 20),
        (90, 1, 97, 0, 16),  # 104 registers leave each scheduler room for four warps
        (90, 1, 32, 0, 32),
        (90, 4, 128, 512, 4),
        (90, 4, 141, 512, 3),
        (90, 4, 32, 60_000, 3),
        (86, 1, 96, 0, 16),
        (86, 8, 32, 0, 6),
        (75, 8, 32, 0, 4),
    ],
)
def test_occupancy(arch, warps, registers, shared, programs):
    gpu = Gpu(torch.device("cpu"), arch, 10, 2**16, 227 * 1024)
    assert gpu.resident_programs(warps, registers, shared) == 10 * programs


def test_make_test_gpu_fails_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = ["make", "test-gpu", f"GPU_PYTHON={sys.executable}", "ARGS=--collect-only"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode != 0 and "need an NVIDIA GPU" in done.stderr


def test_a_helper_thread_selects_its_device_before_it_works(monkeypatch):
    selected = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda x: selected.update({get_ident(): x}))
    with threads_on(torch.device("cuda", 3)) as pool:
        assert pool.submit(lambda: selected[get_ident()]).result() == torch.device("cuda", 3)
    with threads_on(torch.device("cpu")) as pool:
        selected.clear()
        assert pool.submit(len, selected).result() == 0


def test_pinned_sections_are_counted_as_pytorch_rounds_them():
    # Padded, a section's 2^25 items and ratings just pass 2^27 bytes each, and its users 2^24.
    assert streamed_bytes(8 * 2**25, 8, run_length=8) == 8 * (2 * 2**28 + 2**25)
    assert [pinned_bytes(size) for size in (1, 1024, 1025)] == [1, 1024, 2048]
