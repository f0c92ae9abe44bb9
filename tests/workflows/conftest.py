import pytest

from dapt.workflows.compare import worker
from dapt.workflows.subprocess_runner import SubprocessRunner


@pytest.fixture
def started_jobs(monkeypatch):
    """Run jobs in this process, to avoid start-up time, and return the list of their names."""
    started_jobs, ended_jobs = [], []

    def run_in_process(runner, job):
        worker.run_worker(job.recipe, bool(job.downstream))
        started_jobs.append(str(job))
        ended_jobs.append(job)
        return True

    monkeypatch.setattr(SubprocessRunner, "start_job", run_in_process)
    monkeypatch.setattr(SubprocessRunner, "wait_for_jobs", lambda runner: ended_jobs)
    return started_jobs
