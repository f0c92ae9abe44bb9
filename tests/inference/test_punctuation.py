"""Punctuation restoration and correction: training on plain text, and invariants on any text."""

import json
import random

import numpy as np
import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dapt
from dapt.data.windows import build_windows
from dapt.inference.pipelines.punctuation_correction import DEFAULT_CONFIDENCE, select_corrections
from data_tools.common.ragged import expand_ranges, get_segment_offsets
from data_tools.punctuation.edits import apply_edits, corrupt_marks
from data_tools.punctuation.marks import PAUSES, MarkSet
from tests.factories import build_punctuated_text, write_lines
from tests.runs import build_task, run_python, train_model

BASIC_MARKS = MarkSet.from_definition("basic")
ATOMIC_SPANS = [
    *("3.5万", "1,200", "12:30", "2024年3月5日", "70%", "三十五"),
    *("iPhone15", "don't", "cafe\u0301"),
    *("https://a.example/b?c=1&d=2", "www.example.com", "li.lei@example.com"),
    *("👨\u200d👩\u200d👧", "👍🏽", "🇨🇳", "1\ufe0f\u20e3"),
]
TEXT_FRAGMENTS = st.characters(codec="utf-8") | st.sampled_from(
    [*"房子很好吗，。？,.! \n\r“”（）…", *ATOMIC_SPANS]
)
ANY_TEXT = st.lists(TEXT_FRAGMENTS, max_size=40).map("".join)


def remove_characters(characters, text):
    return "".join(character for character in text if character not in characters)


@settings(max_examples=400)
@given(ANY_TEXT)
@example("用iPhone付3.5万 \u200b好🏠\r")
def test_restoration_only_inserts_marks_and_never_next_to_a_pause(random_model, text):
    ((_, edits),) = random_model.edits([text])
    result = apply_edits(text, edits)
    inserted_indices = {edit.position + index for index, edit in enumerate(edits)}
    remaining = (character for i, character in enumerate(result) if i not in inserted_indices)
    assert "".join(remaining) == text
    for index in inserted_indices:
        assert result[index] in "，。？"
        neighbors = result[:index].rstrip()[-1:] + result[index + 1 :].lstrip()[:1]
        assert not set(neighbors) & set(PAUSES)
    grapheme_ends = {match.end() for match in regex.finditer(r"\X", text)}
    assert {edit.position for edit in edits} <= grapheme_ends


@settings(max_examples=200)
@given(st.lists(st.sampled_from(ATOMIC_SPANS), min_size=1, max_size=5), st.booleans())
def test_marks_never_split_numbers_addresses_words_or_emoji(random_model, spans, correct):
    result = random_model.punctuate("好" + "房子".join(spans) + "吗", correct)
    assert regex.search(".*".join(map(regex.escape, spans)), result)


@settings(max_examples=400)
@given(ANY_TEXT)
def test_correction_changes_only_marks(random_model, text):
    result = random_model.punctuate(text, correct=True)
    marks = BASIC_MARKS.canonical_marks
    assert remove_characters(marks, result) == remove_characters(marks, text)
    adjacent_pauses = regex.compile(f"[{PAUSES}](?=[{PAUSES}])")
    assert len(adjacent_pauses.findall(result)) <= len(adjacent_pauses.findall(text))


@given(st.lists(st.integers(0, 90), min_size=1, max_size=5), st.integers(6, 30))
def test_windows_select_each_token_once_with_context_on_both_sides(lengths, width):
    lengths = np.array(lengths)
    rows, selected = build_windows(lengths.cumsum() - lengths, lengths, width)
    token_indices = expand_ranges(rows.start, rows.length)[selected]
    assert token_indices.tolist() == list(range(lengths.sum()))
    left_context, margin = get_segment_offsets(rows.length)[selected], width // 5
    right_context = rows.length.repeat(rows.length)[selected] - 1 - left_context
    offsets = get_segment_offsets(lengths)
    offsets_from_end = lengths.repeat(lengths) - 1 - offsets
    assert (left_context >= offsets.clip(max=margin)).all()
    assert (right_context >= offsets_from_end.clip(max=margin)).all()
    assert rows.length.max(initial=0) <= width


def test_punctuate_restores_end_of_long_text(punctuation_model):
    text = build_punctuated_text(random.Random(1), 1500)
    assert punctuation_model.punctuate(remove_characters("，。？", text))[-2000:] == text[-2000:]
    assert punctuation_model.evaluate([text])["macro_f1"] > 0.98


def test_punctuate_preserves_line_breaks(punctuation_model):
    texts = ["", "房子和车位还有吗\r\n \n因为阳台很好所以厨房不错"]
    expected = ["", "房子和车位还有吗？\r\n \n因为阳台很好，所以厨房不错。"]
    assert punctuation_model.punctuate(texts) == expected


