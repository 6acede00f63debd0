"""Each family of kernel, compiled for real GPUs. `make test-tritons` does so on every Triton."""

import os
from dataclasses import replace

import pytest

triton = pytest.importorskip("triton")
from benchmarks import offline  # noqa: E402

CASES = {case.name: case for case in offline.every_case() if not case.overwrite}
CASES |= {case.name: case for case in offline.ranking_cases()}
# The most shared memory of the oldest card, the commonest, the first with vector atomics, and both
# kinds of Blackwell.
SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def assert_fit(kernels, names, capability):
    assert set(kernels) == names
    for kernel in kernels.values():
        assert kernel["registers"] > 0 and kernel["shared_bytes"] <= SHARED_BYTES[capability]


@pytest.mark.skipif(
    "MF_TRITON_EXPECTED_TRITON" not in os.environ, reason="no version was asked for"
)
def test_this_is_the_triton_that_was_asked_for():
    assert triton.__version__ == os.environ["MF_TRITON_EXPECTED_TRITON"]


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *(("mixed fp16", capability) for capability in SHARED_BYTES),
        ("mixed int8", 90),
        ("naive bf16_sr", 86),
        ("mpt fp16", 75),
        ("muppet", 90),
        ("afp sr", 86),
    ],
)
def test_the_rating_kernels_compile(compiled, name, capability):
    case = replace(CASES[name], sampled=name in ("mixed int8", "muppet"))
    names = {"sgd", "evaluate"} | ({"sampled"} if case.sampled else set())
    assert_fit(compiled(case, capability), names, capability)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("softmax mixed fp16", 75),
        ("bpr bf16_sr", 86),
        ("softmax mixed int8", 90),
        ("softmax mixed fp16", 100),
        ("softmax mixed fp16", 120),
    ],
)
def test_the_ranking_kernel_compiles(compiled, name, capability):
    assert_fit(compiled(CASES[name], capability), {"ranking"}, capability)


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(("formats", "factors"), [("fp16", 128), ("fp32 fp16 bf16 int8", 1024)])
def test_the_scoring_kernels_compile(compiled, formats, factors, capability):
    kernels = compiled(formats, factors, capability, look=offline.check_scoring)
    assert_fit(kernels, {"top_n", "mark"}, capability)
    assert (kernels["top_n"]["tensor_products"] > 0) == (capability >= 80)


@pytest.mark.parametrize(
    ("precision", "normalised", "capability"),
    [
        ("fp16", False, 75),
        ("bf16_sr", True, 86),
        ("int8", False, 90),
        ("fp16", False, 100),
        ("fp16", False, 120),
    ],
)
def test_the_priors_kernels_compile(compiled, precision, normalised, capability):
    kernels = compiled(precision, normalised, capability, look=offline.check_prior)
    assert_fit(kernels, {"projection", "add"}, capability)


@pytest.mark.parametrize(
    ("formats", "factors", "capability"),
    [("int8", 64, 75), ("int8 fp16", 64, 90), ("bf16 fp32", 100, 86), ("int8 fp16", 1024, 120)],
)
def test_the_embeddings_kernels_compile(compiled, formats, factors, capability):
    kernels = compiled(formats, factors, capability, look=offline.check_lookups)
    assert_fit(kernels, {"gather", "scatter"}, capability)
    assert [kernel["spill_bytes"] for kernel in kernels.values()] == [0, 0]
