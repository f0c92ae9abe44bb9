"""Token statistics of a corpus."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, sum_segments
from data_tools.common.records import Record, split_into_blocks
from data_tools.tokenization.tokens import Vocabulary

STANDARD_LENGTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
LENGTH_QUANTILE = 0.99
MAX_LISTED_UNKNOWNS = 20


def describe_corpus(records: Iterable[Record], vocabulary: Vocabulary) -> dict[str, Any]:
    """Return length, duplicate and unknown-token statistics as a JSON-serializable dictionary.

    A row is a line, a pair or a dialogue, and its length includes [CLS] and [SEP].
    """
    lengths, digests, token_count = [], [], 0
    unknown_counts: Counter[str] = Counter()
    for block in split_into_blocks(
        record for record in records if any(map(str.strip, record.texts))
    ):
        texts = [text for record in block for text in record.texts]
        tokens = vocabulary.tokenize_texts(texts)
        text_counts = np.array([len(record.texts) for record in block])
        lengths.append(sum_segments(tokens.counts, text_counts) + text_counts + 1)
        keys = ("\n".join(map(str.strip, record.texts)).encode() for record in block)
        digests.append(np.fromiter(map(xxh3_64_intdigest, keys), np.uint64))
        unknown_counts.update(tokens.get_token_texts(tokens.ids == vocabulary.unknown_id, texts))
        token_count += len(tokens.ids)
    if not token_count:
        raise UserError("The input contains no text. Add text, or specify another file.")
    length = np.concatenate(lengths)
    quantiles = {"min": 0, "median": 0.5, "p90": 0.9, "p99": LENGTH_QUANTILE, "max": 1}
    summary = {k: int(np.quantile(length, q, method="inverted_cdf")) for k, q in quantiles.items()}
    limits = (limit for limit in STANDARD_LENGTHS if limit >= summary["p99"])
    return {
        "rows": len(length),
        "tokens": token_count,
        "duplicates": len(length) - len(np.unique(np.concatenate(digests))),
        "length": summary | {"mean": round(float(length.mean()), 1)},
        "histogram": _compute_histogram(length),
        "suggested_max_length": next(limits, STANDARD_LENGTHS[-1]),
        "unknown_share": unknown_counts.total() / token_count,
        "unknown_tokens": dict(unknown_counts.most_common(MAX_LISTED_UNKNOWNS)),
    }


def _compute_histogram(lengths: Array) -> dict[str, int]:
    names = [*(f"≤{edge}" for edge in STANDARD_LENGTHS), f">{STANDARD_LENGTHS[-1]}"]
    counts = np.bincount(np.searchsorted(STANDARD_LENGTHS, lengths))
    return dict(zip(names, counts.tolist(), strict=False))
