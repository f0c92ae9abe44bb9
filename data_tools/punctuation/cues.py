"""Subtitle cues from a punctuated transcript: one for each segment, or for each sentence."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import regex

from data_tools.common.errors import UserError
from data_tools.punctuation.marks import CLOSERS, PAUSES, SENTENCE_ENDS
from data_tools.punctuation.transcripts import (
    TextField,
    choose_word_separator,
    list_segments,
    list_words,
)

MAX_CUE_CHARACTERS, MAX_GAP_SECONDS = 42, 2.0
# FunASR has one timestamp for each Chinese character or Latin word.
TIMED_TOKEN = regex.compile(r"\W*+(?:\p{Han}|[^\W\p{Han}]++(?:['.][^\W\p{Han}]++)*+)[^\w\s]*+")
SPACE_IN_CHINESE = regex.compile(r"(?<=[\p{Han}，。？！、；：]) ++| ++(?=\p{Han})")
RECOGNIZER_TAG = regex.compile(r"<\|\w*+\|>")


class Cue(NamedTuple):
    """`start` and `end` are in seconds."""

    start: float
    end: float
    text: str
    speaker: object = None


def build_cues(transcript: dict[str, Any], recuts: bool) -> list[Cue]:
    """With `recuts`, cues end with sentences. A segment without word times is never split."""
    is_in_milliseconds = "sentence_info" in transcript
    segments, cues = list_segments(transcript), []
    whole_words = _list_timed_words(transcript, transcript.get("text"), None)
    if not segments and not whole_words and str(transcript.get("text", "")).strip():
        raise UserError("The transcript has no times for its words, so it gives no cues.")
    by_segment = [_list_timed_words(s.container, s.text, s.speaker) for s in segments]
    if not segments or (recuts and whole_words and not any(by_segment)):
        return list(_join_sentences(whole_words))
    for segment, words in zip(segments, by_segment, strict=True):
        if recuts and words:
            cues += words
        elif times := _read_times(segment.container, is_in_milliseconds):
            cues.append(Cue(*times, " " + segment.text.strip(), segment.speaker))
        else:
            raise UserError(f"The segment {segment.text!r:.40} has no start and end time.")
    return list(_join_sentences(cues)) if recuts else cues


def format_cues(cues: Sequence[Cue], format: Literal["srt", "vtt"]) -> Iterator[str]:
    """Yield the lines of a subtitle file."""

    def format_time(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        time = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return time.replace(".", ",") if format == "srt" else time

    yield from ["WEBVTT", ""] if format == "vtt" else []
    texts = (" ".join(RECOGNIZER_TAG.sub("", cue.text).split()) for cue in cues)
    spoken = ((cue, text) for cue, text in zip(cues, texts, strict=True) if text)
    for index, (cue, text) in enumerate(spoken, 1):
        if format == "vtt":
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        yield from (str(index), f"{format_time(cue.start)} --> {format_time(cue.end)}", text, "")


def _list_timed_words(container: dict[str, Any], text: Any, speaker: object) -> list[Cue]:
    """Each word starts with its separator. Return [] unless every word has its times."""
    words: list[TextField] = list_words(container, speaker)
    texts, times = [word.text for word in words], [_read_times(word.container) for word in words]
    separator = choose_word_separator(texts)
    if isinstance(timestamps := container.get("timestamp"), list) and not any(times):
        times = [_read_times({"timestamp": pair}, True) for pair in timestamps]
        if not words:
            texts, separator = TIMED_TOKEN.findall(" " + RECOGNIZER_TAG.sub("", str(text))), ""
    speakers = [word.speaker for word in words] or [speaker] * len(texts)
    if len(texts) != len(times):
        return []
    rows = zip(times, texts, speakers, strict=True)
    cues = [Cue(*pair, separator + word, owner) for pair, word, owner in rows if pair]
    return cues if len(cues) == len(texts) else []


def _read_times(item: Any, is_in_milliseconds: bool = False) -> tuple[float, float] | None:
    match item:
        case {"start": int() | float() as start, "end": int() | float() as end}:
            pass
        case {"timestamp": [int() | float() as start, int() | float() as end]}:
            pass
        case {"offsets": {"from": int() as start, "to": int() as end}}:
            is_in_milliseconds = True
        case _:
            return None
    scale = 1000 if is_in_milliseconds else 1
    return (start / scale, end / scale) if 0 <= start <= end < float("inf") else None


def _join_sentences(units: Sequence[Cue]) -> Iterator[Cue]:
    """A long sentence is cut at its last punctuation mark that fits, or else between two words."""

    def join_units(group: Sequence[Cue]) -> Cue:
        text = SPACE_IN_CHINESE.sub("", "".join(unit.text for unit in group)).strip()
        return Cue(group[0].start, group[-1].end, text, group[0].speaker)

    def ends_with(unit: Cue, marks: str) -> bool:
        return unit.text.rstrip().rstrip(CLOSERS + "\"'").endswith(tuple(marks))

    group: list[Cue] = []
    for unit in units:
        if group and (
            ends_with(last := group[-1], SENTENCE_ENDS)
            or unit.speaker != last.speaker
            or unit.start - last.end > MAX_GAP_SECONDS
        ):
            yield join_units(group)
            group = []
        while group and len(join_units([*group, unit]).text) > MAX_CUE_CHARACTERS:
            pauses = [i for i, item in enumerate(group, 1) if ends_with(item, PAUSES)]
            count = max(pauses, default=len(group))
            yield join_units(group[:count])
            group = group[count:]
        group.append(unit)
    if group:
        yield join_units(group)
