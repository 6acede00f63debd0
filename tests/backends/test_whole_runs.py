"""What surrounds the kernels, on each back end's device: the prior, resuming and two workers."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mf_triton import read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.model.metrics import evaluate
from mf_triton.model.trials import Trial
from mf_triton.scorers import ranker_for
from mf_triton.settings import RECIPES, DistributedSettings, MethodSettings, Settings
from mf_triton.training import checkpoints, prior
from mf_triton.training.backends import choose_backend
from mf_triton.training.fitting import finished_model, orders_of, prepared
from mf_triton.training.kinds import training_for
from mf_triton.training.patterns import find_patterns
from mf_triton.training.trainer import Trainer
from tests import reference
from tests.distributed import scenarios
from tests.helpers import WARM, clicks, planted, set_environment
from tests.rig import formats_of

EAGER = MethodSettings("mascot", first_check=1, interval=1, threshold=0, sample=1, groups=3)
EAGER = replace(EAGER, noise_threshold=1e-9, budget_bytes=1e6)


def split(columns):
    held = np.arange(len(columns[0])) % 6 == 5
    return [tuple(column[part] for column in columns) for part in (~held, held)]


DATA = {"default": split(planted(24, 15, 150)), "ranking": split(clicks(24, 30, 6))}


def dataset_of(recipe):
    train, test = (read_ratings(part, implicit=recipe == "ranking") for part in DATA[recipe])
    return assemble(train, test=test)


def settings_of(backend, recipe="default", precision="fp16", epochs=3):
    own = {"negatives": 64, "top_n": 5} if recipe == "ranking" else {"lr": 0.1, "init_scale": 0.2}
    train = replace(RECIPES[recipe], factors=16, epochs=epochs, **own)
    return Settings(EAGER, precision, train, backend=backend, threads=1)


def trainer_of(backend, recipe="default", **changes):
    settings = settings_of(backend, recipe, **changes)
    shard, timer = prepared(dataset_of(recipe), training_for(settings))
    return Trainer(shard, training_for(settings), timer)


def rows_of(table):
    return table.read(torch.arange(len(table), device=table.device)).double().cpu().numpy()


@pytest.mark.gpu
def test_the_kernel_finds_the_cpus_patterns(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("mf_triton.ops.split.BATCH", 300)
    dataset = assemble(read_ratings(planted(20, 90, 700)))
    counts, rows = dataset.item_counts(len(dataset.item_ids)), np.arange(20, dtype=np.int32)[::-1]
    assert np.diff(dataset.offsets).max() > 32  # so that a user takes several loads
    ours, cpus = (
        find_patterns(dataset, counts, rows.copy(), 1, device)
        for device in (choose_backend("triton")[1], None)
    )
    for found, wanted in zip(ours[:2], cpus[:2], strict=True):  # in fp16
        np.testing.assert_allclose(found, wanted, rtol=2**-10, atol=1e-6)


@pytest.mark.parametrize("precision", ["fp16", "bf16_sr", "int8"])
def test_the_prior_moves_rows_by_its_formula(backend, precision, monkeypatch):
    for name in ("BATCH", "GPU_BATCH"):
        monkeypatch.setattr(prior, name, 10 * 16)
    monkeypatch.setattr(prior, "FEW_ROWS", 50.0)  # beside 24 users
    settings = settings_of(backend, precision=precision)
    shard, timer = prepared(dataset_of("default"), training_for(settings))
    trainer, (counts, patterns, *_) = (
        Trainer(shard, training_for(settings), timer),
        shard.predictors["user"],
    )
    table, x = trainer.tables["user"], patterns.astype(float)
    table.promote([1])
    start = rows_of(table)
    start[:, :-1] += 0.1 * x[:, 1:2] / x[:, 1].std()  # so that the patterns predict a little
    table.write(
        torch.arange(len(x), device=table.device), torch.tensor(start, device=table.device).float()
    )
    wanted = rows_of(table)
    trainer.priors["user"].pull(rates=0.5, reg=0.1, key=7)
    gram = x.T @ (counts[:, None] * x)
    hat = x @ np.linalg.solve(gram + 1e-5 * np.diag(np.diag(gram)), x.T * counts)
    rows = wanted[:, :-1]
    echo, explained = (
        np.sum(counts[:, None] * rows * (h @ rows)) for h in (np.diag(hat.diagonal()), hat)
    )
    margin = prior.TRUST_MARGIN * (1 + prior.FEW_ROWS * (counts @ counts) / counts.sum() ** 2)
    trust = (explained - echo) / (explained - echo + margin * echo)
    assert 0.1 < trust < 0.9
    shares = np.exp(-prior.FOLLOWING * counts) - np.expm1(-0.5 * 0.1 * counts)
    change = shares[:, None] * trust * (hat @ rows) * settings.train.prior
    wanted[:, :-1] += change
    allowance = reference.spacings(wanted[:, :-1], formats_of(table)) + 1e-4 * np.abs(change).max()
    assert (np.abs(rows_of(table) - wanted)[:, :-1] <= allowance).all()
    assert np.abs(change).mean() > 4 * allowance.mean()


@pytest.mark.parametrize(("recipe", "precision"), [("default", "int8"), ("ranking", "fp16")])
def test_a_run_resumes_from_exactly_where_it_stopped(backend, recipe, precision):
    first = trainer_of(backend, recipe, precision=precision, epochs=4)
    epochs = first.epochs()
    next(epochs), next(epochs)
    state, tables = first.state_dict()
    header = {"settings": asdict(first.settings), "trainer": state}
    checkpoints.write_checkpoint(Path(), header, {n: x.snapshot() for n, x in tables.items()})
    second = trainer_of(backend, recipe, precision=precision, epochs=4)
    second.load_state_dict(checkpoints.read_header(".")["trainer"], checkpoints.read_rows("."))
    for side, table in first.tables.items():
        assert table.tiers == second.tables[side].tiers and any(table.tiers)
        assert np.array_equal(rows_of(table), rows_of(second.tables[side]))
    loss = f"train_{first.loss.running}"
    uninterrupted, resumed = ([x[loss] for x in run] for run in (epochs, second.epochs()))
    assert len(resumed) == 2 and resumed == pytest.approx(uninterrupted, rel=0.01)  # A GPU races.


def test_an_epochs_lists_are_the_finished_models(backend):
    trainer, dataset = trainer_of(backend, "ranking"), dataset_of("ranking")
    last = list(trainer.epochs())[-1]
    model = finished_model(dataset, trainer.result(orders_of(trainer.rows)), trainer)
    # Triton's lists are of rows that are not rounded again, so one user's two items may swap.
    swap = 0.4 / 24 if backend == "triton" else 1e-9
    for scorer in {"cpu", backend}:
        found = evaluate(
            ranker_for(model, scorer, 1), Trial.of_known(*dataset.held_out["test"][:2]), 5
        )
        assert 0 < last["test_ndcg"] == pytest.approx(found["ndcg"], abs=swap)
        assert last["baseline_ndcg"] == pytest.approx(found["popularity_baseline_ndcg"])


@pytest.fixture(scope="module")
def two_processes():
    """They share the one GPU or, with none that another process can use, interpret the kernels."""
    variables = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    with ProcessPoolExecutor(2, WARM, set_environment, [variables]) as pool:
        yield pool
        for process in pool._processes.values():
            process.kill()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "recipe", "precision"),
    [
        ("gasgd", "default", "fp16_sr"),
        ("parameter_server", "default", "int8"),
        ("model_average", "ranking", "fp16"),
    ],
)
def test_two_workers_learn_and_agree(two_processes, mode, recipe, precision):
    pytest.importorskip("triton")
    settings = settings_of("triton", recipe, precision)
    settings.distributed = DistributedSettings(mode, syncs_per_epoch=2)
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            two_processes.submit(
                scenarios.as_worker, scenarios.train, folder, rank, 2, settings, DATA[recipe]
            )
            for rank in range(2)
        ]
        (history, ours), (_, theirs) = (job.result(300) for job in jobs)
    shared = ours.keys() & theirs.keys()
    assert shared and all(np.array_equal(ours[row], theirs[row]) for row in shared)
    loss = "train_loss" if recipe == "ranking" else "train_rmse"
    assert history[2][loss] < 0.97 * history[0][loss]
