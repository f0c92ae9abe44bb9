"""Published checkpoints: legacy formats, separate decoders and incomplete downloads."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dapt
from dapt.artifacts.encoder_config import Head
from dapt.models.loading import load_model, read_tensors
from data_tools.common.errors import UserError
from tests.models.transformers_reference import convert_to_legacy_names
from tests.runs import assert_same_model, train_model
from tests.training.common import train_until_exception

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 411\n"
WORD_EMBEDDINGS = "bert.embeddings.word_embeddings.weight"
DECODER, DECODER_BIAS = "cls.predictions.decoder.weight", "cls.predictions.decoder.bias"


@pytest.fixture
def directory(models, tmp_path):
    return shutil.copytree(models["bert"], tmp_path / "我的 model")


def save_in_legacy_format(value, path, **options):
    torch.save(value, path, _use_new_zipfile_serialization=False, **options)


def remove_weights(directory):
    """Return copies of the tensors of model.safetensors, and delete the file."""
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def load_with_mlm_head(directory):
    model = load_model(directory).eval()
    assert model.add_heads({"vocabulary": Head("vocabulary")}) == []
    return model.eval()


def assert_logits_match_transformers(directory):
    ids = torch.randint(7, 100, (1, 20), generator=torch.manual_seed(0))
    model = load_with_mlm_head(directory)
    hidden_states = model.encoder(ids, ids * 0, torch.arange(20)[None], torch.ones_like(ids))
    expected = transformers.AutoModelForMaskedLM.from_pretrained(directory)(ids).logits[0]
    torch.testing.assert_close(model.compute_vocabulary_logits(hidden_states), expected)


@pytest.mark.parametrize("protocol", [2, 4])
def test_legacy_format_restores_every_dtype_and_view(protocol, tmp_path):
    matrix = torch.randn(6, 5, generator=torch.manual_seed(0))
    dtypes = ["double", "half", "bfloat16", "long", "int", "short", "int8", "uint8", "bool"]
    expected = OrderedDict({name: (9 * matrix.abs()).to(getattr(torch, name)) for name in dtypes})
    expected |= {"matrix": matrix, "transposed": matrix.T, "slice": matrix[2:, 1::2]}
    expected |= {"scalar": torch.tensor(3), "empty": torch.empty(0, 4)}
    expected |= {"parameter": torch.nn.Parameter(matrix + 1), "权重": matrix[0].expand(3, 5)}
    expected._metadata = {"": {"version": 1}}  # As `state_dict` sets it.
    save_in_legacy_format(expected, tmp_path / "model.bin", pickle_protocol=protocol)
    torch.testing.assert_close(read_tensors(tmp_path / "model.bin"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", "nezha"])
def test_legacy_format_trains_to_same_model(family, models, recipe_factory, tmp_path):
    directory = shutil.copytree(models[family], tmp_path / "legacy")
    tensors = convert_to_legacy_names(remove_weights(directory))
    tensors[DECODER] = tensors[WORD_EMBEDDINGS.replace("bert", family)]  # They share one storage.
    save_in_legacy_format(tensors, directory / "pytorch_model.bin")
    compared_recipes = [recipe_factory(model=str(path)) for path in (directory, models[family])]
    for recipe in compared_recipes:
        dapt.train(recipe)
    assert_same_model(*compared_recipes)


class FunctionCall:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("location", ["header", "saved object", "storage keys"])
@pytest.mark.parametrize("function", [os.mkdir, torch.load, torch.storage._load_from_bytes, eval])
def test_legacy_format_rejects_disallowed_globals(function, location, tmp_path):
    call, path = FunctionCall(function, str(tmp_path / "created")), tmp_path / "model.bin"
    save_in_legacy_format({"weight": call} if location == "saved object" else {}, path)
    if location == "header":
        path.write_bytes(pickle.dumps(call, 2) + path.read_bytes())
    if location == "storage keys":
        prefix = path.read_bytes().removesuffix(pickle.dumps([], 2))
        path.write_bytes(prefix + pickle.dumps(call, 2))
    with pytest.raises(UserError, match="could run code"):
        read_tensors(path)
    assert not (tmp_path / "created").exists()


def test_legacy_format_rejects_every_truncation(tmp_path):
    save_in_legacy_format({"weight": torch.ones(9)}, path := tmp_path / "model.bin")
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(UserError, match=r"corrupt or incomplete|could run code"):
            read_tensors(path)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("decoder", ["equal", "different"])
@pytest.mark.parametrize("decoder_bias", ["equal", "different", "only"])
def test_stored_decoder_logits_match_transformers(is_tied, decoder, decoder_bias, directory):
    tensors = remove_weights(directory)
    torch.manual_seed(0)
    for name, original, case in [
        (DECODER, tensors[WORD_EMBEDDINGS], decoder),
        (DECODER_BIAS, tensors["cls.predictions.bias"], decoder_bias),
    ]:
        tensors[name] = original + (case != "equal") * torch.randn_like(original)
    if decoder_bias == "only":
        del tensors["cls.predictions.bias"]
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "config.json").read_text()) | {"tie_word_embeddings": is_tied}
    (directory / "config.json").write_text(json.dumps(config))
    assert_logits_match_transformers(directory)


def test_separate_decoder_is_preserved_by_training_and_resuming(directory, recipe_factory):
    tensors = remove_weights(directory)
    tensors[DECODER] = tensors[WORD_EMBEDDINGS].flip(0)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    options = {"model": str(directory), "train": {"save_every": 3}}
    uninterrupted, resumed = recipe_factory(**options), recipe_factory(**options)
    trained_directory = train_model(uninterrupted)
    assert_logits_match_transformers(trained_directory)
    trained_tensors = load_file(trained_directory / "model.safetensors")
    assert 0 < (trained_tensors[DECODER] - tensors[DECODER]).abs().max() < 0.02

    train_until_exception(resumed, failing_step=5)
    dapt.train(resumed)
    assert_same_model(resumed, uninterrupted)


# TensorFlow and h5py have no build for Python 3.15, so this module mocks both readers.
READER_MOCK = """
from types import SimpleNamespace
from safetensors.numpy import load_file

