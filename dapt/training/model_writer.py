"""Writing a run's models: to each checkpoint, and at the end to `model/`."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dapt.artifacts.model_directory import ignore_training_state
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.artifacts.sentence_transformers import copy_pooling_files
from dapt.config.recipe import write_recipe
from dapt.models.saving import save_model, strip_prefix
from dapt.objectives.traits import MAIN_MODEL
from dapt.training import curves
from dapt.training.checkpoints import read_state
from dapt.training.model_card import write_model_card
from dapt.training.run_config import RunConfig
from dapt.training.run_directory import RESULT_FILE, has_same_weights, replace_model
from dapt.training.state import Scores
from dapt.training.train_module import TrainModule
from data_tools.common.files import write_json

log = logging.getLogger(__name__)


def write_model(
    config: RunConfig,
    module: TrainModule,
    weights: Mapping[str, Tensor],
    predictors: Mapping[str, PredictorSpec],
    directory: Path,
) -> None:
    """Save the state dict `weights` of `module`. Each auxiliary model gets a subdirectory."""
    for name, model in module.models.items():
        path, specs = (directory, predictors) if name == MAIN_MODEL else (directory / name, {})
        save_model(model, config.tokenizer, path, strip_prefix(weights, f"{name}."), specs)
    if not predictors:  # A model with a head is no bi-encoder, and a bi-encoder has its own.
        copy_pooling_files(config.model_directories[MAIN_MODEL], directory)
    write_recipe(config.resolve_recipe(), directory / "recipe.yaml")


def publish_model(config: RunConfig, checkpoint: Path) -> Scores:
    """Copy `checkpoint` to `model/`, and return its scores. `result.json` marks the run's end."""
    output, state = config.recipe.output, read_state(checkpoint)
    if not has_same_weights(output / "model", checkpoint):
        with replace_model(output) as directory:
            shutil.copytree(checkpoint, directory, ignore=ignore_training_state)
            write_model_card(directory, config, state)
    curves.write_curves(config)
    write_json(output / RESULT_FILE, state.scores)
    log.info("The model of step %d is in %s", state.step, output / "model")
    return state.scores
