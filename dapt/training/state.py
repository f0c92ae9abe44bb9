"""The progress of a run, and the result of one step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dapt.models.forward_context import LossOutput
from data_tools.common.errors import UserError, suggest_choice

if TYPE_CHECKING:
    from torch import Tensor

Scores = dict[str, dict[str, dict[str, float]]]
"""By task, objective and score name."""


def flatten_scores(scores: Scores) -> dict[str, float]:
    """Return the scores by `task.objective.score`."""
    return {
        f"{task}.{objective}.{name}": value
        for task, objectives in scores.items()
        for objective, values in objectives.items()
        for name, value in values.items()
    }


@dataclass
class StepOutput:
    """The result of a step on this process. Its tensors are still on the device.

    Attributes:
        token_count: Over all processes, without padding.
        padded_token_count: On this process, with padding.
        outputs: By task, for each micro-batch, by objective.
        skipped: A boolean scalar, true if the loss or a gradient was not finite.
    """

    step: int
    token_count: int
    padded_token_count: int
    learning_rate: float
    outputs: dict[str, list[dict[str, LossOutput]]]
    skipped: Tensor


@dataclass
class TrainerState:
    """The `state` of a checkpoint's `training.json`, which stores these field names.

    Attributes:
        seconds: The training time, without validation and saving.
        first_scores, scores: Those of the first and of the latest validation.
        best_value: The best monitored score, negated if it is a loss.
    """

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: list[int] = field(default_factory=list)
    first_scores: Scores = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)
    best_step: int | None = None
    best_value: float | None = None
    validations_since_best: int = 0

    def update_best(self, monitor: str) -> None:
        """Compare the score `monitor` of the latest validation with the best. Step 0 never is."""
        if monitor not in (values := flatten_scores(self.scores)):
            raise UserError(f"train.monitor: no score {monitor}. {suggest_choice(monitor, values)}")
        if not self.step:
            return
        value = values[monitor] * (-1 if monitor.endswith(".loss") else 1)
        best = -math.inf if self.best_value is None else self.best_value
        self.validations_since_best = 0 if value > best else self.validations_since_best + 1
        if value >= best:  # Small validation sets often tie, and the later model has trained more.
            self.best_step, self.best_value = self.step, value
