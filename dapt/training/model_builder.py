"""Building the `TrainModule` of a run, from its model directories or from a checkpoint."""

import logging
import math
from pathlib import Path

import torch

from dapt.artifacts.checkpoint_files import VOCABULARY_FILES
from dapt.artifacts.encoder_config import EncoderConfig, Head
from dapt.artifacts.model_directory import load_tokenizer
from dapt.models.embedding_table import add_word_vectors
from dapt.models.loading import load_model
from dapt.models.model import Model
from dapt.objectives.traits import MAIN_MODEL, MLM_LOGITS
from dapt.training.run_config import RunConfig
from dapt.training.state import Scores
from dapt.training.train_module import TrainModule
from data_tools.common.errors import UserError
from data_tools.tokenization.word_vectors import read_word_vectors

log = logging.getLogger(__name__)


def build_train_module(config: RunConfig, checkpoint: Path | None) -> TrainModule:
    """Load the models on the CPU, and add their heads. New weights depend on the seed alone."""
    recipe, models, new_heads = config.recipe, dict[str, Model](), []
    torch.manual_seed(recipe.seed)
    for name, directory in config.model_directories.items():
        is_main, encoder_config = name == MAIN_MODEL, config.encoder_config
        if not is_main:
            encoder_config = EncoderConfig.from_directory(directory)
            encoder_config = encoder_config.apply_overrides(dropout=recipe.dropout)
            _check_shared_embeddings(config, name, encoder_config)
        if checkpoint:
            model = load_model(checkpoint if is_main else checkpoint / name, encoder_config)
        elif recipe.random_weights:
            model = Model(encoder_config)
        else:
            model = load_model(directory, encoder_config)
        if is_main and recipe.embeddings and not checkpoint:
            ids, vectors = read_word_vectors(recipe.embeddings, config.tokenizer.get_vocab())
            add_word_vectors(model, ids, vectors, recipe.embeddings_weight)
            log.info("%s tokens have a vector in %s", f"{len(ids):,}", recipe.embeddings)
        prefix = "" if is_main else f"the {name}'s "
        new_heads += [prefix + head for head in model.add_heads(_collect_heads(config, name))]
        model.encoder.gradient_checkpointing = recipe.train.gradient_checkpointing
        models[name] = model
        model.encoder.embeddings.words = models[MAIN_MODEL].encoder.embeddings.words
    if new_heads:
        log.info("New heads, with random weights: %s", ", ".join(new_heads))
    return TrainModule(models, {name: task.processor for name, task in config.tasks.items()})


def _collect_heads(config: RunConfig, model_name: str) -> dict[str, Head]:
    heads: dict[str, Head] = {}
    for task in config.tasks.values():
        for name, head in task.processor.heads.get(model_name, {}).items():
            if heads.setdefault(name, head) != head:
                raise UserError(
                    f"The head '{name}' is shared, but the task '{task.name}' has other labels "
                    "for it. Give that objective a 'head' of its own."
                )
    return heads


def _check_shared_embeddings(config: RunConfig, name: str, auxiliary: EncoderConfig) -> None:
    directory, main = config.model_directories[name], config.encoder_config
    has_vocabulary = any((directory / file).exists() for file in VOCABULARY_FILES)
    if (auxiliary.vocab_size, auxiliary.embedding_size) != (
        main.vocab_size,
        main.embedding_size,
    ) or (has_vocabulary and load_tokenizer(directory).get_vocab() != config.tokenizer.get_vocab()):
        raise UserError(
            f"The {name} {directory} cannot share the model's embeddings. It needs the same "
            f"vocabulary, and an embedding size of {main.embedding_size}."
        )


def warn_of_untrained_mlm_head(config: RunConfig, module: TrainModule, scores: Scores) -> None:
    """Check the `scores` of step 0: some published checkpoints have a random MLM head."""
    losses = [
        scores[task][objective.name]["loss"]
        for task, processor in module.processors.items()
        for objective in processor.objectives
        if MLM_LOGITS in objective.traits.provides and objective.name in scores[task]
        if processor.model_names[objective.name] == MAIN_MODEL
    ]
    uniform_loss = math.log(config.encoder_config.vocab_size)
    if (
        "vocabulary" not in module.model.reused_heads
        or min(losses, default=0) < 0.85 * uniform_loss
    ):
        return
    stored_config = EncoderConfig.from_directory(config.model_directories[MAIN_MODEL])
    if config.encoder_config.num_hidden_layers < stored_config.num_hidden_layers:
        log.info(
            "The MLM head was trained on a layer that `layers` drops, so its loss starts high."
        )
    else:
        log.warning(
            "The MLM head of %s looks random: its loss is %.1f, and a uniform prediction has %.1f. "
            "It must be trained first, so allow more steps.",
            *(config.recipe.model, min(losses), uniform_loss),
        )
