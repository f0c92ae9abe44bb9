"""The decision rule of punctuation correction, which changes a mark only at high confidence."""

from collections.abc import Sequence

import numpy as np

from data_tools.common.ragged import Array
from data_tools.punctuation.marks import COMMAS, SENTENCE_ENDS

DEFAULT_CONFIDENCE = 0.99


def select_corrections(
    current: Array, probabilities: Array, label_texts: Sequence[str], min_confidence: float
) -> tuple[Array, Array]:
    """Return the label that should follow each token of a line, and the confidence of a change.

    That confidence is p(new) / (p(new) + p(current)).

    Args:
        current: (tokens,) The label that follows each token now.
        probabilities: (tokens, labels)
        label_texts: The punctuation mark of each label.
    """
    best, best_probabilities = probabilities.argmax(1), probabilities.max(1)
    current_probabilities = probabilities[np.arange(len(best)), current]
    confidences = best_probabilities / (best_probabilities + current_probabilities)
    selected = np.where(confidences > min_confidence, best, current)
    is_comma = np.isin(label_texts, list(COMMAS))[current]
    run_on_confidence = _compute_run_on_confidence(current, is_comma, probabilities)
    if run_on_confidence > min_confidence:  # Such commas locate a mark, but do not identify it.
        is_undecided = is_comma & (selected == current)
        best_marks = probabilities[:, 1:].argmax(1) + 1
        best_marks[-1] = select_final_mark(probabilities[-1], label_texts) or best_marks[-1]
        selected[is_undecided] = best_marks[is_undecided]
        confidences[is_undecided] = run_on_confidence
    return selected, confidences


def select_final_mark(probabilities: Array, label_texts: Sequence[str]) -> int:
    """Return the most probable label that ends a sentence, or 0 if there is none.

    Training rows end at random offsets, so the model does not learn that a line ends a sentence.
    """
    ends_sentence = np.isin(label_texts, list(SENTENCE_ENDS))
    return int(np.where(ends_sentence, probabilities, -1).argmax())


def _compute_run_on_confidence(current: Array, is_comma: Array, probabilities: Array) -> float:
    """Return the posterior probability that the writer used a comma for every mark (一逗到底)."""
    if not is_comma.any() or (current[:-1] > 0).sum() > is_comma[:-1].sum():
        return 0
    at_commas = probabilities[is_comma].astype(float).clip(min=1e-30)
    as_written = at_commas[np.arange(len(at_commas)), current[is_comma]]
    return float(1 / (1 + np.prod(as_written / at_commas[:, 1:].sum(1))))
