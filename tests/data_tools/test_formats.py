"""Detection of formats, headers and columns. An ambiguity error names the key to set."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.common.errors import UserError
from data_tools.readers import json_syntax, read_records
from data_tools.readers.annotations import find_entity_spans
from data_tools.readers.source import Source
from tests.factories import CHAT

TEXTS = [[text, str(index % 2)] for index, text in enumerate(CHAT[:12])]
PAIRS = [[text, f"{text}呢", label] for text, label in TEXTS]


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, contents=None, expects_pairs=False, **options):
        if isinstance(contents, list):
            contents = "".join(f"{line}\n" for line in contents)
        if contents is not None:
            (tmp_path / name).write_bytes(
                contents.encode() if isinstance(contents, str) else contents
            )
        return list(read_records(Source(path=tmp_path / name, **options), expects_pairs))

    return read_file


def get_cells(records):
    return [[*record.texts, *filter(None, record.labels or ())] for record in records]


def format_rows(template, rows):
    return [template.format(*row, index=index) for index, row in enumerate(rows)]


OBJECTS = [{"text": text, "label": int(label)} for text, label in TEXTS]


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("lcqmc.txt", format_rows("{0}\t{1}\t{2}", PAIRS), PAIRS),
        ("train.data", format_rows("{index}\t{0}\t{1}\t{2}", PAIRS), PAIRS),
        ("news.txt", format_rows("{0}\t{1}", TEXTS), TEXTS),
        ("news.txt", format_rows("{1}\t{0}", TEXTS), TEXTS),
        ("a.txt", ["label\ttext_a", *format_rows("{1}\t{0}", TEXTS)], TEXTS),
        ("a.txt", ["text,label", *format_rows("{0},{1}", TEXTS)], TEXTS),
        ("a.txt", format_rows("{1},{0}", TEXTS), TEXTS),
        ("a.txt", format_rows("{index}_!_{1}_!_{0}", TEXTS), TEXTS),
        ("a.txt", format_rows("__label__{1} {0}", TEXTS), TEXTS),
        ("a.tsv", format_rows("{0}\t__label__{1}", TEXTS), TEXTS),
        ("train", [json.dumps(entry) for entry in OBJECTS], TEXTS),
        ("a.csv", [json.dumps(entry) for entry in OBJECTS], TEXTS),
        ("a.json", json.dumps(OBJECTS), TEXTS),
        ("a.txt", json.dumps(OBJECTS, indent=1, ensure_ascii=False), TEXTS),
        ("a.json", [json.dumps(entry, indent=1) for entry in OBJECTS], TEXTS),
        ("a.json", json.dumps(CHAT[:3]), [[text] for text in CHAT[:3]]),
        ("a.bin", gzip.compress("\n".join(format_rows("{0}\t{1}", TEXTS)).encode()), TEXTS),
        ("a.tsv", ["text", "你好,在吗", "好的,谢谢"], [["你好,在吗"], ["好的,谢谢"]]),
        ("a.tsv", ["你好,在吗", "好的,谢谢"], [["你好,在吗"], ["好的,谢谢"]]),
        ("a.csv", ["text", "你好;在吗", "好的;谢谢"], [["你好;在吗"], ["好的;谢谢"]]),
        ("a.csv", ["三月记录", "text", *CHAT[:3]], [[text] for text in CHAT[:3]]),
        ("a.csv", ["text,label,2026", "好,1,7"], [["好", "1"]]),
        ("a.csv", ["review,是否推荐（1=是）", "好,1"], [["好"]]),
        ("a.csv", ["留言", "很好玩", "太差了"], [["很好玩"], ["太差了"]]),
        (
            "a.csv",
            ["评论内容,情感", "太差,差评", "很好,好评"],
            [["太差", "差评"], ["很好", "好评"]],
        ),
        ("a.csv", ["text,label", "好,1", "Text,Label", "差,0"], [["好", "1"], ["差", "0"]]),
        ("a.csv", ["text,label", "好,1", "差,0", "合计,1", ","], [["好", "1"], ["差", "0"]]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_format_is_detected_from_content(name, contents, expected, read_file):
    assert get_cells(read_file(name, contents)) == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["\t第一段，缩进。", "\t第二段，也缩进。", "第三段\t"],
        ["[微笑]你好", "{昵称}在吗", '"好的"'],
        ["你好,在吗", "好的,谢谢", "行,再见", "嗯,好"],
        ["1", "2", "3"],
        [*CHAT[:9], "甲\t乙"],
    ],
)
def test_prose_is_detected_as_text(lines, read_file):
    assert get_cells(read_file("a.txt", lines)) == [[line] for line in lines]


def test_known_name_that_recurs_in_its_column_is_data(read_file):
    rows = [["画面很好", "内容"], ["太贵了", "价格"], ["剧情差", "内容"]]
    assert get_cells(read_file("a.tsv", list(map("\t".join, rows)), text=0, label=1)) == rows


def test_expects_pairs_reads_two_columns_as_pair(read_file):
    rows = [[text, "有的"] for text in CHAT[:8]]
    records = read_file("a.tsv", list(map("\t".join, rows)), expects_pairs=True)
    assert [record.texts for record in records] == rows
    assert [record.labels for record in read_file("a.tsv")] == [["有的"]] * 8


@pytest.mark.parametrize(
    ("lines", "row_counts"),
    [
        (["今天好", "明天好", "问题", "后天好"], (1, 4)),
        (["玩家心声", *CHAT[:5]], (5, 6)),
        (["有问题", "很好玩"], (1, 2)),
        (["这个怎么样,内容", "太贵了,价格"], (1, 2)),
    ],
)
def test_ambiguous_header_error_names_header_key(lines, row_counts, read_file):
    with pytest.raises(UserError, match=r"could be a header or data\. Set 'header'"):
        read_file("a.csv", lines)
    for header, row_count in zip((True, False), row_counts, strict=True):
        assert len(read_file("a.csv", header=header, text=0)) == row_count


def test_keys_override_detection(read_file):
    lines = ["甲\t乙", "丙\t丁\t戊", "己\t庚\t辛\t壬"]
    with pytest.raises(UserError, match="Set 'format'"):
        read_file("a.txt", lines)
    assert get_cells(read_file("a.txt", format="text")) == [[line] for line in lines]
    assert get_cells(read_file("b.txt", ["好<>1", "差<>0"], separator="<>")) == [
        ["好", "1"],
        ["差", "0"],
    ]
    with pytest.raises(UserError, match="set 'separator'"):
        read_file("a.csv", ["text", "你好,在吗", "好的,谢谢"])
    assert get_cells(read_file("a.csv", separator="tab")) == [["你好,在吗"], ["好的,谢谢"]]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["text_a\tlabel", "去 杭 州\tO B-LOC I-LOC", "好\tO"]),
        ("a.tsv", ["text_a\tlabel", "去\xa0杭\xa0州\tO\xa0B-LOC\xa0I-LOC", "好\tO"]),
        ("a.jsonl", ['{"text":"去杭州","label":[[1.0,"3","LOC"]]}', '{"text":"好","label":[]}']),
        ("a.conll", ["去0\tO", "杭0\tB-LOC", "州1\tI-LOC", "", "好0\tO"]),
        ("a.txt", ["去 v O", "杭 n B-LOC", "州 n E-LOC", "", "好 a O"]),
        (
            "a.json",
            [
                '{"text": "去杭州", "label": {"LOC": {"杭州": [[1, 2]]}}}',
                '{"text": "好", "label": {}}',
            ],
        ),
        (
            "a.jsonl",
            ['{"text": "去杭州", "label": [[1, 3, "LOC"]]}', '{"text": "好", "label": []}'],
        ),
        (
            "a.jsonl",
            [
                '{"tokens": ["去", "杭州"], "ner_tags": ["O", "B-LOC"]}',
                '{"tokens": ["好"], "ner_tags": ["O"]}',
            ],
        ),
    ],
)
def test_entity_formats_give_equal_spans(name, lines, read_file):
    records = read_file(name, lines)
    assert [record.texts for record in records] == [["去杭州"], ["好"]]
    assert [find_entity_spans(record.tags) for record in records] == [[(1, 3, "LOC")], []]


def test_punctuated_text_excludes_marks_inside_tokens(read_file):
    (record,) = read_file("a.tagged", ["la?la\tO", "dr.\tO", "3.5\tCOMMA", "who\tPERIOD"])
    assert record.texts == ["la?la dr. 3.5, who."]
    assert record.punctuated_text.split() == ["la", "la", "dr", "3.5,", "who."]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("不满意，实名认证验证不了，有bug", "utf-8"),
        ("It’s fine, we’re here.", "cp1252"),
        ("學區房\n電梯\n滿五唯一", "big5"),
        ("张三来北京", "gbk"),
        ("hello\n" * 50_000 + "这套房子还在卖吗", "utf-8"),
        ("hello\n" * 50_000 + "这套房子还在卖吗", "gbk"),
    ],
    ids=lambda value: value[-8:],
)
def test_encoding_is_detected(text, encoding, read_file):
    records = read_file("a.txt", text.encode(encoding))
    assert [record.texts[0] for record in records] == text.split("\n")


@pytest.mark.parametrize(
    ("declared", "actual"), [("Big5", "big5"), ("Shift_JIS", "sjis"), ("GB2312", "utf-8")]
)
def test_xml_uses_declared_encoding_unless_content_is_utf8(declared, actual, read_file):
    xml = f'<?xml version="1.0" encoding="{declared}"?>\n<doc><seg>電話</seg><seg/></doc>'
    assert get_cells(read_file("a.xml", xml.encode(actual))) == [["電話"], [""]]


def test_workbook_reader_preserves_cell_text(read_file, tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["text", "label", "length"], ["=。=太难了", 0, "=LEN(A2)"], ["一_x000D_\n二", 1]]
    for row in [*rows, ["共", "=SUBTOTAL(109,B2:B3)"]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert get_cells(read_file("a.xlsx")) == [["=。=太难了", "0"], ["一\n二", "1"]]
    with pytest.raises(UserError, match=r"line 2: the formula =LEN\(A2\) has no stored value"):
        read_file("a.xlsx", text="length")


def test_parquet_bytes_are_decoded_and_lists_rejected(read_file, tmp_path):
    table = pyarrow.table({"text": ["你好".encode(), None], "words": [["你", "好"], []]})
    pyarrow.parquet.write_table(table, tmp_path / "a.data")
    assert get_cells(read_file("a.data")) == [["你好"], [""]]
    with pytest.raises(UserError, match="line 1: the text is a list"):
        read_file("a.data", text="words")


@given(
    texts=st.lists(st.text('好"[],\\ \n', max_size=9), max_size=20), indent=st.none() | st.just(2)
)
def test_json_array_is_streamed_across_buffer_boundaries(texts, indent, tmp_path_factory):
    path, entries = tmp_path_factory.getbasetemp() / "array.json", [{"text": t} for t in texts]
    path.write_text(json.dumps(entries, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_syntax, "MAX_LINE_LENGTH", 80)
        assert [value for _, value in json_syntax.read_json_values(path, None)] == entries


@pytest.mark.parametrize(
    ("name", "contents", "options", "message"),
    [
        ("a.srt", "你好", {}, "subtitles"),
        ("a.tsv", "好,1\n差,0\n行,1\n", {}, "Set 'separator'"),
        ("stdin", "1\n00:00:01,000 --> 00:00:03,000\n大家好\n", {}, "subtitles"),
        ("a.txt", "WEBVTT\n\n", {}, "subtitles"),
        ("a.json", '[{"text": "一"}, ', {}, "not JSON"),
        ("a.json", '[{"text": "一"}] [', {}, "not JSON"),
        ("a.xml", "<doc><p>一</p></doc>", {}, "no <seg>"),
        ("a.txt", ("你好吗\n" * 50).encode() + b"\xff\n", {}, "Set 'encoding'"),
        ("a.bio", "张 B-PER\n", {"group": 0}, "'group' does not apply"),
        ("a.jsonl", '{"query": "一", "replies": [], "user": 1}', {"group": "usr"}, "mean 'user'"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_unreadable_input_raises_descriptive_error(name, contents, options, message, read_file):
    with pytest.raises(UserError, match=message):
        read_file(name, contents, **options)
