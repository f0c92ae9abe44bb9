"""The options of the commands that load a trained model."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

import dapt
from dapt.process_settings import reuse_freed_memory

if TYPE_CHECKING:
    from dapt.inference.predictor import Predictor

ModelDirectory = Annotated[str, typer.Argument(help="A run, a model, or an ONNX export.")]
Task = Annotated[str | None, typer.Option(help="Which task, if the model has several.")]
Precision = Annotated[
    Literal["fp32", "bf16", "fp16", "auto"] | None,
    typer.Option(help="bf16's rounding depends on the batch. Default: auto on a GPU, else fp32."),
]
Confidence = Annotated[
    float | None,
    typer.Option(min=0.5, max=1, help="The confidence threshold of corrections. Default: 0.99."),
]
BatchTokens = Annotated[int | None, typer.Option(min=1, help="Tokens per forward pass.")]
Ensemble = Annotated[
    list[str] | None, typer.Option(help="Another model to average with MODEL. Repeat it for more.")
]
WithInput = Annotated[
    bool, typer.Option("--with-input", help="Copy each row's fields into its result.")
]
Reranker = Annotated[
    str | None, typer.Option(help="For an index: a match or similarity model to rescore with.")
]
Encoder = Annotated[str | None, typer.Option(help="For an index: an export of its encoder.")]


def load_predictor(
    model: str,
    task: str | None,
    precision: str | None,
    batch_tokens: int | None,
    ensemble: list[str] | None,
    encoder: str | None = None,
    reranker: str | None = None,
) -> "Predictor":
    reuse_freed_memory()
    return dapt.load(model, task, precision, None, batch_tokens, ensemble or (), encoder, reranker)
