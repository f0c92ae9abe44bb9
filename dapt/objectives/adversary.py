"""A task discriminator with gradient reversal, which makes the hidden states task-invariant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import NonNegativeFloat

from dapt.artifacts.encoder_config import Head
from dapt.data.batch import Batch, Targets
from dapt.metrics.base import Metric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.base import Objective
from dapt.objectives.traits import TaskInfo

if TYPE_CHECKING:
    from torch import Tensor


def reverse_gradient(states: Tensor) -> Tensor:
    """Return `states`, with a negated gradient."""
    return states.detach() - (states - states.detach())


class Adversary(Objective):
    """Predict the task of each row, with gradient reversal. List it in two or more tasks."""

    weight: NonNegativeFloat = 0.06
    """The weight of the discriminator's loss."""
    tasks: list[str] = []
    """Set from the recipe: the tasks that list this objective."""

    _task_index: int = 0

    def link_tasks(self, tasks: Mapping[str, Sequence[Objective]]) -> Self:
        names = [name for name in tasks if any(isinstance(o, Adversary) for o in tasks[name])]
        if len(names) == 1:
            raise ValueError(f"adversary needs two tasks or more, and only '{names[0]}' lists it")
        return self.model_copy(update={"tasks": names})

    def resolve_options(self, task: TaskInfo) -> Self:
        resolved = self.model_copy()
        resolved._task_index = self.tasks.index(task.name)
        return resolved

    def heads(self) -> dict[str, Head]:
        return {"adversary": Head("classifier", tuple(self.tasks))}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        labels = np.full(len(batch.rows), self._task_index)
        return Targets(batch.row_start, labels, batch.row_length)

    def judge(self, forward: ForwardContext) -> LossOutput:
        states, labels = forward.pooled(self.name, "amax"), forward.targets(self.name).label
        # Maximizing the loss of misclassified rows is unbounded, and would dominate the tasks.
        is_correct = forward.head("adversary", states.detach()).argmax(1) == labels
        states = reverse_gradient(states).where(is_correct[:, None], states.detach())
        return forward.classify(forward.head("adversary", states), labels)

    def build_metric(self) -> Metric:
        return Metric(baseline=1 / len(self.tasks))
