"""The workflow of `dapt pipeline`: validate every stage, and run those that are not complete."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dapt.artifacts.model_directory import find_model
from dapt.artifacts.predictor_spec import read_predictor_spec
from dapt.config.pipeline import PipelineFile, Stage
from dapt.config.recipe import Recipe
from dapt.training.run_config import build_run_config
from dapt.training.run_directory import lock_directory, read_result
from dapt.workflows.executor import run_workflow
from dapt.workflows.pipeline.jobs import CommandJob, RecipeJob, StageJob
from dapt.workflows.subprocess_runner import SubprocessRunner, build_worker_environments
from data_tools.common.errors import UserError
from data_tools.readers.source import find_matching_files

log = logging.getLogger(__name__)
Results = dict[str, dict[str, Any]]
"""By stage: its `result` path and any `scores`, or else its `failure`."""


class PipelineWorkflow:
    """The `Workflow` of a pipeline file."""

    def __init__(self, pipeline: PipelineFile, process_count: int) -> None:
        self.pipeline, self.process_count = pipeline, process_count

    def plan_jobs(self) -> list[StageJob]:
        jobs: dict[str, StageJob] = {}
        for name, stage in self.pipeline.stages.items():
            dependencies = [jobs[dependency] for dependency in stage.dependencies]
            if stage.recipe:
                jobs[name] = RecipeJob(stage, stage.recipe, self.process_count)
            else:
                jobs[name] = CommandJob(stage, self.pipeline.working_directory)
            jobs[name].dependencies = dependencies
        return list(jobs.values())

    def collect_results(self, jobs: Sequence[StageJob]) -> Results:
        results: Results = {}
        for job in jobs:
            result: dict[str, Any] = {"result": str(job.stage.result)}
            if job.stage.recipe:
                result["scores"] = read_result(job.output_directory)
            results[job.stage.name] = {"failure": job.failure} if job.failure else result
        return results


def run_pipeline(pipeline: PipelineFile) -> Results:
    """Run the stages one at a time, each on all GPUs. A failure stops only its dependents."""
    for stage in pipeline.stages.values():
        try:
            if stage.recipe:
                _check_inputs(stage, stage.recipe, pipeline)
        except UserError as error:
            raise UserError(f"stages.{stage.name}: {error}") from None
    import torch

    process_count = pipeline.options.processes or torch.cuda.device_count() or 1
    workflow = PipelineWorkflow(pipeline, process_count)
    environments = build_worker_environments(1, gpu_count=0)
    if workflow.process_count > 1:
        environments[0]["OMP_NUM_THREADS"] = "1"  # Training then divides the cores.
    with lock_directory(pipeline.options.output), SubprocessRunner(environments) as runner:
        return run_workflow(workflow, runner)


def _check_inputs(stage: Stage, recipe: Recipe, pipeline: PipelineFile) -> None:
    """Check every input that no earlier stage writes."""
    if not stage.dependencies:
        build_run_config(recipe)
        return
    results = [pipeline.stages[name].result for name in stage.dependencies]

    def is_external(path: Path | str) -> bool:
        return not any(map(Path(path).is_relative_to, results))

    for model in filter(is_external, [recipe.model, *recipe.find_auxiliary_models().values()]):
        find_model(model, weights=not recipe.random_weights)
    paths = [*recipe.dictionary, recipe.embeddings]
    for task in recipe.tasks.values():
        for source in task.data + (task.validation or []):
            paths += source.path, source.queries, source.replies, source.ref
        for objective in task.objectives:
            paths += (value for _, value in objective if isinstance(value, Path))
            for teacher in (t for t in objective.traits.teachers if is_external(t.model)):
                read_predictor_spec(*teacher)
    for path in filter(is_external, filter(None, paths)):
        find_matching_files(path)
