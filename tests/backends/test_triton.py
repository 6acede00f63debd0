"""What only the Triton back end has: its layout, its launches and its memory."""

import itertools
import sys
import time
from collections import Counter

import numpy as np
import pytest
import torch
from numba import njit
from torch.profiler import ProfilerActivity, profile

from mf_triton.model.formats import SIDES, Precision
from mf_triton.model.losses import SquaredLoss
from mf_triton.ops.contract import Shard, Step
from mf_triton.ops.cpu import rows as cpu_rows
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Sgd
from mf_triton.ops.split import Split
from mf_triton.ops.tables import Table
from mf_triton.settings import LOOKUPS
from mf_triton.training.backends import choose_backend
from mf_triton.training.memory import BYTES_PER_ROW, GPU_BYTES_PER_RATING
from tests.rig import LR, REG, Rig, one_each

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from mf_triton.ops.triton import launch, rounding, tiles  # noqa: E402
from mf_triton.ops.triton.backend import TritonBackend  # noqa: E402
from mf_triton.ops.triton.layout import Order, choose_run_length, lay_out  # noqa: E402
from mf_triton.ops.triton.sgd import sgd_kernel  # noqa: E402
from mf_triton.ops.triton.variant import INTERPRETED, Variant  # noqa: E402

pytestmark = pytest.mark.gpu


def shard_of(user_counts, items=50):
    """Each rating's value is its position, and rows are the ids reversed."""
    device, counts = choose_backend("triton")[1], np.array(user_counts)
    positions = np.arange(counts.sum())
    codes = (positions % items).astype(np.int32)
    rows = {
        side: Rows(
            torch.arange(len(x)).flip(0).int().to(device),
            torch.tensor(x).flip(0).to(device),
            [len(x)],
        )
        for side, x in zip(SIDES, (counts, np.bincount(codes)), strict=True)
    }
    ratings = Split(np.concatenate([[0], counts.cumsum()]), codes, positions.astype(np.float32), {})
    return Shard(ratings, rows, SquaredLoss())


