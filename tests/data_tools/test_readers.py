"""Variations in encoding and layout give the same records as a canonical file."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from data_tools.common.errors import UserError
from data_tools.readers import read_records
from data_tools.readers.lines import MAX_LINE_LENGTH
from data_tools.readers.source import Source

ROWS = [["这套房子还在卖吗", "1"], ["NA", "0"], ["007", "1"], ["首付要多少，贷款呢", "0"]]
CANONICAL = {
    "a.txt": "这套房子还在卖吗\n还在的\n\n首付要多少\n三成\n",
    "a.csv": "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS),
    "a.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "a.jsonl": '{"text": "这套房子还在卖吗", "label": 1}\n{"text": "首付要多少", "label": 0}\n',
    "a.bio": "张 B-PER\n三 I-PER\n来 O\n\n北 B-LOC\n京 I-LOC\n",
    "a.tagged": "你\tO\n好\t，\n在\tO\n吗\t？\n",
    "a.xml": "<mteval>\n<doc>\n<seg>你好，在吗？</seg>\n<seg>我在。</seg>\n</doc>\n</mteval>\n",
}
ENCODERS = {
    "GBK": lambda text: text.encode("gbk"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
}


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, contents=None, **options):
        if contents is not None:
            encoded = contents.encode() if isinstance(contents, str) else contents
            (tmp_path / name).write_bytes(encoded)
        return list(read_records(Source(path=tmp_path / name, **options)))

    return read_file


def get_cells(records):
    nonempty = (record for record in records if not record.is_empty_row)
    return [[*record.texts, *filter(None, record.labels or ())] for record in nonempty]


@pytest.mark.parametrize("variant", ENCODERS)
@pytest.mark.parametrize("name", CANONICAL)
def test_records_are_independent_of_encoding_and_line_endings(name, variant, read_file):
    expected = read_file(name, CANONICAL[name])
    assert expected
    assert read_file(name, ENCODERS[variant](CANONICAL[name])) == expected


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: "三月的客服记录\n" + text,
        lambda text: "三月的客服记录,\n,\n" + text,
        lambda text: text.replace("text,label", " Text, LABEL"),
        lambda text: text.replace("\n", "\n\n,\n"),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace(",1", ",1.0"),
        lambda text: text.replace(",1", ",１"),
        lambda text: text.replace("NA", '"NA"'),
    ],
)
def test_csv_variants_give_equal_records(transform, read_file):
    assert get_cells(read_file("a.CSV", transform(CANONICAL["a.csv"]))) == ROWS


def test_gzip_xlsx_and_parquet_give_equal_records(read_file, tmp_path):
    assert get_cells(read_file("a.csv.gz", gzip.compress(CANONICAL["a.csv"].encode("gbk")))) == ROWS
    workbook = openpyxl.Workbook()
    for row in [["客服记录"], [], ["Text", "Label"], *([t, float(n)] for t, n in ROWS)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert get_cells(read_file("a.xlsx")) == ROWS
    table = pyarrow.table({"text": [t for t, _ in ROWS], "label": [float(n) for _, n in ROWS]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert get_cells(read_file("a.parquet")) == ROWS


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_quoted_cells_preserve_line_breaks_and_quotes(name, separator, read_file):
    text = 'text,label\n"一\n""二""",1\n三,0\n'.replace(",", separator)
    records = read_file(name, text)
    assert get_cells(records) == [['一\n"二"', "1"], ["三", "0"]]
    assert [record.line for record in records] == [2, 4]


def test_tsv_unmatched_quote_is_literal(read_file):
    records = read_file("a.tsv", 'text\tlabel\n"好的\t1\n不行\t0\n27"的\t1\n')
    assert get_cells(records) == [['"好的', "1"], ["不行", "0"], ['27"的', "1"]]


def test_columns_are_selected_by_name_or_index(read_file):
    assert get_cells(read_file("a.csv", "甲,乙,丙\n问,答,是\n", text=["甲", "乙"], label="丙")) == [
        ["问", "答", "是"]
    ]
    assert get_cells(read_file("b.tsv", "1\t问\n0\t答\n", text=1, label=0)) == [
        ["问", "1"],
        ["答", "0"],
    ]


def test_headerless_table_keeps_first_row(read_file):
    table = "n/a\t0\t问\t\n1\t0\t答\t\n2\t1\t好\t\n"
    assert get_cells(read_file("a.tsv", table, text=2)) == [["问", "0"], ["答", "0"], ["好", "1"]]
    with pytest.raises(UserError, match="line 1: 4 cells"):
        read_file("a.tsv", table.replace("\t\n", "\n").replace("问", "问\t题"), text=2)


