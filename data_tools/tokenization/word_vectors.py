"""word2vec's text format: an optional header of sizes, then a word and its vector per line."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.readers.lines import read_lines


def read_word_vectors(path: Path, ids: Mapping[str, int]) -> tuple[Array, Array]:
    """Return the ids (n,) and vectors (n, width) of the tokens in `ids` that the file contains."""
    vectors: dict[int, Array] = {}
    width = 0
    for line_number, line in read_lines(path):
        word, *values = line.replace("\t", " ").rstrip().split(" ", 1)
        is_header = line_number == 1 and len(line.split()) <= 2
        if is_header or word not in ids or ids[word] in vectors:
            continue
        try:
            vector = np.array("".join(values).split(), np.float32)
        except ValueError:
            vector = np.zeros(0, np.float32)
        width = width or len(vector)
        if not width or len(vector) != width or not np.isfinite(vector).all():
            raise UserError(
                f"{path}, line {line_number}: expected a word and {width or 'its'} numbers. "
                "Save the vectors in word2vec's text format."
            )
        vectors[ids[word]] = vector
    if len(vectors) < 2:
        raise UserError(
            f"{path} has no vectors for this model's tokens. "
            "`dapt data vocab --mode mixed` adds words as tokens."
        )
    return np.array(list(vectors)), np.stack(list(vectors.values()))
