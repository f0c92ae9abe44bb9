"""The defaults that depend on the model, the data or other options."""

from math import ceil

DEFAULT_MAX_LENGTH = 128
DEFAULT_EPOCHS = 3
PRETRAINING_BATCH_TOKENS, FINE_TUNING_BATCH_TOKENS = 4096, 1024


def choose_learning_rate(layer_count: int) -> float:
    """Return the peak learning rate. Deeper models need a lower one."""
    return 1e-4 if layer_count <= 6 else 5e-5 if layer_count <= 12 else 2e-5


def choose_evaluation_interval(total_steps: int) -> int:
    """Return the steps between validations: a sixth of the run, and at most 1000."""
    return min(max(ceil(total_steps / 6), 1), 1000)
