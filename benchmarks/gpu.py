"""`dapt train` with default options beside the Trainer: python -m benchmarks.gpu DATA_DIRECTORY

Every trainer has a process of its own, and the GPU to itself while it is timed. The Trainers start
together, because compiling one takes minutes, and then wait until they are resumed.
"""

import json
import logging
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

from benchmarks import machine, stock
from benchmarks.fine_tuning import TASKS
from benchmarks.pretraining import build_masking_task
from benchmarks.side_by_side import TRANSFORMERS_WITH_NEZHA, build_stock_job
from benchmarks.workloads import MODEL, build_recipe
from dapt import cli
from dapt.config.recipe import Recipe, write_recipe
from dapt.training.run_config import build_run_config


class Workload(NamedTuple):
    task: dict[str, Any]
    max_length: int
    batch_tokens: int
    steps: int
    model: str = MODEL


WORKLOADS = {
    "chat-4096": Workload(build_masking_task("chat"), 64, 4096, 600),
    "chat-16384": Workload(build_masking_task("chat"), 64, 16_384, 300),
    "reviews": Workload(build_masking_task("reviews"), 512, 16_384, 300),
    "nezha": Workload(build_masking_task("reviews"), 512, 16_384, 300, "nezha"),
    "pairs": Workload(TASKS["pairs"], 128, 1024, 900),
    "punctuation": Workload(TASKS["punctuation"], 128, 1024, 900),
}
# Batches of about the median length, which leave memory for the other Trainers' compilation.
COMPILATION_BATCHES = slice(18, 34)
HEADINGS = ["Workload", "Trainer", "Real tokens/s", "dapt's speed-up", "Peak GB", "Reserved GB"]


class Measurement(NamedTuple):
    tokens_per_second: float
    allocated_bytes: int
    reserved_bytes: int

    @classmethod
    def create(cls, tokens_per_second: float) -> "Measurement":
        memory = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return cls(tokens_per_second, *memory)

    def format_cells(self, dapt_speed: float) -> list[str]:
        speed, *memory = self
        gigabytes = [f"{byte_count / 1e9:.1f}" for byte_count in memory]
        return [f"{speed:,.0f}", f"{dapt_speed / speed:.2f}×", *gigabytes]


class TrainerProcess:
    def __init__(self, recipe: Recipe, compiles: bool) -> None:
        self.label = "Trainer, compiled" if compiles else "Trainer"
        config, context = build_run_config(recipe), multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        options = {
            "output_dir": f"{recipe.output}-trainer",
            "bf16": True,
            "torch_compile": compiles,
            "dataloader_num_workers": 3,
            "logging_nan_inf_filter": False,  # It would wait for the GPU at every step.
        }
        self.process = context.Process(target=measure_trainer, args=(options, child_connection))
        original_path = sys.path.copy()  # A new process starts with this one's path.
        sys.path[:0] = (
            [TRANSFORMERS_WITH_NEZHA] if config.encoder_config.has_relative_positions else []
        )
        self.process.start()
        sys.path[:] = original_path
        self.job = build_stock_job(config)

    def start_warm_up(self) -> None:
        self.connection.send(self.job)

    def wait_until_paused(self) -> None:
        self.connection.poll(None)

    def resume_and_measure(self) -> Measurement | None:
        """Return None if the process failed. It has then printed the cause."""
        try:
            self.connection.recv()
            self.connection.send("resume")
            return Measurement(*self.connection.recv())
        except EOFError:
            return None
        finally:
            self.process.join()


def measure_trainer(options: dict[str, Any], connection: Connection) -> None:
    """Warm up on every batch, so that each shape has been seen, and then time all of them."""

    def wait_until_resumed() -> None:
        torch.cuda.empty_cache()
        connection.send("paused")
        connection.recv()

    multiprocessing.set_start_method("fork", force=True)  # For the data loader's workers.
    job = connection.recv()
    batches = stock.build_batches(job.examples, grouped=True)
    first_batches = batches[COMPILATION_BATCHES] if options["torch_compile"] else [batches[-1][:2]]
    pause = stock.CallAfterStep(len(first_batches), wait_until_resumed)
    speed = stock.time_trainer(job, "grouped", first_batches + batches, batches, options, pause)
    connection.send(tuple(Measurement.create(speed)))


def measure_command(recipe: Recipe) -> Measurement:
    """The speed is that of `metrics.jsonl`, after the first tenth of the steps."""
    write_recipe(recipe, recipe_path := recipe.output.with_suffix(".yaml"))
    cli.app(["train", str(recipe_path)], standalone_mode=False)
    lines = (recipe.output / "metrics.jsonl").read_text("utf-8").splitlines()
    entries = [entry for entry in map(json.loads, lines) if "tokens" in entry]
    first, last = entries[len(entries) // 10], entries[-1]
    speed = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
    return Measurement.create(speed)


def build_workload_recipe(name: str, data: Path, directory: Path) -> Recipe:
    task, max_length, batch_tokens, steps, model = WORKLOADS[name]
    train = {"batch_tokens": batch_tokens, "steps": steps, "precision": "auto"}
    keys = {"model": model, "random_weights": True, "max_length": max_length}
    directory.mkdir()
    return build_recipe(data, str(directory), {"main": task}, train, **keys)


def measure_workloads(recipes: dict[str, Recipe]) -> Iterator[list[str]]:
    trainers = {
        name: [TrainerProcess(recipe, compiles) for compiles in (False, True)]
        for name, recipe in recipes.items()
    }
    all_trainers = [trainer for pair in trainers.values() for trainer in pair]
    for trainer in all_trainers:
        trainer.start_warm_up()
    for trainer in all_trainers:
        trainer.wait_until_paused()
    for name, recipe in recipes.items():
        started = time.perf_counter()
        dapt_result, _ = machine.call_in_subprocess(measure_command, recipe)
        label = f"dapt ({recipe.train.steps} steps, {time.perf_counter() - started:.0f} s in all)"
        yield [name, label, *dapt_result.format_cells(dapt_result.tokens_per_second)]
        for trainer in trainers[name]:
            peer_result = trainer.resume_and_measure()
            cells = (
                peer_result.format_cells(dapt_result.tokens_per_second)
                if peer_result
                else ["failed"]
            )
            yield [name, trainer.label, *cells]


def main(
    data: Path,
    workloads: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(WORKLOADS),
) -> None:
    if machine.DEVICE != "cuda":
        sys.exit("This benchmark needs a GPU. For a CPU, run benchmarks.pretraining.")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as directory:
        names = workloads.split(",")
        recipes = {name: build_workload_recipe(name, data, Path(directory, name)) for name in names}
        print(f"{machine.describe_device()}, torch {torch.__version__}\n")
        machine.print_table(HEADINGS, measure_workloads(recipes))


if __name__ == "__main__":
    typer.run(main)
