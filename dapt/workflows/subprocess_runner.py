"""Running each job in a subprocess, so that a crash affects no other job."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from joblib import cpu_count
from rich.text import Text

from dapt.console import console, format_duration
from dapt.training.signals import catch_stop_signals
from dapt.workflows.executor import Job
from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
POLL_INTERVAL_SECONDS = 0.2
PR_SET_PDEATHSIG = 1
Environment = dict[str, str]


class SubprocessJob(Job):
    """A job that is one command. Its output goes to `log.txt` in `output_directory`."""

    @property
    @abstractmethod
    def output_directory(self) -> Path: ...

    @property
    def working_directory(self) -> Path | None:
        """The default is that of this process."""
        return None

    @abstractmethod
    def prepare_command(self) -> list[str]:
        """Write the command's inputs to `output_directory`, and return its arguments."""


class JobProcess:
    """A started job."""

    def __init__(self, job: SubprocessJob, environment: Environment) -> None:
        self.job, self.environment, self.start_time = job, environment, time.monotonic()
        job.output_directory.mkdir(parents=True, exist_ok=True)
        command, self.log_path = job.prepare_command(), job.output_directory / "log.txt"
        with self.log_path.open("ab") as file:
            self._log_offset = file.tell()
            self.process = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                cwd=job.working_directory,
                env=environment,
                preexec_fn=_build_orphan_guard(),
            )

    def read_last_line(self) -> str:
        """Return the last line of this process's log, or its error if it has one."""
        with self.log_path.open("rb") as file:
            file.seek(self._log_offset)
            lines = file.read().decode("utf-8", "replace").rstrip().split("\n")
        return next((line for line in lines if line.startswith("Error: ")), lines[-1])

    def find_failure(self) -> str | None:
        """Return why the process, which has exited, did not complete the job."""
        if (status := self.process.returncode) < 0:
            reason = f"Killed by signal {-status}."
        elif status:
            reason = self.read_last_line().removeprefix("Error: ")
        elif self.job.is_complete():
            return None
        else:
            reason = "It ended without a result."
        return f"{reason} See {self.log_path}"


class SubprocessRunner:
    """One worker for each of `environments`. As a context manager, it terminates what it started.

    SIGINT and SIGTERM raise `KeyboardInterrupt` while jobs run.
    """

    def __init__(self, environments: Sequence[Environment]) -> None:
        self._free, self._active = list(environments), list[JobProcess]()
        self._ended: list[SubprocessJob] = []
        self._job_count = self._ended_count = 0

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._status = self._stack.enter_context(console.status(""))
        self._is_stop_requested = self._stack.enter_context(catch_stop_signals())
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for active in self._active:
                active.process.terminate()
            for active in self._active:
                active.process.wait()

    def announce_jobs(self, jobs: Sequence[SubprocessJob]) -> None:
        self._job_count = len(jobs)

    def start_job(self, job: SubprocessJob) -> bool:
        if not self._free:
            return False
        try:
            self._active.append(JobProcess(job, self._free[0]))
            del self._free[0]
        except UserError as error:
            job.failure = str(error)
            self._log_end(job, 0)
        return True

    def wait_for_jobs(self) -> list[SubprocessJob]:
        lines = (f"{active.job}: {active.read_last_line()}" for active in self._active)
        self._status.update(Text("\n".join(lines)))
        time.sleep(POLL_INTERVAL_SECONDS * bool(self._active))
        if self._is_stop_requested():
            log.warning("Stopped. Run the same command to resume.")
            raise KeyboardInterrupt
        for process in [active for active in self._active if active.process.poll() is not None]:
            self._active.remove(process)
            self._free.append(process.environment)
            process.job.failure = process.find_failure()
            self._log_end(process.job, time.monotonic() - process.start_time)
        jobs, self._ended = self._ended, []
        return jobs

    def _log_end(self, job: SubprocessJob, seconds: float) -> None:
        self._ended.append(job)
        self._ended_count += 1
        prefix = f"[{self._ended_count}/{self._job_count}]"
        if job.failure:
            log.warning("%s %s failed: %s", prefix, job, job.failure)
        else:
            log.info("%s %s took %s", prefix, job, format_duration(seconds))


def _build_orphan_guard() -> Callable[[], object] | None:
    """Return a call with which a child gets SIGTERM if this process is killed. It needs Linux."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGTERM)


def build_worker_environments(worker_count: int | None, gpu_count: int) -> list[Environment]:
    """Assign GPUs round-robin, and divide the cores. The default is a worker for each GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))
    gpus = visible.split(",")[:gpu_count]
    worker_count = worker_count or max(len(gpus), 1)
    thread_count = str(max(cpu_count(only_physical_cores=True) // worker_count, 1))
    # With this process's path, a worker imports the same plug-ins.
    shared = {
        "OMP_NUM_THREADS": thread_count,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    return [
        shared | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(worker_count)
    ]
