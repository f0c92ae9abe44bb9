"""The module that computes the loss of a micro-batch, and that DDP or DeepSpeed wraps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dapt.data.packing import PackedBatch
from dapt.models.encoder import Encoder
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.global_values import GlobalValues
from dapt.models.model import Model
from dapt.objectives.base import Objective
from dapt.objectives.task_processor import TaskProcessor
from dapt.objectives.traits import MAIN_MODEL
from data_tools.common.errors import UserError


class TrainModule(nn.Module):
    """The models of a run, by name with `MAIN_MODEL` first, and the objectives of each task."""

    model: Model

    def __init__(
        self, models: Mapping[str, Model], processors: Mapping[str, TaskProcessor]
    ) -> None:
        super().__init__()
        self.models, self.processors = dict(models), processors
        for name, model in models.items():
            self.add_module(name, model)
        self.autocast_dtype: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        return self.model.encoder.embeddings.words.weight.device

    @property
    def encoders(self) -> list[Encoder]:
        return [model.encoder for model in self.models.values()]

    def forward(
        self,
        task: str,
        batch: PackedBatch[Tensor],
        loss_scales: Mapping[str, float] | None = None,
        embedding_perturbation: Tensor | None = None,
        global_values: GlobalValues | None = None,
    ) -> tuple[Tensor, dict[str, LossOutput]]:
        """Run the objectives of `task` on one micro-batch.

        Args:
            loss_scales: The factor of each objective's summed loss. The default is 1.
            embedding_perturbation: (tokens, embedding size), for the main model.
            global_values: The result of `collect_global_values`.

        Returns:
            The sum of the scaled losses, and the detached output of each objective.
        """
        processor = self.processors[task]
        main = ForwardContext(self.model, batch, embedding_perturbation, {}, global_values)
        contexts = {
            name: ForwardContext(model, batch, features=main.features)
            for name, model in self.models.items()
        } | {MAIN_MODEL: main}
        outputs = {}
        with torch.autocast(self.device.type, self.autocast_dtype, bool(self.autocast_dtype)):
            for objective in processor.objectives:
                context = contexts[processor.model_names[objective.name]]
                outputs[objective.name] = _compute_loss(objective, context)
        scales = loss_scales or dict.fromkeys(outputs, 1.0)
        loss = torch.stack([output.loss * scales[name] for name, output in outputs.items()]).sum()
        return loss, {name: replace(out, loss=out.loss.detach()) for name, out in outputs.items()}

    @torch.no_grad()
    def collect_global_values(
        self,
        task: str,
        batches: Sequence[PackedBatch[Tensor]],
        perturbations: Sequence[Tensor | None],
        all_reduce: Callable[[Tensor], None],
    ) -> GlobalValues | None:
        """Prepare for a pass over `batches`, in order, if the loss of `task` couples them.

        The first adds its own values in that pass, so a single micro-batch runs only once.
        """
        if not self.processors[task].needs_global_batch:
            return None
        global_values = GlobalValues()
        for batch, perturbation in zip(batches[1:], perturbations[1:], strict=True):
            self(task, batch, None, perturbation, global_values)
        global_values.reduce_on_next_gather(all_reduce)
        return global_values

    def find_active_components(self, tasks: Iterable[str]) -> set[str]:
        """Return the components, as `get_component` names them, that `tasks` train."""
        components = {"encoder"}
        for heads in (self.processors[task].heads for task in tasks):
            components |= heads.keys() - {MAIN_MODEL} | {f"heads.{h}" for h in heads[MAIN_MODEL]}
        return components


def get_component(parameter_name: str) -> str:
    """Return `encoder`, `heads.NAME` or an auxiliary model's name. A step updates all or none."""
    model, module, name, *_ = parameter_name.split(".")
    return model if model != MAIN_MODEL else f"heads.{name}" if module == "heads" else module


def _compute_loss(objective: Objective, context: ForwardContext) -> LossOutput:
    output, targets = objective.judge(context), context.targets(objective.name)
    if isinstance(output, Tensor):
        output = LossOutput(output.float().sum(), targets.label)
    if not isinstance(output, LossOutput):
        raise UserError(
            f"{objective.name}: judge returned {type(output).__name__}. Return the summed loss as "
            "a tensor, or a LossOutput."
        )
    if objective.traits.needs_global_batch:  # Keep its gradient, and report this shard's fraction.
        other_fraction = 1 - len(targets.index) / max(targets.total_count, 1)
        output = replace(output, loss=output.loss - other_fraction * output.loss.detach())
    return output
