"""Every method at every precision, end to end."""

import functools

import numpy as np
import pytest
import torch

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.ratings import select
from mf_triton.data.synthetic import SHAPES, Shape, generate
from mf_triton.settings import METHODS, PRECISIONS
from tests.helpers import planted

# The range of what each method reports of itself in the second epoch, under eager checks.
POSITIVE = (1e-9, np.inf)
GROUPS = {
    "group_error/user/000": POSITIVE,
    "group_ratio/item/000": POSITIVE,
    "group_bits/item/000": (32, 32),
}
OWN_METRICS = {
    "fp32": {},
    "mem_quant": {},
    "mascot": GROUPS,
    "mascot_naive": GROUPS,
    "switching": {"switching/epoch": (2, 2), "switching/ratio": POSITIVE},
    "mpt": {"mpt/overflows": (0, 0)},
    "muppet": {
        "muppet/bits": (8, 8),
        "muppet/diversity": POSITIVE,
        "muppet/threshold": (2.11, 2.12),
    },
    "afp": {f"afp/share_8bit/{x}": (1, 1) for x in ("user", "item", "backward")},
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="races need a real GPU")


@pytest.mark.parametrize("precision", [x for x in PRECISIONS if x != "int8"])
@pytest.mark.parametrize("method", METHODS)
def test_it_learns_and_reports_its_own_metrics(backend, method, precision):
    eager = {"first_check": 1, "interval": 1, "threshold": 0, "sample": 1, "groups": 3, "window": 2}
    eager["tolerance"] = 1.0  # so that afp keeps 8 bits throughout
    model = MatrixFactorization(
        method, precision=precision, backend=backend, factors=16, epochs=3, method_options=eager
    )
    model.set_params(lr=0.1, train_options={"init_scale": 0.2}).fit(planted(20, 12, 120))
    history = model.history_
    assert history[2]["train_rmse"] < 0.97 * history[0]["train_rmse"]
    own = {key.partition("/")[0] for key in history[1] if "/" in key} - {"seconds"}
    assert own == {key.partition("/")[0] for key in OWN_METRICS[method]}
    assert all(low <= history[1][key] <= high for key, (low, high) in OWN_METRICS[method].items())
    starts_narrow = method in ("mascot", "mascot_naive", "switching", "mem_quant")
    assert [epoch["fp32_share"] for epoch in history[:2]] == [
        not starts_narrow,
        method != "mem_quant",
    ]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_int8(backend, method):
    eager = {"first_check": 1, "interval": 1, "threshold": 0, "sample": 1, "groups": 3}
    eager |= {"noise_threshold": 1e-9, "budget_bytes": 1e6}
    model = MatrixFactorization(
        method, precision="int8", backend=backend, factors=16, epochs=4, method_options=eager
    )
    history = (
        model.set_params(lr=0.1, train_options={"init_scale": 0.2})
        .fit(planted(20, 12, 120))
        .history_
    )
    assert history[3]["train_rmse"] < 0.97 * history[0]["train_rmse"]
    widths = {
        "mascot": [32, 32, 64],
        "mascot_naive": [32, 32, 64],
        "mem_quant": [20] * 3,
        "switching": [32, 64, 64],
    }
    assert [epoch["factor_bytes"] / 31 for epoch in history[:3]] == widths.get(method, [64] * 3)


