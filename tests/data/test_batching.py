"""Property-based tests of row layouts, sequence packing and sampling."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dapt.data.batch import Batch, Targets
from dapt.data.layouts import build_rows
from dapt.data.packing import PreparedBatch, shard_rows
from dapt.data.placement import arrange_in_static_bins, arrange_in_stream, arrange_in_tight_bins
from dapt.data.sampling import RowSampler, Schedule
from data_tools.common.ragged import expand_ranges, get_segment_offsets
from data_tools.common.records import Record, RecordType
from data_tools.corpus.corpus_builder import build_corpus_in_memory
from tests.runs import build_task

RECORD_LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=6)
CORPUS_LENGTHS = st.lists(RECORD_LENGTHS, min_size=1, max_size=6)


def build_dialogue_corpus(lengths, vocabulary):
    """`lengths` has, for each record, the token count of each segment."""
    texts = (["好" * length for length in record_lengths] for record_lengths in lengths)
    records = (Record(segments, Path("a"), 1, RecordType.DIALOGUE) for segments in texts)
    return build_corpus_in_memory(records, vocabulary, "a")


@pytest.mark.parametrize("layout", ["single", "pair", "dialogue", "document"])
@given(lengths=CORPUS_LENGTHS, max_length=st.integers(8, 50))
def test_build_rows_keeps_all_unlabelled_tokens(layout, lengths, max_length, vocabulary):
    corpus = build_dialogue_corpus(lengths, vocabulary)
    rows = build_rows(corpus, layout, max_length, labelled=False)
    assert rows.count_tokens().max(initial=0) <= max_length
    assert set(expand_ranges(rows.start, rows.length)) == set(range(len(corpus.ids)))


@pytest.mark.parametrize("layout", ["pair", "dialogue"])
@given(lengths=CORPUS_LENGTHS, max_length=st.integers(8, 50))
def test_build_rows_includes_each_labelled_reply_once_after_its_query(
    layout, lengths, max_length, vocabulary
):
    corpus = build_dialogue_corpus(lengths, vocabulary)
    rows = build_rows(corpus, layout, max_length, labelled=True)
    assert rows.count_tokens().max(initial=0) <= max_length
    is_reply = get_segment_offsets(rows.piece_count) > 0
    reply_segments = np.flatnonzero(corpus.record_start_type == 0)
    assert rows.segment[is_reply].tolist() == reply_segments.tolist()
    query_segments = corpus.first_segment[corpus.find_records(rows.segment)]
    assert np.array_equal(rows.segment[rows.first_piece].repeat(rows.piece_count), query_segments)
    assert (rows.length > 0).tolist() == (corpus.length[rows.segment] > 0).tolist()


def test_batch_special_tokens_and_type_ids_match_tokenizer(vocabulary, tokenizer):
    corpus = build_dialogue_corpus([[3, 2]], vocabulary)
    batch = Batch(build_rows(corpus, "pair", 16, False), corpus, vocabulary, 16, True)
    expected = tokenizer("好好好", "好好")
    assert batch.ids.tolist() == expected.input_ids
    assert batch.type_ids.tolist() == expected.token_type_ids


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=40),
    shard_count=st.integers(1, 4),
    arrange_rows=st.sampled_from(
        [
            arrange_in_tight_bins,
            arrange_in_stream,
            partial(arrange_in_static_bins, token_count=100, max_length=62),
        ]
    ),
)
def test_pack_rows_keeps_rows_contiguous_and_targets_aligned(
    lengths, shard_count, arrange_rows, vocabulary
):
    corpus = build_dialogue_corpus([lengths], vocabulary)
    batch = Batch(build_rows(corpus, "single", 64, False), corpus, vocabulary, 64, True)
    batch.ids[:] = np.arange(len(batch)) + 1
    targets = {"all": Targets(np.arange(len(batch)), batch.ids)}
    packed_ids = []
    for row_indices in shard_rows(batch, shard_count):
        packed = PreparedBatch(batch, targets).pack_rows(row_indices, arrange_rows)
        packed_targets = packed.targets["all"]
        token_indices = packed.output_indices[packed_targets.state_indices]
        assert np.array_equal(packed.input_ids[token_indices], packed_targets.label)
        for row_id in range(1, packed.row_ids.max() + 1):
            bin_indices, offsets = np.nonzero(packed.row_ids == row_id)
            assert len(set(bin_indices)) == 1
            position_ids = packed.position_ids[packed.row_ids.ravel() == row_id]
            assert np.array_equal(position_ids, offsets - offsets[0])
        packed_ids += packed.input_ids[packed.row_ids.ravel() > 0].tolist()
    assert sorted(packed_ids) == batch.ids.tolist()


@given(st.integers(512, 100_000))
def test_arrange_in_stream_uses_few_capacities_and_bounds_padding(token_count):
    counts = range(token_count - 128, token_count + 128, 7)
    capacities = [arrange_in_stream(np.array([count])).width for count in counts]
    assert len(set(capacities)) <= 3
    for count, capacity in zip(counts, capacities, strict=True):
        assert count <= capacity < count + max(128, count / 64)


def test_pack_micro_batches_fills_bins_above_93_percent(recipe_factory):
    (packed,) = build_task(recipe_factory()).sample_batch(1, range(2000)).pack_micro_batches(1)
    assert (packed.row_ids > 0).mean() > 0.93


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(9, 200))
def test_row_sampler_yields_each_row_once_per_epoch_for_any_batch_size(row_lengths, batch_tokens):
    sampler, token_count = RowSampler(np.array(row_lengths), 0, "task"), 3 * sum(row_lengths)
    starts = range(0, token_count, batch_tokens)
    token_ranges = [range(start, min(start + batch_tokens, token_count)) for start in starts]
    row_indices = np.concatenate([sampler.sample_rows(token_range) for token_range in token_ranges])
    assert np.array_equal(row_indices, sampler.sample_rows(range(token_count)))
    for epoch_indices in row_indices.reshape(3, -1):
        assert sorted(epoch_indices) == list(range(len(row_lengths)))


def test_row_sampler_order_differs_by_epoch_and_seed():
    samplers = [RowSampler(np.ones(50), seed, "task") for seed in (0, 1)]
    epoch_orders = np.reshape([sampler.sample_rows(range(100)) for sampler in samplers], (4, 50))
    assert len({tuple(order) for order in epoch_orders}) == 4


def test_round_robin_schedule_continues_each_task_token_range():
    schedule = Schedule([["a"], ["a"], ["b", "c"]], 100)
    assert [schedule.get_token_ranges(step) for step in (1, 2, 3, 4, 6)] == [
        {"a": range(100)},
        {"a": range(100, 200)},
        {"b": range(50), "c": range(50)},
        {"a": range(200, 300)},
        {"b": range(50, 100), "c": range(50, 100)},
    ]
    assert schedule.count_steps(2, {"a": 1000, "b": 400, "c": 10}) == 16 * 3


def test_shuffled_schedule_preserves_task_weights_and_depends_on_seed():
    def list_task_ranges(seed):
        schedule = Schedule([["a"], ["a"], ["b"]], 10, seed)
        return [item for step in range(1, 61) for item in schedule.get_token_ranges(step).items()]

    task_ranges = list_task_ranges(0)
    assert task_ranges == list_task_ranges(0) != list_task_ranges(1)
    assert Counter(task for task, _ in task_ranges) == {"a": 40, "b": 20}
    starts = [token_range.start for task, token_range in task_ranges if task == "a"]
    assert starts == list(range(0, 400, 10))
