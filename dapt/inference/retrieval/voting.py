"""From a query's nearest questions to a ranking of intents."""

from typing import NamedTuple

import numpy as np

from dapt.inference.retrieval.entries import Faq
from data_tools.common.ragged import Array

VOTER_COUNT = 20
NEIGHBOR_COUNT = 100
"""Those after the voters only rank the intents that got no vote."""
MIN_DISTANCE = 1e-6


class RankedIntent(NamedTuple):
    """`entry` is the intent's best question, and `score` its fraction of the votes."""

    intent: int
    entry: int
    score: float


def weigh_votes(similarities: Array) -> Array:
    """Return the inverse cosine distance, so that an exact match outweighs all other voters."""
    return 1 / (1 - similarities[..., :VOTER_COUNT].astype(np.float64)).clip(min=MIN_DISTANCE)


def rank_intents(faq: Faq, entries: Array, weights: Array) -> list[RankedIntent]:
    """Rank the intents of one query's `entries`, of which the first have the vote `weights`.

    An intent's votes are divided by the most voters that it could have. Otherwise, an intent with
    one question would lose to any frequent one.
    """
    intents = faq.intent_array[entries]
    votes = weights / faq.intent_sizes[intents[: len(weights)]].clip(max=VOTER_COUNT)
    votes = np.pad(votes / max(votes.sum(), np.finfo(float).tiny), (0, len(entries) - len(votes)))
    order = np.argsort(-votes, kind="stable")
    scores, best_entries = dict[int, float](), dict[int, int]()
    for intent, entry, vote in zip(
        *(a[order].tolist() for a in (intents, entries, votes)), strict=True
    ):
        scores[intent] = scores.get(intent, 0) + vote
        best_entries.setdefault(intent, entry)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [RankedIntent(intent, best_entries[intent], scores[intent]) for intent in ranked]
