"""The host-side pipeline of one task: from its corpus to corrupted and labelled batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.batch import Batch
from dapt.data.layouts import Layout, Truncation, build_rows
from dapt.data.packing import PreparedBatch, chunk_rows
from dapt.data.rows import Rows
from dapt.data.sampling import create_rng
from dapt.metrics.decoders import Decoder
from dapt.objectives.base import Objective
from dapt.objectives.composition import find_shared_layouts
from dapt.objectives.traits import MAIN_MODEL, Teacher
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary

RECORD_LAYOUTS: dict[int, Layout] = {
    RecordType.TEXT: "single",
    RecordType.PAIR: "pair",
    RecordType.DIALOGUE: "dialogue",
}
MIN_ROW_LENGTH = 5
VALIDATION_BATCH_TOKENS = 32_768  # Masks are drawn for each batch, so scores depend on it.


def choose_layout(objectives: Sequence[Objective], corpus: Corpus) -> Layout:
    """Return an objective's preferred layout, else that of the records, else any shared one."""
    shared = find_shared_layouts(objectives)
    candidates = [objective.traits.preferred_layout for objective in objectives]
    candidates.append(RECORD_LAYOUTS[int(corpus.kind.max())])
    return next((layout for layout in candidates if layout and layout in shared), shared[0])


@dataclass(frozen=True)
class TaskProcessor:
    """The resolved objectives of a task, in execution order, with its row options.

    Attributes:
        prediction_max_length: The model's limit, if `max_length` only followed the training data.
    """

    objectives: Sequence[Objective]
    layout: Layout
    vocabulary: Vocabulary
    truncation: Truncation
    max_length: int
    prediction_max_length: int | None = None

    @cached_property
    def added_token_count(self) -> int:
        """The most tokens that the objectives add to a row."""
        return sum(objective.traits.added_token_count for objective in self.objectives)

    @cached_property
    def labelled(self) -> bool:
        """Whether each row has a label."""
        return any(objective.traits.needs_labels for objective in self.objectives)

    @cached_property
    def needs_global_batch(self) -> bool:
        """Whether a loss couples the rows of different micro-batches and processes."""
        return any(objective.traits.needs_global_batch for objective in self.objectives)

    @cached_property
    def teachers(self) -> list[Teacher]:
        """The models whose mean probabilities the objectives need."""
        return [teacher for objective in self.objectives for teacher in objective.traits.teachers]

    @cached_property
    def model_names(self) -> dict[str, str]:
        """By objective: `MAIN_MODEL`, or the auxiliary model that runs it."""
        models = [model for o in self.objectives for model in o.traits.auxiliary_models]
        return {
            o.name: next((m.name for m in models if m.feature in o.traits.provides), MAIN_MODEL)
            for o in self.objectives
        }

    @cached_property
    def heads(self) -> dict[str, dict[str, Head]]:
        """By model, and then by name: the heads of the objectives."""
        heads: dict[str, dict[str, Head]] = {MAIN_MODEL: {}}
        for objective in self.objectives:
            heads.setdefault(self.model_names[objective.name], {}).update(objective.heads())
        return heads

    @cached_property
    def predicting_objective(self) -> Objective | None:
        """The objective whose outputs a saved model predicts."""
        for objective in self.objectives:
            # A plug-in that inherits a built-in spec may compute other outputs than it describes.
            is_inherited = objective.build_predictor_spec.__module__.startswith(f"{__package__}.")
            if not (":" in objective.name and is_inherited) and objective.build_predictor_spec():
                return objective
        return None

    def build_predictor_spec(self, decoder: Decoder) -> PredictorSpec:
        """Return the spec of `predicting_objective`, with the row options and tuned `decoder`."""
        objective = self.predicting_objective
        spec = objective and objective.build_predictor_spec()
        assert objective and spec, "the task has no objective that predicts"
        fields = dict(spec) | {"objective": objective.model_dump(mode="json"), "decoder": decoder}
        fields["rows"] = self.layout
        if "truncation" not in spec.model_fields_set:
            fields["truncation"] = self.truncation
        fields["max_length"] = self.prediction_max_length or self.max_length
        return PredictorSpec(**fields)

    def replace_max_length(self, max_length: int, prediction_max_length: int | None = None) -> Self:
        """Return a copy with these lengths. Raise `UserError` if no text would fit."""
        if max_length - self.added_token_count < MIN_ROW_LENGTH:
            raise UserError(
                f"max_length is {max_length}, and the template takes {self.added_token_count} "
                "tokens of that. Raise max_length, or shorten the template."
            )
        return replace(self, max_length=max_length, prediction_max_length=prediction_max_length)

    def align_corpus(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with the objectives' label indices."""
        for objective in self.objectives:
            corpus = objective.align_corpus(corpus)
        return corpus

    def build_rows(self, corpus: Corpus) -> Rows:
        """Return rows that have at most `max_length` tokens once they are prepared."""
        max_length = self.max_length - self.added_token_count
        return build_rows(corpus, self.layout, max_length, self.labelled)

    def cluster_rows(self, rows: Rows, corpus: Corpus) -> Array | None:
        """Return the clusters of the first objective that has any."""
        candidates = (objective.cluster_rows(rows, corpus) for objective in self.objectives)
        return next((clusters for clusters in candidates if clusters is not None), None)

    def count_tokens(self, rows: Rows) -> Array:
        """Return the length of each row once it is prepared."""
        return rows.count_tokens() + self.added_token_count

    def prepare_batch(
        self, rows: Rows, corpus: Corpus, *keys: int | str, training: bool = True
    ) -> PreparedBatch:
        """Seed each `prepare` by `keys` and its name, so that adding one changes no other."""
        keeps_tails = self.labelled and self.truncation == "head_and_tail"
        batch = Batch(rows, corpus, self.vocabulary, self.max_length, training, keeps_tails)
        targets = {o.name: o.prepare(batch, create_rng(*keys, o.name)) for o in self.objectives}
        separate_passes = frozenset(o.name for o in self.objectives if o.traits.encoder_passes)
        return PreparedBatch(batch, targets, separate_passes)

    def iterate_validation_batches(self, corpus: Corpus) -> Iterator[PreparedBatch]:
        """Yield every row once, in order, with the same corruption on every call."""
        rows = self.build_rows(corpus)
        chunks = chunk_rows(rows, self.count_tokens(rows), VALIDATION_BATCH_TOKENS)
        for index, chunk in enumerate(chunks):
            yield self.prepare_batch(chunk, corpus, "validation", index, training=False)
