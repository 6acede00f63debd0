"""Train on ratings that do not fit in memory beside the model, one section at a time.

A section has all the ratings of some users. Each section is laid out once and saved in a store. An
epoch takes the sections in random order, and fetches the next while the current one trains.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch

from mf_triton.files import writing
from mf_triton.ops.contract import (
    Backend,
    Pairs,
    PointwiseBackend,
    Shard,
    Span,
    Statistics,
    Step,
)
from mf_triton.ops.transfers import threads_on
from mf_triton.pieces import nameless_file, write_all

# Called with a label, the sections done, and their total.
Progress = Callable[[str, int, int], None]


class SectionStore(Protocol):
    """Keeps the layouts of the sections that are not being trained."""

    device: torch.device  # where the fetched layouts are placed

    def put(self, layout: Any) -> Callable[[], Any]:
        """Save a layout, and return a function that fetches it on a single background thread."""


class Disk:
    """Keeps layouts in one temporary file in a folder. Each is written and read sequentially."""

    device = torch.device("cpu")

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        with writing(self._folder):
            self._file: Any = nameless_file(self._folder)

    def put(self, layout: Any) -> Callable[[], Any]:
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(layout, protocol=5, buffer_callback=buffers.append)
        start, sizes = self._file.tell(), [buffer.raw().nbytes for buffer in buffers]
        with writing(self._folder):
            for buffer in buffers:
                write_all(self._file, np.frombuffer(buffer.raw(), np.uint8))

        def fetch() -> Any:
            self._file.seek(start)
            arrays = [np.fromfile(self._file, np.uint8, size) for size in sizes]
            return pickle.loads(outline, buffers=arrays)

        return fetch


class PinnedMemory:
    """Keeps layouts in pinned host memory. A second stream uploads them while a kernel runs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"
        self._training = torch.cuda.current_stream(device) if self._on_gpu else None
        self._copying = torch.cuda.Stream(device) if self._on_gpu else None

    def put(self, layout: Any) -> Callable[[], Any]:
        kind = type(layout)
        held = [
            torch.empty(x.shape, dtype=x.dtype, pin_memory=self._on_gpu).copy_(x) for x in layout
        ]

        def fetch() -> Any:
            if not (self._copying and self._training):
                return kind(*(x.to(self.device) for x in held))
            with torch.cuda.stream(self._copying):
                copies = [x.to(self.device, non_blocking=True) for x in held]
            self._copying.synchronize()
            for copy in copies:
                copy.record_stream(self._training)
            return kind(*copies)

        return fetch


def visits(sections: int, key: int, span: Span) -> list[tuple[int, Span]]:
    """Return the sections that a span trains, in order, each with the part of it to train."""
    order = np.random.default_rng([key, 3]).permutation(sections).tolist()
    parts = range(span.part * sections, (span.part + 1) * sections)
    return [(order[n // span.parts], Span(n % span.parts, span.parts)) for n in parts]


class Streamed:
    """Wraps a back end, and gives it the layout of each section of a shard in turn.

    The back end must have been constructed with the shard's first section laid out.
    """

    def __init__(
        self, backend: Backend, shard: Shard, store: SectionStore, progress: Progress
    ) -> None:
        self._backend, self._progress, self.name = backend, progress, backend.name
        self.details, self.details["sections"] = backend.details, shard.sections
        self._fetches: list[Callable[[], Any]] = []
        for section in range(shard.sections):
            if section:
                backend.use(shard.section(section))
            self._fetches.append(store.put(backend.layout))
            progress("Laying out the ratings", section + 1, shard.sections)
        self._prefetcher = threads_on(store.device)
        self._fetched: dict[int, Future[Any]] = {}

    def compile(self, step: Step) -> None:
        self._backend.compile(step)

    def train(self, step: Step, span: Span) -> Statistics:
        total, sections = None, len(self._fetches)
        wanted = visits(sections, step.key, span)
        for n, section in enumerate(self._in_turn([section for section, _ in wanted])):
            key = np.random.SeedSequence([step.key, section]).generate_state(1)[0] >> 1
            found = self._backend.train(replace(step, key=int(key)), wanted[n][1])
            total = found if total is None else total + found
            done = (span.part * sections + n + 1) // span.parts
            self._progress(f"Epoch {step.epoch + 1}", done, sections)
        assert total
        return total

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        return cast(PointwiseBackend, self._backend).evaluate(pairs)

    def evaluate_training(self) -> tuple[float, float]:
        backend, sections = cast(PointwiseBackend, self._backend), list(range(len(self._fetches)))
        errors, norms = np.sum([backend.evaluate_training() for _ in self._in_turn(sections)], 0)
        return float(errors), float(norms)

    def _in_turn(self, sections: list[int]) -> Iterator[int]:
        """Load each section into the back end and yield its number, while prefetching the next.

        At most two sections are in memory at once.
        """
        for n, section in enumerate(sections):
            self._backend.layout = None
            needed = section, next((x for x in sections[n:] if x != section), section)
            self._fetched = {x: self._fetched[x] for x in needed if x in self._fetched}
            for x in needed:
                if x not in self._fetched:
                    self._fetched[x] = self._prefetcher.submit(self._fetches[x])
            self._backend.layout = self._fetched[section].result()
            yield section
