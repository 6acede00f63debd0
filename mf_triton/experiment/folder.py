"""Managing a run's folder so that it overwrites neither the last run's files nor the user's own.

Results are written to a hidden staging folder and moved into place once they are complete.
`metrics.json` lists them with their checksums, which is how a later run knows what it may move to
`previous/`.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mf_triton.errors import UserError
from mf_triton.files import remove_temporaries, write_text, writing
from mf_triton.model.file import FILE_NAME as MODEL_FILE
from mf_triton.reports.files import PAGE, earlier_report
from mf_triton.runs import GROUPS_FILE, METRICS_FILE, PREVIOUS, STAGING, Run, shown
from mf_triton.settings import flatten
from mf_triton.training import checkpoints

LOCK_FILE, HYDRA = ".mf_triton.lock", ".hydra"
FIGURE_FILE = "groups.svg"
RESULTS = (MODEL_FILE, METRICS_FILE, GROUPS_FILE, FIGURE_FILE)
HELD_OUT_FILES = ("valid.parquet", "test.parquet")
BLOCK = 2**22  # bytes
# The starts of the keys that a resumed run may set anew, and that can give it other results.
_CHANGE_RESULTS = ("train.epochs", "train.safeguard", "save_held_out", "dataset.")


class UnfinishedRunError(UserError):
    """The folder has the checkpoint of a run that was stopped."""


class RunFolder:
    """A run's output folder: `claim` it, write results to `staging`, `publish`, then `release`."""

    def __init__(self, run: Run, setting: str = "hydra.run.dir") -> None:
        self._setting = setting  # by which the user chose the folder
        self._run, self.path = run, run.folder
        self.staging = run.folder / STAGING
        self._lock = FileLock(run.folder / LOCK_FILE, timeout=0)

    def claim(self) -> bool:
        """Lock the folder for this run, and return whether it holds an earlier run's results.

        Raises a `UserError`, having written nothing but the lock file, if another run is using the
        folder or this one would overwrite an unfinished run or the user's files.
        """
        try:
            self._lock.acquire()
        except Timeout:
            message = f"Another run is using {shown(self.path)}. Choose another {self._setting}."
            raise UserError(message) from None
        resumed = self._run.settings.resume
        if not (resumed and Path(resumed).expanduser().resolve() == self.path.resolve()):
            self._refuse_an_unfinished_run()
        names = RESULTS + HELD_OUT_FILES * self._run.settings.save_held_out
        has_results = bool(self._refuse_other_files(names))
        remove_temporaries(self.path / checkpoints.FILE_NAME)
        shutil.rmtree(self.staging, ignore_errors=True)
        return has_results

    def record_configuration(self) -> None:
        """Write Hydra's configuration files to `.hydra/`, unless that folder already exists.

        Hydra itself would overwrite existing files without asking.
        """
        if not (self.path / HYDRA).exists():
            self._write_configuration()

    def checksums(self) -> dict[str, str]:
        """Return the checksum of each file in `staging`, for the list in `metrics.json`."""
        return {file.name: _checksum(file) for file in sorted(self.staging.iterdir())}

    def publish(self) -> None:
        """Move the results into place, and any earlier ones to `previous/`."""
        names = sorted(file.name for file in self.staging.iterdir())
        try:
            earlier = self._refuse_other_files(names)
        except UserError as error:
            kept = self.staging.rename(self.path / f"results-{os.getpid()}")
            raise UserError(f"{error} This run's results are in {shown(kept)}.") from None
        previous = self.path / PREVIOUS
        with writing(self.path):
            if earlier:
                for name in _results_in(previous):
                    (previous / name).unlink()
                previous.mkdir(exist_ok=True)
                for name in earlier:
                    (self.path / name).rename(previous / name)
                if _is_our_configuration(self.path):
                    shutil.copytree(self.path / HYDRA, previous / HYDRA, dirs_exist_ok=True)
            if (earlier or not self._run.settings.resume) and _is_our_configuration(self.path):
                self._write_configuration()
            # Move metrics.json first, so that no result is ever in place without being listed.
            for name in sorted(names, key=lambda name: name != METRICS_FILE):
                (self.staging / name).rename(self.path / name)
            self.staging.rmdir()

    def release(self) -> None:
        """Delete any unpublished results and unlock the folder, if this run holds the lock."""
        if self._lock.is_locked:
            shutil.rmtree(self.staging, ignore_errors=True)
            self._lock.release()

    def _write_configuration(self) -> None:
        for name, text in self._run.configuration.items():
            write_text(self.path / HYDRA / name, text)

    def _refuse_an_unfinished_run(self) -> None:
        """Raise if the folder has a damaged checkpoint, or one from a run that did not finish."""
        if not (self.path / checkpoints.FILE_NAME).exists():
            return
        try:
            state = checkpoints.read_header(self.path)["trainer"]
        except UserError as error:
            cause = str(error).removesuffix(" Copy or save it again.")
            raise UserError(f"{cause} To start afresh in this folder, delete it.") from error
        if state and not _is_of(state, _metrics_in(self.path)):
            raise UnfinishedRunError(
                f"{shown(self.path)} holds an unfinished run. Start afresh in another folder."
            )

    def _refuse_other_files(self, names: Iterable[str]) -> list[str]:
        """Raise a `UserError` if publishing results with these names would destroy a user's file.

        Returns the names of the earlier run's results, which will move to `previous/`.
        """
        earlier, previous = _results_in(self.path), self.path / PREVIOUS
        in_the_way = [self.path / name for name in names if name not in earlier]
        if earlier:
            in_the_way += [previous / name for name in {*earlier} - {*_results_in(previous)}]
            in_the_way += [previous] * (not previous.is_dir())
            replaced = [previous / name for name in _results_in(previous)]
            self._refuse_to_move_inputs([*replaced, *(self.path / name for name in earlier)])
        if path := next(filter(os.path.lexists, in_the_way), None):
            raise UserError(
                f"{shown(path)} is not as a run left it, and this run would replace it. Move it, "
                f"or choose another {self._setting}."
            )
        return earlier

    def _refuse_to_move_inputs(self, moved: list[Path]) -> None:
        """Raise a `UserError` if this run's training or test file is among the `moved` paths."""
        data = self._run.settings.dataset
        inputs = {Path(x).expanduser().resolve() for x in (data.path, data.test_path) if x}
        for path in moved:
            if path.resolve() in inputs:
                raise UserError(
                    f"This run reads {shown(path)}, and would move or delete it as an earlier "
                    f"run's result. Copy it elsewhere, or choose another {self._setting}."
                )


