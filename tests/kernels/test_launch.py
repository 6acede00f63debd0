from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
from mf_triton.kernels import launch  # noqa: E402
from mf_triton.kernels.layout import choose_run_length  # noqa: E402


@pytest.fixture
def plan(monkeypatch, tmp_path):
    gpu = SimpleNamespace(name="Card", multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(launch, "LAUNCH_TABLE", tmp_path / "table.json")
    launch.LAUNCH_TABLE.write_text('{"Card": {"64": {"warps": 2, "lanes_per_multiprocessor": 48}}}')
    return lambda width, runs, lanes=None: launch.plan_launch(
        torch.device("cuda"), width, runs, lanes, None
    )


def test_lanes_follow_the_gpu_the_data_the_table_and_the_user(plan):
    assert plan(128, 10**7).lanes == 6400
    assert plan(128, 40_000).lanes == 800
    assert plan(128, 5).lanes == 16
    assert (plan(40, 10**7).lanes, plan(40, 10**7).warps) == (4800, 2)
    assert plan(128, 5, lanes=2048).lanes == 2048


@pytest.mark.parametrize(
    ("counts", "length"), [([100, 200], 8), ([1, 1, 2], 1), ([3, 6, 3], 3), ([0], 8)]
)
def test_runs_are_as_long_as_little_padding_allows(counts, length):
    assert choose_run_length(torch.tensor(counts), 8) == length
