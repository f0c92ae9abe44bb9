"""The cost of pretraining, and the duration that gives a variant the budget of the base."""

from dataclasses import replace
from statistics import fmean

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.objectives.traits import MAIN_MODEL
from dapt.training.run_config import RunConfig
from data_tools.common.errors import UserError

BUDGET_TOLERANCE = 0.05


def compute_step_cost(config: RunConfig, unit: str) -> float:
    """Return the mean over a cycle, in `tokens` or else in FLOPs of the encoders' matrices."""
    if unit == "tokens":
        return config.schedule.batch_tokens
    directories = config.model_directories.items()
    flops = {name: EncoderConfig.from_directory(path).flops_per_token for name, path in directories}
    flops[MAIN_MODEL] = config.encoder_config.flops_per_token

    def compute_token_cost(task: str) -> int:
        processor = config.tasks[task].processor
        passes = [
            (processor.model_names[o.name], o.traits.encoder_passes) for o in processor.objectives
        ]
        shared_cost = sum(flops[name] for name in {name for name, count in passes if not count})
        separate_cost = sum(flops[name] * count for name, count in passes)
        return (shared_cost + separate_cost) * (2 if config.recipe.train.fgm else 1)

    costs = [fmean(map(compute_token_cost, group)) for group in config.schedule.task_groups]
    return config.schedule.batch_tokens * sum(costs) / len(costs)


def fit_to_budget(config: RunConfig, budget: float, unit: str, fixes_batch: bool) -> RunConfig:
    """Return `config` with the complete cycles that cost `budget`, or raise `UserError`."""
    cycle_length, step_cost = len(config.schedule.task_groups), compute_step_cost(config, unit)
    steps = cycle_length * max(round(budget / step_cost / cycle_length), 1)
    config = replace(config, steps=steps)
    # The cycles of a short run can miss the budget, so the batch size makes up the difference.
    ratio = budget / (steps * step_cost)
    if abs(ratio - 1) <= BUDGET_TOLERANCE or config.record.format == 1:
        return config
    batch_tokens = round(config.schedule.batch_tokens * ratio)
    if fixes_batch or batch_tokens < config.recipe.min_batch_tokens:
        raise UserError(
            f"{steps} of its steps would take {1 / ratio:.2f} times the budget. "
            "Give the base more steps."
        )
    return replace(
        config,
        schedule=replace(config.schedule, batch_tokens=batch_tokens),
        requested_recipe=config.requested_recipe.replace_options({"batch_tokens": batch_tokens}),
    )