def test_noisy_training_text_has_same_labels_as_clean_text(recipe_factory, tmp_path):
    def read_ids_and_tags(name, lines):
        source = str(write_lines(tmp_path / name, lines))
        corpus = build_task(recipe_factory("punctuation", source, {"validation": source})).training
        return corpus.ids.tolist(), corpus.tags.tolist()

    expected = read_ids_and_tags("clean.txt", ["你好，要3.5万吗？好的。"])
    assert expected[1] == [0, 1, 0, 0, 0, 0, 0, 3, 0, 2]
    assert read_ids_and_tags("dirty.txt", ["你 好 , 要“3.5万”吗 !?", "", "好的！！"]) == expected
    unmarked = [f"{character}\tO" for character in "要3.5万"]
    tags = ["你\tO", "好\t，", *unmarked, "吗\t？", "好\tO", "的\t。"]
    assert read_ids_and_tags("a.tagged", tags) == expected
    xml = "<doc><seg>你好：要3.5万吗？</seg><seg>好的；</seg></doc>"
    assert read_ids_and_tags("a.xml", [xml]) == expected


def test_training_row_ends_are_independent_of_marks(recipe_factory):
    task = build_task(recipe_factory("punctuation", "marks.txt"))
    prepared = task.sample_batch(1, range(60_000))
    batch, labels = prepared.batch, prepared.targets["punctuation"].label
    row_end_labels = labels[batch.rows.length.cumsum() - 1]
    assert (row_end_labels > 0).mean() == pytest.approx((labels > 0).mean(), abs=0.04)


@pytest.mark.parametrize(
    ("marks", "text"),
    [("english", "a VIP, my phone? so it is. "), (["、", "！"], "房子、车位和阳台很好！")],
)
def test_punctuate_supports_other_mark_sets(marks, text, recipe_factory, tmp_path):
    source = str(write_lines(tmp_path / "a.txt", [text * 3] * 60))
    objective, train = {"name": "punctuation", "marks": marks}, {"steps": 60, "learning_rate": 8e-3}
    punctuation_model = dapt.load(
        train_model(recipe_factory(objective, source, {"validation": source}, train))
    )
    assert punctuation_model.punctuate(remove_characters(",.?、！", text * 2)) == text * 2


def test_correction_is_scored_against_uncorrected_text(punctuation_model, data):
    for corruption in ("commas", "random"):
        report = punctuation_model.evaluate(data / "marks.txt", corrupt=corruption, confidence=0.6)
        assert report["f1"] > 0.95 > report["uncorrected_f1"]
        assert report["errors_fixed"] > 0.8
        assert report["good_marks_broken"] < 0.02
    assert punctuation_model.evaluate(data / "marks.txt", corrupt="none")["edits_per_mark"] < 0.02
    strict_report = punctuation_model.evaluate(data / "marks.txt", corrupt="commas", confidence=1)
    assert strict_report["f1"] == strict_report["uncorrected_f1"]
    assert strict_report["errors_fixed"] == 0


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("，，，，，，", "。。。。。。"),
        ("，，，，，。", "。。。。。。"),
        ("，，。", "，，。"),
        ("，，，。，，，，。", "，，，。，，，，。"),
    ],
)
def test_correction_pools_probabilities_only_in_comma_only_lines(marks, expected):
    label_ids = np.array([BASIC_MARKS.labels.index(mark) for mark in marks])
    probabilities = np.tile([0.1, 0.2, 0.6, 0.1], (len(marks), 1))
    labels = BASIC_MARKS.labels
    selected_ids, _ = select_corrections(label_ids, probabilities, labels, DEFAULT_CONFIDENCE)
    assert "".join(labels[label_id] for label_id in selected_ids) == expected


@given(ANY_TEXT, st.sampled_from(["commas", "random"]))
def test_corruption_changes_only_marks(text, corruption):
    corrupted = corrupt_marks(text, BASIC_MARKS, corruption, np.random.default_rng(0), rate=0.8)
    ignored = [*BASIC_MARKS.canonical_marks, *" \t\u3000"]
    assert remove_characters(ignored, corrupted) == remove_characters(ignored, text)


def test_punctuate_formats_edits_as_json_and_html(punctuation_directory, run_command, tmp_path):
    lines = ["房子和车位还有吗，因为阳台很好，所以厨房不错。", "<b>&"]
    file = write_lines(tmp_path / "a.txt", lines)
    options = [
        "punctuate",
        punctuation_directory,
        file,
        "--correct",
        "--confidence",
        0.6,
        "--format",
    ]
    first_result = json.loads(run_command(*options, "json")[1].splitlines()[0])
    assert first_result["text"] == "房子和车位还有吗？因为阳台很好，所以厨房不错。"
    edits = [(edit["position"], edit["old"], edit["new"]) for edit in first_result["edits"]]
    assert edits == [(8, "，", "？")]
    html = run_command(*options, "html")[1]
    assert regex.search("吗<del[^>]*>，</del><ins[^>]*>？</ins>因", html)
    assert "<b>" not in html and "&lt;" in html


def test_punctuate_reads_gbk_from_stdin(punctuation_directory):
    text = "房子和车位还有吗\r\n\r\n因为阳台很好所以厨房不错".encode("gbk")
    process = run_python("-m", "dapt", "punctuate", punctuation_directory, input=text, text=False)
    assert process.stdout.decode() == "房子和车位还有吗？\n\n因为阳台很好，所以厨房不错。\n"
    assert not process.stderr
