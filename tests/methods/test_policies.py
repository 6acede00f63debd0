"""Policies on scripted statistics."""

import json

import numpy as np
import pytest
import torch

from mf_triton.kernels.contract import Statistics
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.objective.arithmetics import FixedPoint, Plain
from mf_triton.settings import METHODS, MethodSettings, Settings
from mf_triton.storage.groups import group_ends, sort_by_count
from mf_triton.storage.tables import SIDES


def policy_of(name, epochs=20, **settings):
    method = DEFINITIONS[name]
    return method.policy(method.complete(Settings(MethodSettings(name, **settings))), epochs)


def with_errors(users, items=(0,)):
    """Statistics whose groups have these errors, |S|^2 / N; None is a group with no sample."""
    sums = (
        [[0, 0] if error is None else [error**0.5, 1] for error in side] for side in (users, items)
    )
    return Statistics({}, {side: np.array(x, float) for side, x in zip(SIDES, sums, strict=True)})


def test_every_method_has_a_definition():
    assert set(DEFINITIONS) == set(METHODS)


@pytest.mark.parametrize(
    ("name", "checks"), [("mascot", [5, 7, 9, 11]), ("switching", [5, 9]), ("fp32", [])]
)
def test_checks_keep_their_interval_and_skip_the_last_epoch(name, checks):
    assert [epoch for epoch in range(14) if policy_of(name, 14).samples(epoch)] == checks


def test_mascot_promotes_once_past_the_threshold_over_each_baseline():
    policy = policy_of("mascot")
    first = policy.decide(5, with_errors([1, 4, None, 1], [1]), 1)
    second = policy.decide(7, with_errors([5.1, 19, 100, 0], [6]), 1)
    third = policy.decide(9, with_errors([50, 21, 100, 4], [60]), 1)
    assert [v.promote for v in (first, second, third)] == [
        {"user": [], "item": []},
        {"user": [0], "item": [0]},
        {"user": [1], "item": []},
    ]
    assert (
        "group_error/user/002" not in first.metrics and "group_error/user/003" not in second.metrics
    )
    assert second.metrics["group_ratio/user/002"] == 1
    assert [third.metrics[f"group_bits/user/00{group}"] for group in range(4)] == [32, 32, 16, 16]


def test_switching_fires_once_for_the_whole_model():
    policy = policy_of("switching")
    decisions = [
        policy.decide(epoch, with_errors([error]), 1)
        for epoch, error in ((5, 2), (9, 5.9), (13, 6.1))
    ]
    assert [decision.promote for decision in decisions] == [{}, {}, {"user": [0], "item": [0]}]
    assert decisions[2].metrics["switching/epoch"] == 14 and not policy.samples(17)


def test_muppet_climbs_as_diversity_falls_and_stops_at_the_top():
    policy, widths = policy_of("muppet"), []
    for epoch in range(20):
        assert policy.arithmetic(epoch) == (
            FixedPoint(2 ** (policy.state["bits"] - 1)) if epoch < 16 else Plain()
        )
        widths.append(policy.decide(epoch, with_errors([4.0**epoch]), 1).metrics["muppet/bits"])
        policy.load_state_dict(json.loads(json.dumps(policy.state_dict())))
    assert widths == [8] * 4 + [12] * 4 + [14] * 4 + [16] * 4 + [32] * 4


@pytest.mark.parametrize("error", [1.0, None])
def test_muppet_stays_while_diversity_holds_or_nothing_is_sampled(error):
    policy = policy_of("muppet", start_bits=12)
    metrics = [policy.decide(epoch, with_errors([error], [None]), 1).metrics for epoch in range(10)]
    assert {epoch["muppet/bits"] for epoch in metrics} == {12}
    if error:
        assert metrics[2]["muppet/diversity"] == pytest.approx(1 / 3)
        assert metrics[2]["muppet/threshold"] == pytest.approx(1 + 1.5 * np.exp(-0.6))


def test_afp_checks_every_step_only_early_in_the_first_epoch():
    assert [policy_of("afp").arithmetic(epoch).eager_share for epoch in (0, 1)] == [0.1, 0]


@pytest.mark.parametrize(
    ("counts", "groups", "ends"),
    [
        ([1, 2, 3, 4, 5], 2, [3, 5]),
        ([1, 1, 1, 1, 2, 3], 3, [4, 6]),
        ([7] * 5, 4, [5]),
        ([3, 1], 100, [1, 2]),
    ],
)
def test_groups_never_split_equal_counts(counts, groups, ends):
    assert group_ends(torch.tensor(counts), groups) == ends


def test_rows_ascend_by_count():
    rows, counts = sort_by_count(torch.tensor([5, 1, 5, 2]))
    assert (rows.tolist(), counts.tolist()) == ([2, 0, 3, 1], [1, 2, 5, 5])
