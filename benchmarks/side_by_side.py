"""One recipe, trained by dapt and by transformers' Trainer, each in a process of its own."""

import logging
import sys
from collections.abc import Iterable

import numpy as np
import torch

from benchmarks import machine, stock
from benchmarks.stock import WARM_UP_STEPS
from dapt.config.recipe import Recipe
from dapt.models.device import DTYPES
from dapt.objectives.traits import MAIN_MODEL
from dapt.training.distributed import DistributedContext
from dapt.training.run_config import RunConfig, build_run_config
from dapt.training.trainer import Trainer

UNGROUPED_STEPS = 6  # They are slow, and all take the same time.
TRANSFORMERS_WITH_NEZHA = ".venv/transformers4"  # `make test` installs it.


def build_trainer(recipe: Recipe) -> Trainer:
    """Return a trainer that does not reach a validation, a checkpoint or its last step."""
    logging.disable(logging.INFO)
    recipe.output.mkdir(exist_ok=True)
    recipe = recipe.replace_options(dict.fromkeys(["steps", "evaluate_every", "save_every"], 10**6))
    return Trainer(build_run_config(recipe), DistributedContext(recipe.train))


def train_steps(trainer: Trainer, step_count: int) -> int:
    """Return the real tokens of the next `step_count` steps, which include logging."""
    tokens_before = trainer.state.tokens
    with trainer.logger.open_files():
        trainer.train_until(trainer.state.step + step_count)
    return trainer.state.tokens - tokens_before


def measure_throughput(trainer: Trainer, step_count: int) -> float:
    """Return the real tokens per second of the next `step_count` steps."""
    seconds, token_count = machine.time_call(train_steps, trainer, step_count)
    return token_count / seconds


def time_dapt(recipe: Recipe, step_count: int) -> tuple[float, str]:
    """Return the real tokens per second, and the profile of one more step."""
    train_steps(trainer := build_trainer(recipe), WARM_UP_STEPS)
    return measure_throughput(trainer, step_count), machine.profile_call(train_steps, trainer, 1)


def build_stock_job(config: RunConfig) -> stock.StockJob:
    """Return the rows and labels that dapt trains on in its first steps."""
    (objective,) = config.first_task.processor.objectives
    token_count = stock.GROUPED_BATCHES * config.schedule.batch_tokens
    prepared = config.first_task.sample_batch(1, range(token_count))
    batch, targets = prepared.batch, prepared.targets[objective.name]

    def split_rows(values: np.ndarray) -> list[list[int]]:
        return [row.tolist() for row in np.split(values.astype(int), batch.row_start[1:])]

    columns = {
        "input_ids": split_rows(batch.original),
        "token_type_ids": split_rows(batch.type_ids),
    }
    if objective.traits.needs_labels:
        columns["labels"] = targets.label.tolist()
    elif objective.traits.fine_tunes:
        columns["labels"] = split_rows(
            np.where(batch.is_text, batch.tags(np.arange(len(batch))), -100)
        )
    return stock.StockJob(
        config.model_directories[MAIN_MODEL],
        config.recipe.random_weights,
        config.encoder_config.num_hidden_layers,
        objective.name,
        max(len(head.labels) for head in objective.heads().values()),
        config.max_length,
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    )


def count_flops_per_token(config: RunConfig) -> float:
    """Return the FLOPs of the layers' matrices, and in pretraining of the MLM head at 15%."""
    encoder, mask_rate = config.encoder_config, 0 if config.recipe.fine_tunes else 0.15
    head_size = encoder.hidden_size * (encoder.hidden_size + encoder.vocab_size)
    return encoder.flops_per_token + 6 * mask_rate * head_size


def compare_trainers(title: str, recipe: Recipe, step_count: int, peers: Iterable[str]) -> None:
    """Print the throughput and memory of dapt and of each of `peers`, and dapt's profile."""
    config, precision = build_run_config(recipe), recipe.train.precision
    (dapt_speed, profile), memory = machine.call_in_subprocess(time_dapt, recipe, step_count)
    rows = [[f"dapt, {precision}", f"{dapt_speed:,.0f}", "", f"{memory:.1f}"]]
    job = build_stock_job(config)
    if config.encoder_config.has_relative_positions:
        sys.path.insert(0, TRANSFORMERS_WITH_NEZHA)  # A new process starts with this one's path.
    for name in peers:
        bf16 = name != "padded" and precision == "bf16"
        options = {"output_dir": recipe.output, "bf16": bf16, "use_cpu": machine.DEVICE == "cpu"}
        options["torch_compile"] = recipe.train.compile in (True, "static")
        peer_steps = step_count if name == "grouped" else min(step_count, UNGROUPED_STEPS)
        arguments = job, name, peer_steps, options
        speed, memory = machine.call_in_subprocess(stock.time_sampled_batches, *arguments)
        label = f"Trainer, {name}, {'bf16' if bf16 else 'fp32'}"
        rows.append([label, f"{speed:,.0f}", f"{dapt_speed / speed:.2f}×", f"{memory:.1f}"])

    print(f"\n{machine.describe_device()}; {title}, {config.schedule.batch_tokens} tokens a step\n")
    machine.print_table(["Trainer", "Real tokens/s", "dapt's speed-up", "Peak memory, GB"], rows)
    peak_flops = machine.measure_peak_flops(DTYPES[precision] or torch.float32)
    utilization = dapt_speed * count_flops_per_token(config) / peak_flops
    print(f"\ndapt's MFU is {utilization:.0%} of {peak_flops / 1e9:,.0f} GFLOP/s: {profile}.")
