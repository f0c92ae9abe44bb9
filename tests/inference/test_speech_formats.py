"""Subtitles, recognizers' JSON, joined lines and streams: only marks are added, and in context."""

import json
import random
import subprocess
import sys
from copy import deepcopy

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from more_itertools import sliced

from dapt.inference.pipelines.punctuation_stream import MAX_PENDING_CHARACTERS
from data_tools.punctuation.cues import build_cues
from data_tools.punctuation.edits import Edit, apply_edits
from data_tools.punctuation.english import adapt_to_english
from tests.factories import ROOT, build_punctuated_text, write_lines
from tests.inference.test_punctuation import ANY_TEXT, ATOMIC_SPANS, BASIC_MARKS

SENTENCES = "因为房子很好，所以车位不错。阳台和厨房还有吗？"
SPEECH = st.lists(
    st.sampled_from([*"房子很好吗 ", "hello ", "world ", "3.5万", "《好吗》"]), max_size=9
).map("".join)
MARKUP = [
    "<i>",
    "</i>",
    "{\\an8}",
    "&amp;",
    "[音乐]",
    "（笑声）",
    "<v 张三>",
    "<00:00:01.500>",
    "<rt>房子</rt>",
]
CUE_LINE = st.lists(SPEECH | st.sampled_from(MARKUP), max_size=5).map(
    lambda parts: "好" + "".join(parts)
)


def remove_marks(text):
    return regex.sub("[，。？]", "", text)


def assert_only_marks_added(result, original):
    offset = 0
    for character in result:
        if original[offset : offset + 1] == character:
            offset += 1
        else:
            assert character in "，。？,.?", (result, original)
    assert offset == len(original)


def format_srt(texts, newline="\n"):
    cues = (f"{i}\n00:00:0{i},000 --> 00:00:0{i},900\n{text}\n" for i, text in enumerate(texts, 1))
    return "\n".join(cues).replace("\n", newline)


def build_whisper_result(segments):
    """`segments` are lists of words, and each word takes a second."""
    result, time = {"text": "".join(map("".join, segments)), "segments": [], "language": "zh"}, 0
    for words in segments:
        timed = [
            {"word": word, "start": time + i, "end": time + i + 0.5} for i, word in enumerate(words)
        ]
        times = {"start": time, "end": (time := time + len(words))}
        result["segments"].append({"text": "".join(words), "words": timed, "tokens": [1], **times})
    return result


