import numpy as np
import pytest
import torch

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.errors import DivergedError, UserError
from mf_triton.settings import METHODS, RECIPES, Settings, TrainSettings
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.rating.training import calibrated_loss
from mf_triton.training.schedules import Schedule
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer
from tests.helpers import planted

DATA = planted()
TRAIN, VALID = (tuple(column[part] for column in DATA) for part in (slice(5000), slice(5000, None)))


def test_the_schedules():
    decay, constant, bold = (
        Schedule(TrainSettings(lr=0.1, schedule=s)) for s in ("decay", "constant", "bold_driver")
    )
    rates = []
    for objective in (10, 9, 9, 12):
        for schedule in (decay, constant, bold):
            schedule.observe(objective)
        rates.append(bold.rate(len(rates)))
    assert rates == pytest.approx([0.1, 0.105, 0.11025, 0.055125])
    assert (decay.rate(0), decay.rate(4), constant.rate(4)) == pytest.approx((0.1, 0.1 / 1.8, 0.1))


def rates_of(counts, largest=3.0, epoch=0, warm=False, **train):
    """The users' factors' and biases', then the items'."""
    schedule = Schedule(TrainSettings(**{"lr": 0.05} | train), warm=warm)
    schedule.balance(dict(zip(("user", "item"), counts, strict=True)), largest)
    return [*schedule.of_side("user", epoch), *schedule.of_side("item", epoch)]


def test_the_side_with_fewer_ratings_to_a_row_learns_faster():
    assert rates_of((100, 1600)) == pytest.approx([0.2, 0.015, 0.05, 0.0025])
    assert rates_of((1600, 100)) == pytest.approx([0.05, 0.0025, 0.2, 0.015])
    assert rates_of((100, 1600), largest=10)[0] == pytest.approx(0.75 / 10)
    for epoch in (19, 50):  # No factor's rate ends below `decay`'s, or 16-bit rows would stall.
        assert rates_of((100, 1600), epoch=epoch)[2] == pytest.approx(0.05 / (1 + 0.1 * epoch**1.5))


@pytest.mark.parametrize(
    ("counts", "options"),
    [((16, 1600), {})]
    + [((99, 99), x) for x in ({"largest": 20}, {"lr": 1}, {"warm": 1}, {"decay": 0})],
    ids=["sparse", "outliers", "high rate", "warm start", "no decay"],
)
def test_balanced_is_plain_decay_where_a_higher_rate_is_unsafe(counts, options):
    for epoch in (0, 7):
        plain = rates_of(counts, epoch=epoch, schedule="decay", **options)
        assert rates_of(counts, epoch=epoch, **options) == plain and len(set(plain)) == 1


def test_balanced_learns_dense_ratings_sooner():
    columns = planted(users=1000, items=200, count=80_000)
    train, valid = ([x[part] for x in columns] for part in (slice(75_000), slice(75_000, None)))
    balanced, decay = (
        MatrixFactorization(factors=16, epochs=2, train_options={"schedule": schedule})
        .fit(*train)
        .score(*valid)
        for schedule in ("balanced", "decay")
    )
    assert -balanced < 0.9 * -decay


def test_pytorchs_inference_mode_changes_nothing():
    columns = planted(users=5000, items=200, count=40_000)  # enough for the prior to use threads
    model = MatrixFactorization(backend="cpu", threads=2, epochs=2)
    wanted = model.fit(*columns).user_factors()
    with torch.inference_mode():
        assert model.fit(*columns).user_factors() == wanted


def test_a_rate_that_falls_to_nothing_is_no_divergence():
    model = MatrixFactorization("fp32", factors=16, epochs=4, train_options={"decay": 1e50})
    history = model.fit(DATA).history_
    assert history[-1]["train_rmse"] == pytest.approx(history[-2]["train_rmse"], rel=0.01)


def test_the_objective_is_errors_plus_regulariser():
    model = MatrixFactorization("fp32", recipe="gasgd", factors=16, epochs=3).fit(DATA)
    sides = {"user": model.user_factors(), "item": model.item_factors()}
    norms = [
        dict(zip(t[name].to_pylist(), np.square(t["factors"].to_pylist()).sum(1), strict=True))
        for name, t in sides.items()
    ]
    regulariser = 0.05 * sum(norms[0][u] + norms[1][i] for u, i in zip(*DATA[:2], strict=True))
    errors = np.square(model.predict(*DATA[:2]) - DATA[2]).sum()
    assert model.history_[-1]["objective"] == pytest.approx(errors + regulariser, rel=1e-4)
    assert model.history_[1]["lr"] == pytest.approx(0.0042)


