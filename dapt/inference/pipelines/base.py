"""What all pipelines share: from rows to packed batches, and to outputs in row order."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.batch import Batch
from dapt.data.layouts import build_rows
from dapt.data.packing import PackedBatch, PreparedBatch, chunk_rows, group_by_length
from dapt.data.readout_targets import select_targets
from dapt.data.rows import Rows
from dapt.data.templates import PromptTemplate
from dapt.data.windows import build_windows
from dapt.inference.backends import READOUT, Backend
from data_tools.common.progress import ProgressLogger
from data_tools.common.ragged import Array
from data_tools.common.records import Record
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary

CHUNK_TOKENS = 65_536


class Pipeline(ABC):
    """Converts records to results. It runs no model itself, so any `Backend` can serve it.

    Attributes:
        ensemble: Further pipelines with the same vocabulary, whose outputs are averaged with its.
        methods: The methods of `Predictor` that apply to it.
    """

    methods: ClassVar[tuple[str, ...]] = ("predict",)

    def __init__(
        self,
        spec: PredictorSpec,
        vocabulary: Vocabulary,
        backend: Backend,
        template: PromptTemplate | None = None,
    ) -> None:
        self.spec, self.vocabulary, self.backend, self.template = (
            spec,
            vocabulary,
            backend,
            template,
        )
        self.ensemble: Sequence[Pipeline] = ()
        self._added_token_count = template.added_token_count if template else 0
        self._reads_whole_rows = not spec.tags_tokens
        self._progress = ProgressLogger("tokens processed")

    @abstractmethod
    def predict_records(
        self, records: Iterable[Record], with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yield a result for each input row, in order, and `with_input` also the row's fields."""

    @abstractmethod
    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        """Return scores on labelled `records`, with the `error_count` worst errors."""

    def build_rows(self, corpus: Corpus) -> Rows:
        """Return the rows of `corpus`, in the layout of training."""
        spec, max_length = self.spec, self.spec.max_length - self._added_token_count
        return build_rows(corpus, spec.rows, max_length, labelled=self._reads_whole_rows)

    def encode_rows(self, corpus: Corpus, rows: Rows) -> list[PackedBatch[Array]]:
        """Return the backend's inputs. Their targets' `index` gives the order of `rows`."""
        spec = self.spec
        keeps_tails = self._reads_whole_rows and spec.truncation == "head_and_tail"
        batch = Batch(rows, corpus, self.vocabulary, spec.max_length, False, keeps_tails)
        targets = select_targets(batch, spec.readout.kind, self.template)
        prepared, backend = PreparedBatch(batch, {READOUT: targets}), self.backend
        groups = group_by_length(batch, backend.batch_tokens)
        return [prepared.pack_rows(row_indices, backend.arrange_rows) for row_indices in groups]

    def compute_outputs(self, corpus: Corpus, rows: Rows) -> Array:
        """Return the output for each target of `rows`, in their order.

        With `ensemble`, a classifier's `rows` must be all those of `corpus`.
        """
        outputs = self._run_backend(corpus, rows)
        for member in self.ensemble:  # Classifiers may differ in layout, template and length.
            member_rows = member.build_rows(corpus) if self._reads_whole_rows else rows
            outputs += member.compute_outputs(corpus, member_rows)
        return outputs / (len(self.ensemble) + 1) if self.ensemble else outputs

    def _run_backend(self, corpus: Corpus, rows: Rows) -> Array:
        parts = []
        for chunk in chunk_rows(rows, rows.count_tokens() + self._added_token_count, CHUNK_TOKENS):
            batches = self.encode_rows(corpus, chunk)
            order = np.argsort(np.concatenate([batch.targets[READOUT].index for batch in batches]))
            tracked = self._progress.track_items(batches, PackedBatch.count_tokens)
            parts.append(np.concatenate(list(map(self.backend.compute_outputs, tracked)))[order])
        return np.concatenate(parts) if parts else np.zeros((0, len(self.spec.labels)), np.float32)

    def compute_token_outputs(self, texts: Sequence[str]) -> Iterator[tuple[Array, Array]]:
        """Yield, for each text of any length, its (tokens, 2) character offsets and its outputs."""
        tokens = self.vocabulary.tokenize_texts(texts)
        corpus = Corpus.from_texts(tokens.ids, tokens.flags, tokens.counts)
        max_length = min(pipeline.spec.max_length for pipeline in (self, *self.ensemble))
        rows, output_indices = build_windows(corpus.start, corpus.length, max_length - 2)
        outputs = self.compute_outputs(corpus, rows)[output_indices]
        for start, end in pairwise([0, *tokens.counts.cumsum()]):
            yield tokens.offsets[start:end], outputs[start:end]


def add_input_fields(result: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `result` with `fields`. A field with the name of another key gets `input_` first."""
    merged = dict(result)
    for name, value in fields.items():
        key = name
        while key in result or (key != name and key in fields):
            key = f"input_{key}"
        merged[key] = value
    return merged