@given(
    st.lists(st.lists(CUE_LINE, max_size=2), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_subtitles_change_only_by_marks_in_speech(random_model, cues, newline, is_vtt):
    header = (
        "\ufeffWEBVTT\n\nNOTE 房子很好\n还有吗\n\nSTYLE\n::cue { color: red }\n\n".replace(
            "\n", newline
        )
        * is_vtt
    )
    document = header + format_srt(map("\n".join, cues), newline)
    result = random_model.punctuate_subtitles(document)
    assert_only_marks_added(result, document)
    assert result.startswith(header) and (result != document) == any(cues)
    for before, after in zip(document.split(newline), result.split(newline), strict=True):
        assert before == after or before.startswith("好")
    assert [result.count(tag) for tag in MARKUP] == [document.count(tag) for tag in MARKUP]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
def test_subtitle_context_runs_across_cues_and_bytes_are_kept(
    encoding, punctuation_directory, run_command, tmp_path
):
    cues = ["因为房子", "很好，所以<i>车位</i>\n不错。阳台和", "[音乐]", "厨房还有吗？"]
    expected = format_srt(cues, "\r\n")
    (path := tmp_path / "talk.SRT").write_bytes(remove_marks(expected).encode(encoding))
    status, _, log = run_command(
        "punctuate", punctuation_directory, path, "--output", tmp_path / "out"
    )
    assert status == 0, log
    assert (tmp_path / "out").read_bytes() == expected.encode(encoding)


@pytest.mark.parametrize(
    "cues",
    [
        ["- 因为房子", "- 阳台和厨房"],
        ["<v 甲>因为房子", "<v 乙>阳台和厨房"],
        ["因为房子\n>> 阳台和厨房"],
    ],
)
def test_change_of_speaker_ends_a_sentence(cues, punctuation_model):
    assert regex.search("房子[。？]\n", punctuation_model.punctuate_subtitles(format_srt(cues)))
    same_speaker = format_srt(["<v 甲>因为房子", "<v 甲>很好所以车位不错"])
    assert "房子\n" in punctuation_model.punctuate_subtitles(same_speaker)


@given(st.lists(st.lists(SPEECH, max_size=4), max_size=4), st.booleans())
def test_whisper_result_changes_only_by_the_same_marks_at_each_level(
    random_model, segments, correct
):
    original = build_whisper_result(segments)
    result = random_model.punctuate_transcript(unchanged := deepcopy(original), correct)
    words = [[word["word"] for word in segment["words"]] for segment in result["segments"]]
    assert (result, unchanged) == (build_whisper_result(words), original)
    assert_only_marks_added(result["text"], original["text"])


def test_funasr_result_keeps_its_times_and_speakers(punctuation_model):
    def build_result(first, second):
        sentences = [
            {"text": text, "start": 9000 * i, "end": 9000 * i + 999, "spk": i, "raw_text": "房子"}
            for i, text in enumerate((first, second))
        ]
        return [{"key": "a", "text": f"{first} {second}", "sentence_info": sentences}]

    result = punctuation_model.punctuate_transcript(
        build_result("因 为 房 子 很 好", "阳 台 和 厨 房 还 有 吗")
    )
    assert result in [
        build_result(f"因 为 房 子 很 好{mark}", "阳 台 和 厨 房 还 有 吗？") for mark in "。？"
    ]


def test_transcript_is_recut_at_sentence_ends(punctuation_directory, run_command, tmp_path):
    words = list(sliced(remove_marks(SENTENCES), 2))
    (path := tmp_path / "talk.json").write_text(
        json.dumps(build_whisper_result([words[:2], words[2:]]))
    )
    assert json.loads(run_command("punctuate", punctuation_directory, path)[1])["text"] == SENTENCES
    assert run_command("punctuate", punctuation_directory, path, "--recut")[1] == (
        "1\n00:00:00,000 --> 00:00:05,500\n因为房子很好，所以车位不错。\n\n"
        "2\n00:00:06,000 --> 00:00:09,500\n阳台和厨房还有吗？\n\n"
    )
    output = run_command("punctuate", punctuation_directory, path, "--format", "vtt")[1]
    assert output.startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:02.000\n因为房子\n\n2\n")
    subtitles = write_lines(tmp_path / "talk.srt", [format_srt(["房子"])])
    assert (
        "need a recognizer's JSON"
        in run_command("punctuate", punctuation_directory, subtitles, "--recut")[2]
    )


def test_funasr_timestamps_give_cues_of_bounded_length():
    text = "好" * 30 + "，" + "对" * 30 + "。 hello world."
    cues = build_cues(
        {"text": text, "timestamp": [[100 * i, 100 * i + 90] for i in range(62)]}, True
    )
    assert [cue[:3] for cue in cues] == [
        (0, 2.99, "好" * 30 + "，"),
        (3, 5.99, "对" * 30 + "。"),
        (6, 6.19, "hello world."),
    ]


def test_joined_lines_continue_until_an_empty_line(
    punctuation_model, punctuation_directory, run_command, tmp_path
):
    expected = "因为房子\n很好，所以车\n位不错。\n\n阳台和厨房\n还有吗？"
    assert (
        punctuation_model.punctuate([remove_marks(expected)] * 2, join_lines=True) == [expected] * 2
    )
    path = write_lines(tmp_path / "lines.txt", [remove_marks(expected)])
    assert (
        run_command("punctuate", punctuation_directory, path, "--join-lines")[1] == expected + "\n"
    )


@pytest.mark.parametrize(
    "span",
    [
        "《我们的时代》",
        "《房子？很好》",
        "www.a.cn/房源?id=3",
        "https://a.cn/房子/车位.html",
        "￥3000元",
        "$ 1,200.50",
        "三百块钱",
    ],
)
@pytest.mark.parametrize("correct", [False, True])
def test_no_mark_changes_a_title_url_or_price(span, correct, random_model):
    texts = [f"{'房' * length}看{span}{end}" for length in range(9) for end in ("这个很好", ".")]
    assert all(span in result for result in random_model.punctuate(texts, correct))


def test_segmented_chinese_gets_marks_only_between_words_and_numbers(random_model):
    for length in range(12):
        result = random_model.punctuate("好 " * length + "房子 很好 三 百 五 十 车位 不错 还有 吗 ")
        assert all(
            span in result for span in ("房子", "很好", "三 百 五 十", "车位", "不错", "还有")
        )


@pytest.mark.parametrize(
    "expected",
    [
        "Hello world.",
        "Well, I think so.",
        "他说， we like it. 然后走了。",
        "我觉得it is good。",
        "房子，iPhone Pro。",
        "ok，好的。",
    ],
)
def test_english_clause_gets_half_width_marks(expected):
    spans = list(BASIC_MARKS.find_spans(expected))
    edits = [Edit(span.start - index, "", span.mark) for index, span in enumerate(spans)]
    line = regex.sub("[，。,.]", "", expected)
    assert apply_edits(line, adapt_to_english(line, edits, BASIC_MARKS)) == expected


def test_english_line_ends_in_half_width_mark_and_final_comma_stays(random_model):
    english, chinese = random_model.punctuate(["Hello world", "很好，"])
    assert regex.fullmatch(r"Hello[,.?]? world[.?]", english) and chinese.endswith("好，")


@settings(max_examples=40)
@given(st.lists(ANY_TEXT | st.sampled_from(ATOMIC_SPANS), max_size=12), st.integers(1, 60))
def test_stream_only_adds_marks_whatever_its_chunks(random_model, parts, size):
    text, stream = "房子很好吗还有车位".join(parts), random_model.open_stream()
    results = [
        "".join(map(stream.push_text, chunks)) + stream.finish_text()
        for chunks in ([text], sliced(text, size), text)
    ]
    assert results[0] == results[1] == results[2]
    assert_only_marks_added(results[0], text)


def test_stream_restores_text_with_bounded_delay(punctuation_model):
    expected, stream, output = (
        build_punctuated_text(random.Random(9), 40),
        punctuation_model.open_stream(),
        "",
    )
    for count, character in enumerate(BASIC_MARKS.strip_marks(expected), 1):
        output += stream.push_text(character)
        assert count < 48 or 16 <= count - len(remove_marks(output)) < 48
    assert output + stream.finish_text() == expected


@pytest.mark.parametrize("unit", [" ", "a", "，", "房子"])
def test_stream_memory_is_bounded(unit, random_model):
    stream, output = random_model.open_stream(), ""
    for _ in range(20):
        output += stream.push_text(unit * 500)
        assert len(stream._buffer) < 2.1 * MAX_PENDING_CHARACTERS
    assert_only_marks_added(output + stream.finish_text(), unit * 10_000)


def test_stream_command_writes_before_its_input_ends(punctuation_directory):
    expected = SENTENCES * 4
    data = remove_marks(expected).encode()
    command = [sys.executable, "-m", "dapt", "punctuate", punctuation_directory, "--stream"]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(data[:-1])  # It ends inside a character.
        first_output = process.stdout.read(30)
        assert (first_output + process.communicate(data[-1:], 60)[0]).decode() == expected
