"""Giving a torchrun job one run folder, and finding it again after a restart."""

import hashlib
import os
from datetime import datetime
from pathlib import Path

import psutil

from mf_triton.experiment.overrides import given
from mf_triton.files import write_text
from mf_triton.training.checkpoints import FILE_NAME

POINTERS = Path("outputs/.torchrun")


def is_worker() -> bool:
    """Return whether this process was started by torchrun or PyTorch's elastic launcher."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_follower() -> bool:
    """Return whether this is one of torchrun's workers that take their jobs from rank 0."""
    return is_worker() and os.environ["RANK"] != "0"


def adapt(arguments: list[str]) -> list[str]:
    """Return the arguments adjusted for torchrun's rank 0.

    It records the run's folder under `POINTERS`, so that it resumes from the checkpoint there if
    torchrun restarts the workers. A sweep has no such folder, and starts again.
    """
    keys = given(arguments)
    others = [text for text in arguments if not text.startswith(("hydra.run.dir=", "resume="))]
    # torchrun itself outlives its workers, so its start time tells this job from the next.
    job = os.environ["TORCHELASTIC_RUN_ID"], psutil.Process().parent().create_time(), arguments
    pointer = POINTERS / hashlib.sha256(repr(job).encode()).hexdigest()[:16]
    if pointer.exists() and (Path(pointer.read_text()) / FILE_NAME).exists():
        return [*others, f"resume={pointer.read_text()}"]
    fresh = datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f")
    folder = keys.get("hydra.run.dir") or keys.get("resume") or fresh
    write_text(pointer, folder)
    return [*arguments, f"hydra.run.dir={fresh}"] if folder is fresh else arguments
