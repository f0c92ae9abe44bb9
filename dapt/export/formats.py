"""`dapt export`: a model or a checkpoint in another tool's format."""

import shutil
from pathlib import Path

import torch

from dapt.artifacts import uer, weight_mapping
from dapt.artifacts.model_directory import (
    MANIFEST_FILE,
    find_model,
    ignore_training_state,
    load_tokenizer,
)
from dapt.models.loading import load_model
from dapt.models.saving import build_standard_tensors, save_model, write_vocabulary
from data_tools.common.errors import UserError
from data_tools.common.files import create_directory_atomically, write_json


def export_transformers(model: str, output: Path) -> None:
    """Write `model` without any training state to the new directory `output`."""
    directory = find_model(model)
    with create_directory_atomically(output) as target:
        if (directory / MANIFEST_FILE).exists():
            shutil.copytree(directory, target, ignore=ignore_training_state, dirs_exist_ok=True)
        else:
            save_model(load_model(directory), load_tokenizer(directory), target)


def export_uer(model: str, output: Path) -> None:
    """Write a BERT-shaped `model` for UER-py to the new directory `output`."""
    directory = find_model(model)
    loaded, tokenizer = load_model(directory), load_tokenizer(directory)
    config = loaded.config
    if (
        config.has_relative_positions
        or config.embedding_size != config.hidden_size
        or config.use_task_id
    ):
        raise UserError(
            f"UER-py's BERT cannot hold this {config.model_type} model: it has no relative "
            "positions, embedding projection or task ids. Use --format transformers."
        )
    standard = build_standard_tensors(loaded.encoder.state_dict(), loaded.unused_heads, config)
    tensors = {weight_mapping.normalize_name(name): t.clone() for name, t in standard.items()}
    segments = tensors[uer.SEGMENTS]
    tensors[uer.SEGMENTS] = torch.stack([segments[0] * 0, segments[0], segments[:2][-1]])
    if "cls.predictions.bias" in tensors:
        tensors.setdefault(uer.DECODER, tensors[uer.WORDS])
    renamed = {
        uer_name: t for name, t in tensors.items() if (uer_name := uer.convert_to_uer_name(name))
    }
    with create_directory_atomically(output) as target:
        torch.save(renamed, target / "model.bin")
        write_json(target / "config.json", uer.build_config(config.model_dump(), renamed))
        write_vocabulary(tokenizer, target, config.vocab_size)