def peak_bytes(function, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        function()
    events = profiled.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


@pytest.mark.parametrize(
    ("counts", "length"), [([100, 200], 8), ([1, 1, 2], 1), ([3, 6, 3], 3), ([0], 8)]
)
def test_runs_are_as_long_as_little_padding_allows(counts, length):
    assert choose_run_length(torch.tensor(counts), 8) == length


@pytest.mark.parametrize(("tiles", "run_length"), [(1, 8), (8, 1), (2, 3)])
def test_the_layout_has_each_rating_once_and_shuffled(tiles, run_length):
    counts = [0, 5, 9000, 0, 0, *range(200), 0]  # One user spans several parts of the work.
    runs = lay_out(shard_of(counts), tiles, run_length, 4, seed=0)
    live = runs.items >= 0
    users = runs.users[:, :, None].expand_as(live)[live].cpu().numpy()
    positions = runs.ratings[live].long().cpu().numpy()
    assert np.array_equal(np.sort(positions), np.arange(sum(counts)))
    assert np.array_equal(users, np.repeat(np.arange(len(counts))[::-1], counts)[positions])
    assert np.array_equal(runs.items[live].cpu().numpy(), 49 - positions % 50)
    assert torch.equal(runs.users >= 0, live[:, :, 0])
    assert abs(np.corrcoef(positions, np.arange(len(positions)))[0, 1]) < 0.1
    assert (runs.ratings.diff(dim=2) == 1).sum() < 0.05 * len(positions)


@pytest.mark.parametrize("chunks", [1, 2, 30, 64, 997])
def test_an_order_takes_each_chunk_once_and_favours_none(chunks):
    orders = [Order.draw(chunks, key).of(slice(0, chunks), "cpu").numpy() for key in range(600)]
    assert (np.sort(orders) == np.arange(chunks)).all()
    if chunks == 30:
        assert all(60 < count < 140 for count in Counter(np.array(orders)[:, :5].flat).values())


@pytest.mark.parametrize("per_user", [1, 2, 7, 200])
def test_the_memory_check_covers_the_measured_peak(per_user):
    ratings, users = 280_000, 280_000 // per_user
    shard = shard_of([per_user] * users)
    device = shard.rows["user"].counts.device
    tables = {
        side: Table(rows.ends, [1], 8, Precision(), device) for side, rows in shard.rows.items()
    }
    peak = peak_bytes(lambda: TritonBackend(tables, shard, 8, 0), device)
    assert peak <= ratings * GPU_BYTES_PER_RATING + (users + 50) * BYTES_PER_ROW < 3 * peak
    assert peak_bytes(lambda: lay_out(shard, 1, min(per_user, 8), 4, 0), device) < 32 * ratings


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_chunks_of_several_tiles(monkeypatch, lookup):
    monkeypatch.setattr(launch, "FEWEST_CHUNKS", 2)
    rig = Rig("triton", one_each(300), 128, ("mixed", "mixed"), lookup=lookup)
    assert rig.backend.layout.items.shape[1] > 1
    rig.train(sample_every=3)
    assert rig.matches(rig.expected()[0])


@pytest.mark.skipif(INTERPRETED.value, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize("sample_every", [0, 1])
def test_many_programs_take_each_chunk_once(sample_every):
    rig = Rig("triton", one_each(20_000), 128, ("mixed", "mixed"), lanes=256)
    statistics = rig.train(sample_every=sample_every)
    expected, steps = rig.expected()
    assert rig.backend.details["lanes"] == 256 and rig.matches(expected)
    assert statistics.totals["loss"] == pytest.approx(sum(e**2 for e, _, _ in steps), rel=1e-5)
    norms = sample_every * sum(g_q @ g_q for _, _, g_q in steps)
    assert statistics.gradients["item"][:, -1].sum() == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("lr", [2.0**-20, 2.0**-6, 0.5])
def test_a_popular_row_is_damped_for_the_lanes_that_run(lr):
    rows = [np.tile([1.0, 0.0], (4, 1)), np.zeros((1, 2))]
    rig = Rig("triton", [(user, 0, 1.0) for user in range(4)], 1, rows=rows)
    rig.train(lr=lr, reg=0.0)
    lanes = rig.backend.details["lanes"]
    damping = np.expm1(-lr * lanes) / (lanes * np.expm1(-lr))
    np.testing.assert_allclose(rig.rows()[1], 4 * lr * damping, rtol=1e-5)


@pytest.mark.parametrize("method", ["mascot", "mascot_naive"])
def test_nothing_is_left_to_compile_after_a_promotion(monkeypatch, method):
    rig = Rig("triton", one_each(20), 16, ("narrow", "narrow"), method=method)
    rig.backend.compile(Step(Sgd(LR, REG)))
    monkeypatch.setattr(TritonBackend, "_compile", lambda *_: pytest.fail("It compiled."))
    rig.tables[0].promote([1])
    rig.train(sample_every=2)
    assert rig.matches(rig.expected()[0])


def test_kernels_compile_side_by_side_only_where_python_parses_safely(monkeypatch):
    rig, running, most = Rig("triton", one_each(20), 16, ("narrow", "narrow")), [], []
    warmup = sgd_kernel.warmup

    def watched(*arguments, **options):
        running.append(None)
        time.sleep(0.1)
        most.append(len(running))
        kernel = warmup(*arguments, **options)
        running.pop()
        return kernel

    monkeypatch.setattr(sgd_kernel, "warmup", watched)
    monkeypatch.setattr("mf_triton.ops.triton.backend.usable_cores", lambda: 4)
    rig.backend.compile(Step(Sgd(LR, REG)))
    assert len(most) == 4 and (max(most) > 1) == (sys.version_info >= (3, 11, 8))


@pytest.mark.parametrize("precision", ["fp16", "bf16_sr"])
@pytest.mark.parametrize("warps", [1, 4])
def test_the_lookups_give_exactly_the_same(warps, precision):
    rigs = [
        Rig("triton", one_each(37), 16, ("mixed", "mixed"), precision, lookup=lookup, warps=warps)
        for lookup in LOOKUPS
    ]
    found = [rig.train(sample_every=1) for rig in rigs]
    assert len({rig.backend._variant(Step(Sgd(LR, REG))).pools for rig in rigs}) == 3
    assert rigs[0].matches(rigs[0].expected()[0])
    for rig, statistics in zip(rigs[1:], found[1:], strict=True):
        assert all(map(np.array_equal, rigs[0].rows(), rig.rows()))
        np.testing.assert_allclose(
            found[0].gradients["item"], statistics.gradients["item"], rtol=1e-5, atol=1e-6
        )


def test_both_back_ends_draw_the_same_noise():
    random, device = np.random.default_rng(0), choose_backend("triton")[1]
    positions = np.array([0, 1, -1, 2**31 - 1, 2**32 + 5, *random.integers(-(2**40), 2**40, 59)])
    found = torch.empty(64, 16, dtype=torch.int32, device=device)
    for key in (0, 1, 2**31 - 1, 987654321):
        variant = Variant(16, 16, 64, Precision())
        noise_kernel[(1,)](key, torch.tensor(positions, device=device), found, variant)
        assert np.array_equal(found.cpu().numpy() / 8192, cpu_noise(np.uint32(key), positions))


@triton.jit(do_not_specialize=["key"])
def noise_kernel(key, positions, found, V: tl.constexpr):
    lanes = tiles.by_lane(tl.arange(0, V.lanes))
    bits = rounding.noise(rounding.mix(key, tl.load(positions + lanes)), V)
    tl.store(
        found + lanes * V.width + tiles.columns(V), (rounding.uniform(bits) * 8192).to(tl.int32)
    )


@njit
def cpu_noise(key, positions):
    noise, storage = np.empty((len(positions), 16), np.float32), cpu_rows.storage_of(16, 0, 0)
    for n, position in enumerate(positions):
        row = cpu_rows.wide(storage, noise[n].ctypes.data)
        cpu_rows.put(row, 0, cpu_rows.uniform(row, cpu_rows.mix(key, position)), 0)
    return noise