@pytest.mark.parametrize(
    ("method", "precision"), [(x, "fp16") for x in METHODS] + [("mem_quant", "int8")]
)
def test_a_diverging_run_stops_and_names_the_rate(method, precision):
    model, epochs = (
        MatrixFactorization(method, precision=precision, factors=16, lr=5.0, backend="cpu"),
        [],
    )
    with pytest.raises(DivergedError, match=r"epoch 1\b.*train\.lr"):
        model.fit(DATA, callback=epochs.append)
    assert not epochs and not model.__sklearn_is_fitted__()


def test_early_stopping_keeps_the_best_epoch():
    noisy = (*TRAIN[:2], TRAIN[2] + np.random.default_rng(0).normal(size=5000))
    model = MatrixFactorization(factors=16, reg=0.0, epochs=60, patience=3).fit(noisy, valid=VALID)
    errors = [epoch["valid_rmse"] for epoch in model.history_]
    assert len(errors) == np.argmin(errors) + 4 < 60
    assert -model.score(VALID) == pytest.approx(min(errors), rel=1e-6)
    with pytest.raises(UserError, match="valid_fraction"):
        model.fit(noisy)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_unseen_ids_are_scored_or_left_out_as_the_recipe_says(recipe):
    unseen = [999, 0, 998], [0, 999, 998], [50.0, -9.0, 20.0]
    valid = tuple(map(np.append, VALID, unseen))
    model = MatrixFactorization(recipe=recipe, factors=16, epochs=2).fit(TRAIN, valid=valid)
    assert model.history_[-1]["valid_rmse"] == pytest.approx(
        -model.score(valid if recipe == "default" else VALID), rel=1e-5
    )


def test_yahoo_has_its_published_scale_and_muppet_width():
    dataset, settings = assemble(read_ratings(([1, 2], [1, 1], [0, 100]))), Settings(backend="cpu")
    settings.train, settings.method.name, timer = (
        RECIPES["paper"],
        "muppet",
        Timer(torch.device("cpu")),
    )
    settings.dataset.name = "netflix"
    assert calibrated_loss(dataset.metadata, settings).as_trained(100) == 100
    settings.dataset.name = "yahoo"
    published = calibrated_loss(dataset.metadata, settings)
    assert (published.as_trained(0), published.as_trained(100), published.metric_unit) == (1, 5, 1)
    trainer = Trainer(
        prepare(dataset, training_for(settings), torch.device("cpu"), timer),
        training_for(settings),
        timer,
    )
    assert trainer.policy.arithmetic(0).limit == 2**11


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        ((["a"], ["x"], [4]), [4]),
        (([1, 2, 3], [1, 1, 2], [2, 2, 2]), [2, 2, 2]),
        (([1, 1], [1, 2], [-3, 0]), [-3, 0]),
    ],
    ids=["one rating", "all equal", "one user"],
)
def test_degenerate_data(data, wanted):
    model = MatrixFactorization(factors=16, epochs=200, schedule="constant").fit(data)
    assert model.predict(*data[:2]) == pytest.approx(wanted, abs=0.1)


def test_a_model_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**6}))
    with pytest.raises(
        UserError, match=r"200 users and 80 items with 1024 factors.*1\.0 MB is available"
    ):
        MatrixFactorization(factors=1024).fit(DATA)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"factors": 0}, "train.factors=0.*at least 1 and at most 1024"),
        ({"factors": 1025}, "train.factors"),
        ({"epochs": 2.5}, "whole number"),
        ({"lr": float("nan")}, "train.lr"),
        ({"method": "mascott"}, "Did you mean mascot"),
        ({"precision": "fp8"}, "precision=fp8"),
        ({"method_options": {"treshold": 1}}, "Did you mean threshold"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(params, message):
    with pytest.raises(UserError, match=message):
        MatrixFactorization(**params).fit("missing.csv")
