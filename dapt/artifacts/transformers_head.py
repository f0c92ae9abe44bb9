"""What a model directory is to transformers' task classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dapt.artifacts.predictor_spec import PredictorSpec

PROBLEM_TYPES = {"regression": "regression", "multi_label": "multi_label_classification"}


class TransformersHead(NamedTuple):
    """The predictor that a stock class computes exactly, with the tensors `classifier.*`."""

    spec: PredictorSpec

    @property
    def tags_tokens(self) -> bool:
        return self.spec.readout.kind == "token"

    @property
    def class_suffix(self) -> str:
        return "ForTokenClassification" if self.tags_tokens else "ForSequenceClassification"

    @property
    def pipeline_tag(self) -> str:
        return "token-classification" if self.tags_tokens else "text-classification"

    def build_config(self) -> dict[str, Any]:
        """Return the keys of `config.json` that describe it."""
        # The token-classification pipeline omits the label O.
        labels = ["O", *self.spec.labels[1:]] if self.spec.marks else self.spec.labels
        values: dict[str, Any] = {"id2label": dict(enumerate(labels))}
        values["label2id"] = {label: index for index, label in enumerate(labels)}
        if problem_type := PROBLEM_TYPES.get(self.spec.pipeline):
            values["problem_type"] = problem_type
        if self.spec.pipeline == "regression":  # CrossEncoder would apply a sigmoid.
            values["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        return values


def find_transformers_head(predictors: Mapping[str, PredictorSpec]) -> TransformersHead | None:
    """Return the first predictor that reads [CLS] or each token with a linear head."""
    specs = (spec for spec in predictors.values() if spec.readout.kind in ("cls", "token"))
    return next((TransformersHead(spec) for spec in specs if spec.readout.head), None)
