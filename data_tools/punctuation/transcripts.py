"""A speech recognizer's JSON, as Whisper and FunASR write it.

It repeats the speech as the whole text, as segments and as words. All get the same marks.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from data_tools.common.errors import UserError
from data_tools.punctuation.edits import apply_edits
from data_tools.punctuation.pieces import (
    FindEdits,
    Piece,
    PieceCollector,
    edit_pieces,
    locate_edits,
    transfer_edits,
)

SEGMENT_KEYS = ("segments", "sentence_info", "chunks", "transcription")
WORD_KEYS, TEXT_KEYS = ("words", "word_segments"), ("text", "sentence", "word")
SPEAKER_KEYS = ("speaker", "spk")


class TextField(NamedTuple):
    """The string `container[key]`, and the speaker who says it, if that is known."""

    container: Any
    key: str | int
    speaker: object

    @property
    def text(self) -> str:
        return str(self.container[self.key])


def is_transcript(value: Any) -> bool:
    """Return whether `value` is one recording's result, with segments, words or their times."""
    if not isinstance(value, dict):
        return False
    if isinstance(timestamps := value.get("timestamp"), list) and "text" in value:
        return all(isinstance(item, list) for item in timestamps)
    items = [item for key in (*SEGMENT_KEYS, *WORD_KEYS) for item in _get_list(value, key)[:1]]
    time_keys = {"start", "timestamp", "offsets", "words"}
    is_silent = any(value.get(key) == [] for key in SEGMENT_KEYS)
    return is_silent or any(isinstance(item, dict) and time_keys & set(item) for item in items)


def punctuate_transcript(transcript: Any, find_edits: FindEdits) -> Any:
    """Return a copy of one result, or of a list of them, in which only the texts differ."""
    if isinstance(transcript, list):
        return [punctuate_transcript(item, find_edits) for item in transcript]
    if not (isinstance(transcript, dict) and (is_transcript(transcript) or "text" in transcript)):
        raise UserError(
            "A transcript is an object with 'segments', 'sentence_info', 'words' or 'text'."
        )
    transcript = deepcopy(transcript)
    segments = list_segments(transcript)
    words = [
        word for segment in segments for word in list_words(segment.container, segment.speaker)
    ]
    views = [(segments, False), (words, True)]
    views += [(list(_list_fields(_get_list(transcript, key))), True) for key in WORD_KEYS]
    views.append((list(_list_fields([transcript])), False))
    reference: tuple[list[Piece], Any] | None = None
    for fields, are_words in views:
        if not (pieces := _collect_pieces(fields, are_words)):
            continue
        edits = (reference and transfer_edits(*reference, pieces)) or edit_pieces(
            pieces, find_edits
        )
        reference, by_field = reference or (pieces, edits), defaultdict(list)
        for index, edit in locate_edits(pieces, edits):
            by_field[index].append(edit)
        for index, field_edits in by_field.items():
            field = fields[index]
            field.container[field.key] = apply_edits(field.text, field_edits)
    return transcript


def list_segments(transcript: dict[str, Any]) -> list[TextField]:
    items = next(filter(None, (_get_list(transcript, key) for key in SEGMENT_KEYS)), [])
    return list(_list_fields([item for item in items if isinstance(item, dict)]))


def list_words(container: dict[str, Any], speaker: object = None) -> list[TextField]:
    return list(_list_fields(_get_list(container, "words"), speaker))


def choose_word_separator(words: list[str]) -> str:
    """Whisper's words start with their own space, and may be parts of one. Others need one."""
    return "" if any(word[:1] == " " for word in words) else " "


def _collect_pieces(fields: list[TextField], are_words: bool) -> list[Piece]:
    collector = PieceCollector()
    separator = choose_word_separator([field.text for field in fields]) if are_words else " "
    for index, field in enumerate(fields):
        collector.set_speaker(field.speaker)
        collector.add_text(index, field.text, separator=separator)
    return collector.pieces


def _list_fields(items: list[Any], default_speaker: object = None) -> Iterator[TextField]:
    for index, item in enumerate(items):
        if isinstance(item, str):
            yield TextField(items, index, default_speaker)
        elif isinstance(item, dict):
            speaker = next((item[key] for key in SPEAKER_KEYS if key in item), default_speaker)
            keys = [key for key in TEXT_KEYS if isinstance(item.get(key), str)]
            yield from (TextField(item, key, speaker) for key in keys[:1])


def _get_list(container: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := container.get(key), list) else []