def test_unicode_separators_do_not_split_lines(read_file):
    line = "一\u2028二\u2029三\x0b四\x85五"
    assert get_cells(read_file("a.txt", line + "\n")) == [[line]]


def test_blank_line_ends_document(read_file):
    assert [r.continues for r in read_file("a.txt", CANONICAL["a.txt"])] == [
        False,
        True,
        False,
        False,
        True,
    ]
    assert not any(record.continues for record in read_file("a.txt", "\n一\n二\n\n"))


def test_globs_are_read_in_order(read_file):
    read_file("2.txt", "乙\n"), read_file("1.txt", "甲\n")
    assert get_cells(read_file("*.txt")) == [["甲"], ["乙"]]


def test_tagged_format_is_detected_in_txt_file(read_file):
    (record,) = read_file("train.txt", "New B-LOC\nYork E-LOC\nis O\nbig PERIOD\n")
    assert record.texts == ["New York is big."]
    assert record.tags == ["B-LOC", *["I-LOC"] * 7, *["O"] * 8]


def test_dialogue_reader_joins_queries_and_replies(tmp_path, read_file):
    (tmp_path / "q.tsv").write_bytes("0\t还在卖吗\r\n1\t首付多少\r\n".encode("gbk"))
    (tmp_path / "r.tsv").write_text("1\t0\t三成\t1\n0\t0\t在的\t1\n0\t1\t\t0\n", "utf-8")
    source = Source(queries=tmp_path / "q.tsv", replies=tmp_path / "r.tsv")
    expected = [["还在卖吗", "在的", "", "1", "0"], ["首付多少", "三成", "1"]]
    assert get_cells(read_records(source)) == expected
    line = json.dumps({"query": "首付多少", "replies": ["三成"], "labels": [1]})
    assert get_cells(read_file("a.jsonl", line)) == expected[1:]
    (tmp_path / "r.tsv").write_text("0\t0\t在的\t1\n7\t0\t三成\t1\n", "utf-8")
    with pytest.raises(UserError, match=r"r.tsv, line 2: .* no question with id 7"):
        list(read_records(source))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", CANONICAL["a.csv"] + "一,二,1\n", "a.csv, line 6: 3 cells"),
        ("a.csv", CANONICAL["a.csv"] + "一\n", "a.csv, line 6: 1 cells"),
        ("a.csv", CANONICAL["a.csv"] + '"一,1\n二,0\n', "a.csv, line 6: invalid quoting"),
        ("a.csv", "标题,摘要\n一,二\n", "cannot detect the text column"),
        ("a.jsonl", '{"text": "一"}\n{"text": \n', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", "[1]\n", "line 1: expected one object"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "unpaired surrogate"),
        ("a.jsonl", '{"query": "一", "replies": ["二"], "labels": []}', "one entry for each"),
        ("a.jsonl", "[" * 100_000, "line 1: the JSON is nested"),
        ("a.bio", "张 B-PER\n三\n", "a.bio, line 2: expected a token"),
        ("a.xml", "<a>\n<seg>一</a>", "a.xml, line 2: not valid XML"),
        ("a.xml", "<a>" * 200, "nested over 100"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entity declarations"),
        ("a.txt", "一\n" + "二" * (MAX_LINE_LENGTH + 1), "line 2: longer than"),
        ("a.txt", b"\xff\xff\xff\x80\x00", "not UTF-8, UTF-16, GB18030"),
        ("a.txt.gz", b"plain", "cannot be read"),
        ("a.xlsx", b"plain", "not an xlsx workbook"),
        ("a.parquet", b"plain", "not a Parquet file"),
        ("a.pdf", b"%PDF", "unsupported file format"),
        ("absent.txt", None, "no such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_input_raises_descriptive_error(name, contents, message, read_file):
    with pytest.raises(UserError, match=message):
        read_file(name, contents)


def test_explicit_encoding_is_used_and_error_names_corrupt_line(read_file):
    assert get_cells(read_file("a.txt", "這間房子\n".encode("big5"), encoding="big5")) == [
        ["這間房子"]
    ]
    with pytest.raises(UserError, match="line 2: not valid utf-8"):
        read_file("a.txt", "好\n".encode() + "坏了\n".encode("gbk"), encoding="utf8")
