"""Showing the plan of a comparison or a sweep, and running its jobs on the free GPUs."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from dapt.console import console, format_duration
from dapt.process_settings import disable_logging
from dapt.training.run_config import RunConfig
from dapt.training.run_directory import lock_directory
from dapt.workflows.compare.jobs import ComparisonJob
from dapt.workflows.compare.statistics import estimate_detectable_gain
from dapt.workflows.compare.units import assign_test_units
from dapt.workflows.executor import Workflow, run_workflow, select_pending_jobs
from dapt.workflows.subprocess_runner import SubprocessRunner, build_worker_environments
from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
STARTUP_SECONDS = 10


def run_after_plan[Result](
    workflow: Workflow[ComparisonJob, Result],
    output: Path,
    worker_count: int | None,
    only_plans: bool,
) -> Result | None:
    """Show the plan. Unless it `only_plans`, run the jobs and return the workflow's result."""
    import torch

    gpu_count = torch.cuda.device_count()
    environments = build_worker_environments(worker_count, gpu_count)
    seconds, byte_count = _show_plan(workflow.plan_jobs(), len(environments))
    torch.cuda.empty_cache()
    seconds /= max(min(len(environments), gpu_count), 1)  # Workers on a CPU share its throughput.
    free_bytes = shutil.disk_usage(next(filter(Path.exists, [output, *output.parents]))).free
    log.info(
        "About %s in all, %d at a time. Up to %s of disk, of which %s is free.",
        format_duration(seconds),
        len(environments),
        _format_bytes(byte_count),
        _format_bytes(free_bytes),
    )
    if only_plans:
        return None
    with lock_directory(output), SubprocessRunner(environments) as runner:
        return run_workflow(workflow, runner)


def _show_plan(jobs: Sequence[ComparisonJob], worker_count: int) -> tuple[float, int]:
    """Print a table of the jobs. Return the seconds and the peak bytes of the pending ones."""
    from dapt.training.estimate import estimate_run

    table = Table("Job", "Steps per run", "Runs", "Pending", "Time", "Disk", box=None)
    groups: dict[tuple[str, int], list[ComparisonJob]] = {}
    for job in sorted(jobs, key=lambda job: bool(job.downstream)):
        name = f"fine-tuning {job.downstream}" if job.downstream else str(job)
        groups.setdefault((name, id(job.config)), []).append(job)
    total_seconds, total_bytes, temporary_bytes, test_sizes = 0.0, 0, 0, {}
    for (name, _), group in groups.items():
        first, pending = group[0], len(select_pending_jobs(group))
        try:
            if first.config is None:
                raise UserError(first.failure)
            config = first.build_blind_config() if first.downstream else first.config
            with disable_logging(logging.INFO):  # Messages about heads belong in the job's log.
                seconds, model_bytes, checkpoint_bytes = (
                    estimate_run(config) if pending else (0, 0, 0)
                )
            if first.downstream:  # Its checkpoints are deleted once it is scored.
                temporary_bytes, checkpoint_bytes = max(temporary_bytes, checkpoint_bytes), 0
                seed_count = len({job.recipe.seed for job in group})
                test_sizes[first.downstream] = _count_test_units(config), seed_count
        except UserError as error:
            log.warning("%s will fail: %s", name, error)
            continue
        seconds = pending * (seconds + STARTUP_SECONDS)
        byte_count = pending * (model_bytes + checkpoint_bytes)
        counts = f"{config.steps:,}", str(len(group)), str(pending)
        table.add_row(Text(name), *counts, format_duration(seconds), _format_bytes(byte_count))
        total_seconds, total_bytes = total_seconds + seconds, total_bytes + byte_count
    console.print(table, soft_wrap=False)
    for name, (unit_count, seed_count) in test_sizes.items():
        gain = estimate_detectable_gain(unit_count, seed_count)
        outcome = f"detect a gain of about {gain:.3f}" if gain else "give no confidence interval"
        log.info(
            "%s: %d seeds on %s test questions or rows %s.",
            name,
            seed_count,
            f"{unit_count:,}",
            outcome,
        )
    return total_seconds, total_bytes + worker_count * temporary_bytes


def _count_test_units(config: RunConfig) -> int:
    return len(assign_test_units(config).is_in_training)


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB"
