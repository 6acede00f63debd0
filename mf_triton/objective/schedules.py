"""The learning rate of each epoch."""

from typing import Any

from mf_triton.settings import TrainSettings

BOLD_RAISE, BOLD_CUT = 1.05, 0.5
WARM_HASTE = 3  # After a warm start, the rate decays so many times as fast.


class Schedule:
    def __init__(self, settings: TrainSettings, *, warm: bool = False) -> None:
        self._kind, self._decay, self._lr = settings.schedule, settings.decay, settings.lr
        self._decay *= WARM_HASTE**1.5 if warm else 1
        self._objective: float | None = None
        self.needs_objective = self._kind == "bold_driver"

    def rate(self, epoch: int) -> float:
        return self._lr / (1 + self._decay * epoch**1.5) if self._kind == "decay" else self._lr

    def observe(self, objective: float) -> None:
        """Take the objective, as it is before the first epoch and after each."""
        if self.needs_objective and self._objective is not None:
            self._lr *= BOLD_RAISE if objective <= self._objective else BOLD_CUT
        self._objective = objective

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self._lr, "objective": self._objective}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lr, self._objective = state["lr"], state["objective"]
