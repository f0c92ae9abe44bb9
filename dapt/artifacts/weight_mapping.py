"""The mapping between dapt's tensor names and those of transformers."""

import re

from dapt.artifacts.encoder_config import EncoderConfig, Head

ENCODER_MODULES = {
    "embeddings.words": ["embeddings.word_embeddings"],
    "embeddings.types": ["embeddings.token_type_embeddings"],
    "embeddings.positions": ["embeddings.position_embeddings"],
    "embeddings.tasks": ["embeddings.task_type_embeddings"],
    "embeddings.norm": ["embeddings.LayerNorm"],
    "embeddings.projection": ["embeddings_project"],
}
LAYER_MODULES = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "norm": ["output.LayerNorm"],
}
STANDARD_HEADS = {
    "vocabulary": Head("vocabulary"),
    "pooler": Head("pooler"),
    "next_sentence": Head("classifier", ("next", "other")),
    "discriminator": Head("discriminator"),
}
# By head: the prefix of each tensor name in dapt, and in transformers.
BERT_HEADS = {
    "vocabulary": {
        "dense.": "cls.predictions.transform.dense.",
        "norm.": "cls.predictions.transform.LayerNorm.",
        "decoder.weight": "cls.predictions.decoder.weight",
        "bias": "cls.predictions.bias",
    },
    "pooler": {"dense.": "pooler.dense."},
    "next_sentence": {"out.": "cls.seq_relationship."},
}
ELECTRA_HEADS = {
    "vocabulary": {
        "dense.": "generator_predictions.dense.",
        "norm.": "generator_predictions.LayerNorm.",
        "decoder.weight": "generator_lm_head.weight",
        "bias": "generator_lm_head.bias",
    },
    "pooler": {"dense.": "classifier.dense."},
    "discriminator": {
        "dense.": "discriminator_predictions.dense.",
        "out.": "discriminator_predictions.dense_prediction.",
    },
}


def get_encoder_names(dapt_name: str) -> list[str]:
    """Return the transformers names of the tensors whose concatenation is `dapt_name`."""
    module, leaf = dapt_name.rsplit(".", 1)
    if layer := re.fullmatch(r"layers\.(\d+)\.(\w+)", module):
        return [f"encoder.layer.{layer[1]}.{name}.{leaf}" for name in LAYER_MODULES[layer[2]]]
    return [f"{name}.{leaf}" for name in ENCODER_MODULES[module]]


def get_head_prefixes(config: EncoderConfig) -> dict[str, dict[str, str]]:
    """Return the prefix mapping of each head that transformers has for this model type."""
    return ELECTRA_HEADS if config.model_type == "electra" else BERT_HEADS


def replace_prefix(name: str, prefixes: dict[str, str]) -> str | None:
    """Return `name` with its prefix mapped through `prefixes`, or None if none matches."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return None


def normalize_name(name: str) -> str:
    """Return `name` without its model type, and with `weight` and `bias` for LayerNorm."""
    name = re.sub(r"^(module\.)?(bert|nezha|electra|ernie)\.", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def add_family_prefix(name: str, config: EncoderConfig) -> str:
    """Return `name` with the model type as a prefix, if it belongs to the base model."""
    in_base_model = name.startswith(("embeddings", "encoder.", "pooler."))
    return f"{config.model_type}.{name}" if in_base_model else name
