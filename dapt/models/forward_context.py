"""What an objective's `judge` receives and returns.

Recipes are validated without torch, and objectives import this module, so it imports torch late.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from dapt.data.packing import PackedBatch, PackedTargets
from data_tools.common.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from dapt.models.global_values import GlobalValues
    from dapt.models.model import Model


@dataclass
class LossOutput:
    """The result of one objective on one micro-batch.

    Attributes:
        loss: A scalar, summed over the targets.
        labels: (targets, ...) For the metric.
        outputs: (targets, labels) probabilities or (targets,) predicted indices, for the metric.
            With None, only the loss is reported.
    """

    loss: Tensor
    labels: Tensor
    outputs: Tensor | None = None


@dataclass
class ForwardContext:
    """One model and one micro-batch on the device. Its objectives share one encoder pass.

    Attributes:
        embedding_perturbation: (tokens, embedding size) FGM's adversarial perturbation.
        features: Values that an objective provides to later ones. See `Traits.provides`.
        global_values: Those of the batch's other micro-batches, for `gather_targets`.
    """

    model: Model
    batch: PackedBatch[Tensor]
    embedding_perturbation: Tensor | None = None
    features: dict[str, Any] = field(default_factory=dict)
    global_values: GlobalValues | None = None
    _hidden_states: Tensor | None = None

    def targets(self, objective: str) -> PackedTargets[Tensor]:
        """Return the targets that the objective of that name has in this micro-batch."""
        return self.batch.targets[objective]

    def states(self, objective: str) -> Tensor:
        """Return the (target tokens, hidden size) final hidden states of its targets."""
        if self._hidden_states is None:
            batch, shared = self.batch, self.global_values
            cache = shared.hidden_states if shared and not self.model.training else {}
            if id(batch) not in cache:
                cache[id(batch)] = self.run_encoder(batch.input_ids, batch.output_indices)
            self._hidden_states = cache[id(batch)]
        return self._hidden_states.index_select(0, self.targets(objective).state_indices)

    def pooled(self, objective: str, how: Literal["mean", "amax"] = "mean") -> Tensor:
        """Return (targets, hidden size): the mean or the maximum over each target's span."""
        targets, hidden_states = self.targets(objective), self.states(objective)
        values = hidden_states.float()
        target_ids = targets.target_ids[:, None].expand_as(values)
        zeros = values.new_zeros(len(targets.token_index), values.shape[1])
        pooled = zeros.scatter_reduce(0, target_ids, values, how, include_self=False)
        return pooled.to(hidden_states.dtype)

    def gather_targets(self, objective: str, *values: Tensor) -> list[Tensor]:
        """Return each of the (targets, ...) `values` over all micro-batches and processes."""
        from dapt.models.global_values import GlobalValues

        global_values = self.global_values or GlobalValues()
        return global_values.gather_values(objective, self.targets(objective), values)

    def head(self, name: str, *inputs: Tensor) -> Tensor:
        """Call the head that `Objective.heads` declared under `name`."""
        return self.model.heads[name](*inputs)

    def run_encoder(self, input_ids: Tensor, output_indices: Tensor) -> Tensor:
        """Run a pass on (tokens,) `input_ids`, and return the hidden states at `output_indices`."""
        batch = self.batch
        inputs = input_ids, batch.token_type_ids, batch.position_ids, batch.row_ids
        return self.model.encoder(*inputs, output_indices, self.embedding_perturbation)

    @staticmethod
    def classify(
        logits: Tensor, label: Tensor, weights: Sequence[float] | None = None
    ) -> LossOutput:
        """Return the summed cross-entropy, with probabilities as outputs.

        Args:
            logits: (targets, labels). A single logit is that of the second of two labels.
            label: (targets,) indices or probabilities of the second label, or (targets, labels).
            weights: The loss weight of each label.
        """
        import torch

        logits = logits.float()
        if logits.shape[1] == 1:
            logits = torch.nn.functional.pad(logits, (1, 0))
        target, weight = label, None
        if label.is_floating_point() and label.ndim == 1:
            if logits.shape[1] != 2:
                raise UserError(
                    f"classify: with {logits.shape[1]} logits, give integer labels or a row of "
                    "floats for each target."
                )
            target = torch.stack([1 - label, label], 1)
        if weights is not None:  # Creating it on a GPU would block the host.
            weight = torch.tensor(weights, dtype=logits.dtype).to(logits.device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(logits, target, weight, reduction="sum")
        return LossOutput(loss, label, logits.detach().softmax(1))

    @staticmethod
    def classify_tokens(logits: Tensor, token_ids: Tensor) -> LossOutput:
        """As `classify`, for (targets, vocabulary size) logits. The outputs are the argmax."""
        from torch.nn import functional

        loss = functional.cross_entropy(logits.float(), token_ids, reduction="sum")
        return LossOutput(loss, token_ids, logits.detach().argmax(1))
