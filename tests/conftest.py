import os

# Set before the imports that read them. Tiny models need neither threads nor network access.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

from dapt.artifacts.model_directory import build_vocabulary, load_tokenizer
from tests import factories

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_corpus_cache(tmp_path_factory):
    os.environ["DAPT_CACHE"] = str(tmp_path_factory.mktemp("corpora"))


@pytest.fixture(scope="session", autouse=True)
def skip_curves():
    """Plotting takes longer than a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dapt.training.curves.write_curves", lambda config: None)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny checkpoints, by family."""
    return factories.write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def triton_models(tmp_path_factory):
    """Tiny checkpoints with a head size that the Triton kernels support."""
    return factories.write_models(tmp_path_factory.mktemp("triton_models"), head_size=16)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return factories.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tokenizer(models):
    return load_tokenizer(models["bert"])


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return build_vocabulary(tokenizer)


@pytest.fixture(scope="session")
def recipe_factory(models, data, tmp_path_factory):
    """A factory of recipes for the tiny BERT, each with a new output directory."""

    def build_recipe(objectives="wwm", source="chat.txt", task=None, train=None, **overrides):
        return {
            "model": str(models["bert"]),
            "output": str(tmp_path_factory.mktemp("run")),
            "data_folder": str(data),
            "max_length": 48,
            "tasks": {"main": {"data": source, "objectives": objectives} | (task or {})},
            "train": {"steps": 6, "batch_tokens": 256, "learning_rate": 3e-3, "precision": "fp32"}
            | {"evaluate_every": 1000}
            | (train or {}),
        } | overrides

    return build_recipe


@pytest.fixture
def run_command(capfd):
    """Runs `dapt …` in this process. Returns the exit status, stdout and stderr."""
    from dapt.cli import main

    def invoke_main(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capfd.readouterr()

    return invoke_main
