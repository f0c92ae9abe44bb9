"""The mapping between UER-py's config keys and tensor names, and those of transformers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dapt.artifacts.checkpoint_files import find_vocabulary_file
from data_tools.common.errors import UserError
from data_tools.readers.lines import read_lines

CONFIG_KEYS = {
    "emb_size": "embedding_size",
    "hidden_size": "hidden_size",
    "feedforward_size": "intermediate_size",
    "hidden_act": "hidden_act",
    "heads_num": "num_attention_heads",
    "layers_num": "num_hidden_layers",
    "max_seq_length": "max_position_embeddings",
    "dropout": "hidden_dropout_prob",
}
# UER-py builds many architectures. These values make a BERT.
BERT_SETTINGS = {
    "embedding": ["word", "pos", "seg"],
    "encoder": "transformer",
    "mask": "fully_visible",
    "layernorm_positioning": "post",
    "feed_forward": "dense",
    "parameter_sharing": False,
    "relative_position_embedding": False,
    "remove_attention_scale": False,
}
# transformers' name for each module: its current name in UER-py, then that of older checkpoints.
MODULES = {
    "embeddings.word_embeddings": ["embedding.word.embedding", "embedding.word_embedding"],
    "embeddings.position_embeddings": ["embedding.pos.embedding", "embedding.position_embedding"],
    "embeddings.token_type_embeddings": ["embedding.seg.embedding", "embedding.segment_embedding"],
    "embeddings.LayerNorm": ["embedding.layer_norm"],
    "pooler.dense": ["target.sp.linear_1", "target.nsp_linear_1"],
    "cls.seq_relationship": ["target.sp.linear_2", "target.nsp_linear_2"],
    "cls.predictions.transform.dense": ["target.mlm.linear_1", "target.mlm_linear_1"],
    "cls.predictions.transform.LayerNorm": ["target.mlm.layer_norm", "target.layer_norm"],
    "cls.predictions.decoder": ["target.mlm.linear_2", "target.mlm_linear_2"],
}
LAYER_MODULES = {
    "attention.self.query": "self_attn.linear_layers.0",
    "attention.self.key": "self_attn.linear_layers.1",
    "attention.self.value": "self_attn.linear_layers.2",
    "attention.output.dense": "self_attn.final_linear",
    "attention.output.LayerNorm": "layer_norm_1",
    "intermediate.dense": "feed_forward.linear_1",
    "output.dense": "feed_forward.linear_2",
    "output.LayerNorm": "layer_norm_2",
}
SEGMENTS = "embeddings.token_type_embeddings.weight"  # Row 0 is for padding there.
WORDS, DECODER = "embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


def read_config(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Convert the UER-py config `values`, read from `path`, to transformers' keys."""
    for key, value in BERT_SETTINGS.items():
        if values.get(key, value) not in (value, "word_pos_seg"):
            raise UserError(
                f"{path}: of UER-py's models only BERT is read; '{key}' is {values[key]}."
            )
    config = {standard: values[uer] for uer, standard in CONFIG_KEYS.items() if uer in values}
    find_vocabulary_file(path.parent)
    return config | {
        "vocab_size": sum(1 for _ in read_lines(path.with_name("vocab.txt"), "utf-8")),
        "attention_probs_dropout_prob": values.get("dropout", 0.1),
        "tie_word_embeddings": values.get("tie_weights", False),
    }


def build_config(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a transformers `config` to UER-py's, with the targets that `tensors` have."""
    targets = [name for name in ("mlm", "sp") if f"target.{name}.linear_2.weight" in tensors]
    return {uer: config[standard] for uer, standard in CONFIG_KEYS.items()} | {
        **BERT_SETTINGS,
        "data_processor": "bert" if "sp" in targets else "mlm",
        "target": targets or ["mlm"],
        "tie_weights": config["tie_word_embeddings"],
    }


def convert_from_uer_name(name: str) -> str:
    """Return transformers' name for a normalized `name`. Unknown names are unchanged."""
    module, _, leaf = name.rpartition(".")
    if layer := re.fullmatch(r"encoder\.transformer\.(\d+)\.(.+)", module):
        standard = {value: key for key, value in LAYER_MODULES.items()}.get(layer[2], layer[2])
        return f"encoder.layer.{layer[1]}.{standard}.{leaf}"
    for standard, uer in MODULES.items():
        if module in uer:
            return f"{standard}.{leaf}".replace("decoder.bias", "bias")
    return name


def convert_to_uer_name(name: str) -> str | None:
    """Return UER-py's name, or None for a head that its pretraining model lacks."""
    module, _, leaf = name.replace("predictions.bias", "predictions.decoder.bias").rpartition(".")
    if module.endswith("LayerNorm"):
        leaf = {"weight": "gamma", "bias": "beta"}[leaf]
    if layer := re.fullmatch(r"encoder\.layer\.(\d+)\.(.+)", module):
        return f"encoder.transformer.{layer[1]}.{LAYER_MODULES[layer[2]]}.{leaf}"
    return f"{MODULES[module][0]}.{leaf}" if module in MODULES else None
