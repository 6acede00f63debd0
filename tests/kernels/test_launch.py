from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
from mf_triton.ops.triton import launch  # noqa: E402
from mf_triton.ops.triton.device import Gpu  # noqa: E402

CARD = Gpu(torch.device("cpu"), 90, 100, 2**16, 227 * 1024)


@pytest.fixture
def lanes(monkeypatch, tmp_path):
    """The lanes of a launch, in runs of 8, of a kernel with so many registers."""
    monkeypatch.setattr(launch, "LAUNCH_TABLE", tmp_path / "table.json")
    launch.LAUNCH_TABLE.write_text(
        '{"sm_90": {"64": {"warps": 2, "lanes_per_multiprocessor": 48}}}'
    )

    def count(width, runs, asked=None, registers=96):
        metadata = SimpleNamespace(shared=0)
        kernel = SimpleNamespace(_init_handles=int, n_regs=registers, metadata=metadata)
        planned = launch.plan_launch(CARD, width, 8 * runs, 8, asked, None)
        return planned.programs(kernel) * planned.tile_lanes

    return count


def test_lanes_follow_the_kernel_the_data_the_table_and_the_user(lanes):
    assert lanes(128, 10**7) == 8000
    assert lanes(128, 10**7, registers=150) == 4800
    assert lanes(128, 40_000) == 800
    assert lanes(128, 5) == 4
    assert lanes(40, 10**7) == 4800
    assert lanes(128, 5, asked=2048) == 2048


def test_no_more_lanes_run_than_are_resident(lanes):
    assert lanes(128, 10**7, asked=10**6) == 8000


@pytest.mark.parametrize("run_length", [1, 3, 8, 20, 64])
@pytest.mark.parametrize("ratings", [100, 10**6, 10**9])
def test_a_chunk_fits_the_kernels_steps(ratings, run_length):
    planned = launch.plan_launch(CARD, 128, ratings, run_length, None, None)
    assert 0 < planned.tiles * run_length <= planned.steps
