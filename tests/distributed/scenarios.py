"""What each real worker process does in the exchange tests. Each returns what it saw."""

import time
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from mf_triton import read_ratings
from mf_triton.data.dataset import assemble
from mf_triton.distributed.asynchronous import ParameterServer
from mf_triton.distributed.heartbeat import Heartbeat
from mf_triton.distributed.synchronous import Gasgd, ModelAverage
from mf_triton.distributed.team import Team
from mf_triton.precision.policies import SIDES
from mf_triton.precision.step import Span, Step
from mf_triton.training.problem import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

EXCHANGES = {"gasgd": Gasgd, "parameter_server": ParameterServer, "model_average": ModelAverage}
CPU = torch.device("cpu")


def as_worker(scenario, folder, rank, size, settings, data):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store")
    team = Team(store, rank, size, Heartbeat(store.clone(), rank, size, 60))
    exchange = EXCHANGES[settings.distributed.mode](team, settings.distributed, CPU)
    settings, timer, problem = replace(settings, threads=1), Timer(CPU), None
    if rank == 0:
        train, test = map(read_ratings, data)
        problem = prepare(assemble(train, test=test), settings, CPU, timer)
    seen = scenario(Trainer(exchange.share(problem), settings, timer, exchange), store)
    exchange.close()
    return seen


def held_rows(trainer):
    """Each row here, by its side and its number among all rows."""
    return {
        (side, row): values.numpy()
        for side, table in trainer.tables.items()
        for row, values in zip(
            trainer.rows[side].held.tolist(), table.read(torch.arange(len(table))), strict=True
        )
    }


def train(trainer, store):
    return list(trainer.epochs()), held_rows(trainer)


def one_fold(trainer, store):
    """The rows at the start, after a fold, and after its exchange; and the fold's steps."""
    for table in trainer.tables.values():  # as if each worker's device drew other values
        table.biases += trainer.exchange.rank / 8
    trainer.exchange.attach(trainer.tables, trainer.backend)
    step, span, start = Step(0.05, 0.04, key=trainer.exchange.rank), Span(0, 3), held_rows(trainer)
    trainer.backend.train(step, span)
    trained = held_rows(trainer)
    trainer.exchange.after_span(step, span)
    steps = np.concatenate([trainer.backend.count_steps(side, step, span) for side in SIDES])
    return start, trained, held_rows(trainer), dict(zip(start, steps, strict=True))


def count_with_biases(trainer, store):
    """In place of training, add each row's steps to its bias. A rate of 0 means no damping."""
    trainer.exchange.attach(trainer.tables, trainer.backend)
    for epoch in range(2):
        step = Step(0.0, 0.0, epoch=epoch, key=epoch)
        for span in (
            Span(index, trainer.exchange.spans) for index in range(trainer.exchange.spans)
        ):
            for side, table in trainer.tables.items():
                table.biases += trainer.backend.count_steps(side, step, span)
            time.sleep(np.random.random() / 200)
            trainer.exchange.after_span(step, span)
    return held_rows(trainer)


def with_a_stalled_worker(trainer, store):
    """Worker 0 trains nothing until all the others have reached their last span."""
    exchange, train_span = trainer.exchange, trainer.backend.train

    def stalling(step, span):
        if exchange.rank == 0:
            store.wait([f"last span/{rank}" for rank in range(1, exchange.workers)])
        if span.index == span.count - 1:
            store.set(f"last span/{exchange.rank}", "reached")
        return train_span(step, span)

    trainer.backend.train = stalling
    return list(trainer.epochs())
