"""Stopping a run whose steps or validation scores are not finite."""

import logging
import math

from dapt.training.state import StepOutput, TrainerState, flatten_scores
from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
MAX_SKIPPED_STEPS, WINDOW_STEPS = 8, 50


class DivergenceGuard:
    """Records skipped steps in `state`, and raises `UserError` once the run has diverged."""

    def __init__(self, state: TrainerState, total_steps: int) -> None:
        self._state, self._limit = state, min(MAX_SKIPPED_STEPS, total_steps)
        self._unchecked: list[StepOutput] = []

    def add_step(self, output: StepOutput) -> None:
        """Queue a step for `check_steps`, without synchronizing with the device."""
        self._unchecked.append(output)

    def check_steps(self) -> None:
        """Read the `skipped` flags of the queued steps from the device."""
        state = self._state
        for step in (output.step for output in self._unchecked if output.skipped):
            log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            state.skipped_steps.append(step)
        self._unchecked.clear()
        recent_count = sum(step > state.step - WINDOW_STEPS for step in state.skipped_steps)
        if recent_count >= self._limit:
            raise self._build_error(f"{recent_count} recent steps were not finite")

    def check_scores(self) -> None:
        """Check the latest validation, unless it is that of step 0."""
        values = flatten_scores(self._state.scores).values()
        if self._state.step and not all(map(math.isfinite, values)):
            raise self._build_error("the validation loss is not finite")

    def _build_error(self, reason: str) -> UserError:
        return UserError(
            f"Stopped at step {self._state.step}: {reason}. Earlier checkpoints are intact. "
            "Lower train.learning_rate, or set train.precision to bf16 or fp32."
        )
