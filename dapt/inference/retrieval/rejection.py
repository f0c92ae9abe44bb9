"""The rejection threshold, on the similarity of a query's nearest question."""

import logging

import numpy as np

from dapt.inference.retrieval.entries import Faq, normalize_question
from dapt.inference.retrieval.neighbors import VectorSearch
from dapt.inference.retrieval.voting import NEIGHBOR_COUNT
from data_tools.common.ragged import Array

log = logging.getLogger(__name__)
REJECTED_FRACTION = 0.08
"""Of the queries that the FAQ can answer."""
MARGIN_FRACTION = 0.15
SAMPLE_SIZE = 2000


def estimate_threshold(faq: Faq, search: VectorSearch) -> float:
    """Return a threshold from the FAQ alone, with each question as a query against the others."""
    sample = np.random.default_rng(0).permutation(len(faq.questions))[:SAMPLE_SIZE]
    indices, similarities = search.find_neighbors(search.embeddings[sample], NEIGHBOR_COUNT)
    keys = np.array([normalize_question(faq.questions[index]) for index in indices.flat], object)
    own_keys = np.array([normalize_question(faq.questions[index]) for index in sample], object)
    is_other_text = keys.reshape(indices.shape) != own_keys[:, None]
    if not (has_neighbor := is_other_text.any(1)).any():
        log.warning("One question gives no threshold, so no query is rejected. Use --validation.")
        return -1.0
    is_same_intent = faq.intent_array[indices] == faq.intent_array[sample, None]

    def select_nearest(is_eligible: Array) -> Array:
        return np.where(is_eligible, similarities, similarities[:, -1:]).max(1)[has_neighbor]

    other_intent = float(np.median(select_nearest(is_other_text & ~is_same_intent)))
    if (is_other_text & is_same_intent).any(1).mean() < 0.5:
        return other_intent  # Without paraphrases, a query must be nearer than another intent is.
    paraphrase = float(np.quantile(select_nearest(is_other_text), REJECTED_FRACTION))
    # Training pulls a clean FAQ's paraphrases closer together than new queries will be.
    return paraphrase - MARGIN_FRACTION * max(paraphrase - other_intent, 0)


def tune_threshold(scores: Array, has_intent: Array) -> float:
    """Maximize the balanced accuracy of answering the queries that have an intent, and no others.

    If all have one, reject `REJECTED_FRACTION` of them.
    """
    if has_intent.all():
        return float(np.quantile(scores, REJECTED_FRACTION, method="lower"))
    values = np.unique(scores)
    candidates = np.r_[values[0], (values[:-1] + values[1:]) / 2]
    wrongly_rejected, rightly_rejected = (
        np.sort(scores[mask]).searchsorted(candidates) / mask.sum()
        for mask in (has_intent, ~has_intent)
    )
    return float(candidates[np.argmax(rightly_rejected - wrongly_rejected)])
