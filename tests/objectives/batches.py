"""Packed batches and train modules for the tests that run a forward pass directly."""

from dapt.config.recipe import load_recipe
from dapt.models.device import copy_to_device
from dapt.training.model_builder import build_train_module
from dapt.training.run_config import build_run_config
from dapt.workflows.distillation import add_soft_labels


def sample_packed_batch(task, token_count):
    """Samples about `token_count` tokens at step 1, and packs them into one micro-batch."""
    return task.sample_batch(1, range(token_count)).pack_micro_batches(1)[0]


def build_module_and_batch(recipe, token_count, task_name="main"):
    """Returns the `TrainModule` of `recipe`, and a packed batch of `task_name` on its device."""
    config = add_soft_labels(build_run_config(load_recipe(recipe)))
    module = build_train_module(config, None)
    batch = sample_packed_batch(config.tasks[task_name], token_count)
    return module, copy_to_device(batch, module.device)
