"""Workers that read one data set together. Every one must make the same calls."""

from pathlib import Path
from typing import Any

import numpy as np

from mf_triton.data.catalogue import Request, build_dataset
from mf_triton.data.dataset import Dataset
from mf_triton.data.parts import parts_of
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings
from mf_triton.distributed.collectives import Collectives
from mf_triton.distributed.sharing import joined, spread
from mf_triton.errors import UserError


class Workers(Collectives):
    """Adds to `Collectives` the methods of `Peers` that work on files, ratings and data sets."""

    def own_files(self, files: list[Path]) -> list[Path]:
        """Return this worker's range of adjacent files. All ranges have about as many bytes."""
        sizes = np.array([file.stat().st_size for file in files])
        readers = (sizes.cumsum() - sizes // 2) * self.size // (sizes.sum() + 1)
        return [file for file, reader in zip(files, readers, strict=True) if reader == self.rank]

    def by_user(
        self, ratings: Ratings, other: np.ndarray | None
    ) -> tuple[Ratings, np.ndarray | None]:
        return spread(ratings, other, self)

    def joined(
        self, own: Dataset, firsts: np.ndarray, positions: dict[str, Any], folder: Path | None
    ) -> Dataset | None:
        return joined(own, firsts, positions, self, folder)

    def readers_of(self, request: Request, notes: list[str]) -> Peers:
        if blind := _blind_workers(self.broadcast(request), self):
            notes.append(f"Worker {blind[0]} cannot see the data, so worker 0 read it all.")
            return ALONE
        return self

    def dismiss(self) -> None:
        self.broadcast(None)

    def help_load(self) -> None:
        while request := self.broadcast(None):
            if not _blind_workers(request, self):
                build_dataset(request, self, None)


def _blind_workers(request: Request, peers: Workers) -> list[int]:
    """Return the ranks of the workers on which any of the data's paths does not exist.

    If all have the paths, raise `UserError` unless all see the same files with the same sizes.
    """
    given = request.settings.path, request.settings.test_path
    paths = [Path(path).expanduser() for path in given if path]
    listed = [
        (part.relative_to(path), n, part.stat().st_size)
        for n, path in enumerate(paths if peers.rank == 0 else ())
        for part in parts_of(path)
    ]
    listed, sees = peers.broadcast(listed), peers.gather(all(path.exists() for path in paths))
    if not all(sees):
        return [worker for worker, does in enumerate(sees) if not does]
    with peers.together():
        wanted = {(paths[n] / name, size) for name, n, size in listed}
        found = {(part, part.stat().st_size) for path in paths for part in parts_of(path)}
        if wanted != found:
            part = min(wanted ^ found)[0]
            raise UserError(
                f"The part {part} is missing on worker 0 or worker {peers.rank}, or differs "
                "between them. Give every worker the same folder, or give it to worker 0 alone."
            )
    return []
