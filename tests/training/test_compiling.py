"""Compiled layers on the reference path, and passes without host-device synchronization."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import dapt
from dapt.models.device import copy_to_device
from dapt.training.model_builder import build_train_module
from dapt.training.trainer import Trainer
from tests.runs import read_losses
from tests.training.common import ROUND_ROBIN_TASKS, build_config


@pytest.fixture
def train_and_read_losses(recipe_factory, models, family):
    def train_and_read_losses(**train):
        train = {"steps": 24, "log_every": 1, "batch_tokens": 600} | train
        recipe = recipe_factory(
            tasks=ROUND_ROBIN_TASKS, model=str(models[family]), dropout=0, train=train
        )
        torch.compiler.reset()
        dapt.train(recipe)
        return read_losses(recipe)

    return train_and_read_losses


@pytest.mark.parametrize("family", ["bert", "nezha"])
@pytest.mark.parametrize("compile_option", [True, "static"])
def test_round_robin_schedule_compiles_once_without_graph_breaks(
    compile_option, train_and_read_losses, monkeypatch
):
    graphs, graph_counts, original_train_step = [], [], Trainer.train_step

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    def train_step_and_count_graphs(*arguments):
        output = original_train_step(*arguments)
        graph_counts.append(len(graphs))
        return output

    eager_losses = train_and_read_losses()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    monkeypatch.setattr(Trainer, "train_step", train_step_and_count_graphs)
    assert train_and_read_losses(compile=compile_option) == pytest.approx(eager_losses, rel=1e-5)
    assert graph_counts[0] == graph_counts[-1] == len(graphs) > 0
    placeholders = [graph.graph.find_nodes(op="placeholder") for graph in graphs]
    is_symbolic = [any(node.type is torch.SymInt for node in nodes) for nodes in placeholders]
    assert is_symbolic == [compile_option != "static", True]


@pytest.mark.parametrize(
    ("objectives", "source"),
    [
        (["wwm", "rtd", "sop", "word_order", "segmentation"], "chat.txt"),
        ("match", "dialogues.jsonl"),
        ("punctuation", "marks.txt"),
        ({"name": "ner", "tagger": "bilstm_crf"}, "names.bio"),
    ],
)
def test_forward_and_backward_never_read_from_device(
    objectives, source, recipe_factory, monkeypatch
):
    """The meta device holds no values, so any read from it raises."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _device: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    config = build_config(recipe_factory(objectives, source))
    module = build_train_module(config, None).to("meta")
    (packed,) = config.tasks["main"].sample_batch(1, range(100)).pack_micro_batches(1)
    module("main", copy_to_device(packed, module.device))[0].backward()
    assert module.model.encoder.layers[0].qkv.weight.grad.is_meta
