"""The scores of an index on labelled queries, and the entries whose intent is probably wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dapt.inference.retrieval.entries import NO_INTENT, Faq
from dapt.inference.retrieval.neighbors import VectorSearch
from dapt.inference.retrieval.voting import VOTER_COUNT, RankedIntent
from dapt.metrics.scores import compute_class_scores
from data_tools.common.ragged import Array

CURVE_POINT_COUNT = 20
MAX_CHECKED_ENTRIES = 20_000
MIN_NEIGHBOR_COUNT = 2


def compute_ranking_scores(
    labels: Array, rankings: Sequence[Sequence[RankedIntent]], scores: Array, threshold: float
) -> dict[str, Any]:
    """Recall, MRR and macro F1 ignore the threshold, and the queries with `NO_INTENT`."""
    has_intent, is_answered = labels != NO_INTENT, scores >= threshold
    ranks = np.array(
        [
            next((rank for rank, item in enumerate(ranking, 1) if item.intent == label), np.inf)
            for label, ranking in zip(labels.tolist(), rankings, strict=True)
        ]
    )
    report: dict[str, Any] = {"count": len(labels), "threshold": threshold}
    if has_intent.any():
        predictions = np.array([ranking[0].intent for ranking in rankings])
        by_intent = compute_class_scores(labels[has_intent], predictions[has_intent])
        report |= {
            "recall_at_1": float(np.mean(ranks[has_intent] == 1)),
            "recall_at_5": float(np.mean(ranks[has_intent] <= 5)),
            "mrr": float(np.mean(1 / ranks[has_intent])),
            "macro_f1": float(np.mean([by_intent[i]["f1"] for i in np.unique(labels[has_intent])])),
            "answered": float(is_answered[has_intent].mean()),
            "accuracy_when_answered": float(np.mean((ranks == 1)[is_answered].tolist() or [0])),
            "curve": _compute_curve(ranks == 1, scores),
        }
    if not has_intent.all():
        report["count_without_intent"] = int((~has_intent).sum())
        report["rejected_without_intent"] = float((~is_answered[~has_intent]).mean())
    return report


def find_suspect_entries(faq: Faq, search: VectorSearch, candidates: Array) -> list[dict[str, Any]]:
    """Return the entries of which most neighbors have one other intent, the clearest first.

    An entry has at most as many neighbors as its intent has other entries, so that a small intent
    is not suspect for its size. A large FAQ has only its `candidates` checked.
    """
    is_small = len(faq.questions) <= MAX_CHECKED_ENTRIES
    entries = np.arange(len(faq.questions)) if is_small else np.unique(candidates)
    neighbors = search.find_neighbors(search.embeddings[entries], VOTER_COUNT + 1).indices
    suspects = []
    for entry, row in zip(entries.tolist(), neighbors, strict=True):
        intent = faq.intent_ids[entry]
        count = min(faq.intent_sizes[intent] - 1, VOTER_COUNT)
        if count < MIN_NEIGHBOR_COUNT:
            continue
        intents, votes = np.unique(faq.intent_array[row[row != entry][:count]], return_counts=True)
        if (majority := intents[votes.argmax()]) != intent and 2 * votes.max() > count:
            suspect = {"question": faq.questions[entry], "intent": faq.intents[intent]}
            fraction = float(votes.max() / count)
            suspects.append(suspect | {"suggested": faq.intents[majority], "fraction": fraction})
    return sorted(suspects, key=lambda suspect: suspect["fraction"], reverse=True)


def _compute_curve(is_correct: Array, scores: Array) -> list[dict[str, float]]:
    """Return the accuracy on the answered queries, at thresholds that answer ever more of them."""
    fractions = np.linspace(1, 0, CURVE_POINT_COUNT + 1)[1:]
    return [
        {
            "threshold": threshold,
            "coverage": float(np.mean(scores >= threshold)),
            "accuracy": float(is_correct[scores >= threshold].mean()),
        }
        for threshold in np.unique(np.quantile(scores, fractions, method="higher"))[::-1].tolist()
    ]