class File(dict):
    get_tensor = dict.get

    def __init__(self, path):
        super().__init__(load_file(path))

    def visit(self, function):
        list(map(function, self))

    def get_variable_to_shape_map(self):
        return {name: list(array.shape) for name, array in self.items()}

train = SimpleNamespace(load_checkpoint=lambda prefix: File(prefix + ".data-00000-of-00001"))
"""


def convert_to_tensorflow_variables(tensors):
    variables = {"global_step": torch.tensor(9), "loss_scale": torch.tensor(1.0)}
    for name, tensor in tensors.items():
        for pattern, replacement in [
            (r"layer\.(\d+)", r"layer_\1"),
            (r"_embeddings\.weight", "_embeddings"),
            (r"LayerNorm\.weight", "LayerNorm.gamma"),
            (r"LayerNorm\.bias", "LayerNorm.beta"),
            (r"seq_relationship\.weight", "seq_relationship.output_weights"),
            (r"(seq_relationship|predictions)\.bias", r"\1.output_bias"),
            (r"\.weight$", ".kernel"),
            (r"\.", "/"),
        ]:
            name = re.sub(pattern, replacement, name)
        variables[name] = tensor.T.contiguous() if name.endswith("kernel") else tensor
        variables[f"{name}/lamb_m"] = torch.zeros(variables[name].shape)
    return variables


def run_suggested_command(directory):
    with pytest.raises(UserError, match="is a TensorFlow checkpoint") as error:
        load_model(directory)
    for module in ("tensorflow", "h5py"):
        directory.with_name(f"{module}.py").write_text(READER_MOCK)
    command = str(error.value).splitlines()[-1].replace("python", sys.executable, 1)
    subprocess.run(command, shell=True, cwd=directory.parent, check=True)


def assert_same_checkpoint(directory, expected_directory):
    actual, expected = load_model(directory), load_model(expected_directory)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    for name, head in expected.unused_heads.items():
        torch.testing.assert_close(actual.unused_heads[name].tensors, head.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["我的 model", "it's $HOME"])
def test_tensorflow_checkpoint_loads_after_suggested_command(name, models, tmp_path):
    directory = shutil.copytree(models["bert"], tmp_path / name)
    variables = convert_to_tensorflow_variables(remove_weights(directory))
    save_file(variables, directory / "model.ckpt-1000.data-00000-of-00001")
    for step in (900, 1000):
        (directory / f"model.ckpt-{step}.index").touch()
    run_suggested_command(directory)
    assert_same_checkpoint(directory, models["bert"])


def test_keras_checkpoint_loads_after_suggested_command(directory, models):
    variables = {}
    for name, variable in convert_to_tensorflow_variables(remove_weights(directory)).items():
        for pattern, replacement in [
            (r"layer_", "layer_._"),
            (r"word_embeddings$", "word_embeddings/weight"),
            (r"_embeddings$", "_embeddings/embeddings"),
            (r"^cls/predictions", "mlm___cls/predictions"),
            (r"^cls/", "nsp___cls/"),
            (r"output_bias$", "bias"),
            (r"^(\w+)/", r"\1/tf_bert_for_pre_training/\1/"),
        ]:
            name = re.sub(pattern, replacement, name)
        variables[f"{name}:0"] = variable
    save_file(variables, directory / "tf_model.h5")
    run_suggested_command(directory)
    assert_same_checkpoint(directory, models["bert"])


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "vocab.txt", "tokenizer.json", "config.json"]
)
def test_lfs_pointer_error_names_file(name, directory, recipe_factory):
    if name == "pytorch_model.bin":
        remove_weights(directory)
    (directory / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name} is a git-lfs pointer.*git lfs pull"):
        dapt.train(recipe_factory(model=str(directory)))


def test_load_model_prefers_weight_file_to_lfs_pointer(directory, models):
    torch.save(remove_weights(directory), directory / "pytorch_model.bin")
    (directory / "model.safetensors").write_text(LFS_POINTER)
    assert_same_checkpoint(directory, models["bert"])


def test_missing_vocabulary_error_suggests_fix(directory, recipe_factory, tmp_path):
    misnamed_path = (directory / "vocab.txt").rename(directory / "google_zh_Vocab.txt")
    with pytest.raises(UserError, match=r"If google_zh_Vocab\.txt is .* rename it to vocab\.txt"):
        dapt.train(recipe_factory(model=str(directory)))
    misnamed_path.rename(tmp_path / "vocab.txt")
    with pytest.raises(UserError, match=r"has no vocab\.txt or tokenizer\.json\. Copy vocab\.txt"):
        dapt.train(recipe_factory(model=str(directory)))
    shutil.copy(tmp_path / "vocab.txt", directory)
    assert train_model(recipe_factory(model=str(directory))).exists()
