"""Each objective beside `wwm`, and memory over a long run: python -m benchmarks.objectives"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import typer

from benchmarks import machine
from benchmarks.side_by_side import build_trainer, measure_throughput, train_steps
from benchmarks.workloads import BATCH_TOKENS, CHAT, RandomWeights, Steps, build_recipe
from dapt.training.trainer import Trainer
from dapt.workflows.compare.budget import compute_step_cost

app = typer.Typer(add_completion=False)
ON_CHAT = ["mlm", "rtd", "sop", "nsp", "half_swap", "reply_shuffle", "word_order", "segmentation"]
TASKS = {name: {"data": CHAT, "objectives": name} for name in ["wwm", *ON_CHAT]}
TASKS["similarity"] = {"data": "medical_pairs/train.csv", "objectives": "similarity"}
ROUND_ROBIN = {name: TASKS[name] for name in ("wwm", "word_order", "similarity")}


@app.command()
def speed(
    data: Path,
    random_weights: RandomWeights = False,
    layers: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    steps: Steps = 12,
    precision: str = "auto",
) -> None:
    """Time each objective in alternation with `wwm`, so that drift affects both equally."""

    def start_trainer(tasks: dict[str, Any]) -> Trainer:
        train = {"batch_tokens": batch_tokens, "precision": precision}
        keys = {"random_weights": random_weights, "layers": layers}
        trainer = build_trainer(build_recipe(data, directory, tasks, train, **keys))
        train_steps(trainer, len(tasks))
        return trainer

    def measure_rows() -> Iterator[list[str]]:
        baseline = start_trainer({"wwm": TASKS["wwm"]})
        single_tasks = {name: {name: task} for name, task in TASKS.items()}
        for name, tasks in (single_tasks | {"round robin": ROUND_ROBIN}).items():
            trainer, cycle_length = start_trainer(tasks), len(tasks)
            pass_cost = trainer.config.encoder_config.flops_per_token * batch_tokens
            pass_count = compute_step_cost(trainer.config, "compute") / pass_cost
            speeds = [
                (measure_throughput(trainer, cycle_length), measure_throughput(baseline, 1))
                for _ in range(-(-steps // cycle_length))
            ]
            ratio = median(pass_count * speed / baseline_speed for speed, baseline_speed in speeds)
            seconds, batches = machine.time_call(
                list, map(trainer.dataloader.load_step, range(1, 31))
            )
            loader_speed = sum(batch.token_count for batch in batches) / seconds
            loader_fraction = median(speed for speed, _ in speeds) / loader_speed
            yield [name, f"{ratio:.2f}×", f"{loader_speed:,.0f}", f"{loader_fraction:.2%}"]

    print(f"{machine.describe_device()}; {batch_tokens} tokens a step\n")
    headings = [
        "Objective",
        "Throughput per encoder pass, against wwm",
        "Tokens loaded/s",
        "Loading",
    ]
    with tempfile.TemporaryDirectory() as directory:
        machine.print_table(headings, measure_rows())


@app.command()
def memory(
    data: Path,
    random_weights: RandomWeights = False,
    layers: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    steps: int = 1000,
) -> None:
    """Print the peak memory after each tenth of a round robin, whose shapes keep changing."""
    train = {"batch_tokens": batch_tokens, "precision": "auto"}
    with tempfile.TemporaryDirectory() as directory:
        keys = {"random_weights": random_weights, "layers": layers}
        trainer = build_trainer(build_recipe(data, directory, ROUND_ROBIN, train, **keys))
        for _ in range(10):
            train_steps(trainer, steps // 10)
            print(f"step {trainer.state.step}: {machine.get_peak_memory():.2f} GB", flush=True)


if __name__ == "__main__":
    app()
