"""Ratings that do not fit beside the model, and arrays on disk."""

import errno
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mf_triton import MatrixFactorization, pieces, read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.errors import UserError
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.optimisers import Adagrad, Sgd
from mf_triton.ops.streaming import Streamed
from mf_triton.settings import RECIPES, Settings
from mf_triton.training import memory
from mf_triton.training.fitting import prepared
from mf_triton.training.kinds import training_for
from mf_triton.training.trainer import Trainer
from tests.helpers import clicks, planted


def trainer_of(data, backend="cpu", recipe="default", **train):
    settings = Settings(backend=backend, train=replace(RECIPES[recipe], factors=16, **train))
    dataset = assemble(read_ratings(data, implicit=recipe == "ranking"))
    shard, timer = prepared(dataset, training_for(settings))
    return Trainer(shard, training_for(settings), timer, scratch=Path("scratch"))


@pytest.mark.parametrize("recipe", ["default", "ranking"])
def test_an_epoch_of_any_spans_takes_each_rating_once(backend, recipe):
    ranks = recipe == "ranking"
    data = clicks(24, 30, 3) if ranks else planted(24, 12, 100)
    trainer = trainer_of(data, backend, recipe, stream=True)
    assert trainer.backend.details["sections"] == 8 and not [*Path().glob("scratch/*")]
    step = Step(Adagrad(0.1) if ranks else Sgd(0.01, 0), trainer.loss, key=5, counted=["user"])
    for spans in (1, 3) if backend == "cpu" else (1,):
        steps = sum(trainer.backend.train(step, Span(n, spans)).steps["user"] for n in range(spans))
        assert torch.equal(steps.long(), trainer.rows["user"].counts)


@pytest.mark.parametrize("stream", [False, True])
def test_the_objective_comes_from_the_layout(backend, stream):
    users, items, ratings = data = planted(24, 12, 100)
    trainer = trainer_of(data, backend, stream=stream, init_scale=0.3)
    p, q = (
        table.read(trainer.rows[side].of_code.long()).cpu().numpy()[codes, :-1]
        for (side, table), codes in zip(
            trainer.tables.items(),
            (read_ratings(data).users, read_ratings(data).items),
            strict=True,
        )
    )
    errors = trainer.loss.as_trained(ratings) - (p * q).sum(1)
    wanted = np.square(errors).sum(), np.square([p, q]).sum()
    assert trainer.backend.evaluate_training() == pytest.approx(wanted, rel=1e-5)


def test_streamed_and_in_memory_runs_end_alike(real_files):
    train, test = real_files("ml-latest-small")
    for recipe, within in (("default", 0.001), ("ranking", 0.01)):
        scores = [
            MatrixFactorization(recipe=recipe, backend="cpu", train_options={"stream": stream})
            .fit(train)
            .score(test)
            for stream in (False, True)
        ]
        assert scores[0] != scores[1] == pytest.approx(scores[0], rel=within)


def test_streaming_is_chosen_by_the_memory_that_is_available(monkeypatch):
    monkeypatch.setattr(memory, "SHORTEST_SECTION", 100)

    def with_bytes(free, **train):
        monkeypatch.setattr(memory, "available_memory", lambda: free)
        return trainer_of(planted(), **train).backend

    assert not isinstance(with_bytes(200_000), Streamed)
    assert with_bytes(80_000).details["sections"] == 8 < with_bytes(40_000).details["sections"]
    with pytest.raises(UserError, match=r"Leave out train\.stream=false"):
        with_bytes(80_000, stream=False)
    with pytest.raises(UserError, match=r"Lower train\.factors"):
        with_bytes(20_000)


def test_batches_change_no_rating_of_a_layout(monkeypatch):
    def laid_out():
        layout = trainer_of(planted()).backend.layout[0][0]
        return Counter(zip(layout.items.tolist(), layout.values.tolist(), strict=True))

    whole = laid_out()
    monkeypatch.setattr("mf_triton.ops.split.BATCH", 500)
    assert laid_out() == whole


@pytest.mark.parametrize("folder", [None, Path("spool")])
def test_a_spool_gives_back_what_it_took(folder):
    spool, rows = pieces.Spool(folder), np.arange(6000, dtype=np.float16).reshape(-1, 3)
    for part in pieces.pieces(rows, size=700):
        spool.append({"rows": rows[part, ::2], "none": rows[:0]})
    found = spool.finish()
    pieces.release(*found.values())
    assert np.array_equal(found["rows"], rows[:, ::2]) and found["none"].shape == (0, 3)


def test_a_full_disk_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("mf_triton.ops.streaming.write_all", full)
    with pytest.raises(UserError, match="Cannot write scratch: No space left"):
        trainer_of(planted(), stream=True)
