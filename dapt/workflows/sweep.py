"""`dapt sweep`: a grid of settings over seeds, ranked on validation rows and scored on others."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from dapt.config.recipe import Recipe, load_recipe
from dapt.config.sweep import expand_grid
from dapt.console import console
from dapt.training.fingerprint import get_run_fingerprint
from dapt.training.run_config import RunConfig, build_run_config
from dapt.training.run_directory import read_result
from dapt.training.run_record import RunRecord
from dapt.training.state import flatten_scores
from dapt.workflows.compare.execution import run_after_plan
from dapt.workflows.compare.jobs import (
    COUNTS_FILE,
    ComparisonJob,
    name_directory,
    reserve_test_rows,
)
from dapt.workflows.compare.results import Gain, Results, compute_gain
from dapt.workflows.compare.statistics import compute_mean_interval, compute_test_score
from data_tools.common.errors import UserError
from data_tools.common.files import write_json

log = logging.getLogger(__name__)


@dataclass
class SweepWorkflow:
    """The `Workflow` of a sweep. `recipes` are by setting, and the first is the reference.

    With `downstream`, each recipe is trained once, and its model is fine-tuned with every seed.
    """

    recipes: dict[str, Recipe]
    downstream: Recipe | None
    seeds: Sequence[int]
    output: Path

    def __post_init__(self) -> None:
        self.jobs = [job for name in self.recipes for job in self._plan_setting(name)]

    def plan_jobs(self) -> list[ComparisonJob]:
        return self.jobs

    def collect_results(self, jobs: Sequence[ComparisonJob]) -> Results:
        groups: dict[str, list[ComparisonJob]] = {}
        for name in self.recipes:
            group = [job for job in jobs if job.variant == name and job.downstream]
            if all(job.is_complete() for job in group):
                groups[name] = group
        counts = {
            name: np.stack([np.load(job.output_directory / COUNTS_FILE) for job in group])
            for name, group in groups.items()
        }
        reference, rows = next(iter(self.recipes)), list[dict[str, Any]]()
        for name, group in groups.items():
            scores = compute_test_score(counts[name].sum(1))
            has_gain = name != reference and reference in counts
            gain = compute_gain(counts[name], counts[reference]) if has_gain else Gain()
            validation = [_read_monitored_score(job) for job in group]
            row = {
                "setting": name,
                "validation": float(np.mean(validation)),
                "validation_scores": validation,
                "validation_interval": compute_mean_interval(validation),
                "test": float(scores.mean()),
                "test_scores": scores.tolist(),
                **vars(gain),
                "model": str(group[0].output_directory / "model"),
            }
            rows.append(row)
        monitor = _get_monitor(jobs[-1])
        rows.sort(key=lambda row: row["validation"], reverse=not monitor.endswith(".loss"))
        results = {
            "best": rows[0] if rows else None,
            "monitor": monitor,
            "reference": reference,
            "seeds": list(self.seeds),
            "settings": rows,
            "failures": [{"run": str(job), "reason": job.failure} for job in jobs if job.failure],
        }
        write_json(self.output / "results.json", results)
        return results

    def _plan_setting(self, name: str) -> Iterator[ComparisonJob]:
        recipe, parents, keys = self.recipes[name], [], dict[str, Any]()
        config, identity = _identify_run(recipe)
        if self.downstream:
            output = name_directory(self.output, [name], identity)
            pretraining = recipe.replace_options(output=output)
            parents = [ComparisonJob(name, pretraining, config, config.steps)]
            yield parents[0]
            # The plan is estimated on the model before pretraining, which exists already.
            base = recipe.model_dump(include={"model", "layers", "random_weights"})
            recipe = self.downstream.replace_options(**base)
            config, identity = _identify_run(recipe)
            identity += (output.name,)
            keys = {"model": str(output / "model"), "layers": None, "random_weights": False}
        recipe = reserve_test_rows(recipe)
        for seed in self.seeds:
            output = name_directory(self.output, [name, str(seed)], identity)
            run = recipe.replace_options(None, seed=seed, output=output, **keys)
            step, label = parents[0].step if parents else 0, config.first_task.name
            yield ComparisonJob(name, run, config, step, label, recipe, dependencies=parents)


def run_sweep(
    recipe_path: Path,
    arguments: Sequence[str],
    downstream_path: Path | None = None,
    seed_count: int = 3,
    output: Path | None = None,
    worker_count: int | None = None,
    only_plans: bool = False,
) -> Results | None:
    """Return the contents of `results.json`, or None after only showing the plan."""
    grid = expand_grid(arguments)
    recipes = {name: load_recipe(recipe_path, overrides) for name, overrides in grid.items()}
    first = next(iter(recipes.values()))
    downstream = None
    if downstream_path:  # `data_folder=` on the command line applies to both recipes.
        shared = [argument for argument in arguments if argument.startswith("data_folder=")]
        downstream = load_recipe(downstream_path, shared)
    if not all(recipe.fine_tunes for recipe in ([downstream] if downstream else recipes.values())):
        raise UserError(
            f"{downstream_path or recipe_path} is not a fine-tuning recipe. A pretraining loss "
            "does not rank settings, so name a fine-tuning recipe with --downstream."
        )
    output = (output or first.output.with_name(f"{first.output.name}-sweep")).absolute()
    workflow = SweepWorkflow(recipes, downstream, range(seed_count), output)
    if results := run_after_plan(workflow, output, worker_count, only_plans):
        console.print(_build_table(results), soft_wrap=False)
        log.info("The results are in %s", output / "results.json")
    return results


def _identify_run(recipe: Recipe) -> tuple[RunConfig, tuple[object, ...]]:
    """The validation interval changes which checkpoint is kept, so it is part of the identity."""
    config = build_run_config(recipe, record=RunRecord())
    return config, (get_run_fingerprint(config), recipe.train.evaluate_every)


def _get_monitor(job: ComparisonJob) -> str:
    assert job.config, "an invalid setting stops a sweep before it starts"
    task_and_objective, _, name = job.config.monitor.rpartition(".")
    return f"{task_and_objective}.{'out_of_fold_' * bool(job.recipe.train.folds)}{name}"


def _read_monitored_score(job: ComparisonJob) -> float:
    return flatten_scores(read_result(job.output_directory) or {})[_get_monitor(job)]


def _build_table(results: Results) -> Table:
    headings = "Validation", "Test", "Seeds", f"Gain over {results['reference']}"
    columns = (Column(Text(heading), overflow="fold") for heading in ("Setting", *headings))
    table = Table(*columns, box=None)
    for row in results["settings"]:
        gain = Gain(*(row[key] for key in ("difference", "low", "high", "verdict")))
        validation = f"{row['validation']:.3f}"
        if interval := row["validation_interval"]:
            validation += f" ± {(interval[1] - interval[0]) / 2:.3f}"
        seeds = " ".join(f"{score:.3f}" for score in row["test_scores"])
        gain_text = "" if gain.difference is None else str(gain)
        table.add_row(Text(row["setting"]), validation, f"{row['test']:.3f}", seeds, gain_text)
    return table
