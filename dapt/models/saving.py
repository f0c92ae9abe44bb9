"""Saving a model directory that transformers loads."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from dapt.artifacts import weight_mapping
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.artifacts.model_directory import HEADS_FILE, MANIFEST_FILE, MODEL_FORMAT, NEZHA_CODE
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.artifacts.sentence_transformers import write_pooling_files
from dapt.artifacts.transformers_head import TransformersHead, find_transformers_head
from dapt.models.model import Model, StoredHead
from data_tools.common.files import write_json

NEZHA_CLASSES = {
    "AutoConfig": "NezhaConfig",
    "AutoModel": "NezhaModel",
    "AutoModelForMaskedLM": "NezhaForMaskedLM",
    "AutoModelForSequenceClassification": "NezhaForSequenceClassification",
    "AutoModelForTokenClassification": "NezhaForTokenClassification",
}
STALE_CONFIG_KEYS = {
    "id2label",
    "label2id",
    "num_labels",
    "auto_map",
    "torch_dtype",
    "problem_type",
    "sentence_transformers",
}


def save_model(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    directory: Path,
    weights: Mapping[str, Tensor] | None = None,
    predictors: Mapping[str, PredictorSpec] | None = None,
) -> None:
    """Write the model, its tokenizer and `dapt.json` to `directory`.

    Args:
        weights: A state dict to save instead of the model's, which DeepSpeed keeps in 16 bits.
        predictors: The spec of each task that can predict.
    """
    predictors = predictors or {}
    classifier = find_transformers_head(predictors)
    weights = model.state_dict() if weights is None else weights
    heads = model.unused_heads | {
        name: StoredHead(spec.kind_name, spec.labels, strip_prefix(weights, f"heads.{name}."))
        for name, spec in model.head_specs.items()
    }
    prefixes = weight_mapping.get_head_prefixes(model.config)
    task_heads = {name: head for name, head in heads.items() if name not in prefixes}
    directory.mkdir(parents=True, exist_ok=True)
    encoder_weights = strip_prefix(weights, "encoder.")
    standard = build_standard_tensors(encoder_weights, heads, model.config, classifier)
    if not classifier and any(spec.readout.head for spec in predictors.values()):
        # No stock class computes its head. This shape makes one fail, instead of being random.
        name = _get_classifier_prefix(model.config, tags_tokens=False)
        standard |= {f"{prefix}weight": torch.zeros(1, 1) for prefix in (name, "classifier.")}
    write_tensors(standard, directory / "model.safetensors")
    if task_heads:
        parts = {
            f"{n}.{part}": t for n, head in task_heads.items() for part, t in head.tensors.items()
        }
        write_tensors(parts, directory / HEADS_FILE)
    entries = {n: {"kind": head.kind, "labels": head.labels} for n, head in task_heads.items()}
    specs = {task: spec.model_dump(mode="json") for task, spec in predictors.items()}
    manifest = {"format": MODEL_FORMAT, "heads": entries, "predictors": specs}
    write_json(directory / MANIFEST_FILE, manifest)
    write_json(directory / "config.json", _build_config(model.config, heads, classifier))
    if spec := next((spec for spec in predictors.values() if spec.pipeline == "embedding"), None):
        write_pooling_files(directory, spec, model.config.hidden_size)
    tokenizer.model_max_length = model.config.max_position_embeddings
    tokenizer.save_pretrained(directory)
    write_vocabulary(tokenizer, directory)
    for name in NEZHA_CODE if model.config.has_relative_positions else ():
        shutil.copyfile(Path(__file__).with_name(name), directory / name)


def strip_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without it."""
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write a safetensors file."""
    path.touch()
    mode = path.stat().st_mode  # safetensors would give it 0600, whatever the umask.
    save_file(
        {n: t.detach().cpu().contiguous() for n, t in tensors.items()}, path, {"format": "pt"}
    )
    path.chmod(mode)


def build_standard_tensors(
    encoder: Mapping[str, Tensor],
    heads: dict[str, StoredHead],
    config: EncoderConfig,
    classifier: TransformersHead | None = None,
) -> dict[str, Tensor]:
    """Return the `encoder` state dict and the `heads` that transformers has, under its names."""
    tensors: dict[str, Tensor] = {}
    for dapt_name, tensor in encoder.items():
        standard_names = weight_mapping.get_encoder_names(dapt_name)
        tensors |= zip(standard_names, tensor.chunk(len(standard_names)), strict=True)
    prefixes = weight_mapping.get_head_prefixes(config)
    if classifier:
        readout = classifier.spec.readout
        prefix = _get_classifier_prefix(config, classifier.tags_tokens)
        linear = heads[str(readout.head)].tensors
        tensors[f"{prefix}weight"] = linear["out.weight"] * readout.scale
        tensors[f"{prefix}bias"] = linear["out.bias"] * readout.scale + readout.shift
    for head in prefixes.keys() & heads.keys():
        for part, tensor in heads[head].tensors.items():
            tensors[str(weight_mapping.replace_prefix(part, prefixes[head]))] = tensor
    if "cls.predictions.decoder.weight" in tensors:  # An untied decoder has its own bias there.
        tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"].clone()
    return {weight_mapping.add_family_prefix(name, config): t for name, t in tensors.items()}


def _get_classifier_prefix(config: EncoderConfig, tags_tokens: bool) -> str:
    has_projection = config.model_type == "electra" and not tags_tokens
    return "classifier.out_proj." if has_projection else "classifier."


def _build_config(
    config: EncoderConfig, heads: dict[str, StoredHead], classifier: TransformersHead | None
) -> dict[str, Any]:
    values = config.model_dump(exclude=STALE_CONFIG_KEYS, exclude_unset=True)
    suffix = "ForMaskedLM" if "vocabulary" in heads else "Model"
    if config.model_type == "electra" and suffix == "Model" and "discriminator" in heads:
        suffix = "ForPreTraining"
    if classifier:
        suffix = classifier.class_suffix
        values |= classifier.build_config()
    if config.has_relative_positions:
        values["auto_map"] = {auto: f"modeling_nezha.{c}" for auto, c in NEZHA_CLASSES.items()}
    return values | {"architectures": [config.model_type.title() + suffix], "dtype": "float32"}


def write_vocabulary(
    tokenizer: PreTrainedTokenizerBase, directory: Path, min_size: int = 0
) -> None:
    """Write `vocab.txt`, which other tools need, with at least `min_size` lines."""
    by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    # A duplicate token in the original vocab.txt left a gap, and later ids must not shift.
    token_ids = range(max(max(by_id) + 1, min_size))
    lines = (by_id.get(token_id, f"[gap{token_id}]") + "\n" for token_id in token_ids)
    (directory / "vocab.txt").write_text("".join(lines), "utf-8", newline="\n")
