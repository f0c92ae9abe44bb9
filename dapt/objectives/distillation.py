"""Knowledge distillation, from the cached probabilities of one or more teachers."""

from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.model_directory import ModelName
from dapt.artifacts.predictor_spec import PredictorSpec, merge_predictor_specs, read_predictor_spec
from dapt.data.batch import Batch, Targets
from dapt.data.templates import PromptTemplate
from dapt.metrics.base import Metric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.base import Objective
from dapt.objectives.classification import Classify, Match, SequenceClassification
from dapt.objectives.ner import NamedEntities
from dapt.objectives.prompt import Prompt
from dapt.objectives.punctuation import Punctuation
from dapt.objectives.traits import Stage, TaskInfo, Teacher, Traits
from data_tools.common.errors import UserError
from data_tools.common.options import OneOrMany
from data_tools.common.ragged import Array, sum_segments
from data_tools.corpus import NO_LABEL, Corpus
from data_tools.tokenization.tokens import Vocabulary

GOLD_WEIGHT = 0.5
Student = SequenceClassification | NamedEntities | Punctuation


class Distill(Objective):
    """Knowledge distillation: learn the teachers' probabilities. The data needs no labels."""

    teacher: Annotated[list[ModelName], OneOrMany, Field(min_length=1)]
    """One fine-tuned model, or a list whose probabilities are averaged."""
    teacher_task: str | None = None
    """The teachers' task, if they have several. The default is the first."""
    temperature: PositiveFloat = 1.0
    """Divides the logits of the teachers and the student. The loss is scaled by its square."""

    # The objective that the teachers were trained with, and their merged spec.
    _student: Student
    _spec: PredictorSpec | None = None
    _template: PromptTemplate | None = None

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        teachers = tuple(Teacher(model, self.teacher_task) for model in self.teacher)
        traits = Traits(stage=Stage.ARRANGE, fine_tunes=True, teachers=teachers)
        if not self._spec:
            return traits
        return replace(self._student.traits, layouts=(self._spec.rows,), teachers=teachers)

    def load_dependencies(self) -> Self:
        specs = {model: read_predictor_spec(model, self.teacher_task) for model in self.teacher}
        loaded = self.model_copy()
        loaded._spec = merge_predictor_specs(specs)
        loaded._student = _build_student(self.name, loaded._spec)
        return loaded

    def get_preprocessing_options(self) -> dict[str, Any]:
        options = self._student.get_preprocessing_options() if self._spec else {}
        return options | dict.fromkeys(options.keys() & {"labelled", "tagged"}, "optional")

    def resolve_options(self, task: TaskInfo) -> Self:
        resolved = self.model_copy()
        if isinstance(self._student, SequenceClassification):  # A tagger has no open option.
            resolved._student = student = self._student.resolve_options(task)
            resolved._template = student._template
        return resolved

    def align_corpus(self, corpus: Corpus) -> Corpus:
        if isinstance(self._student, Punctuation):
            return _clear_unpunctuated_files(corpus)
        return self._student.align_corpus(corpus)

    def heads(self) -> dict[str, Head]:
        return self._student.heads()

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        """A target without a gold label gets the teachers' prediction, for the metric."""
        assert self._spec, "`load_dependencies` must be called first"
        segments = batch.rows.segment[batch.rows.find_labelled_pieces()]
        targets = self._student.prepare(batch, rng)
        indices = segments if self.traits.needs_labels else batch.source[targets.start]
        if (soft_labels := batch.corpus.soft_labels) is None:  # A dry run has no teacher outputs.
            label_count = len(self._spec.labels)
            probabilities = np.full((len(indices), label_count), 1 / label_count, np.float32)
        else:
            probabilities = soft_labels[indices]
        labels = np.array(targets.label)
        classes = labels if labels.ndim == 1 else labels[:, 0]
        has_gold = classes != NO_LABEL
        classes[~has_gold] = self._spec.decoder.decode_scores(probabilities[~has_gold])
        tempered = (probabilities / probabilities.max(1, keepdims=True)) ** (1 / self.temperature)
        extra = {"teacher": tempered / tempered.sum(1, keepdims=True)}
        extra["gold_weight"] = np.float32(GOLD_WEIGHT) * has_gold
        return Targets(targets.start, labels, targets.length, extra)

    def judge(self, forward: ForwardContext) -> LossOutput:
        targets = forward.targets(self.name)
        logits = compute_logits(forward, self.name, self._student.readout, self._template).float()
        classes = targets.label[:, None] if targets.label.ndim == 1 else targets.label[:, :1]
        gold_loss = -logits.log_softmax(1).gather(1, classes)[:, 0]
        log_probabilities = (logits / self.temperature).log_softmax(1)
        teacher_loss = -(targets.extra["teacher"] * log_probabilities).sum(1)
        losses = (teacher_loss * self.temperature**2).lerp(gold_loss, targets.extra["gold_weight"])
        return LossOutput(losses.sum(), targets.label, logits.detach().softmax(1))

    def build_metric(self) -> Metric:
        assert self._spec
        return replace(
            self._student.build_metric(), decoder=self._spec.decoder, tunes_decoder=False
        )

    def build_predictor_spec(self) -> PredictorSpec | None:
        return self._student.build_predictor_spec()

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return self._student.format_labels(labels, vocabulary)


def _build_student(name: str, spec: PredictorSpec) -> Student:
    """The head has the teacher's name, so a student that starts from its teacher reuses it."""
    head = spec.readout.head
    if spec.readout.activation != "softmax":
        raise UserError(f"{name}: the teacher predicts {spec.output_description}, not one label.")
    if spec.pipeline == "ner":
        return NamedEntities(name=name, tags=spec.labels, head=head)
    if spec.marks:
        marks = {mark: characters[1:] for mark, characters in spec.marks.spellings}
        other_marks = "hide" if spec.marks.hides_others else "keep"
        options: dict[str, Any] = {"marks": marks, "other_marks": other_marks}
        return Punctuation(name=name, head=head, **options)
    # A teacher may have dropped rows without a label, which are the student's data.
    ignored = [label for label in spec.ignore_labels if label.strip()]
    options = {"labels": spec.labels, "positive": spec.positive, "ignore_labels": ignored}
    if spec.template:
        words = dict(zip(spec.labels, spec.verbalizer, strict=True))
        return Prompt(name=name, template=spec.template, words=words, **options)
    options |= {"head": head, "pooling": "cls" if spec.readout.kind == "cls" else "mean"}
    return (Classify if spec.rows == "single" else Match)(name=name, **options)


def _clear_unpunctuated_files(corpus: Corpus) -> Corpus:
    """A file with no punctuation mark at all is unlabelled, not labelled as having none."""
    lengths = np.diff(corpus.start[corpus.record_start_type > 0], append=len(corpus.ids))
    has_marks = sum_segments(corpus.tags > 0, lengths) > 0
    return replace(corpus, tags=np.where(has_marks.repeat(lengths), corpus.tags, NO_LABEL))
