"""The tokens that a readout reads, the same in training and in inference."""

from typing import Literal

import numpy as np

from dapt.data.batch import Batch, Targets
from dapt.data.templates import PromptTemplate

ReadoutKind = Literal["cls", "mean", "reply_mean", "token", "crf", "verbalizer"]
"""How hidden states become outputs.

`cls` and `mean` give one output for each row, and `reply_mean` one for each reply of a dialogue.
`token` and `crf` give one for each text token. `verbalizer` reads a template's [MASK] tokens.
"""


def select_targets(
    batch: Batch, kind: ReadoutKind, template: PromptTemplate | None = None
) -> Targets:
    """Return unlabelled targets in row order. `verbalizer` applies `template` to `batch` first."""
    match kind:
        case "cls":
            return Targets(batch.row_start)
        case "mean":
            return Targets(batch.row_start, length=batch.row_length)
        case "reply_mean":  # An empty reply is read from its [SEP].
            pieces = batch.rows.find_labelled_pieces()
            return Targets(batch.piece_start[pieces], length=batch.rows.length[pieces].clip(min=1))
        case "verbalizer":
            assert template, "a verbalizer readout needs a template"
            return template.apply_to_batch(batch)
        case "token" | "crf":
            return Targets(np.flatnonzero(batch.is_text))
