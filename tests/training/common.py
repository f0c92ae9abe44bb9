"""Task definitions, run configurations and interrupted runs that several test modules share."""

import pytest

import dapt
from dapt.config.recipe import load_recipe
from dapt.training.run_config import build_run_config
from dapt.training.trainer import Trainer
from tests.runs import run_python, write_recipe_file

ROUND_ROBIN_TASKS = {
    name: {"data": "chat.txt", "objectives": name} for name in ("wwm", "sop", "rtd")
}


def build_config(recipe):
    return build_run_config(load_recipe(recipe))


def train_with_fault(recipe, fault, call_number):
    """Train in a subprocess, with `fault` injected at `call_number`. Return the ended process."""
    arguments = fault, call_number, 0, write_recipe_file(recipe)
    return run_python("-m", "tests.fault_injection", *arguments)


def train_until_exception(recipe, failing_step):
    """Train in this process, and abort the run with an exception before `failing_step`."""
    original_train_step = Trainer.train_step

    def train_step_or_raise(trainer, batch):
        if batch.step == failing_step:
            raise RuntimeError("injected fault")
        return original_train_step(trainer, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="injected fault"):
        patch.setattr(Trainer, "train_step", train_step_or_raise)
        dapt.train(recipe)
