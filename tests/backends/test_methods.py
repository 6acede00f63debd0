"""Every method at every precision, end to end."""

import numpy as np
import pytest
import torch

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.ratings import select
from mf_triton.data.synthetic import SHAPES, Shape, generate
from mf_triton.settings import METHODS, PRECISIONS
from tests.helpers import planted

STORIES = {
    "mascot": "group_error/user/000",
    "mascot_naive": "group_ratio/item/000",
    "switching": "switching/epoch",
    "mpt": "mpt/overflows",
    "muppet": "muppet/threshold",
    "afp": "afp/share_8bit/backward",
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="races need a real GPU")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("method", METHODS)
def test_it_learns_and_tells_its_story(backend, method, precision):
    eager = {"first_check": 1, "interval": 1, "threshold": 0, "sample": 1, "groups": 3, "window": 2}
    model = MatrixFactorization(
        method, precision=precision, backend=backend, factors=16, epochs=3, method_options=eager
    )
    model.set_params(lr=0.1, train_options={"init_scale": 0.2}).fit(planted(20, 12, 120))
    history = model.history_
    assert history[2]["train_rmse"] < 0.97 * history[0]["train_rmse"]
    assert STORIES.get(method, "lr") in history[1]
    starts_narrow = method in ("mascot", "mascot_naive", "switching", "mem_quant")
    assert [epoch["fp32_share"] for epoch in history[:2]] == [
        not starts_narrow,
        method != "mem_quant",
    ]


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
    ("name", "most"), [("ml-latest-small", 0.838), ("movietweetings", 1.542), ("jester", 3.99)]
)
@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("triton", marks=[pytest.mark.gpu, needs_gpu])]
)
def test_accuracy_on_real_ratings(real_files, where, name, most, method):
    train, test = real_files(name)
    assert -MatrixFactorization(method, backend=where, threads=2).fit(train).score(test) <= most


# Test RMSE of an independent serial prototype on ml-latest-small, under `default` and `paper`.
SERIAL = {
    ("fp32", "fp16"): (0.833, 0.919),
    ("mpt", "fp16"): (0.833, 0.919),
    ("mem_quant", "fp16"): (0.833, 0.938),
    ("mem_quant", "fp16_sr"): (0.833, 0.919),
    ("mem_quant", "bf16"): (0.835, 1.025),
    ("mem_quant", "bf16_sr"): (0.833, 0.919),
    ("mascot", "fp16"): (0.833, 0.932),
    ("mascot", "bf16"): (0.835, None),  # under `paper` its promotions vary by seed
    ("muppet", "fp16"): (0.833, 0.935),
    ("afp", "fp16"): (0.833, 0.930),
}


@pytest.mark.parametrize(("method", "precision"), SERIAL)
def test_the_serial_results_are_reproduced(real_files, method, precision):
    train, test = map(read_ratings, real_files("ml-latest-small"))
    for recipe, wanted, within in zip(
        ("default", "paper"), SERIAL[method, precision], (0.004, 0.01), strict=True
    ):
        if wanted:
            model = MatrixFactorization(
                method,
                precision=precision,
                recipe=recipe,
                backend="cpu",
                method_options={"threshold": 20},
            )
            assert model.fit(train, valid=test).history_[-1]["valid_rmse"] == pytest.approx(
                wanted, abs=within
            )
