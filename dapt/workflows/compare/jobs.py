"""The jobs of a comparison. Each directory name has a hash of what determines its weights."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from dapt.config.comparison import UNADAPTED, Comparison
from dapt.config.recipe import Recipe, write_recipe
from dapt.training.fingerprint import get_run_fingerprint
from dapt.training.run_config import RunConfig, build_run_config
from dapt.training.run_directory import read_result
from dapt.training.run_record import RUN_FILE, RunRecord, has_saved_work, read_run_record
from dapt.workflows.compare.budget import compute_step_cost, fit_to_budget
from dapt.workflows.subprocess_runner import SubprocessJob
from data_tools.common.errors import UserError
from data_tools.common.files import write_json
from data_tools.common.formats import RUN_FORMAT

COUNTS_FILE = "test_counts.npy"


@dataclass(eq=False)
class ComparisonJob(SubprocessJob):
    """The pretraining of a variant or, with `downstream`, one fine-tuning run.

    Attributes:
        config: None if planning failed. That of fine-tuning has the unadapted model, since the
            adapted one may not exist yet.
        step: The length of pretraining, or the pretraining step that fine-tuning starts from.
        unadapted_recipe: That of fine-tuning, with the unadapted model.
    """

    variant: str
    recipe: Recipe
    config: RunConfig | None
    step: int = 0
    downstream: str | None = None
    unadapted_recipe: Recipe | None = None

    @property
    def output_directory(self) -> Path:
        return self.recipe.output

    @property
    def parent(self) -> "ComparisonJob | None":
        """The pretraining job that a fine-tuning job starts from."""
        return next((job for job in self.dependencies if isinstance(job, ComparisonJob)), None)

    def build_blind_config(self) -> RunConfig:
        """Return the fine-tuning config with the folds and test split that `config` lacks."""
        assert self.unadapted_recipe and self.config
        return build_run_config(self.unadapted_recipe, record=RunRecord(self.config.record.format))

    def is_complete(self) -> bool:
        if not self.downstream:
            return read_result(self.output_directory) is not None
        try:
            np.load(self.output_directory / COUNTS_FILE, "r")
        except (OSError, ValueError, EOFError):
            return False
        return True

    def prepare_command(self) -> list[str]:
        directory = self.output_directory
        write_recipe(self.recipe, recipe_path := directory / "recipe.yaml")
        run_format = self.config.record.format if self.config else RUN_FORMAT
        if run_format != RUN_FORMAT and not has_saved_work(directory):
            write_json(directory / RUN_FILE, {"format": run_format})
        flags = ["--test"] if self.downstream else []
        return [sys.executable, "-m", f"{__package__}.worker", str(recipe_path), *flags]

    def __str__(self) -> str:
        if not self.downstream:
            return f"pretraining {self.variant}"
        suffix = f" at step {self.step}" if self.parent and self.step < self.parent.step else ""
        return f"{self.variant}{suffix} → {self.downstream}, seed {self.recipe.seed}"


def plan_comparison(comparison: Comparison) -> list[ComparisonJob]:
    """Return all jobs. Those of the unadapted model come first."""
    record = RunRecord(_find_run_format(comparison.options.output))
    base = build_run_config(comparison.base, record=record)
    budget = base.steps * compute_step_cost(base, comparison.options.budget)
    configs = {
        name: build_run_config(recipe.replace_options({"folds": None}), record=record)
        for name, recipe in comparison.downstream.items()
    }
    downstream = {name: (config, get_run_fingerprint(config)) for name, config in configs.items()}
    jobs = list(_plan_fine_tuning(comparison, downstream, None))
    for name in comparison.variants:
        jobs.append(pretraining := _plan_pretraining(comparison, name, budget, record))
        jobs += _plan_fine_tuning(comparison, downstream, pretraining) if pretraining.config else ()
    return jobs


def _find_run_format(output: Path) -> int:
    """A comparison continues in the format of its runs, so that all are scored on the same rows."""
    for directory in sorted(output.glob("runs/*")):
        with suppress(UserError):
            if (record := read_run_record(directory)).identity:
                return record.format
    return RUN_FORMAT


def _plan_pretraining(
    comparison: Comparison, name: str, budget: float, record: RunRecord
) -> ComparisonJob:
    options, recipe = comparison.options, comparison.variants[name]
    fixes_batch = "batch_tokens" in ((options.variants[name] or {}).get("train") or {})
    try:
        config = build_run_config(recipe, record=record)
        config = fit_to_budget(config, budget, options.budget, fixes_batch)
    except UserError as error:
        return ComparisonJob(name, recipe, None, failure=str(error))
    train = {"steps": config.steps, "epochs": None, "keep": "last", "patience": None}
    if options.checkpoints:
        interval = -(-config.steps // (options.checkpoints + 1))
        train |= {"save_every": interval, "keep_checkpoints": config.steps}
    recipe = config.requested_recipe.replace_options(train)
    config = replace(config, recipe=config.recipe.replace_options(train), requested_recipe=recipe)
    output = name_directory(
        comparison.options.output, [name], get_run_fingerprint(config), options.checkpoints
    )
    return ComparisonJob(name, recipe.replace_options(output=output), config, config.steps)


def _plan_fine_tuning(
    comparison: Comparison,
    downstream: Mapping[str, tuple[RunConfig, object]],
    parent: ComparisonJob | None,
) -> Iterator[ComparisonJob]:
    variant, dependencies = (parent.variant, [parent]) if parent else (UNADAPTED, [])
    for name, (config, fingerprint) in downstream.items():
        recipe = reserve_test_rows(comparison.downstream[name])
        identity = fingerprint, recipe.train.folds, recipe.train.evaluate_every
        for step, model in _list_initial_models(comparison, parent):
            keys = {"model": str(model), "layers": None, "random_weights": False} if model else {}
            origin = model and str(model.relative_to(comparison.options.output))
            for seed in comparison.options.seeds:
                output = name_directory(
                    comparison.options.output, [variant, name, str(seed)], identity, origin
                )
                run = recipe.replace_options(None, seed=seed, output=output, **keys)
                yield ComparisonJob(
                    variant, run, config, step, name, recipe, dependencies=dependencies
                )


def _list_initial_models(
    comparison: Comparison, parent: ComparisonJob | None
) -> list[tuple[int, Path | None]]:
    """Return each pretraining step to fine-tune from, with its directory."""
    if parent is None:
        return [(0, None)]
    directory, interval = parent.output_directory, parent.recipe.train.save_every or 1
    steps = range(interval, parent.step, interval) if comparison.options.checkpoints else ()
    checkpoints = [(step, directory / f"checkpoints/step-{step}") for step in steps]
    return [*checkpoints, (parent.step, directory / "model")]


def reserve_test_rows(recipe: Recipe) -> Recipe:
    """Return `recipe` with its first task blind."""
    name, task = next(iter(recipe.tasks.items()))
    return recipe.replace_options(
        tasks=recipe.tasks | {name: task.model_copy(update={"blind": True})}
    )


def name_directory(output: Path, names: list[str], *identity: object) -> Path:
    """Return a run's directory, from readable `names` and a hash of those and of `identity`."""
    prefix = "-".join(re.sub(r"\W+", "_", name)[:24] for name in names)
    digest = xxh3_64_hexdigest(json.dumps([names, identity], sort_keys=True).encode())
    return output / "runs" / f"{prefix}-{digest[:10]}"
