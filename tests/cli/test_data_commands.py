"""`dapt data ref`, `new-words`, `pairs`, `stats` and `corrupt`, and the cleaning options."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import dapt
from data_tools.common.errors import UserError
from data_tools.mining import nearest_neighbors, new_words
from data_tools.mining.pairs import mine_pairs
from data_tools.readers import read_records, read_texts
from data_tools.readers.source import Source
from data_tools.tokenization.segmenter import Segmenter
from tests.factories import CHAT, NOUNS, POSITIVE_WORDS, write_lines, write_objects
from tests.runs import build_task

NEW_WORDS = ["兴高采烈表情", "国庆投票券", "vip专区"]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_ref_writes_expected_positions(run_command, models, tmp_path):
    texts = ["我喜欢你", "", "兴高采烈表情怎么购买", "我需要一张国庆投票券", "iPhone\u2029需要"]
    options = ["--dictionary", write_lines(tmp_path / "words.txt", NEW_WORDS[:2])]
    arguments = ["data", "ref", write_lines(tmp_path / "a.txt", texts), "--model", models["bert"]]
    expected = ["[3]", "", "[2, 3, 4, 5, 6, 8, 10]", "[3, 5, 7, 8, 9, 10]", "[4]"]
    assert run_command(*arguments, *options)[1].splitlines() == expected
    first = run_command(*arguments, "--with-text")[1].partition("\n")[0]
    assert json.loads(first) == {"text": "我喜欢你", "chinese_ref": [3]}


def test_ref_gives_same_word_flags_as_dictionary(
    run_command, models, recipe_factory, data, tmp_path
):
    words, ref = write_lines(tmp_path / "words.txt", ["这套房子", "看房"]), tmp_path / "chat.ref"
    options = ["--model", models["bert"], "--dictionary", words, "--output", ref]
    run_command("data", "ref", data / "chat.txt", *options)
    by_reference = build_task(recipe_factory(source={"path": "chat.txt", "ref": str(ref)})).training
    by_dictionary = build_task(recipe_factory(dictionary=str(words)))
    is_chinese = by_dictionary.processor.vocabulary.is_chinese[by_reference.ids]
    assert np.array_equal(by_reference.flags[is_chinese], by_dictionary.training.flags[is_chinese])
    assert not np.array_equal(by_reference.flags, build_task(recipe_factory()).training.flags)


@pytest.fixture
def noisy_texts():
    rng, filler = random.Random(0), [chr(code) for code in range(0x6000, 0x6200)]

    def generate_noise():
        return "".join(rng.choices(filler, k=6))

    words = [*NEW_WORDS[:1] * 60, *NEW_WORDS[1:] * 30, *["喜欢", "WiFi"] * 60]
    return [generate_noise() + word + generate_noise() for word in words] + [
        "太少见的" + generate_noise()
    ] * 3


@pytest.mark.parametrize("block_size", [7, 10**5])
def test_find_new_words_ranks_inserted_words(block_size, noisy_texts, monkeypatch):
    monkeypatch.setattr(new_words, "TEXTS_PER_BLOCK", block_size)
    words_found = list(new_words.find_new_words(noisy_texts, Segmenter()))
    assert words_found[0] == NEW_WORDS[0]
    assert sorted(words_found) == sorted(NEW_WORDS)


def test_new_words_omits_phrases_and_fragments_unless_asked(noisy_texts, run_command, tmp_path):
    rng, characters = random.Random(0), [chr(code) for code in range(0x6000, 0x6200)]
    phrases = ["的时候", "可以看", "这套房子", "价格高", "明天看房", "300万"]
    texts = [rng.choice(characters) + phrase + rng.choice(characters) for phrase in phrases * 30]
    # The first character completes a dictionary word, which is too rare to be joined itself.
    texts += [f"{prefix}路小学{rng.choice(characters)}" for prefix in "铁公道马线电思走出"]
    file = write_lines(tmp_path / "a.txt", noisy_texts + texts)
    words, everything = (
        set(run_command("data", "new-words", file, *flags)[1].split())
        for flags in ([], ["--keep-phrases"])
    )
    assert words == set(NEW_WORDS)
    assert everything == {*NEW_WORDS, *phrases, "路小学"}


def test_find_new_words_skips_piece_with_one_context():
    texts = [f"{chr(0x6000 + n)}投票券的" + "的" * 40 for n in range(50)]
    assert list(new_words.find_new_words(texts, Segmenter())) == []


def test_new_words_writes_user_dictionary(run_command, noisy_texts, tmp_path):
    file, words = write_lines(tmp_path / "a.txt", noisy_texts), tmp_path / "words.txt"
    run_command("data", "new-words", file, "--output", words)
    assert Segmenter([words]).split_words("我需要一张国庆投票券")[-1] == "国庆投票券"
    assert run_command("data", "new-words", file, "--top", 1)[1] == NEW_WORDS[0] + "\n"
    assert "No new word" in run_command("data", "new-words", file, "--dictionary", words)[2]
    assert "No new word" in run_command("data", "new-words", write_lines(file, []))[2]


@pytest.fixture
def faq(tmp_path):
    rows = [
        {"question": thing + word, "intent": thing} for thing in NOUNS for word in POSITIVE_WORDS
    ]
    return write_objects(tmp_path / "faq.jsonl", [*rows, {"question": "你好", "intent": "其他"}])


@pytest.mark.parametrize("by_model", [False, True])
def test_pairs_writes_similarity_training_data(
    by_model, faq, run_command, models, recipe_factory, tmp_path
):
    options = ["--negatives", 2, "--positives", 5, *["--model", models["bert"]] * by_model]
    run_command("data", "pairs", faq, *options, "--output", tmp_path / "pairs.jsonl")
    pairs = [
        tuple(entry.values())[:3]
        for entry in parse_json_lines((tmp_path / "pairs.jsonl").read_text())
    ]
    assert len(set(pairs)) == len(pairs)
    assert Counter(label for *_, label in pairs) == {1: 18 * 2, 0: 19 * 2}
    assert all(a != b and (a[:2] == b[:2]) == label for a, b, label in pairs)
    is_hard = [a[2:] == b[2:] for a, b, label in pairs if not label and a != "你好"]
    assert np.mean(is_hard) > (0.7 if by_model else 0.99)
    assert dapt.train(recipe_factory("similarity", str(tmp_path / "pairs.jsonl")))["main"][
        "similarity"
    ]


def test_hard_negatives_are_exact_in_one_leaf_and_approximate_in_many(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(100, 16)).repeat(10, 0) + rng.normal(size=(1000, 16)) / 4
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cluster = rng.integers(5, size=1000)
    similarity = np.where(cluster[:, None] == cluster, -np.inf, vectors @ vectors.T)
    exact = np.argsort(-similarity, 1)[:, :3]
    assert np.array_equal(nearest_neighbors.find_hard_negatives(vectors, cluster, 3, rng), exact)
    monkeypatch.setattr(nearest_neighbors, "LEAF_SIZE", 100)
    approximate = nearest_neighbors.find_hard_negatives(vectors, cluster, 3, rng)
    assert (approximate[:, 0] == exact[:, 0]).mean() > 0.9
    assert all(len(set(row)) == 3 for row in approximate)


def test_mine_pairs_gives_every_question_valid_negative(tmp_path, monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "LEAF_SIZE", 8)
    rows = [f"{text},多" for text in CHAT] + ["孤单,少", "两边,少", "两边,多"]
    records = read_records(Source(path=write_lines(tmp_path / "a.csv", ["text,label", *rows])))
    negatives = {a: b for a, b, label, _ in mine_pairs(records) if not label}
    assert negatives.pop("孤单") in CHAT
    assert negatives == dict.fromkeys(CHAT, "孤单")


def test_pairs_rejects_unlabelled_input(run_command, data):
    status, _, stderr = run_command("data", "pairs", data / "chat.txt")
    assert status == 1
    assert "line 1: each row needs one question and its cluster" in stderr


def test_stats_reports_lengths_duplicates_and_unknown_tokens(run_command, models, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["你好", "", "你好 ", "好" * 40 + "“🏠", "“"])
    _, stdout, histogram = run_command("data", "stats", file, "--model", models["bert"])
    report = json.loads(stdout)
    assert (report["rows"], report["tokens"], report["duplicates"]) == (4, 47, 1)
    assert report["histogram"] == {"≤16": 3, "≤32": 0, "≤48": 1}
    assert (report["length"]["max"], report["suggested_max_length"]) == (44, 48)
    assert (report["unknown_tokens"], report["unknown_share"]) == ({"“": 2, "🏠": 1}, 3 / 47)
    assert "█" in histogram


def test_corrupt_changes_marks_deterministically(run_command, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["他说：“要3.5万吗？”好。再见！", "", *CHAT])
    commas = run_command("data", "corrupt", file, "--how", "commas")[1].splitlines()
    assert commas[:2] == ["他说：“要3.5万吗，”好，再见，", ""]
    first, repeated, other = (
        run_command("data", "corrupt", file, "--seed", n)[1] for n in (0, 0, 1)
    )
    assert first == repeated != other
    changed_fraction = np.mean([a != b for a, b in zip(first.splitlines()[2:], CHAT, strict=True)])
    assert 0.1 < changed_fraction < 0.45


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("电话13800138000或+86 138-0013-8000", "电话PHONE或PHONE"),
        ("座机010-12345678，（0755）1234567，400-123-4567", "座机PHONE，PHONE，PHONE"),
        ("打１３８００１３８０００", "打PHONE"),
        ("发到li.lei+a@example.com.cn。13800138000@example.com", "发到EMAIL。EMAIL"),
        ("总价3500000元，2024-03-05，单号2138001380001", None),
        ("a" * 200_000, None),
    ],
    ids=range(6),
)
def test_redact_replaces_phone_numbers_and_emails(text, expected, tmp_path):
    source = Source(path=write_lines(tmp_path / "a.txt", [text]), redact=True)
    assert list(read_texts(source)) == [expected or text]


def test_redact_keeps_tags_aligned_and_rejects_references(tmp_path):
    lines = [*(f"{digit} O" for digit in "13800138000"), "张 B-PER"]
    (record,) = read_records(Source(path=write_lines(tmp_path / "a.bio", lines), redact=True))
    assert (record.texts, record.tags) == (["PHONE张"], [*"OOOOO", "B-PER"])
    file = write_objects(tmp_path / "a.jsonl", [{"text": "13800138000你好", "chinese_ref": [3]}])
    with pytest.raises(UserError, match="would shift the reference"):
        list(read_records(Source(path=file, redact=True)))


def test_drop_duplicates_preserves_document_boundaries(recipe_factory, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["好", "你", "好 ", "我", "", "好", "在", "吗"])
    records = read_records(Source(path=file, drop_duplicates=True))
    marked = ["+" * record.continues + record.texts[0] for record in records]
    assert marked == ["好", "+你", "+我", "", "在", "+吗"]
    sources = ({"path": str(file), "drop_duplicates": drop} for drop in (False, True))
    tasks = (
        build_task(recipe_factory(source=source, task={"validation": "chat.txt"}))
        for source in sources
    )
    assert [len(task.training.ids) for task in tasks] == [7, 5]
