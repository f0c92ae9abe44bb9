"""Sequence order labels match the corruption of a row, and do not leak through its shape."""

import random
from collections import Counter

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import dapt
from tests.factories import CHAT, write_lines, write_objects
from tests.runs import build_task

CASES = [
    ("sop", "pair"),
    ("sop", "single"),
    ("nsp", "pair"),
    ("reply_shuffle", "dialogue"),
    ("half_swap", "pair"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Queries and replies share a length distribution, so any signal in length is leakage."""
    rng = random.Random(0)

    def sample_text():
        return "".join(rng.sample(CHAT, 2))[: rng.randint(2, 24)]

    dialogues = (
        {"query": sample_text(), "replies": [sample_text() for _ in range(3)]} for _ in range(3000)
    )
    return str(write_objects(tmp_path_factory.mktemp("order") / "a.jsonl", dialogues))


def get_pieces_by_row(batch):
    pieces = zip(batch.piece_start, batch.rows.length, strict=True)
    piece_ids = [tuple(batch.ids[start : start + length]) for start, length in pieces]
    row_ranges = zip(batch.rows.first_piece, batch.rows.piece_count, strict=True)
    return [piece_ids[start : start + count] for start, count in row_ranges]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_labels_do_not_leak_through_row_shape(name, layout, recipe_factory, source, vocabulary):
    task = build_task(recipe_factory(name, source, {"rows": layout}, max_length=24))
    prepared = task.sample_batch(1, range(min(task.sampler.tokens_per_epoch, 140_000)))
    batch, targets = prepared.batch, prepared.targets[name]
    assert 23 <= batch.row_length.max() <= 24, "the longest rows must reach max_length=24"
    shape_features = np.zeros((len(batch.rows), 24, 3), int)
    token_features = [batch.type_ids + 1, batch.positions, batch.ids == vocabulary.sep_id]
    offsets = np.arange(len(batch)) - batch.row_start[batch.row]
    shape_features[batch.row, offsets] = np.stack(token_features, 1)
    first_piece_lengths = batch.rows.length[batch.rows.first_piece]
    length_differences = 2 * first_piece_lengths - batch.row_length
    features = np.c_[shape_features.reshape(len(batch.rows), -1), length_differences]
    features, labels = features[batch.row[targets.start]], targets.label
    tree = DecisionTreeClassifier(max_depth=6, random_state=0).fit(features[::2], labels[::2])
    assert labels.mean() == pytest.approx(0.5, abs=0.03)
    assert tree.score(features[1::2], labels[1::2]) < 0.53


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_label_indicates_whether_row_changed(name, layout, recipe_factory, source):
    baseline_task = build_task(
        recipe_factory("segmentation", source, {"rows": layout}, max_length=128)
    )
    task = build_task(recipe_factory(name, source, {"rows": layout}, max_length=128))
    rows = baseline_task.rows.select_rows(np.arange(300))
    baseline_batch = baseline_task.processor.prepare_batch(rows, baseline_task.training).batch
    original_rows = get_pieces_by_row(baseline_batch)
    prepared = task.processor.prepare_batch(rows, task.training)
    corrupted_rows, targets = get_pieces_by_row(prepared.batch), prepared.targets[name]
    assert len(targets.label) > 200
    for row, label in zip(prepared.batch.row[targets.start], targets.label, strict=True):
        original_ids, corrupted_ids = sum(original_rows[row], ()), sum(corrupted_rows[row], ())
        assert (original_ids != corrupted_ids) == label
        if name != "nsp":
            assert Counter(original_ids) == Counter(corrupted_ids)
        if name in ("nsp", "reply_shuffle"):
            assert original_rows[row][0] == corrupted_rows[row][0]


def test_identical_replies_are_not_shuffled(recipe_factory, tmp_path):
    dialogues = [{"query": text, "replies": ["好的", "好的"]} for text in CHAT]
    source = str(write_objects(tmp_path / "a.jsonl", dialogues))
    prepared = build_task(recipe_factory("reply_shuffle", source)).sample_batch(1, range(999))
    assert not len(prepared.targets["reply_shuffle"].label)


def test_halves_are_split_at_word_boundaries(recipe_factory, tmp_path, vocabulary):
    source = str(write_lines(tmp_path / "a.txt", ["喜欢购买"]))
    for name in ("half_swap", "sop"):
        task = build_task(recipe_factory(name, source, {"validation": source}))
        batch = task.sample_batch(1, range(200)).batch
        rows = {sum(pieces, ()) for pieces in get_pieces_by_row(batch)}
        assert rows == {tuple(vocabulary.encode_text(text)) for text in ("喜欢购买", "购买喜欢")}


@pytest.mark.parametrize(
    ("has_cue", "min_accuracy", "max_accuracy"), [(True, 0.9, 1), (False, 0, 0.65)]
)
def test_reply_shuffle_learns_exactly_when_replies_have_an_order(
    has_cue, min_accuracy, max_accuracy, recipe_factory, tmp_path
):
    """The control: the same dialogues, with each reply's first token in order or at random."""
    rng, dialogues = random.Random(0), []
    for index in range(3000):
        cues = "一二" if has_cue else rng.sample("一二", 2)
        replies = [cue + "".join(rng.sample("房子很好车位不错", 2)) for cue in cues]
        dialogues.append({"query": str(index), "replies": replies})
    source = str(write_objects(tmp_path / "a.jsonl", dialogues))
    recipe = recipe_factory(
        "reply_shuffle", source, train={"steps": 300, "batch_tokens": 400}, dropout=0
    )
    accuracy = dapt.train(recipe)["main"]["reply_shuffle"]["accuracy"]
    assert min_accuracy <= accuracy <= max_accuracy
