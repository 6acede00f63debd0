"""What each real worker process does in the exchange tests. Each returns what it saw."""

import resource
import time
from contextlib import chdir
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from mf_triton import read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.distributed.asynchronous import ParameterServer
from mf_triton.distributed.heartbeat import Heartbeat
from mf_triton.distributed.synchronous import Gasgd, ModelAverage
from mf_triton.distributed.world import World
from mf_triton.errors import UserError
from mf_triton.model.formats import SIDES
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.optimisers import Sgd
from mf_triton.training.backends import choose_backend
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

EXCHANGES = {"gasgd": Gasgd, "parameter_server": ParameterServer, "model_average": ModelAverage}


def as_worker(scenario, folder, rank, size, settings, data):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store")
    world = World(store, rank, size, Heartbeat(store.clone(), rank, size, 60))
    device = choose_backend(settings.backend)[1]
    exchange = EXCHANGES[settings.distributed.mode](world, settings.distributed, device)
    settings, timer, whole = replace(settings, threads=1), Timer(device), None
    if rank == 0:
        train, test = (
            read_ratings(part, implicit=settings.train.loss != "squared") for part in data
        )
        whole = prepare(assemble(train, test=test), training_for(settings), device, timer)
    seen = scenario(Trainer(exchange.share(whole), training_for(settings), timer, exchange), store)
    exchange.close()
    return seen


def held_rows(trainer):
    """Each row here, by its side and its number among all rows."""
    return {
        (side, row): values.cpu().numpy()
        for side, table in trainer.tables.items()
        for row, values in zip(
            trainer.rows[side].held.tolist(),
            table.read(torch.arange(len(table), device=table.device)),
            strict=True,
        )
    }


def train(trainer, store):
    return list(trainer.epochs()), held_rows(trainer)


def one_span(trainer, store):
    """The rows at the start, after a span, and after its exchange; and the span's steps."""
    for table in trainer.tables.values():  # as if each worker's device drew other values
        table.columns["bias"] += trainer.exchange.rank / 8
    trainer.exchange.attach(trainer.tables)
    step = Step(Sgd(0.05, 0.04), key=trainer.exchange.rank, counted=SIDES)
    span, start = Span(0, 3), held_rows(trainer)
    counted, trained = trainer.backend.train(step, span).steps, held_rows(trainer)
    trainer.exchange.after_span(step, span, counted)
    steps = np.concatenate([counted[side] for side in SIDES])
    return start, trained, held_rows(trainer), dict(zip(start, steps, strict=True))


def count_with_biases(trainer, store):
    """Add each row's steps to its bias. A rate of 0 means no training, and no damping."""
    trainer.exchange.attach(trainer.tables)
    for epoch in range(2):
        step = Step(Sgd(0.0, 0.0), epoch=epoch, key=epoch, counted=SIDES)
        for span in (
            Span(index, trainer.exchange.spans) for index in range(trainer.exchange.spans)
        ):
            steps = trainer.backend.train(step, span).steps
            for side, table in trainer.tables.items():
                table.columns["bias"] += steps[side]
            time.sleep(np.random.random() / 200)
            trainer.exchange.after_span(step, span, steps)
    return held_rows(trainer)


def with_a_stalled_worker(trainer, store):
    """Worker 0 trains nothing until all the others have reached their last span."""
    exchange, train_span = trainer.exchange, trainer.backend.train

    def stalling(step, span):
        if exchange.rank == 0:
            store.wait([f"last span/{rank}" for rank in range(1, exchange.workers)])
        if span.part == span.parts - 1:
            store.set(f"last span/{exchange.rank}", "reached")
        return train_span(step, span)

    trainer.backend.train = stalling
    return list(trainer.epochs())


def _checkpoint(folder, trainer):
    state, tables = trainer.state_dict()
    header = {"settings": asdict(trainer.settings), "trainer": state}
    with patch("mf_triton.distributed.sharded.CHECKPOINT_PIECE", 500):
        trainer.exchange.checkpoint(folder, header, tables)


def checkpoint_until_a_disk_is_full(folder, trainer, store):
    """The rows at the second epoch's checkpoint, and the error of the third's."""
    limits, rows = resource.getrlimit(resource.RLIMIT_FSIZE), None
    try:
        for record in trainer.epochs():
            if (record["epoch"], trainer.exchange.rank) == (3, 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            _checkpoint(folder, trainer)
            rows = held_rows(trainer)
    except UserError as error:
        return rows, str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def checkpoint_with_no_shared_folder(folder, trainer, store):
    (own := folder / str(trainer.exchange.rank)).mkdir()
    list(trainer.epochs())
    with chdir(own):
        _checkpoint(Path(), trainer)
    return held_rows(trainer)
