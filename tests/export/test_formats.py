"""`dapt export`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.runs import read_weights, train_model


@pytest.fixture
def uer_directory(run_command, models, tmp_path):
    assert run_command("export", models["bert"], tmp_path / "uer", "--format", "uer")[0] == 0
    return tmp_path / "uer"


def assert_same_weights(directory, expected_directory):
    actual, expected = read_weights(directory), read_weights(expected_directory)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_uer_export_maps_weight_names_and_adds_padding_row(uer_directory, models):
    uer_weights = torch.load(uer_directory / "model.bin")
    bert_weights = load_file(models["bert"] / "model.safetensors")
    assert len(uer_weights) == len(bert_weights) + 1
    name_mapping = {
        "embedding.layer_norm.gamma": "bert.embeddings.LayerNorm.weight",
        "encoder.transformer.1.self_attn.linear_layers.1.bias": (
            "bert.encoder.layer.1.attention.self.key.bias"
        ),
        "encoder.transformer.0.layer_norm_2.beta": "bert.encoder.layer.0.output.LayerNorm.bias",
        "target.mlm.linear_2.weight": "bert.embeddings.word_embeddings.weight",
        "target.mlm.linear_2.bias": "cls.predictions.bias",
        "target.sp.linear_1.weight": "bert.pooler.dense.weight",
    }
    for uer_name, bert_name in name_mapping.items():
        assert torch.equal(uer_weights[uer_name], bert_weights[bert_name])
    segment_embeddings = uer_weights["embedding.seg.embedding.weight"]
    token_type_embeddings = bert_weights["bert.embeddings.token_type_embeddings.weight"]
    assert torch.equal(segment_embeddings[1:], token_type_embeddings)
    expected_vocabulary = (models["bert"] / "vocab.txt").read_bytes()
    assert (uer_directory / "vocab.txt").read_bytes() == expected_vocabulary


@pytest.mark.parametrize("is_legacy", [False, True])
def test_uer_directory_loads_as_model(
    is_legacy, uer_directory, models, recipe_factory, run_command, tmp_path
):
    if is_legacy:
        tensors = torch.load(uer_directory / "model.bin")
        renames = {"word.emb": "word_emb", "mlm.layer_": "layer_", "mlm.": "mlm_", "sp.": "nsp_"}
        for new_part, old_part in renames.items():
            tensors = {name.replace(new_part, old_part): tensor for name, tensor in tensors.items()}
        legacy_file = (uer_directory / "model.bin").rename(uer_directory / "chat_model.bin-5000")
        torch.save(tensors, legacy_file)
    assert run_command("export", uer_directory, tmp_path / "back")[0] == 0
    assert_same_weights(tmp_path / "back", models["bert"])
    trained_from_uer = train_model(recipe_factory(model=str(uer_directory)))
    assert_same_weights(trained_from_uer, train_model(recipe_factory(model=str(models["bert"]))))


def test_uer_conversion_rejects_unsupported_architectures(
    uer_directory, run_command, models, tmp_path
):
    assert (
        "cannot hold"
        in run_command("export", models["nezha"], tmp_path / "a", "--format", "uer")[2]
    )
    config_file = uer_directory / "config.json"
    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(config | {"layernorm_positioning": "pre"}))
    assert (
        "'layernorm_positioning' is pre" in run_command("export", uer_directory, tmp_path / "a")[2]
    )
    assert not (tmp_path / "a").exists()


def test_checkpoint_exports_without_training_state(run_command, recipe_factory, tmp_path):
    model_directory = train_model(recipe_factory())
    assert run_command("export", model_directory.parent / "checkpoints/step-6", tmp_path)[0] == 0
    assert_same_weights(tmp_path, model_directory)
    assert transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert "already exists" in run_command("export", model_directory, tmp_path)[2]
