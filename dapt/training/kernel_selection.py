"""Choose between the Triton path and the reference path, the same on every process."""

import logging
import os

from dapt.models.device import DTYPES
from dapt.models.kernels.support import find_triton_obstacle
from dapt.training.dataloader import DataLoader
from dapt.training.distributed import DistributedContext
from dapt.training.run_config import RunConfig
from dapt.training.self_check import check_against_reference
from dapt.training.train_module import TrainModule
from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
# For one process: ten minutes on an H100, where a gain of 8% repays 45 s of compilation.
MIN_FLOPS_TO_COMPILE = 2e17


def select_kernels(
    config: RunConfig, module: TrainModule, context: DistributedContext
) -> DataLoader:
    """Configure the encoders of `module`, and return a loader of batches in their layout."""
    options, level = config.recipe.train, logging.INFO
    reason = _gather_reason(find_unsupported_reason(config, module, context), context)
    if not reason:
        dataloader = DataLoader(config, context, uses_triton=True)
        passed, description = _try_triton_path(config, module, dataloader)
        if not (reason := _gather_reason(None if passed else description, context)):
            log.info("Kernels: %s", description)
            return dataloader
        level = logging.WARNING
    if options.kernels == "triton":
        raise UserError(f"train.kernels is triton, but {reason}. Set train.kernels=auto.")
    log.log(level, "Kernels: reference, because %s", reason)
    for encoder in module.encoders:
        encoder.use_reference_kernels()
        if options.compile in (True, "static"):
            encoder.compile_layers(static=options.compile == "static")
    return DataLoader(config, context, uses_triton=False)


def find_unsupported_reason(
    config: RunConfig, module: TrainModule, context: DistributedContext
) -> str | None:
    """Return why the Triton path does not apply on this process, or None if it does."""
    options = config.recipe.train
    if options.kernels == "reference":
        return "train.kernels is reference"
    is_interpreted = options.kernels == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    configs, dtype = [encoder.config for encoder in module.encoders], DTYPES[context.precision]
    if reason := find_triton_obstacle(context.device, dtype, configs, is_interpreted):
        return reason
    if options.gradient_checkpointing:
        return "train.gradient_checkpointing is set"
    if context.uses_deepspeed:
        return "DeepSpeed manages the parameters"
    return None


def should_compile(config: RunConfig, world_size: int) -> bool:
    """On the Triton path. The step count is the whole run's, so resuming keeps the choice."""
    options = config.recipe.train
    if options.compile != "auto":
        return bool(options.compile)
    pass_count = config.encoder_pass_count * (2 if options.fgm else 1)
    token_count = config.steps * config.schedule.batch_tokens * pass_count / world_size
    return token_count * config.encoder_config.flops_per_token >= MIN_FLOPS_TO_COMPILE


def _try_triton_path(
    config: RunConfig, module: TrainModule, dataloader: DataLoader
) -> tuple[bool, str]:
    """Return whether the start-up check passed, and what runs or why it failed."""
    context, features = dataloader.context, ["Triton"]
    dtype = module.autocast_dtype if context.device.type == "cuda" else None
    compiles = bool(dtype) and should_compile(config, context.world_size)
    features += ["CUDA graphs"] * bool(dtype) + ["compiled layers"] * compiles

    def enable_triton_path() -> None:
        for encoder in module.encoders:
            encoder.use_triton_kernels()
            if dtype:
                encoder.enable_cuda_graphs(dtype, config.encoder_pass_count)
            if compiles:
                encoder.compile_layers(static=config.recipe.train.compile == "static")

    try:
        errors = check_against_reference(module, dataloader, enable_triton_path)
    except UserError:
        raise
    except Exception as error:  # Triton, Inductor, the driver and plug-ins have no common type.
        message = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {message}"
        return False, f"the start-up check of the Triton path failed ({cause})"
    if not errors.are_within_tolerance:
        return False, f"the Triton path disagrees with it ({errors})"
    return True, f"{', '.join(features)} (against the reference path: {errors})"


def _gather_reason(reason: str | None, context: DistributedContext) -> str | None:
    """Return the first reason that any process has."""
    for rank, rank_reason in enumerate(context.all_gather(reason)):
        if rank_reason:
            return f"on rank {rank} {rank_reason}" if rank else rank_reason
    return None
