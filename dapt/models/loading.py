"""Strict loading of pretrained weights."""

import pickle
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from dapt.artifacts import tensorflow_format, uer, weight_mapping
from dapt.artifacts.checkpoint_files import find_weight_file, reject_lfs_pointer
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.artifacts.model_directory import HEADS_FILE, read_manifest
from dapt.models.encoder import Encoder
from dapt.models.legacy_format import ForbiddenGlobalError, load_legacy_file
from dapt.models.model import Model, StoredHead, get_shapes
from data_tools.common.errors import UserError

ZIP_SIGNATURE = b"PK\x03\x04"


def load_model(directory: Path, config: EncoderConfig | None = None) -> Model:
    """Load a model in fp32. Every encoder weight is required, and heads are in `unused_heads`."""
    config = config or EncoderConfig.from_directory(directory)
    path = find_weight_file(directory)
    tensors = read_tensors(path)
    if any("/word_embeddings" in name for name in tensors):
        tensors = tensorflow_format.convert_variables(tensors)
    tensors = {weight_mapping.normalize_name(name): tensor for name, tensor in tensors.items()}
    if any(name.startswith("encoder.transformer.") for name in tensors):
        tensors = {uer.convert_from_uer_name(name): tensor for name, tensor in tensors.items()}
        tensors |= {name: tensors[name][1:] for name in tensors.keys() & {uer.SEGMENTS}}
    config = _resolve_decoder(tensors, config)
    model = Model(config, _collect_encoder_weights(tensors, config, path))
    model.unused_heads = _collect_standard_heads(tensors, config) | _read_task_heads(directory)
    return model


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a state_dict in either torch format, executing no code."""
    with reject_lfs_pointer(path).open("rb") as file:
        is_zip = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, "cpu", weights_only=True) if is_zip else load_legacy_file(path)
    except Exception as error:  # A corrupt pickle can raise any type.
        if isinstance(error, pickle.UnpicklingError if is_zip else ForbiddenGlobalError):
            raise UserError(
                f"{path} holds more than tensors, and loading it could run code. "
                "Use a copy saved as safetensors."
            ) from None
        raise UserError(f"{path} is corrupt or incomplete ({error}). Copy it again.") from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise UserError(f"{path} is not a state dict. Save the model's state_dict() there.")
    return tensors


def _resolve_decoder(tensors: dict[str, Tensor], config: EncoderConfig) -> EncoderConfig:
    """Resolve the MLM decoder's aliases in `tensors` as transformers does.

    Return `config`, untied if the stored decoder differs from the word embeddings.
    """
    if "cls.predictions.decoder.bias" in tensors:
        tensors["cls.predictions.bias"] = tensors["cls.predictions.decoder.bias"]
    decoder = tensors.get(weight_mapping.get_head_prefixes(config)["vocabulary"]["decoder.weight"])
    if decoder is None or not config.tie_word_embeddings:
        return config
    embeddings = tensors.setdefault(uer.WORDS, decoder)
    if torch.equal(decoder.float(), embeddings.float()):
        return config
    return config.model_copy(update={"tie_word_embeddings": False})


def _collect_encoder_weights(
    tensors: dict[str, Tensor], config: EncoderConfig, path: Path
) -> dict[str, Tensor]:
    with torch.device("meta"):
        expected = get_shapes(Encoder(config).state_dict())
    sources = {dapt_name: weight_mapping.get_encoder_names(dapt_name) for dapt_name in expected}
    if missing := [name for parts in sources.values() for name in parts if name not in tensors]:
        raise UserError(
            f"{path} lacks {len(missing)} of the encoder's weights, first {missing[0]}. "
            f"Its config says {config.model_type}; check that the two belong together."
        )
    weights = {}
    for dapt_name, parts in sources.items():
        weights[dapt_name] = torch.cat([tensors[name] for name in parts]).float()
        if weights[dapt_name].shape != expected[dapt_name]:
            raise UserError(
                f"{path}: {parts[0]} has the shape {tuple(tensors[parts[0]].shape)}, "
                "which does not match the config. Check that the two belong together."
            )
    return weights


def _collect_standard_heads(
    tensors: dict[str, Tensor], config: EncoderConfig
) -> dict[str, StoredHead]:
    heads = {}
    for head, prefixes in weight_mapping.get_head_prefixes(config).items():
        inverse_prefixes = {value: key for key, value in prefixes.items()}
        head_tensors = {
            dapt_name: tensor.to(torch.float32, copy=True)
            for name, tensor in tensors.items()
            if (dapt_name := weight_mapping.replace_prefix(name, inverse_prefixes))
            and not (dapt_name == "decoder.weight" and config.tie_word_embeddings)
        }
        if head_tensors:
            spec = weight_mapping.STANDARD_HEADS[head]
            heads[head] = StoredHead(spec.kind_name, spec.labels, head_tensors)
    return heads


def _read_task_heads(directory: Path) -> dict[str, StoredHead]:
    entries = read_manifest(directory).get("heads", {})
    heads = {name: StoredHead(e["kind"], tuple(e["labels"]), {}) for name, e in entries.items()}
    for name, tensor in read_tensors(directory / HEADS_FILE).items() if heads else ():
        head, part = name.split(".", 1)
        heads[head].tensors[part] = tensor.clone()
    return heads
