"""The units of resampling in a test set: questions, or else rows."""

from typing import NamedTuple

import numpy as np

from dapt.training.run_config import RunConfig
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, get_segment_ids, is_member, sum_segments


class Units(NamedTuple):
    """The units of the first task's test rows.

    Attributes:
        ids: (targets,) The unit of each target.
        is_in_training: (units,) Whether some row of the unit has all its texts in training data.
    """

    ids: Array
    is_in_training: Array


def assign_test_units(config: RunConfig) -> Units:
    """Return the units of a `config` whose first task is blind."""
    task = config.first_task
    corpus = task.test
    assert corpus, "the task must be blind"
    if not len(rows := task.processor.build_rows(corpus)):
        raise UserError(f"{corpus.name} has nothing to score. Do its questions have replies?")
    corpora = [
        side for other in config.tasks.values() for side in (other.training, other.validation)
    ]
    training_digests = np.concatenate([side.digest[side.segments] for side in corpora])
    is_new = ~is_member(corpus.digest[rows.segment], training_digests) & (rows.length > 0)
    row_is_in_training = sum_segments(is_new, rows.piece_count) == 0
    if not task.processor.labelled:
        return Units(get_segment_ids(rows.length), row_is_in_training)
    row_units = np.unique(corpus.digest[rows.segment[rows.first_piece]], return_inverse=True)[1]
    ids = row_units.repeat(np.maximum(rows.piece_count - 1, 1))
    return Units(ids, np.bincount(row_units, row_is_in_training) > 0)
