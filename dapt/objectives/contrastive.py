"""A bi-encoder, trained with in-batch negatives."""

from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PositiveFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.readout_targets import select_targets
from dapt.data.rows import Rows
from dapt.metrics.retrieval import IS_ANCHOR, NearestNeighborMetric, relate_texts
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.base import Objective
from dapt.objectives.traits import TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key, merge_spellings, select_positive_label
from data_tools.common.options import OneOrMany
from data_tools.common.ragged import Array
from data_tools.common.records import RecordType
from data_tools.corpus import NO_LABEL, Corpus
from data_tools.tokenization.tokens import Vocabulary

READOUT = Readout(kind="mean")
MASKED_LOGIT = -1e4  # Finite, so that an anchor without negatives has a gradient of 0.
NEGATIVE_PAIR = -2  # The label of a pair's second text, after `select_texts`.


class Contrastive(Objective):
    """Sentence embeddings for retrieval, from `question, intent` rows or from positive pairs."""

    scale: PositiveFloat = 20.0
    """Multiplies the cosine similarities: the inverse temperature."""
    ignore_labels: Annotated[list[str], OneOrMany] = []
    """Rows with these labels are dropped and counted. `''` stands for a missing label."""

    traits = Traits(
        layouts=("single",),
        needs_labels=True,
        has_classes=False,
        fine_tunes=True,
        needs_global_batch=True,
        keeps_best=False,  # A small split has too few positives to rank checkpoints.
    )

    def get_preprocessing_options(self) -> dict[str, Any]:
        ignored_labels = tuple(sorted(set(map(get_label_key, self.ignore_labels))))
        return {"labelled": "optional", "ignored_labels": ignored_labels}

    def resolve_options(self, task: TaskInfo) -> Self:
        corpus = task.corpus
        if np.bincount(_assign_clusters(corpus, corpus.segments)).max() < 2:
            raise UserError(
                f"{self.name} needs positive pairs, or an intent with two questions, and "
                f"{corpus.name} has none. Set 'label' to the column of intents. An FAQ with one "
                "question for each intent needs no training: run dapt index with any bi-encoder."
            )
        return self

    def select_texts(self, corpus: Corpus) -> Corpus:
        """Leave intents on single texts. The label of a pair is `NEGATIVE_PAIR` or `NO_LABEL`.

        An FAQ loses its answers here, or the split would hold out complete intents by them.
        """
        if (corpus.kind == RecordType.DIALOGUE).any():
            raise UserError(f"{self.name} needs texts or pairs, but {corpus.name} has dialogues.")
        corpus = corpus.reindex_labels(list(merge_spellings(dict.fromkeys(corpus.label_names, 1))))
        label, types = corpus.label.copy(), corpus.record_start_type.copy()
        all_second = np.flatnonzero(types == RecordType.PAIR) + 1
        second = all_second[label[all_second] != NO_LABEL]
        if (positive := self._find_positive_label(corpus, second)) is None:
            label[second - 1], types[second - 1] = label[second], RecordType.TEXT
            return replace(corpus, label=label, record_start_type=types).drop_segments(second)
        if missing_count := len(all_second) - len(second):
            raise UserError(
                f"{self.name}: {missing_count:,} pairs of {corpus.name} have no label, and the "
                "others have one. Label them, or drop them with ignore_labels: ['']."
            )
        label[second] = np.where(label[second] == positive, NO_LABEL, NEGATIVE_PAIR)
        return replace(corpus, label=label)

    def cluster_rows(self, rows: Rows, corpus: Corpus) -> Array:
        return _assign_clusters(corpus, rows.segment)

    def heads(self) -> dict[str, Head]:
        return {}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        """Equal texts share a key, so that a duplicate of a positive is never a negative."""
        corpus, segments = batch.corpus, batch.rows.segment
        is_first, is_second, partners = _find_partners(corpus, segments)
        digests, intents = corpus.digest.view(np.int64), corpus.label[segments]
        keys = np.where(intents >= 0, intents, digests[partners])
        is_anchor = np.where(is_first, partners != segments, ~is_second)
        labels = np.stack([keys, digests[segments], is_anchor, ~is_first], 1)
        return replace(select_targets(batch, READOUT.kind), label=labels)

    def judge(self, forward: ForwardContext) -> LossOutput:
        import torch

        embeddings = compute_logits(forward, self.name, READOUT)
        labels = forward.targets(self.name).label
        all_embeddings, all_labels = forward.gather_targets(self.name, embeddings, labels)
        indices = torch.arange(len(all_labels), device=labels.device)
        positives, negatives = relate_texts(all_labels, indices)
        with torch.autocast(labels.device.type, enabled=False):
            logits = self.scale * all_embeddings @ all_embeddings.T
        # Each positive competes with the negatives alone, and not with the other positives.
        negative_logits = logits.masked_fill(~negatives, MASKED_LOGIT).logsumexp(1, keepdim=True)
        losses = torch.nn.functional.softplus(negative_logits - logits) * positives
        positive_counts = positives.sum(1)
        anchor_losses = losses.sum(1) / positive_counts.clamp(min=1)
        mean_loss = anchor_losses.sum() / positive_counts.count_nonzero().clamp(min=1)
        return LossOutput(mean_loss * len(all_labels), labels, embeddings.detach())

    def build_metric(self) -> NearestNeighborMetric:
        return NearestNeighborMetric()

    def build_predictor_spec(self) -> PredictorSpec:
        # sentence-transformers keeps the head of a long text, and must give the same vectors.
        return PredictorSpec(pipeline="embedding", readout=READOUT, labels=[], truncation="head")

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return np.where(labels[:, IS_ANCHOR], "anchor", "candidate").tolist()

    def _find_positive_label(self, corpus: Corpus, second: Array) -> int | None:
        """Return the positive label of the pairs that end at `second`, or None for FAQ entries."""
        indices = np.unique(corpus.label[second]).tolist()
        names = [corpus.label_names[index] for index in indices]
        if len(names) in (1, 2):
            positive = select_positive_label(names[0], names[1] if names[1:] else "")
            if positive is not None:  # A single label can be the negative one.
                return indices[names.index(positive)] if positive else NO_LABEL
        # The answers of an FAQ follow from its intents, which graded pairs' second texts do not.
        if len(np.unique(corpus.digest[second])) > 2 * len(names) + 1:
            raise UserError(
                f"{self.name}: the pairs of {corpus.name} have the labels {', '.join(names[:5])}. "
                "Label them 1 and 0. If these are intents, set 'text' to the column of questions."
            )
        return None


def _find_partners(corpus: Corpus, segments: Array) -> tuple[Array, Array, Array]:
    """Return masks of pairs' first and second texts, and each text's positive, or else itself."""
    is_first = corpus.record_start_type[segments] == RecordType.PAIR
    is_second = corpus.record_start_type[segments - 1] == RecordType.PAIR
    is_positive = corpus.label[segments + is_first] != NEGATIVE_PAIR
    return is_first, is_second, segments + is_positive * (is_first.astype(int) - is_second)


def _assign_clusters(corpus: Corpus, segments: Array) -> Array:
    """An intent is a cluster, and so is a positive pair."""
    intents, partners = corpus.label[segments], _find_partners(corpus, segments)[2]
    return np.where(intents >= 0, intents, len(corpus.label_names) + np.minimum(segments, partners))
