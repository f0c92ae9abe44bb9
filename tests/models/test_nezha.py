"""NEZHA compared with transformers 4.57.6, the last release that implements it."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from dapt.artifacts.encoder_config import Head
from dapt.models.attention import build_relative_table, compute_eager_attention
from dapt.models.loading import load_model
from tests.factories import ROOT
from tests.models.transformers_reference import concatenate_encoder_tensors
from tests.runs import run_python, train_model

ORACLE_DIRECTORY = ROOT / ".venv" / "transformers4"
LENGTHS = [9, 65, 66, 150]


def build_row(length):
    """Return the token ids and token type ids of a row, as a (2, `length`) tensor."""
    ids = torch.randint(7, 200, (length,), generator=torch.Generator().manual_seed(length))
    return torch.stack([ids, (torch.arange(length) > length // 2).long()])


def compute_logits(model, length):
    """Pack the row after a row of 5 tokens, so that it starts at a nonzero offset in its bin."""
    model.add_heads({} if model.heads else {"vocabulary": Head("vocabulary")})
    ids, type_ids = torch.cat([build_row(5), build_row(length)], 1)[:, None]
    row_ids = (torch.arange(5 + length) >= 5).long()[None]
    hidden_states = model.eval().encoder(ids, type_ids, ids * 0, row_ids)
    return model.compute_vocabulary_logits(hidden_states[5:])


@pytest.fixture(scope="module")
def model_directory(recipe_factory, models):
    return train_model(recipe_factory(model=str(models["nezha"]), train={"learning_rate": 0.03}))


@pytest.fixture(scope="module")
def oracle_outputs(model_directory, tmp_path_factory):
    if not ORACLE_DIRECTORY.exists():
        pytest.skip("requires transformers 4.57.6, which `make test` installs")
    directory = tmp_path_factory.mktemp("oracle")
    input_path, output_path = directory / "input", directory / "output"
    save_file({str(length): build_row(length) for length in LENGTHS}, input_path)
    environment = os.environ | {"PYTHONPATH": str(ORACLE_DIRECTORY)}
    arguments = model_directory, input_path, output_path
    process = run_python("tests/models/nezha_oracle.py", *arguments, env=environment)
    assert process.returncode == 0, process.stderr
    return load_file(output_path)


def test_outputs_and_gradients_match_transformers_4(model_directory, oracle_outputs):
    for length in LENGTHS:
        model = load_model(model_directory)
        logits = compute_logits(model, length)
        cross_entropy(logits, build_row(length)[0]).backward()
        torch.testing.assert_close(logits, oracle_outputs[f"{length}/logits"], atol=2e-5, rtol=1e-4)
        for name, parameter in model.encoder.named_parameters():
            expected = concatenate_encoder_tensors(oracle_outputs, name, prefix=f"{length}/nezha.")
            torch.testing.assert_close(parameter.grad, expected, atol=1e-6, rtol=1e-3)


def test_export_loads_in_transformers_5(model_directory):
    reference, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        model_directory, trust_remote_code=True, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    ids, type_ids = torch.nn.functional.pad(build_row(150), (0, 4))[:, None]
    logits = reference.eval()(ids, attention_mask=ids > 0, token_type_ids=type_ids).logits
    torch.testing.assert_close(logits[0, :150], compute_logits(load_model(model_directory), 150))


def test_relative_position_buckets_accumulate_in_fp32():
    """Check the operand dtypes, because a CPU accumulates in fp32 for any dtype, unlike CUDA."""
    dtypes = []

    class ScatterDtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            if "scatter_add" in str(operator):
                dtypes.append(arguments[0].dtype)
            return operator(*arguments, **(keywords or {}))

    qkv = torch.randn(3, 1, 2, 200, 8, generator=torch.manual_seed(0)).bfloat16().requires_grad_()
    relative_position_table = build_relative_table(64, 8, qkv.device)
    arguments = None, lambda weights: weights, relative_position_table
    with ScatterDtypeRecorder(), torch.autocast("cpu", torch.bfloat16):
        context = compute_eager_attention(*qkv, *arguments)
        context.sum().backward()
    assert dtypes == [torch.float32] * 2
    expected = compute_eager_attention(*qkv.double(), *arguments)
    torch.testing.assert_close(context.double(), expected, atol=0.03, rtol=0)


def test_max_length_may_exceed_max_position_embeddings(recipe_factory, models):
    recipe = recipe_factory(task={"rows": "document"}, model=str(models["nezha"]), max_length=256)
    assert train_model(recipe).exists()


@pytest.mark.parametrize("layout", ["huawei", "lonePatient"])
def test_load_model_recognizes_third_party_layouts(layout, models, tmp_path):
    tensors = {
        name.replace("nezha.", "bert."): tensor
        for name, tensor in load_file(models["nezha"] / "model.safetensors").items()
    }
    config = json.loads((models["nezha"] / "config.json").read_text())
    config |= {"use_relative_position": True, "model_type": "bert"}
    if layout == "huawei":
        del config["model_type"]
    else:
        buffer_name = "bert.encoder.layer.0.attention.self.relative_positions_encoding"
        tensors[f"{buffer_name}.positions_encoding"] = torch.zeros(4, 4, 8)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    name = "bert_config.json" if layout == "huawei" else "config.json"
    (tmp_path / name).write_text(json.dumps(config))
    shutil.copy(models["nezha"] / "vocab.txt", tmp_path)
    expected = compute_logits(load_model(models["nezha"]), 70)
    assert torch.equal(compute_logits(load_model(tmp_path), 70), expected)
