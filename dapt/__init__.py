"""Domain-adaptive pretraining for Chinese BERT and NEZHA."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

    from dapt.config.recipe import RecipeLike
    from dapt.inference.inputs import Inputs
    from dapt.inference.predictor import Predictor
    from dapt.training.state import Scores

__version__ = "0.1.0"


def train(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Scores:
    """Run or resume a recipe, and return its validation scores by task, objective and name.

    Args:
        recipe: A YAML file, or a mapping with the same keys.
        overrides: Assignments such as `train.steps=50`.
    """
    from dapt.config.recipe import load_recipe
    from dapt.console import configure_logging

    loaded = load_recipe(recipe, overrides)
    from dapt.workflows.training import run_recipe

    configure_logging()
    return run_recipe(loaded)


def load(
    model: str | Path,
    task: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    batch_tokens: int | None = None,
    ensemble: Sequence[str | Path] = (),
    encoder: str | Path | None = None,
    reranker: str | Path | None = None,
) -> Predictor:
    """Load a fine-tuned model or an index for inference. It changes no process-wide setting.

    Args:
        model: A run directory, its `model/`, a checkpoint, a hub name, an ONNX export or an index.
        task: The task to predict, if the model has several. The default is the first.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for bf16 where the hardware has it. The
            default is `auto` on a GPU, and `fp32` on a CPU.
        device: A torch device. The default is a GPU if there is one.
        batch_tokens: Tokens per forward pass.
        ensemble: Further models for the same task, whose probabilities are averaged with its.
        encoder: For an index: an export of its encoder, to run instead.
        reranker: For an index: a `match` or `similarity` model that rescores the candidates.
    """
    from dapt.inference.loading import BackendOptions, load_index, load_pipeline
    from dapt.inference.predictor import Predictor
    from dapt.inference.retrieval.storage import is_index
    from data_tools.common.errors import UserError

    options = BackendOptions(precision, device, batch_tokens)
    if not is_index(model):
        if encoder or reranker:
            raise UserError(f"An encoder or a reranker goes with an index, and {model} is none.")
        return Predictor(load_pipeline(model, task, options, ensemble))
    if task or ensemble:
        raise UserError(f"{model} is an index, which has no task and no ensemble.")
    return Predictor(load_index(Path(model), options, encoder, reranker))


def build_index(
    model: str | Path,
    faq: Inputs,
    output: str | Path,
    validation: Inputs | None = None,
    update: bool = False,
    precision: str | None = None,
) -> dict[str, Any]:
    """Write an FAQ index, and return its `questions`, `intents`, `embedded` and `threshold`.

    Args:
        model: A bi-encoder, its ONNX export, or an index that has it.
        faq: A `Path`, a DataFrame or mappings, with `question`, `intent` and optionally `answer`.
        output: A new directory, or with `update` an index of the same encoder.
        validation: Queries that tune the rejection threshold. Some may have no intent.
        update: Replace the entries of `output`, and embed only the questions that it lacks.
        precision: As in `load`.
    """
    from dapt.inference.loading import BackendOptions
    from dapt.inference.retrieval import building

    options = BackendOptions(precision)
    return building.build_index(model, faq, Path(output), validation, update, options)
