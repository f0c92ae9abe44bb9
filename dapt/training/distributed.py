"""The processes of a run, and the device of this one."""

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env
from joblib import cpu_count
from torch import distributed

from dapt.config.recipe import TrainOptions
from dapt.console import is_launched_by_accelerate
from dapt.data.sampling import create_rng
from dapt.models.device import resolve_precision
from dapt.process_settings import reuse_freed_memory
from dapt.training.network import configure_gloo_interface
from data_tools.common.errors import UserError

UNSUPPORTED_LAUNCHES = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}


class DistributedContext:
    """Connects to the other processes, and chooses this one's device, precision and threads."""

    def __init__(self, options: TrainOptions) -> None:
        self.options = options
        self.uses_deepspeed = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
        self.accelerator = self._create_accelerator()
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.precision = resolve_precision(self._get_requested_precision(), self.device)
        # Flags and scores use gloo on the hosts, so that they synchronize no GPU.
        self._host_group: Any = self.world_size > 1 and distributed.new_group(backend="gloo")
        if self.device.type == "cpu":
            reuse_freed_memory()
        self._set_thread_count()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in rank order."""
        values = [value] * self.world_size
        if self._host_group:
            distributed.all_gather_object(values, value, self._host_group)
        return values

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any process."""
        counts = torch.tensor(flags, dtype=torch.int32)
        if self._host_group:
            distributed.all_reduce(counts, group=self._host_group)
        return [count > 0 for count in counts.tolist()]

    def all_reduce_sum(self, tensor: torch.Tensor) -> None:
        """Replace `tensor`, which is on the device, with its sum over all processes."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the main process, and return its result on every process."""
        results: list[Any] = self.all_gather(function() if self.is_main else None)
        return results[0]

    def require_shared_path(self, path: Path) -> None:
        """Raise `UserError` on every process if `path` is missing on any."""
        if self.all_reduce_any(not path.exists())[0]:
            raise UserError(f"Not every machine sees {path}. Put 'output' on a shared disk.")

    def seed_dropout(self, seed: int, step: int) -> None:
        """Seed this process's torch generators, so that a resumed step has the same dropout."""
        step_seed = int(create_rng(seed, "dropout", step, self.rank).integers(1 << 62))
        # `torch.manual_seed` takes a millisecond: it formats a traceback for each unused backend.
        torch.default_generator.manual_seed(step_seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(step_seed)

    def release_models(self) -> None:
        """Drop accelerate's references to every model and DeepSpeed engine that it prepared."""
        self.accelerator.free_memory()

    def _create_accelerator(self) -> Accelerator:
        for variable, name in UNSUPPORTED_LAUNCHES.items():
            if parse_flag_from_env(variable):
                raise UserError(
                    f"{name} is not supported. Launch with `accelerate launch --multi_gpu`, or to "
                    "shard the optimizer with DeepSpeed ZeRO 1 or 2."
                )
        configure_gloo_interface()
        atexit.register(_destroy_process_groups)
        on_cpu = not torch.accelerator.is_available()
        # Unused heads get no gradient, so that the optimizer leaves them unchanged.
        handlers = [
            DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
        ]
        if on_cpu and self.uses_deepspeed:
            handlers.append(InitProcessGroupKwargs(backend="gloo"))
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        try:
            accelerator = Accelerator(
                # Without this, processes on a CPU would each train alone. It turns DeepSpeed off.
                cpu=on_cpu and not self.uses_deepspeed,
                kwargs_handlers=handlers,
                mixed_precision=self._get_deepspeed_precision(on_cpu)
                if self.uses_deepspeed
                else "no",
            )
        except ValueError as error:
            if world_size == 1:
                raise
            raise _build_connection_error(world_size, str(error)) from None
        if accelerator.num_processes != world_size:
            raise _build_connection_error(world_size, "each would train alone")
        return accelerator

    def _get_requested_precision(self) -> str:
        """Return the recipe's precision, or else that of `accelerate launch --mixed_precision`."""
        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
        if self.options.precision == "auto" and launcher in ("bf16", "fp16"):
            return launcher
        return self.options.precision

    def _get_deepspeed_precision(self, on_cpu: bool) -> str:
        device = torch.device("cpu" if on_cpu else "cuda")
        return resolve_precision(self._get_requested_precision(), device).replace("fp32", "no")

    def _set_thread_count(self) -> None:
        """accelerate and torchrun default to OMP_NUM_THREADS=1, which leaves cores idle."""
        is_launched = is_launched_by_accelerate() or self.world_size > 1
        if self.options.threads:
            torch.set_num_threads(self.options.threads)
        elif is_launched and self.device.type == "cpu" and os.environ.get("OMP_NUM_THREADS") == "1":
            cores = cpu_count(only_physical_cores=True)
            torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1))


def _destroy_process_groups() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _build_connection_error(world_size: int, reason: str) -> UserError:
    return UserError(
        f"{world_size} processes were launched, but they are not connected ({reason}). "
        "Start them with `accelerate launch --multi_gpu` or `torchrun`."
    )
