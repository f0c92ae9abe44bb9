"""Validation over all processes, and the scores of any objective outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from dapt.artifacts.predictor_spec import PredictorSpec, read_predictor_specs
from dapt.data.packing import PackedBatch, PreparedBatch
from dapt.models.device import copy_to_device
from dapt.models.forward_context import LossOutput
from dapt.training.dataloader import DataLoader
from dapt.training.state import Scores
from dapt.training.tasks import OVERLAP_METRIC
from dapt.training.train_module import TrainModule
from data_tools.common.progress import ProgressLogger
from data_tools.common.ragged import Array


class EvalPredictions(NamedTuple):
    """The `LossOutput` of one or more micro-batches, on the host."""

    loss: float
    labels: Array
    outputs: Array | None

    @classmethod
    def from_output(cls, output: LossOutput) -> Self:
        """Copy `output` from the device."""
        outputs = None if output.outputs is None else _copy_to_host(output.outputs)
        return cls(float(output.loss), _copy_to_host(output.labels), outputs)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Add the losses of `parts`, and concatenate their targets."""
        losses, labels, outputs = zip(*parts, strict=True)
        all_outputs = None if outputs[0] is None else np.concatenate(outputs)
        return cls(sum(losses), np.concatenate(labels), all_outputs)


class Evaluator:
    """Holds the metric of each task and objective, with the decoder that was tuned last."""

    def __init__(self, module: TrainModule, dataloader: DataLoader) -> None:
        self.module, self.dataloader = module, dataloader
        self.config, self.context = dataloader.config, dataloader.context
        self.metrics = {
            task: {objective.name: objective.build_metric() for objective in processor.objectives}
            for task, processor in module.processors.items()
        }

    @torch.no_grad()
    def run_validation(self) -> Scores:
        """Tune the decoders, and return the scores. Every process must call it."""
        self.module.eval()
        scores, progress = {}, ProgressLogger("tokens validated")
        for name, task in self.config.tasks.items():
            batches = task.processor.iterate_validation_batches(task.validation)
            outputs = (out for batch in batches for out in self._run_batch(name, batch, progress))
            with torch.compiler.set_stance("force_eager"):  # Too few batches to repay compiling.
                scores[name] = self.compute_scores(name, outputs, tunes_decoders=True)
            if task.overlap is not None:
                for values in scores[name].values():
                    values[OVERLAP_METRIC] = task.overlap
        self.module.train()
        return scores

    def compute_scores(
        self, task: str, outputs: Iterable[Mapping[str, LossOutput]], tunes_decoders: bool = False
    ) -> dict[str, dict[str, float]]:
        """Return the mean loss and the scores of each objective that has targets.

        `outputs` are those of this process's micro-batches. Every process must call it.
        """
        local = [{k: EvalPredictions.from_output(v) for k, v in item.items()} for item in outputs]
        parts = [part for shard in self.context.all_gather(local) for part in shard]
        scores, metrics = {}, self.metrics[task]
        for name in metrics if parts else ():
            loss, labels, predictions = EvalPredictions.concatenate([part[name] for part in parts])
            if not len(labels):
                continue
            scores[name] = {"loss": loss / len(labels)}
            if predictions is not None:
                if tunes_decoders:
                    metrics[name] = metrics[name].fit_decision_rule(labels, predictions)
                scores[name] |= metrics[name].compute_scores(labels, predictions)
        return scores

    def restore_decoders(self, checkpoint: Path) -> None:
        """Continue with the decoders that the last validation before `checkpoint` tuned."""
        for task, spec in read_predictor_specs(checkpoint).items():
            metrics, name = self.metrics[task], spec.objective_name
            metrics[name] = replace(metrics[name], decoder=spec.decoder)

    def build_predictor_specs(self) -> dict[str, PredictorSpec]:
        """Return the spec of each task that predicts. The first, and default, fine-tunes."""
        processors = self.module.processors
        objectives = [(t, o) for t, p in processors.items() if (o := p.predicting_objective)]
        return {
            task: processors[task].build_predictor_spec(self.metrics[task][o.name].decoder)
            for task, o in sorted(objectives, key=lambda pair: not pair[1].traits.fine_tunes)
        }

    def _run_batch(
        self, task: str, prepared: PreparedBatch, progress: ProgressLogger
    ) -> Iterator[dict[str, LossOutput]]:
        shards = self.dataloader.shard_batch(prepared, len(prepared.batch))
        batches = [copy_to_device(packed, self.module.device) for packed in shards]
        global_values = self.module.collect_global_values(
            task, batches, [None] * len(batches), self.context.all_reduce_sum
        )
        tracked = progress.track_items(shards, PackedBatch.count_tokens)
        for _, batch in zip(tracked, batches, strict=True):
            yield self.module(task, batch, global_values=global_values)[1]


def _copy_to_host(tensor: torch.Tensor) -> Array:
    """A plug-in's tensor may have a gradient, or a dtype that NumPy lacks."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