@pytest.mark.parametrize("name", ["ml-latest-small", "movietweetings", "jester"])
@pytest.mark.parametrize(
    ("where", "margin"),
    [("cpu", 0.001), pytest.param("triton", 0.005, marks=[pytest.mark.gpu, needs_gpu])],
)
def test_int8_has_fp32s_accuracy_in_under_a_third_of_its_bytes(real_files, where, margin, name):
    train, test = map(read_ratings, real_files(name))
    wide, narrow = (
        MatrixFactorization(method, precision="int8", backend=where, threads=2).fit(train)
        for method in ("fp32", "mascot")
    )
    assert narrow.score(test) == pytest.approx(wide.score(test), rel=margin)
    assert narrow.history_[-1]["factor_bytes"] <= 0.32 * wide.history_[-1]["factor_bytes"]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "shape", [SHAPES["synthetic_ml10m"], Shape(25_000, 150, 1_500_000)], ids=["ml10m", "few_items"]
)
@pytest.mark.parametrize("method", ["fp32", "mem_quant", "mascot"])
def test_full_concurrency_is_as_accurate_as_the_cpu(method, shape):
    ratings = generate(shape)
    held = np.random.default_rng(0).random(len(ratings)) < 0.1
    train, test = select(ratings, ~held), select(ratings, held)
    gpu, cpu = (
        MatrixFactorization(method, backend=name).fit(train).score(test)
        for name in ("triton", "cpu")
    )
    assert gpu == pytest.approx(cpu, rel=0.002)


@pytest.mark.parametrize("method", ["fp32", "mem_quant", "mascot"])
@pytest.mark.parametrize(
    ("name", "most"), [("ml-latest-small", 0.822), ("movietweetings", 1.537), ("jester", 3.955)]
)
@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("triton", marks=[pytest.mark.gpu, needs_gpu])]
)
def test_accuracy_on_real_ratings(real_files, where, name, most, method):
    train, test = real_files(name)
    assert -MatrixFactorization(method, backend=where, threads=2).fit(train).score(test) <= most


@pytest.mark.parametrize("name", ["ml-latest-small", "movietweetings", "jester"])
def test_rows_that_are_rounded_stochastically_are_not_promoted(real_files, name):
    model = MatrixFactorization(precision="fp16_sr", recipe="paper", lr=0.002, backend="cpu")
    assert model.fit(real_files(name)[0]).history_[-1]["fp32_share"] <= 0.05


# Test RMSE of an independent serial prototype on ml-latest-small, under `default` and `paper`.
SERIAL = {
    ("fp32", "fp16"): (0.833, 0.919),
    ("mpt", "fp16"): (0.833, 0.919),
    ("mem_quant", "fp16"): (0.833, 0.938),
    ("mem_quant", "fp16_sr"): (0.833, 0.919),
    ("mem_quant", "bf16"): (0.835, 1.025),
    ("mem_quant", "bf16_sr"): (0.833, 0.919),
    ("muppet", "fp16"): (0.833, 0.935),
    ("afp", "fp16"): (0.833, 0.930),
}


@pytest.fixture(scope="module")
def last_epoch(real_files):
    """A function that trains on ml-latest-small, once for each choice."""
    train, test = map(read_ratings, real_files("ml-latest-small"))

    @functools.cache
    def run(method, precision, recipe):
        model = MatrixFactorization(method, precision=precision, recipe=recipe, backend="cpu")
        model.set_params(train_options={"prior": 0})  # which the prototype lacked
        return model.fit(train, valid=test).history_[-1]

    return run


@pytest.mark.parametrize(("method", "precision"), SERIAL)
def test_the_serial_results_are_reproduced(last_epoch, method, precision):
    default, paper = (last_epoch(method, precision, x)["valid_rmse"] for x in ("default", "paper"))
    assert default == pytest.approx(SERIAL[method, precision][0], abs=0.004)
    assert paper == pytest.approx(SERIAL[method, precision][1], abs=0.01)


@pytest.mark.parametrize(("precision", "least_recovered"), [("fp16", 0.6), ("bf16", 0.4)])
def test_mascot_recovers_what_16_bits_lose(last_epoch, precision, least_recovered):
    fp32 = last_epoch("fp32", "fp16", "paper")["valid_rmse"]
    narrow = last_epoch("mem_quant", precision, "paper")["valid_rmse"]
    mascot = last_epoch("mascot", precision, "paper")
    assert narrow - fp32 > 0.01
    assert (narrow - mascot["valid_rmse"]) / (narrow - fp32) > least_recovered
    assert 0 < mascot["fp32_share"] < 0.5
    default = last_epoch("mascot", precision, "default")["valid_rmse"]
    assert default == pytest.approx(SERIAL["mem_quant", precision][0], abs=0.004)
