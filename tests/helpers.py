"""Small data, and the command line."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from safetensors.numpy import load_file

# New processes are forked from one that has the slow imports done, and nothing else.
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["tests.preload"])
COMMAND = [sys.executable, "-m", "mf_triton"]
MLFLOW = [sys.executable, "-m", "mlflow"]
SMALL = ["dataset=file", "dataset.path=ratings.csv", "train.factors=16"]
UNTRACKED = [*SMALL, "tracking.enabled=false"]


def planted(users=200, items=80, count=6000, seed=0):
    """Synthetic columns of users, items and ratings: rank 3, noise 0.2, no repeated pair."""
    random = np.random.default_rng(seed)
    weights = np.outer(random.lognormal(0, 0.6, users), random.lognormal(0, 0.6, items)).ravel()
    u, i = np.divmod(
        random.choice(users * items, count, replace=False, p=weights / weights.sum()), items
    )
    p, q = random.normal(0, 0.7, (users, 3)), random.normal(0, 0.7, (items, 3))
    return u, i, np.round(3 + (p[u] * q[i]).sum(1) + random.normal(0, 0.2, count), 2)


def clicks(users=300, items=90, each=12, seed=0):
    """Synthetic columns of users and items. A user keeps to the items with their remainder by 3."""
    random, popularity = np.random.default_rng(seed), 1 / (np.arange(items) + items / 4)
    chances = [popularity * np.where(np.arange(items) % 3 == n, 1, 0.02) for n in range(3)]
    chosen = [
        random.choice(items, each, False, chances[user % 3] / chances[user % 3].sum())
        for user in range(users)
    ]
    return np.arange(users).repeat(each), np.concatenate(chosen)


def walks(users=400, items=60, each=8, seed=0):
    """A synthetic table of users and items, in order. An item is mostly followed by the next."""
    random = np.random.default_rng(seed)
    steps = np.where(random.random((users, each)) < 0.85, 1, 3)
    steps[:, 0] = random.integers(0, items, users)
    return pa.table(
        {"user": np.arange(users).repeat(each), "item": steps.cumsum(1).ravel() % items}
    )


def write_clicks(path="clicks.csv", **shape):
    rows = (f"u{u},{i:03d}\n" for u, i in zip(*clicks(**shape), strict=True))
    Path(path).write_text("user,item\n" + "".join(rows))


def write_ratings(path="ratings.csv", **shape):
    rows = (f"u{u},{i:03d},{r}\n" for u, i, r in zip(*planted(**shape), strict=True))
    Path(path).write_text("user,item,rating\n" + "".join(rows))


def set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def _program(arguments, variables, errors):
    from mf_triton.cli.main import program

    set_environment(variables)
    os.dup2(errors.fileno(), sys.stderr.fileno())
    errors.close()
    sys.argv[1:] = arguments
    program()


class Command:
    """`mf-triton` in a process of its own, as `subprocess.Popen` would give it, but sooner."""

    def __init__(self, arguments):
        reader, writer = WARM.Pipe(duplex=False)
        self._process = WARM.Process(target=_program, args=(arguments, dict(os.environ), writer))
        with reader, writer:
            self._process.start()
            self.stderr = os.fdopen(os.dup(reader.fileno()))
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=400):
        self._process.join(timeout)
        assert self.poll() is not None, "The command did not end."
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=400):
        watchdog = threading.Timer(timeout, kill, [self])
        watchdog.start()
        said = self.stderr.read()
        watchdog.cancel()
        self.wait()
        return None, said


def cli(*arguments, status=0):
    """What the command says on standard error."""
    with running(*COMMAND, *arguments) as process:
        said = process.communicate()[1]
    assert process.returncode == status and "Traceback" not in said, said
    return said


def cold_cli(*arguments, **options):
    """The command in a new interpreter, for what depends on how one starts and ends."""
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done


def during_training(monkeypatch, action):
    """The arguments of a run in this process that calls `action` after each of three epochs."""
    from mf_triton.experiment.job import Job

    checkpoint = Job._checkpoint
    monkeypatch.setattr(Job, "_checkpoint", lambda *given: (action(), checkpoint(*given)))
    monkeypatch.setattr("mf_triton.tracking.tracker.FLUSH_SECONDS", 0)
    return [*SMALL, "train.epochs=3", "checkpoint.every_seconds=0"]


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def outcome(folder):
    epochs = [
        {k: v for k, v in e.items() if not k.startswith("seconds")}
        for e in metrics_in(folder)["epochs"]
    ]
    return epochs, {
        name: array.tobytes() for name, array in load_file(f"{folder}/model.safetensors").items()
    }


@contextmanager
def running(*command, **options):
    """A process that is killed, with all that it started, when the block ends."""
    words = list(map(str, command))
    if words[: len(COMMAND)] == COMMAND and not options:
        process = Command(words[len(COMMAND) :])
    else:
        process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options)
    try:
        yield process
    finally:
        kill(process)
        process.stderr.close()


def kill(process):
    if process.poll() is None:
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        for member in family:
            if member.is_running():
                member.kill()
    process.wait()


def read_until(process, text):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if text in line:
            return
    raise AssertionError(f"The process ended without saying {text!r}:\n{''.join(seen)}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(url, process):
    for _ in range(600):
        assert process.poll() is None, process.stderr.read()
        try:
            return urllib.request.urlopen(url, timeout=5).close()
        except OSError:
            time.sleep(0.2)
    raise AssertionError(f"{url} never answered")