def continued(run: Run) -> Run:
    """Return the run, set to resume if this launch of it has left a checkpoint before."""
    if not run.launch or not (run.folder / checkpoints.FILE_NAME).exists():
        return run
    if checkpoints.read_header(run.folder).get("launch") != run.launch:
        return run
    return replace(run, settings=replace(run.settings, resume=str(run.folder)))


def finished_metrics(run: Run) -> dict[str, Any]:
    """Return the metrics in the folder if they are all that resuming there would give, or {}."""
    resumed = run.settings.resume
    if not resumed or Path(resumed).expanduser().resolve() != run.folder.resolve():
        return {}
    header, metrics = checkpoints.read_header(run.folder), _metrics_in(run.folder)
    checkpoints.check_settings(header, run.settings)
    if not _is_of(header["trainer"], metrics) or MODEL_FILE not in _results_in(run.folder):
        return {}
    then, now = flatten(metrics["settings"]), flatten(asdict(run.settings))
    keys = [x for x in then if x.startswith(_CHANGE_RESULTS) and not x.startswith("dataset.cache_")]
    return metrics if all(then[key] == now[key] for key in keys) else {}


def _is_of(state: dict[str, Any] | None, metrics: dict[str, Any]) -> bool:
    """Return whether a checkpoint's state is of the run that finished with these metrics.

    Epoch records include timings, so no other run's match.
    """
    return (
        state is not None and state["history"] == metrics.get("epochs", [])[: len(state["history"])]
    )


def _metrics_in(folder: Path) -> dict[str, Any]:
    """Return the folder's `metrics.json`, or {} if it is missing or was not written by a run."""
    with suppress(OSError, ValueError, TypeError):
        metrics = dict(json.loads((folder / METRICS_FILE).read_text(encoding="utf-8")))
        if metrics.keys() >= {"format_version", "settings", "epochs"}:
            return metrics
    return {}


def _results_in(folder: Path) -> list[str]:
    """Return the names of the files that a run wrote here and that nobody has changed since.

    They include the files of any report. `metrics.json`, which lists the results, comes last.
    """
    if not (metrics := _metrics_in(folder)):
        return []
    names = [name for name in RESULTS + HELD_OUT_FILES if (folder / name).is_file()]
    names.remove(METRICS_FILE)
    if "files" in metrics:
        names = [
            x
            for x in names
            if x in metrics["files"] and metrics["files"][x] == _checksum(folder / x)
        ]
    elif not metrics["settings"].get("save_held_out"):  # Earlier releases listed no files.
        names = [name for name in names if name not in HELD_OUT_FILES]
    return [*(x.name for x in earlier_report(folder / PAGE, folder)), *names, METRICS_FILE]


def _is_our_configuration(folder: Path) -> bool:
    """Return whether the folder's `.hydra/` was written by mf_triton, not by another program."""
    file = folder / HYDRA / "hydra.yaml"
    return file.is_file() and b"name: mf_triton" in file.read_bytes()


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
