"""The fingerprint of a run. Its keys are stored in `run.json`, and hashed by comparisons."""

from typing import Any

from dapt.artifacts.checkpoint_files import find_weight_file
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.artifacts.model_directory import compute_model_digest, find_model
from dapt.training.run_config import RunConfig
from dapt.training.run_record import (
    EXECUTION_KEYS,
    FORMAT_1_MAX_LENGTH,
    OBJECTIVE_PATH_KEYS,
    PATH_AND_SECTION_KEYS,
)
from data_tools.common.files import compute_file_digest

# Listed, since a key that `EncoderConfig` gains must not change the fingerprint of stored runs.
CONFIG_KEYS = {
    *("vocab_size", "embedding_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("intermediate_size", "hidden_dropout_prob", "attention_probs_dropout_prob", "use_task_id"),
    *("max_position_embeddings", "max_relative_position", "type_vocab_size", "layer_norm_eps"),
    *("hidden_size", "initializer_range", "tie_word_embeddings"),
}
CORPUS_SUFFIX = "(its text, or the dictionary or tokenizer)"


def get_run_fingerprint(config: RunConfig) -> dict[str, Any]:
    """Return everything that determines the weights, by dotted key.

    Defaults are omitted, so that options can be added. A key in parentheses describes a file.
    """
    recipe, encoder_config = config.requested_recipe, config.encoder_config
    if config.record.format == 1 and recipe.max_length == FORMAT_1_MAX_LENGTH:
        recipe = recipe.replace_options(max_length=None)
    values = recipe.model_dump(mode="json", exclude=PATH_AND_SECTION_KEYS, exclude_defaults=True)
    train = recipe.train.model_dump(mode="json", exclude=EXECUTION_KEYS, exclude_defaults=True)
    values |= {f"train.{key}": value for key, value in train.items()}
    for name, directory in config.model_directories.items():
        if not recipe.random_weights:
            values[f"{name} (its weights)"] = compute_file_digest(find_weight_file(directory))
        if config.record.format > 1:
            stored_config = EncoderConfig.from_directory(directory)
            values[f"{name} (its config)"] = stored_config.model_dump(include=CONFIG_KEYS)
    if recipe.embeddings:
        values["embeddings (its contents)"] = compute_file_digest(recipe.embeddings)
    values["model (its shape)"] = [encoder_config.model_type, encoder_config.hidden_size]
    for name, task in config.tasks.items():
        values[f"tasks.{name}.data {CORPUS_SUFFIX}"] = task.training.fingerprint
        values[f"tasks.{name}.validation {CORPUS_SUFFIX}"] = task.validation.fingerprint
        if set(weights := [source.weight for source in task.sources]) != {1}:
            values[f"tasks.{name}.data.weight"] = weights
        values[f"tasks.{name}.rows"] = task.processor.layout
        values[f"tasks.{name}.blind"] = recipe.tasks[name].blind or None
        for objective in recipe.tasks[name].objectives:
            options = objective.model_dump(
                mode="json", exclude=OBJECTIVE_PATH_KEYS, exclude_defaults=True
            )
            if teachers := objective.traits.teachers:
                options.pop("teacher", None)
                digests = [compute_model_digest(find_model(model)) for model, _ in teachers]
                options["teacher (its weights)"] = digests
            values |= {f"tasks.{name}.{objective.name}.{k}": v for k, v in options.items()}
    return values


def describe_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return a phrase for each key at which two fingerprints differ."""

    def describe_change(key: str) -> str:
        old, new = ("not set" if side.get(key) is None else side[key] for side in (stored, current))
        return f"{key} changed" if key.endswith(")") else f"{key} was {old}, and is {new}"

    return [describe_change(key) for key in stored | current if stored.get(key) != current.get(key)]
