"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Self

from more_itertools import split_when
from torch import Tensor

from dapt.models.device import copy_to_device
from dapt.models.forward_context import LossOutput
from dapt.training.adversarial import build_perturbation, create_gradient_probe
from dapt.training.checkpoints import Checkpointer, read_checkpoint
from dapt.training.dataloader import MicroBatch, StepBatch
from dapt.training.distributed import DistributedContext
from dapt.training.divergence import DivergenceGuard
from dapt.training.evaluation import Evaluator
from dapt.training.kernel_selection import select_kernels
from dapt.training.memory import report_out_of_memory
from dapt.training.metrics_logger import MetricsLogger
from dapt.training.model_builder import build_train_module, warn_of_untrained_mlm_head
from dapt.training.model_writer import publish_model, write_model
from dapt.training.optimizers import build_optimizer, get_lr_multiplier
from dapt.training.run_config import RunConfig
from dapt.training.signals import catch_stop_signals
from dapt.training.state import Scores, StepOutput, TrainerState
from dapt.training.weight_average import WeightAverage

log = logging.getLogger(__name__)


class Trainer:
    """Trains one model. Every process has one, and constructing it writes no file."""

    def __init__(
        self, config: RunConfig, context: DistributedContext, checkpoint: Path | None = None
    ) -> None:
        """Start from `checkpoint`, or else from the recipe's model."""
        self.config, self.context, self.options = config, context, config.recipe.train
        self.module = build_train_module(config, checkpoint)
        self.state, optimizer_state = TrainerState(), dict[str, Tensor]()
        if checkpoint:
            self.state, optimizer_state = read_checkpoint(checkpoint)
        self.average = None
        if decay := self.options.ema_decay:
            self.average = WeightAverage(self.module, decay, context.device)
            if checkpoint:
                self.average.load_raw_weights(optimizer_state)
        self.optimizer = build_optimizer(self.module, context)
        self.dataloader = select_kernels(config, self.module, context)
        self.evaluator = Evaluator(self.module, self.dataloader)
        if checkpoint:
            self.optimizer.load_state(optimizer_state)
            self.evaluator.restore_decoders(checkpoint)
            log.info("Resuming after step %d", self.state.step)
        self.checkpointer = Checkpointer(config.recipe)
        self.logger = MetricsLogger(self.evaluator, self.state)
        self.guard = DivergenceGuard(self.state, config.steps)

    @classmethod
    def from_latest_checkpoint(cls, config: RunConfig, context: DistributedContext) -> Self:
        """Resume the run in `config.recipe.output`, or start it if it has no valid checkpoint."""
        checkpoint = context.run_on_main(Checkpointer(config.recipe).find_latest_valid_checkpoint)
        if checkpoint:
            context.require_shared_path(checkpoint)
        return cls(config, context, checkpoint)

    @property
    def is_finished(self) -> bool:
        """Whether the last step has run, or early stopping applies."""
        stops_early = self.state.validations_since_best >= (self.options.patience or math.inf)
        return stops_early or self.state.step >= self.config.steps

    def run_training(self) -> Scores:
        """Train to the end, write `model/` and `result.json`, and return the model's scores."""
        config, state = self.config, self.state
        assert not config.lacks_soft_labels, "`add_soft_labels` must be called first"
        with catch_stop_signals() as is_stop_requested, self.logger.open_files():
            self.logger.log_start()
            if not state.scores:
                self.run_validation()
                state.first_scores = state.scores
                warn_of_untrained_mlm_head(config, self.module, state.scores)
                if self.is_finished:
                    self.save_checkpoint()
            self.train_until(config.steps, is_stop_requested)
        step = state.best_step if config.keeps_best and state.best_step else state.step
        checkpoint = self.checkpointer.get_path(step)
        return self.context.run_on_main(partial(publish_model, config, checkpoint))

    def train_until(self, last_step: int, is_stop_requested: Callable[[], bool] = bool) -> None:
        """Train, log, validate and save. After a stop request, raise `KeyboardInterrupt`."""
        state, save_every = self.state, self.options.save_every
        with closing(self.dataloader.prefetch_steps(state.step + 1)) as batches:
            while state.step < last_step and not self.is_finished:
                started = time.perf_counter()
                output = self.train_step(next(batches))
                state.step, state.tokens = output.step, state.tokens + output.token_count

                flags = is_stop_requested(), self.checkpointer.is_overdue
                should_stop, is_overdue = self.context.all_reduce_any(*flags)
                should_log = self._is_due(self.options.log_every)
                should_validate = self._is_due(self.config.evaluate_every)
                should_save = self._is_due(save_every) if save_every else is_overdue
                self.guard.add_step(output)
                if should_log or should_validate or should_save or should_stop:
                    self.guard.check_steps()  # The only synchronization with the device.
                state.seconds += time.perf_counter() - started

                started = time.perf_counter()
                self.logger.add_step(output)
                if should_log:
                    self.logger.log_training()
                state.seconds += time.perf_counter() - started

                if should_validate:
                    self.run_validation()
                must_save = should_stop or self.is_finished or state.best_step == state.step
                if must_save or (should_save and state.step not in state.skipped_steps):
                    self.save_checkpoint()
                if should_stop and not self.is_finished:
                    log.warning("Saved step %d. Run the same command to resume.", state.step)
                    raise KeyboardInterrupt

    def train_step(self, batch: StepBatch) -> StepOutput:
        """Accumulate the gradients of all micro-batches, and update the weights once."""
        config, outputs = self.config, dict[str, list[dict[str, LossOutput]]]()
        self.context.seed_dropout(config.recipe.seed, batch.step)
        multiplier = get_lr_multiplier(batch.step, config.steps, self.options.warmup)
        learning_rate = config.learning_rate * multiplier
        with report_out_of_memory(self.dataloader.micro_batch_tokens):
            groups = self._group_micro_batches(batch.micro_batches)
            for group in groups:
                group_outputs = self.forward_backward(group, group is groups[-1])
                outputs.setdefault(group[0].task, []).extend(group_outputs)
            components = self.module.find_active_components(outputs)
            skipped = self.optimizer.update_weights(learning_rate, components)
            if self.average:
                self.average.update_average(batch.step)
        token_counts = batch.token_count, batch.padded_token_count
        return StepOutput(batch.step, *token_counts, learning_rate, outputs, skipped)

    def forward_backward(
        self, group: list[MicroBatch], is_last: bool
    ) -> list[dict[str, LossOutput]]:
        """Add the gradients of `group`: with FGM, the mean of a clean and a perturbed pass."""
        task, loss_scales, context = group[0].task, group[0].loss_scales, self.context
        batches = [copy_to_device(micro_batch.packed, context.device) for micro_batch in group]

        def run_pass(
            perturbations: Sequence[Tensor | None], weight: float, syncs_gradients: bool
        ) -> list[dict[str, LossOutput]]:
            outputs = []
            global_values = self.module.collect_global_values(
                task, batches, perturbations, context.all_reduce_sum
            )
            for batch, perturbation in zip(batches, perturbations, strict=True):
                with self.optimizer.accumulate_gradients(syncs_gradients and batch is batches[-1]):
                    inputs = task, batch, loss_scales, perturbation, global_values
                    loss, output = self.optimizer.wrapped_module(*inputs)
                    self.optimizer.backward(loss * weight)
                outputs.append(output)
            return outputs

        if not (norm := self.options.fgm):
            return run_pass([None] * len(batches), 1, is_last)
        embedding_size = self.config.encoder_config.embedding_size
        probes = [create_gradient_probe(batch, embedding_size) for batch in batches]
        outputs = run_pass(probes, 0.5, False)
        pairs = zip(probes, batches, strict=True)
        run_pass([build_perturbation(probe, batch, norm) for probe, batch in pairs], 0.5, is_last)
        return outputs

    def run_validation(self) -> None:
        """Set `state.scores`, and update the best step and the count for early stopping."""
        with self.average.use_average() if self.average else nullcontext():
            self.state.scores = self.evaluator.run_validation()
        self.logger.log_validation(self.state.scores)
        self.guard.check_scores()
        if self.config.keeps_best or self.options.patience:
            self.state.update_best(self.config.monitor)

    def save_checkpoint(self) -> None:
        """Write a checkpoint of the current step. Every process must call it."""
        weights, optimizer_state = self.optimizer.gather_weights(), self.optimizer.gather_state()
        if self.average:
            weights, optimizer_state = self.average.substitute_average(weights, optimizer_state)
        if self.context.is_main:
            predictors = self.evaluator.build_predictor_specs()
            write = partial(write_model, self.config, self.module, weights, predictors)
            self.checkpointer.save_checkpoint(self.state, optimizer_state, write)
        self.checkpointer.restart_timer()

    def _group_micro_batches(self, micro_batches: list[MicroBatch]) -> list[list[MicroBatch]]:
        """A group is one micro-batch, or all those of a task whose loss couples them."""

        def is_independent(previous: MicroBatch, current: MicroBatch) -> bool:
            processor = self.module.processors[current.task]
            return previous.task != current.task or not processor.needs_global_batch

        return list(split_when(micro_batches, is_independent))

    def _is_due(self, interval: int) -> bool:
        return self.state.step % interval == 0 or self.state.step == self.config.steps
