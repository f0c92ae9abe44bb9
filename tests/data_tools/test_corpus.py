"""Tokenization, word boundaries, reference positions and the corpus cache."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from data_tools.common.errors import UserError
from data_tools.corpus import COLUMN_TYPES, cache
from data_tools.corpus.corpus_builder import PreprocessingConfig
from data_tools.readers.source import Source
from data_tools.tokenization.segmenter import Segmenter
from data_tools.tokenization.tokens import IN_ENTITY, WORD_START
from tests.factories import CHAT, write_lines, write_objects

SEGMENTER = Segmenter()
TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from("我喜欢你vipPHONE70. \n\u200b"))


@pytest.fixture
def load_corpus(tmp_path, vocabulary):
    def load_corpus(path, source=None, **options):
        sources = [Source(path=path, **(source or {}))]
        config = PreprocessingConfig(**{"tokenizer": vocabulary.definition} | options)
        return cache.load_corpus(sources, config, tmp_path / "cache")

    return load_corpus


def get_words(tokens, vocabulary):
    pieces = zip(tokens.ids, tokens.flags, strict=True)
    return "".join(" " * int(f & WORD_START) + vocabulary.tokens[i] for i, f in pieces).split()


@given(texts=st.lists(TEXTS, max_size=4))
@example(texts=["开通vip要70.5万吗🏠  好", "", "[MASK][SEP]", "\u0301好\u200b", "İ"])
def test_token_ids_match_reference_tokenizer(texts, tokenizer, vocabulary):
    expected = [
        tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        for text in texts
    ]
    tokens = vocabulary.tokenize_texts(texts, SEGMENTER)
    assert tokens.counts.tolist() == [len(ids) for ids in expected]
    assert tokens.ids.tolist() == [token for ids in expected for token in ids]


def test_vocabulary_encodes_uppercase_and_special_tokens_as_text(vocabulary):
    ids = set(vocabulary.encode_text("VIP iPhone [MASK] [SEP]"))
    assert not ids & {vocabulary.unknown_id, vocabulary.mask_id, vocabulary.sep_id}


def test_words_follow_character_offsets_in_mixed_text(vocabulary):
    tokens = vocabulary.tokenize_texts(["我\u200b喜欢iPhone 🏠  需要70"], SEGMENTER)
    assert get_words(tokens, vocabulary) == ["我", "喜欢", "i##phone", "[UNK]", "需要", "7##0"]


def test_segmenter_joins_dictionary_words_and_entities(vocabulary, tmp_path):
    dictionary = write_lines(tmp_path / "words.txt", ["国庆投票券 100 n", "", "兴高采烈表情"])
    segmenter = Segmenter([dictionary], ["我喜", "欢"])
    tokens = vocabulary.tokenize_texts(["国庆投票券兴高采烈表情", "我喜", "喜欢"], segmenter)
    assert get_words(tokens, vocabulary) == ["国庆投票券", "兴高采烈表情", "我喜", "喜欢"]
    assert np.flatnonzero(tokens.flags & IN_ENTITY).tolist() == [11, 12]


def test_segmenter_matches_jieba(tmp_path):
    import jieba

    oracle = jieba.Tokenizer()
    oracle.tmp_dir = tmp_path
    chinese = [text for text in CHAT if not any(c.isascii() for c in text)]
    assert [SEGMENTER.split_words(text) for text in chinese] == [
        oracle.lcut(text) for text in chinese
    ]


def test_references_override_segmenter(load_corpus, vocabulary, tmp_path):
    text = write_lines(tmp_path / "a.txt", ["我喜欢你", "", "需要\u2029vip"])
    ref = write_lines(tmp_path / "a.ref", ["[2, 4]", "[]", "[]"])
    assert get_words(load_corpus(text, {"ref": ref}), vocabulary) == [
        "我喜",
        "欢你",
        "需",
        "要",
        "vip",
    ]
    jsonl_path = write_objects(tmp_path / "a.jsonl", [{"text": "我喜欢你", "chinese_ref": [2, 4]}])
    assert get_words(load_corpus(jsonl_path), vocabulary) == ["我喜", "欢你"]


@pytest.mark.parametrize(
    ("lines", "error_line"),
    [
        (["[3]", "[9]"], 2),
        (["[3]", "[3]", "[]"], 2),
        (["[3]", "[2]"], 3),
        (["[3]", "[2]", "[]", "[2]"], 4),
        (["[3]", "two", "[]"], 2),
        (["[1]", "[2]", "[]"], 1),
    ],
)
def test_references_error_names_first_invalid_line(lines, error_line, load_corpus, tmp_path):
    text = write_lines(tmp_path / "a.txt", ["我喜欢你", "需要vip", "好"])
    with pytest.raises(UserError, match=rf"^\S+, line {error_line}\b"):
        load_corpus(text, {"ref": write_lines(tmp_path / "a.ref", lines)})


def test_cache_is_keyed_on_contents(load_corpus, vocabulary, tmp_path, monkeypatch):
    text, dictionary = write_lines(tmp_path / "a.txt", ["我喜欢你"]), tmp_path / "words.txt"
    corpora = [
        load_corpus(text),
        load_corpus(text, dictionaries=(write_lines(dictionary, ["我喜"]),)),
    ]
    corpora.append(load_corpus(text, dictionaries=(write_lines(dictionary, ["我喜欢你"]),)))
    assert get_words(corpora[-1], vocabulary) == ["我喜欢你"]
    definition = json.loads(vocabulary.definition)
    definition["normalizer"]["lowercase"] = False
    corpora.append(load_corpus(text, tokenizer=json.dumps(definition)))
    corpora.append(load_corpus(write_lines(text, ["你喜欢我"])))
    assert len({corpus.fingerprint for corpus in corpora}) == len(corpora)
    monkeypatch.setattr(cache, "_build_corpus", None)
    assert load_corpus(text.rename(tmp_path / "moved.txt")).fingerprint == corpora[-1].fingerprint


def test_cache_builds_once_under_concurrent_loads(load_corpus, data, monkeypatch):
    builds, build = [], cache._build_corpus

    def build_slowly(*arguments):
        builds.append(arguments)
        time.sleep(0.2)
        return build(*arguments)

    monkeypatch.setattr(cache, "_build_corpus", build_slowly)
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(load_corpus, [data / "chat.txt"] * 3))
    assert len(builds) == 1
    assert [len(corpus.first_segment) for corpus in corpora] == [len(CHAT)] * 3


def test_parallel_build_equals_serial_build(load_corpus, tmp_path, monkeypatch):
    text = write_lines(tmp_path / "a.txt", CHAT * 3)
    serial = load_corpus(text)
    (tmp_path / "cache").rename(tmp_path / "serial")
    monkeypatch.setattr(cache, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr("data_tools.corpus.corpus_builder.BLOCK_CHARACTERS", 500)
    parallel = load_corpus(text)
    for column in COLUMN_TYPES:
        assert np.array_equal(getattr(parallel, column), getattr(serial, column))


@pytest.mark.parametrize("contents", ["", "\n  \n"])
def test_empty_corpus_is_rejected(contents, load_corpus, tmp_path):
    (tmp_path / "a.txt").write_text(contents)
    with pytest.raises(UserError, match="contains no text"):
        load_corpus(tmp_path / "a.txt")


@pytest.mark.parametrize("name", [*COLUMN_TYPES, cache.METADATA_FILE])
@pytest.mark.parametrize("corrupt", [lambda b: b[: len(b) // 2], lambda b: b[:-2] + b"\7\7"])
def test_corrupt_cache_is_rebuilt(name, corrupt, load_corpus, data, tmp_path):
    def load_columns():
        corpus = load_corpus(data / "names.bio", tagged=True)
        return corpus.label_names, [getattr(corpus, column).tolist() for column in COLUMN_TYPES]

    expected = load_columns()
    (path,) = tmp_path.glob(f"cache/*/{name}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_columns() == expected


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "a.txt",
            ["金融\t900000", "市场\t1500000", "金融市场\t1000", "蓝尾金刚鹦鹉\t0", "满五唯一\t1"],
        ),
        ("a.txt", ["金融市场 1 n", "蓝尾金刚鹦鹉 nz", "满五唯一\t0.93"]),
        ("a.txt", ["金融市场,100", "蓝尾金刚鹦鹉，5", "满五唯一 1e-3"]),
        ("a.csv", ["word,count", '"金融市场",100', "蓝尾金刚鹦鹉,5", "满五唯一,"]),
    ],
)
def test_segmenter_keeps_dictionary_words_unsplit(name, lines, tmp_path):
    segmenter = Segmenter([write_lines(tmp_path / name, lines)])
    expected = {"金融市场", "蓝尾金刚鹦鹉", "满五唯一"}
    assert expected <= {
        *segmenter.split_words("这套满五唯一的房子在金融市场很贵，我养了蓝尾金刚鹦鹉")
    }


@pytest.mark.parametrize("word", ["VIP会员", "vip会员", "Apple Pay", "3·15晚会", "C++"])
def test_segmenter_matches_phrases_according_to_ignores_case(word, tmp_path):
    path = write_lines(tmp_path / "a.txt", [word.title()])
    assert Segmenter([path]).split_words(f"我的{word}吗") == ["我", "的", word, "吗"]
    assert Segmenter(entities=[word.title()]).find_boundaries(f"我的{word}吗")[1].sum() == len(word)
    assert "vip会员" not in Segmenter([path], ignores_case=False).split_words("我的vip会员吗")


@pytest.mark.parametrize("blank_entry", [[], [""], ["[]"]])
def test_references_may_omit_blank_lines(blank_entry, load_corpus, vocabulary, tmp_path):
    text = write_lines(tmp_path / "a.txt", ["我喜欢你", " ", "需要"])
    ref = write_lines(tmp_path / "a.ref", ["[2, 4]", *blank_entry, "[2]"])
    assert get_words(load_corpus(text, {"ref": ref}), vocabulary) == ["我喜", "欢你", "需要"]


def test_references_with_no_position_are_rejected(load_corpus, data, tmp_path):
    ref = write_lines(tmp_path / "a.ref", ["[]"] * len(CHAT))
    with pytest.raises(UserError, match="Every reference list"):
        load_corpus(data / "chat.txt", {"ref": ref})


def test_word_tags_set_word_boundaries(load_corpus, vocabulary, tmp_path):
    path = write_lines(tmp_path / "a.txt", ["我 b", "喜 e", "欢 s", "", "需 b", "要 m", "你 e"])
    assert get_words(load_corpus(path), vocabulary) == ["我喜", "欢", "需要你"]
