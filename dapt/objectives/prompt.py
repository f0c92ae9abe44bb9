"""Prompt-based classification: the MLM head scores each label's word at a template's [MASK]."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.templates import PLACEHOLDER, tokenize_template
from dapt.objectives.classification import Label, SequenceClassification
from dapt.objectives.traits import Stage, TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.labels import match_labels


class Prompt(SequenceClassification):
    """Score each label by the MLM logits of its word at the template's [MASK]."""

    template: str
    """`{a}` and `{b}` stand for the texts. A word of two tokens needs `[MASK][MASK]`."""
    words: Annotated[dict[Label, str], Field(min_length=2)]
    """The verbalizer: the word for each label."""

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if sorted(PLACEHOLDER.findall(self.template)) not in (["{a}"], ["{a}", "{b}"]):
            raise ValueError("a template has {a} once, and for pairs {b} once")
        if len(re.findall(r"(?:\[MASK\])+", self.template)) != 1:
            raise ValueError("a template has one [MASK], or several that are adjacent")
        if set(self.labels or self.words) != set(self.words):
            raise ValueError("'words' needs one word for each of 'labels'")
        return self

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(
            stage=Stage.ARRANGE,
            layouts=("pair",) if "{b}" in self.template else ("single",),
            added_token_count=self._template.added_token_count if self._template else 0,
            needs_labels=True,
            fine_tunes=True,
        )

    @property
    def readout(self) -> Readout:
        return Readout(kind="verbalizer", head="vocabulary")

    @property
    def verbalizer(self) -> list[str]:
        """The word of each label, in the order of `labels`."""
        return [self.words[label] for label in self.labels or ()]

    def resolve_options(self, task: TaskInfo) -> Self:
        corpus, labels, positive = task.corpus, sorted(self.words), self.positive
        if None in (indices := match_labels(corpus.label_names, labels)):
            label = corpus.label_names[indices.index(None)]
            raise UserError(
                f"prompt: 'words' has none for the label '{label}' of {corpus.name}. Add one, or "
                f"drop those rows with ignore_labels: ['{label}']."
            )
        if len(labels) == 2 and not (self.labels or positive):
            positive = self._choose_positive(labels)
        labelled = self.model_copy(update={"labels": self.labels or labels, "positive": positive})
        resolved = super(Prompt, labelled).resolve_options(task)
        resolved._template = tokenize_template(self.template, resolved.verbalizer, task.vocabulary)
        return resolved

    def build_predictor_spec(self) -> PredictorSpec | None:
        spec, fields = super().build_predictor_spec(), {"template": self.template}
        return spec and spec.model_copy(update=fields | {"verbalizer": self.verbalizer})
