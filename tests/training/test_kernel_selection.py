"""Kernel selection and the start-up self-check, with Triton in interpreter mode."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import dapt
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.kernels import support
from dapt.training import kernel_selection
from dapt.training.model_builder import build_train_module
from data_tools.common.errors import UserError
from tests.models.cuda_graph_mock import install_mock
from tests.runs import assert_same_model, read_log_entries, read_losses
from tests.training.common import build_config

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU disables the interpreter")
CRF_TAGGER = {"name": "ner", "tagger": "bilstm_crf"}


@pytest.fixture
def build_recipe(recipe_factory, triton_models):
    def build_recipe(objectives="wwm", source="chat.txt", family="bert", **train):
        train = {"steps": 3, "batch_tokens": 96, "log_every": 1} | train
        model = str(triton_models[family])
        return recipe_factory(objectives, source, model=model, dropout=0, train=train)

    return build_recipe


@pytest.fixture(autouse=True)
def short_self_check(monkeypatch):
    monkeypatch.setattr("dapt.training.self_check.CHECK_TOKENS", 64)


@pytest.fixture
def supported_device(monkeypatch):
    monkeypatch.setattr(support, "_find_device_obstacle", lambda device, dtype: None)


@pytest.mark.parametrize(
    ("objectives", "source", "family", "options"),
    [
        ("wwm", "chat.txt", "bert", {}),
        ("wwm", "chat.txt", "nezha", {}),
        (["rtd", "sop"], "chat.txt", "electra", {"steps": 2}),
        (CRF_TAGGER, "names.bio", "bert", {"steps": 2, "fgm": 0.3, "micro_batch_tokens": 48}),
    ],
)
def test_triton_path_matches_reference(objectives, source, family, options, build_recipe, capfd):
    expected, actual = (
        build_recipe(objectives, source, family, kernels=kernels, **options)
        for kernels in ("reference", "triton")
    )
    dapt.train(expected)
    assert "Kernels: reference, because train.kernels is reference" in capfd.readouterr().err
    dapt.train(actual)
    assert "Kernels: Triton" in capfd.readouterr().err
    assert read_losses(actual) == pytest.approx(read_losses(expected), abs=1e-4)
    validations = (read_log_entries(recipe)[-1]["validation"] for recipe in (actual, expected))
    torch.testing.assert_close(*validations, rtol=0, atol=1e-4)
    assert_same_model(actual, expected, 1e-4)


def test_mock_cuda_graphs_match_reference(build_recipe, monkeypatch):
    from dapt.models.encoder import Encoder

    encoders, use_triton_kernels = [], Encoder.use_triton_kernels

    def use_triton_kernels_and_graphs(encoder):
        use_triton_kernels(encoder)
        encoder.enable_cuda_graphs(torch.float32, 2)
        encoders.append(encoder)

    install_mock(monkeypatch)
    monkeypatch.setattr(Encoder, "use_triton_kernels", use_triton_kernels_and_graphs)
    expected = build_recipe("rtd", steps=2, kernels="reference")
    actual = build_recipe("rtd", steps=2, kernels="triton")
    for recipe in (expected, actual):
        dapt.train(recipe)
    assert all(pool.passes for pool in encoders[0].graphs.pools)
    assert_same_model(actual, expected, 1e-4)


def corrupt_output(output):
    return output + 10 * output.detach().roll(1, 1)


def corrupt_gradient(output):
    return output.detach() + 0 * output


def raise_launch_error(output):
    raise RuntimeError("out of resources\nfurther details")


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (corrupt_output, "the Triton path disagrees with it"),
        (corrupt_gradient, "the Triton path disagrees with it (loss error 0.00%"),
        (lambda output: output * torch.nan, "the Triton path disagrees with it (loss error nan"),
        (raise_launch_error, "the start-up check of the Triton path failed (RuntimeError: out of"),
    ],
)
def test_failed_self_check_falls_back_to_reference(
    inject_fault, message, build_recipe, supported_device, monkeypatch, capfd
):
    from dapt.models.kernels.triton_kernels import TritonKernels

    original_attention = TritonKernels.compute_attention

    def compute_faulty_attention(*arguments):
        return inject_fault(original_attention(*arguments))

    monkeypatch.setattr(TritonKernels, "compute_attention", compute_faulty_attention)
    expected, actual = build_recipe(kernels="reference"), build_recipe()
    for recipe in (expected, actual):
        dapt.train(recipe | {"dropout": 0.1})
    assert f"Kernels: reference, because {message}" in capfd.readouterr().err
    assert_same_model(actual, expected)
    with pytest.raises(UserError, match=r"train\.kernels is triton, but"):
        dapt.train(build_recipe(kernels="triton"))


def test_select_kernels_defaults_to_reference_on_cpu(build_recipe, capfd):
    dapt.train(build_recipe())
    assert "Kernels: reference, because the device is not an NVIDIA GPU" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, None),
        ({"precision": "fp16"}, None),
        ({"precision": "fp32"}, "the precision is fp32"),
        ({"capability": (7, 5)}, "the GPU is sm_75"),
        ({"has_triton": False}, "Triton is not installed"),
        ({"uses_deepspeed": True}, "DeepSpeed"),
        ({"gradient_checkpointing": True}, "train.gradient_checkpointing"),
        ({"hidden_size": 52}, "head size is 26"),
        ({"hidden_size": 256}, None),
        ({"hidden_size": 256, "model_type": "nezha"}, "head size is 128"),
    ],
)
def test_find_unsupported_reason_names_cause(overrides, expected, build_recipe, monkeypatch):
    defaults = {"precision": "bf16", "capability": (8, 0), "has_triton": True}
    defaults |= {"uses_deepspeed": False, "gradient_checkpointing": False}
    context = SimpleNamespace(device=torch.device("cuda"), **defaults | overrides)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: context.capability)
    monkeypatch.setattr(support, "find_spec", lambda name: context.has_triton)
    recipe = build_recipe(gradient_checkpointing=context.gradient_checkpointing)
    config = build_config(recipe)
    module = build_train_module(config, None)
    module.model.encoder.config = config.encoder_config.model_copy(update=overrides)
    reason = kernel_selection.find_unsupported_reason(config, module, context)
    assert reason is None if expected is None else expected in reason


@pytest.mark.parametrize(
    ("compile_option", "steps", "world_size", "expected"),
    [
        ("auto", 1000, 1, False),
        ("auto", 1_000_000, 1, True),
        ("auto", 1_000_000, 512, False),
        (False, 1_000_000, 1, False),
        (True, 1, 1, True),
        ("static", 1, 1, True),
    ],
)
def test_should_compile_depends_on_option_and_run_length(
    compile_option, steps, world_size, expected, build_recipe
):
    recipe = build_recipe(compile=compile_option, steps=steps, batch_tokens=16_384)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    encoder_config = EncoderConfig(vocab_size=50, num_hidden_layers=12, **sizes)
    config = replace(build_config(recipe), encoder_config=encoder_config)
    assert kernel_selection.should_compile(config, world_size) == expected
