"""The process-wide state that a CUDA graph capture touches: streams, generators and cuBLAS."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch


@contextmanager
def isolate_capture(device: torch.device, pool: Any) -> Iterator[torch.cuda.Stream]:
    """Enter the capture stream, and leave the random state, and so the dropout masks, unchanged."""
    stream, gc_was_enabled = _get_capture_stream(device), gc.isenabled()
    torch.cuda.synchronize()
    gc.disable()  # Destroying another graph during a capture is an error.
    try:
        with (
            torch.random.fork_rng([device], device_type="cuda"),
            torch.autocast(device.type, enabled=False),
            torch.cuda.stream(stream),
        ):
            yield stream
    except RuntimeError:
        _reset_capture_state(device, pool)
        raise
    finally:
        release_cublas_workspaces()
        if gc_was_enabled:
            gc.enable()
    torch.cuda.synchronize()


def release_cublas_workspaces() -> None:
    """Call it before and after a capture, so that the graph's workspaces are in its own pool.

    Otherwise they are cached for the stream, and destroying any graph of that stream frees them.
    """
    torch._C._cuda_clearCublasWorkspaces()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures: the allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)


def _reset_capture_state(device: torch.device, pool: Any) -> None:
    """An invalidated capture can leave the allocator and the generator in capture mode."""
    with suppress(RuntimeError):  # The allocator is not in that mode.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())
