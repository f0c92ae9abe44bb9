"""Prefetching, over a mock of the CUDA calls."""

import threading
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dapt.training.dataloader import DataLoader
from tests.training.common import build_config


@pytest.fixture
def dataloader(recipe_factory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.numpy)
    config = build_config(recipe_factory(train={"micro_batch_tokens": 100}))
    context = SimpleNamespace(device=torch.device("cuda"), rank=0, world_size=1)
    return DataLoader(config, context, uses_triton=True)


def list_arrays(batch):
    return [asdict(micro_batch.packed) for micro_batch in batch.micro_batches]


def test_prefetch_steps_matches_load_step(dataloader):
    batches = list(dataloader.prefetch_steps(3))
    assert [batch.step for batch in batches] == [3, 4, 5, 6]
    for batch in batches:
        np.testing.assert_equal(list_arrays(batch), list_arrays(dataloader.load_step(batch.step)))
    assert list(dataloader.prefetch_steps(7)) == []


def test_prefetch_steps_loads_one_step_ahead_and_joins_its_thread(dataloader):
    threads_by_step = {}
    dataloader.load_step = lambda step: threads_by_step.setdefault(step, threading.current_thread())
    batches = dataloader.prefetch_steps(1)
    next(batches)
    batches.close()
    assert list(threads_by_step) == [1, 2]
    assert not threads_by_step[2].is_alive()
