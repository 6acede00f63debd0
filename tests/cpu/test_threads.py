import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mf_triton import MatrixFactorization
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.cpu import backend, layout
from mf_triton.ops.cpu.evaluate import evaluate_kernel
from mf_triton.ops.cpu.layout import BANDS_WANTED, assign
from mf_triton.ops.cpu.pipeline import sgd_kernel
from mf_triton.ops.cpu.schedule import Scheduler, plan
from mf_triton.ops.optimisers import Sgd
from tests.helpers import planted
from tests.rig import LR, REG, Rig, one_each


@pytest.fixture(autouse=True)
def _threads_even_on_little_data(monkeypatch):
    monkeypatch.setattr(backend, "SMALLEST_BLOCK", 1)


def fitted(**params):
    data = planted()
    return (
        MatrixFactorization(factors=16, precision="fp16_sr", backend="cpu", **params)
        .fit(data)
        .predict(*data[:2])
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_seed_and_a_thread_count_decide_the_result(threads):
    assert np.array_equal(fitted(threads=threads), fitted(threads=threads))
    assert not np.array_equal(fitted(threads=threads), fitted(threads=threads, seed=1))
    assert np.std(fitted(threads=threads) - planted()[2]) < 0.3


@pytest.mark.parametrize(
    ("threads", "count", "run_length", "bands"),
    [(2, 500, 8, BANDS_WANTED), (7, 500, 8, BANDS_WANTED), (2, 2000, 1, 10), (2, 2000, 8, 10)],
)
def test_threads_take_every_rating_once(monkeypatch, threads, count, run_length, bands):
    monkeypatch.setattr(layout, "BANDS_WANTED", bands)
    data = planted(count=count)
    model = MatrixFactorization(
        "fp32",
        factors=16,
        lr=1e-12,
        epochs=1,
        threads=threads,
        backend="cpu",
        run_length=run_length,
    ).fit(data)
    errors = model.predict(*data[:2]) - data[2]
    assert model.history_[0]["train_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)


def test_the_result_does_not_depend_on_which_thread_is_slow(monkeypatch):
    undisturbed, work = fitted(threads=3, epochs=2), Scheduler.work

    def only_on_the_pool(scheduler):
        if threading.current_thread() is not threading.main_thread():
            work(scheduler)

    monkeypatch.setattr(Scheduler, "work", only_on_the_pool)
    assert np.array_equal(fitted(threads=3, epochs=2), undisturbed)


def planned(partitions):
    return plan([[np.zeros((8, 2), int)] * partitions] * partitions, Step(Sgd(0.1, 0.1)), Span())


def on_threads(scheduler, threads):
    with ThreadPoolExecutor(threads) as pool:
        return [pool.submit(scheduler.work) for _ in range(threads)]


def test_each_partition_takes_its_tasks_one_at_a_time_and_in_order():
    tasks, events = planned(5), []

    def train(task):
        events.append(task)
        time.sleep(task.key % 3 / 1000)
        events.append(task)

    on_threads(Scheduler(tasks, train), 4)
    for side, partition in itertools.product(range(2), range(5)):
        wanted = [task.key for task in tasks if task[side] == partition for _ in range(2)]
        assert [task.key for task in events if task[side] == partition] == wanted


def test_a_stalled_thread_leaves_the_other_every_task_that_does_not_follow_its_own():
    tasks, done, overtaken = planned(3), [], threading.Event()

    def train(task):
        if task is tasks[0]:
            assert overtaken.wait(60)
        done.append(task)
        if len(done) == 3:  # the rest of the first round, and one task of the second
            overtaken.set()

    assert not any(future.exception() for future in on_threads(Scheduler(tasks, train), 2))
    assert done[3] is tasks[0]


def test_a_failure_on_one_thread_stops_them_all():
    tasks, done = planned(3), []
    scheduler = Scheduler(tasks, lambda task: done.append(1 / (task is not tasks[4])))
    failures = [future.exception() for future in on_threads(scheduler, 2)]
    assert sum(isinstance(failure, ZeroDivisionError) for failure in failures) == 1
    assert len(done) < len(tasks) - 1


def test_partitions_are_balanced_stripes():
    counts = np.sort(np.random.default_rng(0).lognormal(3, 1, 5000).astype(int))
    partitions = assign(counts, 4)
    assert np.bincount(partitions, counts).max() < 1.02 * counts.sum() / 4
    assert 8 < np.count_nonzero(np.diff(partitions)) < 32


def test_few_rows_get_few_stripes():
    assert np.count_nonzero(np.diff(assign(np.full(96, 1000), 3))) == 5


def test_what_is_compiled_beforehand_is_what_runs():
    sgd_kernel.cache_clear()
    evaluate_kernel.cache_clear()
    rig = Rig("cpu", one_each(20))
    rig.backend.compile(Step(Sgd(LR, REG)))
    assert all(map(np.array_equal, rig.rows(), rig.before))
    kernels = rig.backend._sgd_kernel(), rig.backend._evaluate_kernel()
    assert [len(kernel.signatures) for kernel in kernels] == [1, 1]
    rig.train(sample_every=2)
    rig.evaluate([0], [1], [0.5], -1, 1)
    assert [len(kernel.signatures) for kernel in kernels] == [1, 1]


def test_a_processor_without_half_precision_instructions():
    tests = Path(__file__).parents[1] / "backends"
    # The first two share their kernels. The last rounds whole vectors.
    chosen = "cpu and (rounding or half_vectors or divergence or overflows)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", chosen]
    done = subprocess.run(
        command,
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
