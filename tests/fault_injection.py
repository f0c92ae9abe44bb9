"""Objectives that fail, and fault injection into a training process.

`python -m tests.fault_injection FAULT CALL_NUMBER RANK RECIPE…` trains each recipe. On process
RANK, it injects FAULT before call CALL_NUMBER, counted from 1, of the fault's target in `FAULTS`.
"""

import os
import resource
import signal
import sys
from itertools import count
from pkgutil import resolve_name

import torch

from dapt.objectives import Head, Masking


class OutOfMemoryMasking(Masking):
    """Requests an impossibly large allocation in every training pass."""

    def judge(self, forward):
        if forward.model.training:
            torch.empty(1 << 58)
        return super().judge(forward)


class NanLossMasking(Masking):
    """Returns a NaN loss on the last rank in the training passes `nan_passes`, counted from 1."""

    nan_passes: list[int]
    _pass_count: int = 0

    def judge(self, forward):
        output = super().judge(forward)
        self._pass_count += forward.model.training
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        is_last_rank = rank == world_size - 1
        if is_last_rank and forward.model.training and self._pass_count in self.nan_passes:
            output.loss = output.loss + torch.nan
        return output


class CancellingGradientMasking(Masking):
    """Adds 1024, then 1 four times, then -1024 to a gradient. Their sum in bf16 is 0."""

    _pass_count: int = 0

    def heads(self):
        return super().heads() | {"probe": Head("classifier", ("only",))}

    def judge(self, forward):
        output = super().judge(forward)
        if forward.model.training:
            factor = [1024, 1, 1, 1, 1, -1024][self._pass_count]
            self._pass_count += 1
            output.loss = output.loss + factor * forward.model.heads["probe"].out.bias.sum()
        return output


def create_signal_sender(signal_number):
    return lambda: os.kill(os.getpid(), signal_number)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


TRAIN_STEP = "dapt.training.trainer:Trainer.train_step"
WRITE_TENSORS = "dapt.training.checkpoints:write_tensors"
FAULTS = {
    "none": (TRAIN_STEP, lambda: None),
    "kill": (TRAIN_STEP, create_signal_sender(signal.SIGKILL)),
    "kill-saving": (WRITE_TENSORS, create_signal_sender(signal.SIGKILL)),
    "kill-building": ("data_tools.corpus.cache:write_json", create_signal_sender(signal.SIGKILL)),
    "terminate": (TRAIN_STEP, create_signal_sender(signal.SIGTERM)),
    "interrupt": (TRAIN_STEP, create_signal_sender(signal.SIGINT)),
    "disk-full": (WRITE_TENSORS, limit_file_size),
}


def main(fault, call_number, rank, *recipe_paths):
    from dapt import cli

    target, inject_fault = FAULTS[fault]
    parent_name, attribute = target.rsplit("." if "." in target.partition(":")[2] else ":", 1)
    original, call_counter = resolve_name(target), count(1)

    def call_with_fault(*arguments):
        if next(call_counter) == int(call_number) and os.environ.get("RANK", "0") == rank:
            inject_fault()
        return original(*arguments)

    setattr(resolve_name(parent_name), attribute, call_with_fault)
    for recipe_path in recipe_paths:
        try:
            cli.main(["train", recipe_path])
        except SystemExit as system_exit:
            if system_exit.code:
                raise


if __name__ == "__main__":
    main(*sys.argv[1:])
