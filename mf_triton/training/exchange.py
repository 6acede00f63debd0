"""Where the epoch loop meets other workers. This base class is the case of having none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.precision.step import Span, Step
from mf_triton.precision.tables import FactorTable
from mf_triton.training.backends import Backend
from mf_triton.training.problem import Problem


class Exchange:
    rank = 0
    workers = 1
    spans = 1  # in an epoch
    reports_objective = False

    def share(self, problem: Problem | None) -> Problem:
        """This worker's part of the problem, which only the first worker is given."""
        assert problem is not None
        return problem

    def broadcast(self, value: Any) -> Any:
        """The first worker's value."""
        return value

    def attach(self, tables: dict[str, FactorTable], backend: Backend) -> None:
        """Start from these tables. Where workers differ on a row, its owner's value holds."""

    def compile(self) -> None:
        """Run the kernels of an exchange on no rows."""

    def after_span(self, step: Step, span: Span) -> None:
        """Share the progress made in a span. After an epoch's last, all copies of a row agree."""

    def promote(self, side: str, groups: list[int]) -> None:
        """Follow a promotion in any copies of rows that are kept here."""

    def figures(self, seconds: dict[str, float]) -> dict[str, float]:
        """What the exchange did in the epoch just ended, given its seconds by phase."""
        return {}

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum over all workers."""
        return values

    def summary(self) -> dict[str, Any] | None:
        """What describes the whole distributed run."""
        return None

    def gather(self, side: str, table: FactorTable) -> NDArray[np.float32]:
        """On the first worker, every row of a side as `FactorTable.read` gives it."""
        values = np.empty((len(table), table.factors + 1), np.float32)
        for rows in table.stretches():
            values[rows.cpu().numpy()] = table.read(rows).cpu().numpy()
        return values

    def scatter(self, side: str, table: FactorTable, values: NDArray[np.float32]) -> None:
        """The reverse of `gather`."""
        for rows in table.stretches():
            table.write(rows, table.biases.new_tensor(values[rows.cpu().numpy()]))

    def close(self) -> None:
        """End the exchange in good order."""
