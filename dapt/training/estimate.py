"""The estimated duration of a run on one process of this machine, and its disk use."""

from dataclasses import replace
from itertools import islice
from statistics import median
from time import perf_counter
from typing import NamedTuple

from dapt.training.distributed import DistributedContext
from dapt.training.run_config import RunConfig
from dapt.training.trainer import Trainer

CPU_TRIAL_TOKENS = 768
GPU_TRIAL_CYCLES = 9  # Their median excludes those that capture a CUDA graph.
VALIDATION_COST = 0.3  # Of the time that training takes for as many tokens.


class Estimate(NamedTuple):
    """`model_bytes` are those of the final models, and `checkpoint_bytes` the peak of the rest."""

    seconds: float
    model_bytes: int
    checkpoint_bytes: int


def estimate_run(config: RunConfig) -> Estimate:
    """Extrapolate from real steps on a copy of the model: on a CPU, one cycle of small ones."""
    context, schedule = DistributedContext(config.recipe.train), config.schedule
    cycle_length, cycle_count = len(schedule.task_groups), GPU_TRIAL_CYCLES
    if context.device.type == "cpu":
        token_count = max(CPU_TRIAL_TOKENS, config.recipe.min_batch_tokens)
        schedule = replace(schedule, batch_tokens=min(schedule.batch_tokens, token_count))
        cycle_count = 1
    trial_steps = cycle_count * cycle_length + 1
    trainer = Trainer(replace(config, schedule=schedule, steps=trial_steps), context)
    outputs = map(trainer.train_step, trainer.dataloader.prefetch_steps(1))

    def time_steps(step_count: int) -> float:
        started = perf_counter()
        steps = list(islice(outputs, step_count))
        bool(steps[-1].skipped)  # Synchronizes with the device.
        return (perf_counter() - started) / sum(step.token_count for step in steps)

    time_steps(1)  # The first step is slow.
    seconds_per_token = median(time_steps(cycle_length) for _ in range(cycle_count))

    validation_count = 1 - config.steps // -config.evaluate_every
    corpora = (task.validation for task in config.tasks.values())
    validated = validation_count * sum(int(corpus.record_token_counts.sum()) for corpus in corpora)
    total_tokens = config.steps * config.schedule.batch_tokens + VALIDATION_COST * validated
    options, fold_count = config.recipe.train, config.recipe.train.folds or 1
    model_bytes = 4 * sum(parameter.numel() for parameter in trainer.module.parameters())
    # The kept checkpoints, the best one, and one that is being written; each with two moments.
    checkpoint_count = min(options.keep_checkpoints, config.steps // (options.save_every or 1)) + 2
    checkpoint_bytes = checkpoint_count * (4 if options.ema_decay else 3) * model_bytes
    model_count = 2 * fold_count if options.folds else 1  # Each fold is in the ensemble too.
    seconds = seconds_per_token * total_tokens * fold_count
    return Estimate(seconds, model_count * model_bytes, fold_count * checkpoint_bytes)
