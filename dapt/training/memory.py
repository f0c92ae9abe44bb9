"""The default micro-batch size from the device's free memory, and out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dapt.training.distributed import DistributedContext
from dapt.training.run_config import RunConfig
from data_tools.common.errors import UserError

CPU_MICRO_BATCH_TOKENS = 2048
USABLE_FRACTION = 0.7


def choose_micro_batch_tokens(
    config: RunConfig, context: DistributedContext, uses_triton: bool
) -> int:
    """Call it on every process once the optimizer is on the device. All get the same result."""
    recipe, device = config.recipe, context.device
    if recipe.train.micro_batch_tokens:
        return recipe.train.micro_batch_tokens
    if device.type != "cuda":
        return CPU_MICRO_BATCH_TOKENS
    torch.cuda.empty_cache()
    # Gradients and half-precision weights will take less than the weights and Adam's moments do.
    free_bytes = torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_allocated(device)
    token_count = USABLE_FRACTION * free_bytes / estimate_bytes_per_token(config, uses_triton)
    return min(context.all_gather(max(int(token_count), config.max_length)))


def estimate_bytes_per_token(config: RunConfig, uses_triton: bool) -> int:
    """Return an upper bound on a token's activation bytes, including its vocabulary logits."""
    encoder, recipe = config.encoder_config, config.recipe
    layer_count, pass_count = encoder.num_hidden_layers, config.encoder_pass_count
    if uses_triton:
        layer_bytes = 2 * (8 * encoder.hidden_size + 2 * encoder.intermediate_size)
        # The graphs' pools and their input and output buffers; then one pass outside a graph.
        pass_count = 2 * pass_count + 1
    else:
        attention_size = 3 * encoder.num_attention_heads * config.max_length
        layer_bytes = 4 * (
            12 * encoder.hidden_size + 2 * encoder.intermediate_size + attention_size
        )
        layer_count = 2 if recipe.train.gradient_checkpointing else layer_count
    return pass_count * layer_count * layer_bytes + 4 * encoder.vocab_size


@contextmanager
def report_out_of_memory(micro_batch_tokens: int) -> Iterator[None]:
    """Convert an allocation failure on any device to a `UserError` with the remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_out_of_memory and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            f"Out of memory. Lower train.micro_batch_tokens (now {micro_batch_tokens}), which "
            "leaves the result the same, or set train.gradient_checkpointing=true."
        ) from None
