import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mf_triton import MatrixFactorization
from mf_triton.cpu import backend
from mf_triton.cpu.layout import deal
from tests.helpers import planted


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


@pytest.mark.parametrize("threads", [2, 7])
def test_threads_take_every_rating_once(threads):
    data = planted(count=500)
    model = MatrixFactorization(
        "fp32", factors=16, lr=1e-12, epochs=1, threads=threads, backend="cpu"
    ).fit(data)
    errors = model.predict(*data[:2]) - data[2]
    assert model.history_[0]["train_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)


def test_hands_are_balanced_stripes():
    counts = np.sort(np.random.default_rng(0).lognormal(3, 1, 5000).astype(int))
    hands = deal(counts, 4)
    assert np.bincount(hands, counts).max() < 1.02 * counts.sum() / 4
    assert 8 < np.count_nonzero(np.diff(hands)) < 32


def test_a_processor_without_half_precision_instructions():
    tests = Path(__file__).parents[1] / "backends"
    chosen = "cpu and (rounding or each_precision or divergence or overflows)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", chosen]
    done = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
