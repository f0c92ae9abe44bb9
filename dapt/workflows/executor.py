"""The executor that runs, resumes and skips the jobs of every workflow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(eq=False, kw_only=True)
class Job(ABC):
    """A unit of work that resumes if it is started again. `str(job)` names it in messages.

    Attributes:
        dependencies: The jobs that must be complete before it starts.
        failure: Why it failed or cannot start, if so.
    """

    dependencies: Sequence["Job"] = ()
    failure: str | None = None

    @abstractmethod
    def is_complete(self) -> bool:
        """Return whether its output is on disk."""


class InProcessJob(Job):
    """A job that all launched processes run together."""

    @abstractmethod
    def run_job(self) -> None:
        """Do the work. An exception ends the workflow."""


class Workflow[JobType: Job, Result](Protocol):
    """Jobs, and the result that their outputs add up to."""

    def plan_jobs(self) -> list[JobType]:
        """Return every job, complete or not, each after its dependencies."""

    def collect_results(self, jobs: Sequence[JobType]) -> Result:
        """Write and return the result, once each job is complete or has failed."""


class Runner[JobType: Job](Protocol):
    """Where jobs run: in the launched processes, or each in a subprocess."""

    def announce_jobs(self, jobs: Sequence[JobType]) -> None:
        """Receive the pending jobs, before the first starts."""

    def start_job(self, job: JobType) -> bool:
        """Start `job` if a worker is free, and return whether one was."""

    def wait_for_jobs(self) -> Sequence[Job]:
        """Return the jobs that ended since the last call, with `failure` set on any that failed."""


class InProcessRunner:
    """Runs one job at a time, on all launched processes."""

    def __init__(self) -> None:
        self._ended: list[InProcessJob] = []

    def announce_jobs(self, jobs: Sequence[InProcessJob]) -> None:
        """Each job logs its own start."""

    def start_job(self, job: InProcessJob) -> bool:
        job.run_job()
        self._ended.append(job)
        return True

    def wait_for_jobs(self) -> list[InProcessJob]:
        ended, self._ended = self._ended, []
        return ended


def select_pending_jobs[JobType: Job](jobs: Sequence[JobType]) -> list[JobType]:
    """Return the jobs that are neither complete nor known to fail."""
    return [job for job in jobs if not job.failure and not job.is_complete()]


def run_jobs[JobType: Job](jobs: Sequence[JobType], runner: Runner[JobType]) -> None:
    """Run the pending `jobs` in order. A failed job fails those that depend on it, and no other."""
    runner.announce_jobs(waiting := select_pending_jobs(jobs))
    unfinished: set[Job] = set(waiting)
    while unfinished:
        for job in [job for job in waiting if unfinished.isdisjoint(job.dependencies)]:
            if failed := [dependency for dependency in job.dependencies if dependency.failure]:
                job.failure = f"It depends on {failed[0]}, which failed."
                unfinished.remove(job)
            elif job.dependencies and job.is_complete():  # They ran again, with the same result.
                unfinished.remove(job)
            elif not runner.start_job(job):
                break
            waiting.remove(job)
        unfinished.difference_update(runner.wait_for_jobs())


def run_workflow[JobType: Job, Result](
    workflow: Workflow[JobType, Result], runner: Runner[JobType]
) -> Result:
    """Run what is pending of `workflow`, and return its result."""
    run_jobs(jobs := workflow.plan_jobs(), runner)
    return workflow.collect_results(jobs)
