"""Giving a torchrun job one run folder, and finding it again after a restart."""

import hashlib
import json
import os
import secrets
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from mf_triton.errors import UserError
from mf_triton.files import write_text
from mf_triton.runs import Run
from mf_triton.training.checkpoints import read_header

POINTERS = Path("outputs/.torchrun")


def is_worker() -> bool:
    """Return whether this process was started by torchrun or PyTorch's elastic launcher."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_follower() -> bool:
    """Return whether this is one of torchrun's workers that take their jobs from rank 0."""
    return is_worker() and os.environ["RANK"] != "0"


def adapt(arguments: list[str]) -> list[str]:
    """Return the arguments adjusted for torchrun's rank 0.

    It resumes from the checkpoint in the folder that this agent's workers were told of, if torchrun
    has restarted them. A sweep has no such folder, and starts again.
    """
    if (pointer := _pointer()).exists():
        folder, launch = json.loads(pointer.read_text(encoding="utf-8"))
        with suppress(UserError):  # There may be no checkpoint yet, or an earlier command's.
            if read_header(folder).get("launch") == launch:
                others = (x for x in arguments if not x.startswith(("hydra.run.dir=", "resume=")))
                return [*others, f"resume={folder}"]
    return arguments


def launched(run: Run) -> Run:
    """Return a lone run with this torchrun job's mark, which stays the same over restarts."""
    if (pointer := _pointer()).exists():
        return replace(run, launch=json.loads(pointer.read_text(encoding="utf-8"))[1])
    return replace(run, launch=run.launch or secrets.token_hex(8))


def remember(run: Run) -> None:
    """Record a lone run's folder for this agent, any of whose workers may be the next rank 0."""
    if run.number is None:
        with suppress(UserError):  # Only rank 0 needs a folder that it can write to.
            write_text(_pointer(), json.dumps([str(run.folder), run.launch]))


def _pointer() -> Path:
    """Return this agent's file. The agent outlives its workers, and its start time names it."""
    agent = psutil.Process().parent()
    job = os.environ["TORCHELASTIC_RUN_ID"], socket.gethostname(), agent.pid, agent.create_time()
    return POINTERS / hashlib.sha256(repr(job).encode()).hexdigest()[:16]
