"""Functions that start training runs and read their output files."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

import dapt
from dapt.config.recipe import load_recipe
from dapt.training.run_config import build_run_config
from tests.factories import ROOT


def train_model(recipe):
    """Trains `recipe` and returns its model directory."""
    dapt.train(recipe)
    return Path(recipe["output"], "model")


def build_task(recipe):
    return build_run_config(load_recipe(recipe)).tasks["main"]


def write_recipe_file(recipe):
    path = Path(recipe["output"] + ".yaml")
    path.write_text(yaml.safe_dump(recipe, allow_unicode=True, sort_keys=False), "utf-8")
    return path


def run_python(*arguments, **options):
    """Runs Python with `arguments` in a subprocess, by default in the repository root."""
    arguments = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 500} | options
    return subprocess.run(arguments, **options)


def read_log_entries(recipe):
    lines = Path(recipe["output"], "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def read_losses(recipe):
    losses = (entry["loss"] for entry in read_log_entries(recipe) if "loss" in entry)
    return [torch.nan if loss is None else loss for loss in losses]


def read_weights(directory):
    return {
        f"{path.relative_to(directory)}:{name}": tensor
        for path in Path(directory).rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def assert_same_model(first, second, tolerance=0.0):
    first_weights = read_weights(Path(first["output"], "model"))
    second_weights = read_weights(Path(second["output"], "model"))
    assert first_weights
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=tolerance)


def assert_nested_close(actual, expected, tolerance):
    """Compares JSON values: floats within `tolerance`, relative above 1, and the rest exactly."""
    if isinstance(expected, dict | list):
        keys = expected.keys() if isinstance(expected, dict) else range(len(expected))
        assert (type(actual), len(actual)) == (type(expected), len(expected)), (actual, expected)
        for key in keys:
            assert_nested_close(actual[key], expected[key], tolerance)
    elif isinstance(expected, float):
        assert abs(actual - expected) <= tolerance * max(abs(expected), 1), (actual, expected)
    else:
        assert actual == expected, (actual, expected)
