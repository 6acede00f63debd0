"""Noticing, and naming, a worker that has died, frozen or been cut off."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mf_triton.errors import WorkerLostError

BEAT_SECONDS = 0.5
ROLL_CALL_SECONDS = 3.0


class Heartbeat:
    """Each worker increments its own key in the job's store, and watches the others' keys."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self._heard = {other: time.monotonic() for other in range(size) if other != rank}
        self._stopped = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def watch(self, on_loss: Callable[[WorkerLostError], None]) -> None:
        """Call `on_loss`, from another thread, once a worker has been silent for the timeout."""

        def keep_watch() -> None:
            while not self._stopped.wait(BEAT_SECONDS):
                if self._silent_for(self._timeout) and (loss := self.roll_call()):
                    on_loss(loss)

        threading.Thread(target=keep_watch, daemon=True).start()

    def roll_call(self) -> WorkerLostError | None:
        """Wait `ROLL_CALL_SECONDS`, and return an error that names any silent workers, or None."""
        time.sleep(ROLL_CALL_SECONDS)
        if self._stopped.is_set() or not (
            silent := self._silent_for(ROLL_CALL_SECONDS - BEAT_SECONDS)
        ):
            return None
        names = " and ".join(f"worker {rank}" for rank in silent)
        return WorkerLostError(
            f"Worker {self._rank} lost contact with {names}: dead, frozen or cut off."
        )

    def stop(self) -> None:
        self._stopped.set()
        self._beating.join(ROLL_CALL_SECONDS)

    def _silent_for(self, seconds: float) -> list[int]:
        """Return the ranks of the workers that have not been heard for this many seconds."""
        return [rank for rank, heard in self._heard.items() if time.monotonic() - heard > seconds]

    def _beat(self) -> None:
        """Until stopped, increment this worker's counter and note when the others' change."""
        beats = dict.fromkeys(self._heard, 0)
        with suppress(
            RuntimeError
        ):  # If the store is gone, no worker is heard any more, and `watch` reports that.
            while not self._stopped.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)
                for rank, before in beats.items():
                    beats[rank] = self._store.add(f"beat/{rank}", 0)
                    if beats[rank] != before:
                        self._heard[rank] = time.monotonic()
