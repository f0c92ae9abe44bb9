"""`PredictorSpec`: everything but the weights and the tokenizer that inference needs."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.migrations import migrate_predictor
from dapt.artifacts.model_directory import MANIFEST_FILE, find_model, read_manifest
from dapt.artifacts.onnx_export import TASK_FILE, is_export, read_export
from dapt.data.layouts import Layout, Truncation
from dapt.data.readout_targets import ReadoutKind
from dapt.metrics.decoders import AnyDecoder, ArgmaxDecoder
from data_tools.common.errors import UserError, suggest_choice
from data_tools.punctuation.marks import MarkSet


class Readout(BaseModel):
    """How hidden states become one output for each target, and the name of the head that does.

    Without a head, the output is the hidden state with an L2 norm of 1: an embedding.

    Attributes:
        scale, shift: The head's result is multiplied by the first, and the second is added.
        activation: What converts that to the output.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: ReadoutKind
    head: str | None = None
    scale: float = 1.0
    shift: float = 0.0
    activation: Literal["softmax", "sigmoid", "identity"] = "softmax"

    def declare_heads(self, labels: list[str]) -> dict[str, Head]:
        """Return the heads that the readout calls, by name."""
        if self.head is None:
            return {}
        if self.kind == "verbalizer":
            return {self.head: Head("vocabulary")}
        head = Head("bilstm_crf" if self.kind == "crf" else "classifier", tuple(labels))
        return ({"pooler": Head("pooler")} if self.kind == "cls" else {}) | {self.head: head}


class PredictorSpec(BaseModel):
    """One task of `predictors` in `dapt.json`. Its field names are stored, and it names no code.

    Attributes:
        pipeline: The kind of inputs and results.
        labels: The name of each output.
        positive: Of two labels, the second if it is the positive class.
        ignore_labels: Evaluation skips rows with these labels.
        template, verbalizer: A prompt's template, and its word for each label.
        marks: The punctuation marks, with the characters that count as each.
        decoder, rows, max_length, truncation: Training sets these from the metric and the task.
        objective: The options of the objective that trained it. Inference reads only the name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    pipeline: Literal[
        "classification", "ner", "punctuation", "embedding", "regression", "multi_label"
    ]
    readout: Readout
    labels: list[str]
    positive: str | None = None
    ignore_labels: list[str] = []
    template: str | None = None
    verbalizer: list[str] = []
    marks: MarkSet | None = None
    decoder: AnyDecoder = ArgmaxDecoder()
    rows: Layout = "single"
    max_length: PositiveInt = 128
    truncation: Truncation = "head_and_tail"
    objective: dict[str, Any] = {}

    @property
    def output_description(self) -> str:
        """Equal for models whose outputs correspond, whatever their layout or readout."""
        if self.pipeline == "embedding":
            return "embeddings"
        targets = "texts" if self.rows == "single" else "pairs or replies"
        labels = f"subsets of {self.labels}" if self.pipeline == "multi_label" else self.labels
        return f"{labels} for {'tokens' if self.tags_tokens else targets}"

    @property
    def tags_tokens(self) -> bool:
        return self.pipeline in ("ner", "punctuation")

    @property
    def objective_name(self) -> str:
        """The name for messages."""
        return str(self.objective.get("name", self.pipeline))


def read_predictor_specs(directory: Path) -> dict[str, PredictorSpec]:
    """Return the predictors of the model in `directory` by task, migrated in memory."""
    try:
        entries = read_manifest(directory).get("predictors", {})
        if is_export(directory):
            info, entry = read_export(directory)
            entries = {info.task: entry}
        migrated = {task: migrate_predictor(entry) for task, entry in entries.items()}
        return {task: PredictorSpec(**entry) for task, entry in migrated.items() if entry}
    except (ValidationError, LookupError, TypeError) as error:
        raise UserError(
            f"{directory / (TASK_FILE if is_export(directory) else MANIFEST_FILE)} has an invalid "
            f"predictor ({' '.join(str(error).split())}). Copy the file again, or upgrade dapt."
        ) from None


def read_predictor_spec(model: str | Path, task: str | None = None) -> PredictorSpec:
    """Return the spec of `task`, by default the first, of a model directory or hub name."""
    if not (specs := read_predictor_specs(find_model(model))):
        raise UserError(
            f"{model} is not fine-tuned. Train it with an objective that has labels. A plug-in "
            "must also define build_predictor_spec."
        )
    if (task := task or next(iter(specs))) not in specs:
        raise UserError(f"{model} has no task '{task}'. {suggest_choice(task, specs)}")
    return specs[task]


def merge_predictor_specs(specs: Mapping[str, PredictorSpec]) -> PredictorSpec:
    """Return the first of `specs`, which are by model name, with the mean decoder parameters.

    Raise `UserError` unless their probabilities can be averaged.
    """
    (first_name, first), *others = specs.items()
    if first.pipeline == "embedding":
        raise UserError(f"{first_name} gives embeddings, and no probabilities to average or learn.")
    for name, spec in others:
        if (spec.output_description, spec.marks) != (first.output_description, first.marks):
            raise UserError(
                f"{name} predicts {spec.output_description}, but {first_name} predicts "
                f"{first.output_description}. Averaged models need the same task and labels."
            )
    parameters = first.decoder.model_dump(exclude={"kind"})
    means = {
        key: fmean(getattr(spec.decoder, key) for spec in specs.values()) for key in parameters
    }
    return first.model_copy(update={"decoder": first.decoder.model_copy(update=means)})
