"""The machine's peak throughput, and the time and memory of a call or a process."""

import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import psutil
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MATRIX_PRODUCTS = {"aten::mm", "aten::addmm"}


class Usage(NamedTuple):
    seconds: float
    cores: float
    gigabytes: float
    """The peak private memory of any one process."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.cores:.1f} cores, {self.gigabytes:.2f} GB"


def synchronize_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the seconds that a call takes, and its result."""
    started = time.perf_counter()
    result = function(*arguments)
    synchronize_device()
    return time.perf_counter() - started, result


def describe_device() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "CPU")
    return f"{name}, {torch.get_num_threads()} threads"


def print_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    for cells in chain([headings, ["---"] * len(headings)], rows):
        print("|", " | ".join(cells), "|", flush=True)


def measure_peak_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of many feed-forward-sized matrix products."""
    rows = 32_768 if DEVICE == "cuda" else 2048
    left = torch.randn(rows, 768, dtype=dtype, device=DEVICE)
    right = torch.randn(3072, 768, dtype=dtype, device=DEVICE)
    product = left @ right.T
    times = [time_call(partial(torch.mm, out=product), left, right.T)[0] for _ in range(50)]
    return 2 * rows * 768 * 3072 / min(times)


def profile_call(function: Callable[..., Any], *arguments: Any) -> str:
    """Return the operators that take the largest fractions of a call's time."""
    with torch.profiler.profile() as profiler:
        seconds = time_call(function, *arguments)[0]
    fractions: dict[str, float] = {}
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            name = "weight products" if event.key in MATRIX_PRODUCTS else event.key[6:]
            microseconds = (
                event.self_cpu_time_total if DEVICE == "cpu" else event.self_device_time_total
            )
            fractions[name] = fractions.get(name, 0) + microseconds / 1e6 / seconds
    return ", ".join(
        f"{n} {fractions[n]:.0%}" for n in sorted(fractions, key=fractions.get, reverse=True)[:6]
    )


def get_peak_memory() -> float:
    """Return this process's peak memory so far, in GB."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result of a call in a new process, and that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result(), pool.submit(get_peak_memory).result()


def run_dapt(*arguments: object, status: int = 0) -> Usage:
    started, cpu_before, peak_bytes = time.perf_counter(), psutil.cpu_times(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "dapt", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                memory = member.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        time.sleep(min((time.perf_counter() - started) / 50, 0.1))
    if process.returncode != status:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    seconds, cpu = time.perf_counter() - started, psutil.cpu_times()
    busy_cores = (cpu.user + cpu.system - cpu_before.user - cpu_before.system) / seconds
    return Usage(seconds, busy_cores, peak_bytes / 1e9)
