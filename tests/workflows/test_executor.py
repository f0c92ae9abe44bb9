"""The executor on random dependency graphs, and the subprocess runner on real processes."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dapt.workflows.executor import InProcessJob, InProcessRunner, run_jobs
from dapt.workflows.subprocess_runner import (
    SubprocessJob,
    SubprocessRunner,
    build_worker_environments,
)


@dataclass(eq=False)
class RecordedJob(InProcessJob):
    behavior: str
    started_jobs: list

    def is_complete(self):
        return self.behavior == "complete"

    def run_job(self):
        self.started_jobs.append(self)
        self.failure = "injected" if self.behavior == "fails" else None


@dataclass(eq=False)
class ScriptJob(SubprocessJob):
    directory: Path
    code: str

    @property
    def output_directory(self):
        return self.directory

    def is_complete(self):
        return (self.directory / "result").exists()

    def prepare_command(self):
        script = f"import os, sys; os.chdir(sys.argv[1]); {self.code}"
        return [sys.executable, "-c", script, self.directory]


@given(
    st.lists(
        st.tuples(st.sampled_from(["complete", "succeeds", "fails"]), st.sets(st.integers(0, 7)))
    )
)
def test_run_jobs_starts_each_job_once_after_dependencies_unless_one_failed(graph):
    jobs, started_jobs, expected_jobs, failed_jobs = [], [], set(), set()
    for behavior, indices in graph:
        dependencies = [jobs[index] for index in indices if index < len(jobs)]
        jobs.append(job := RecordedJob(behavior, started_jobs, dependencies=dependencies))
        is_blocked = not failed_jobs.isdisjoint(dependencies)
        if behavior != "complete" and not is_blocked:
            expected_jobs.add(job)
        if behavior == "fails" or (behavior == "succeeds" and is_blocked):
            failed_jobs.add(job)
    run_jobs(jobs, InProcessRunner())
    assert (set(started_jobs), len(started_jobs)) == (expected_jobs, len(expected_jobs))
    assert {job for job in jobs if job.failure} == failed_jobs
    for index, job in enumerate(started_jobs):
        assert set(job.dependencies).isdisjoint(started_jobs[index:])


def test_subprocess_failure_names_cause_and_stops_no_other_job(tmp_path):
    prefixes_by_code = {
        "sys.exit('Error: bad key')": "bad key See ",
        "os.kill(os.getpid(), 9)": "Killed by signal 9. See ",
        "pass": "It ended without a result. See ",
        "open('result', 'w')": None,
    }
    jobs = [ScriptJob(tmp_path / str(index), code) for index, code in enumerate(prefixes_by_code)]
    with SubprocessRunner(build_worker_environments(2, 0)) as runner:
        run_jobs(jobs, runner)
    for job, prefix in zip(jobs, prefixes_by_code.values(), strict=True):
        assert job.failure == (prefix and f"{prefix}{job.directory / 'log.txt'}")


def test_signal_terminates_running_jobs_and_cancels_pending_jobs(tmp_path):
    signal_code = f"os.kill({os.getpid()}, {signal.SIGTERM})"
    code = f"import time; print(os.getpid(), flush=True); {signal_code}; time.sleep(60)"
    first_job = ScriptJob(tmp_path / "first", code)
    second_job = ScriptJob(tmp_path / "second", "pass")
    with pytest.raises(KeyboardInterrupt), SubprocessRunner([dict(os.environ)]) as runner:
        run_jobs([first_job, second_job], runner)
    assert not psutil.pid_exists(int((first_job.directory / "log.txt").read_text()))
    assert not second_job.directory.exists()


def test_build_worker_environments_assigns_one_visible_gpu_per_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    environments = build_worker_environments(None, gpu_count=2)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["3", "5"]
