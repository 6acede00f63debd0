"""Policies on scripted statistics."""

import json

import numpy as np
import pytest
import torch

from mf_triton.model.formats import SIDES, Precision
from mf_triton.ops.arithmetics import FixedPoint, Plain
from mf_triton.ops.contract import Statistics
from mf_triton.ops.groups import group_ends, sort_by_count
from mf_triton.settings import METHODS, MethodSettings, Settings, TrainSettings
from mf_triton.training.methods.budget import Budget
from mf_triton.training.methods.definitions import DEFINITIONS


def policy_of(name, epochs=20, groups=(1, 1), precision="fp16", limit=np.inf, **settings):
    """Its groups have ten rows of width 8, and the nth is rated and written 10^n times a row."""
    method, sizes = DEFINITIONS[name], dict(zip(SIDES, groups, strict=True))
    rows, tiers = ({side: [x] * n for side, n in sizes.items()} for x in (10, 0))
    counts = {side: [10**at for at in range(n)] for side, n in sizes.items()}
    budget = Budget(Precision.parse(precision).tiers, 8, rows, counts, counts, tiers, limit)
    train = TrainSettings(epochs=epochs)
    return method.make_policy(Settings(MethodSettings(name, **settings), precision, train), budget)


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
    policy = policy_of("mascot", groups=(4, 1))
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


def test_a_budget_goes_to_the_most_need_for_each_byte():
    policy = policy_of("mascot", groups=(3, 1), limit=4 * 160 + 2 * 160 + 159)
    policy.decide(5, with_errors([1, 1, 1], [1]), 1)
    decision = policy.decide(7, with_errors([900, 6, 6], [50]), 1)
    assert decision.promote == {"user": [0, 2], "item": []} and policy.budget.spent() == 6 * 160
    assert policy.decide(9, with_errors([1, 1e9, 1], [1e9]), 1).promote == {"user": [], "item": []}
    switching = policy_of("switching", limit=3 * 160)
    assert not any(switching.decide(n, with_errors([100**n]), 1).promote for n in (5, 9))


def test_under_stochastic_rounding_nothing_stalls_unless_a_threshold_is_given():
    for settings, promoted in (({}, []), ({"threshold": 5}, [0])):
        policy = policy_of("mascot", precision="fp16_sr", **settings)
        policy.decide(5, with_errors([1]), 1)
        assert policy.decide(7, with_errors([1000]), 1).promote["user"] == promoted


def test_the_busiest_groups_start_in_fp32_as_far_as_the_budget_goes():
    policy = policy_of("mascot", groups=(4, 3), rule="busiest", limit=10 * 160 + 159)
    policy.start()
    assert policy.budget.tiers == {"user": [0, 0, 1, 1], "item": [0, 0, 1]}
    assert not any(map(policy.samples, range(20)))


def test_int8_groups_climb_by_noise_and_then_by_stalling():
    policy, bits = policy_of("mascot", groups=(3, 1), precision="int8"), []
    policy.start()
    assert policy.budget.tiers == {"user": [0, 0, 1], "item": [0]}
    for epoch, noise, error in ((5, 0.9, 1), (7, 1.1, 9), (9, 0, 9), (11, 0, 50)):
        statistics = with_errors([error, error, 1], [1])
        statistics.rounding = {"user": np.array([0, noise / 0.05, 0]), "item": np.zeros(1)}
        metrics = policy.decide(epoch, statistics, 1).metrics
        bits.append([metrics[f"group_bits/user/00{group}"] for group in range(3)])
    assert bits == [[8, 8, 16], [8, 16, 16], [8, 16, 16], [8, 32, 16]]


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
