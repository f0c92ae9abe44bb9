"""Punctuation mark sets, and the offsets at which a mark may be inserted or removed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import regex

NO_MARK = "none"
# For each predicted mark: the characters that map to it.
MARK_SETS = {
    "basic": {"，": "，,：:", "。": "。.．｡！!；;", "？": "？?"},
    "seven": {"，": "，,", "。": "。.．｡", "？": "？?", "！": "！!", "、": "、", "；": "；;"},
    "english": {",": ",:", ".": ".!;", "?": "?"},
}
SENTENCE_ENDS, QUESTION_MARKS, COMMAS = "。？！.?!", "？?", "，,"
PAUSES = "，。？！、；：,.?!;:．｡…—"
OPENERS, CLOSERS = "“‘（(《〈「『【[", "”’）)》〉」』】]"
OTHER_MARKS = PAUSES + OPENERS + CLOSERS + "\"'-–―~～"

_LETTER = r"[\p{Latin}\d]\p{M}*"
_NUMERAL = "[零〇一二两三四五六七八九]"
UNBREAKABLE = regex.compile(
    r"(?i:https?://|ftp://|www\.)[!#-&(-;=?-~]*[\w/=](?<=[!-~])"
    r"|(?:\d++(?:[.,:：．]\d++)*+[年月日号点时分秒])++(?:\d++(?![.,:：．\p{Latin}]))?"
    rf"|(?:{_LETTER})++(?:(?:[.'’@_/+&-]|(?<=\d)[,:：．](?=\d))(?:{_LETTER})++)*+[%％十百千万亿]*+"
    rf"|{_NUMERAL}?(?:[十百千万亿]++零?{_NUMERAL}?)++"
)
_URL_CHARACTER = r"[!#-&(-+\-./0-:=?-~]"
# Training reads marks inside these, and a stored corpus depends on that. Only edits avoid them.
PROTECTED = regex.compile(
    r"《[^《》\n]{0,40}+(?:》|$)"
    # A Chinese part of a URL follows a delimiter, and another one or a space must end it.
    rf"|(?i:https?://|ftp://|www\.)(?:{_URL_CHARACTER}"
    rf"|(?<=[/=?&#_-])\p{{Han}}{{1,20}}+(?=[/=?&#_.-]|\s|$)|(?<=[/=])\p{{Han}}{{2}})+(?<![.?])"
    r"|[￥¥$€£] ?\d++(?:[.,]\d++)*+[十百千万亿]*+[元块]?"
    rf"|(?:\d|{_NUMERAL}|[十百千万亿])(?:[美欧日港]?元|块钱?)"
)
# Several words of a few characters each, with spaces between them.
SEGMENTED_CHINESE = regex.compile(r"(?<!\p{Han})(?:\p{Han}{1,4}+(?!\p{Han}) ?){6,}+")


class MarkSpan(NamedTuple):
    """Adjacent marks, optionally separated by spaces, that count as the single `mark`."""

    start: int
    end: int
    mark: str


@dataclass(frozen=True)
class MarkSet:
    """The punctuation marks that a model predicts."""

    spellings: tuple[tuple[str, str], ...]
    """Each mark, with the characters that map to it."""
    hides_others: bool = True
    """Whether to remove quotes, brackets and similar marks from the input, as in transcripts."""

    @classmethod
    def from_definition(
        cls, marks: str | Sequence[str] | Mapping[str, str], hides_others: bool = True
    ) -> "MarkSet":
        """Build from a key of `MARK_SETS`, a list of marks, or a mapping of marks to variants."""
        definition = MARK_SETS[marks] if isinstance(marks, str) else marks
        variants = definition if isinstance(definition, Mapping) else dict.fromkeys(definition, "")
        return cls(tuple((mark, mark + others) for mark, others in variants.items()), hides_others)

    @property
    def marks(self) -> list[str]:
        """The predicted marks, in label order."""
        return [mark for mark, _ in self.spellings]

    @property
    def labels(self) -> list[str]:
        """The class labels: `NO_MARK`, then the marks."""
        return [NO_MARK, *self.marks]

    @cached_property
    def canonical_marks(self) -> dict[str, str]:
        """A mapping from each character to its mark."""
        return {character: mark for mark, characters in self.spellings for character in characters}

    @cached_property
    def _span_pattern(self) -> regex.Pattern[str]:
        mark = f"[{regex.escape(''.join(self.canonical_marks))}]"
        return _compile_outside_words(rf"{mark}(?:[ \t\u3000]*+{mark})*+")

    @cached_property
    def _hidden_pattern(self) -> regex.Pattern[str]:
        hidden = "".join(self.canonical_marks) + OTHER_MARKS * self.hides_others
        return _compile_outside_words(f"[{regex.escape(hidden)}]++")

    def find_spans(self, text: str) -> Iterator[MarkSpan]:
        """Yield the mark spans. Within one, a question mark has priority, then a sentence end."""
        for match in self._span_pattern.finditer(text):
            marks = [self.canonical_marks[c] for c in match[0] if c in self.canonical_marks]
            top_mark = max(marks, key=lambda mark: (mark in QUESTION_MARKS, mark in SENTENCE_ENDS))
            yield MarkSpan(match.start(), match.end(), top_mark)

    def replace_with_spaces(self, text: str) -> str:
        """Return the model input: `text` with spaces for marks, which preserves offsets."""
        return self._hidden_pattern.sub(lambda match: " " * len(match[0]), text)

    def strip_marks(self, text: str) -> str:
        """Return `text` as a transcript: no marks, and spaces only between Latin words."""
        return " ".join(
            regex.sub(
                r"(?<=\p{Han})\s++|(?<!\s)\s++(?=\p{Han})", "", self.replace_with_spaces(text)
            ).split()
        )

    def is_content(self, character: str) -> bool:
        """Return whether `character` is neither a space nor any kind of mark."""
        is_mark = character in OTHER_MARKS or character in self.canonical_marks
        return not (is_mark or character.isspace())

    def index_by_position(self, text: str) -> dict[int, str]:
        """Return the marks, keyed by the count of preceding characters except spaces and marks."""
        marks: dict[int, str] = {}
        position, offset = 0, 0
        for span in self.find_spans(text):
            position += sum(map(self.is_content, text[offset : span.start]))
            offset = span.end
            marks.setdefault(position, span.mark)
        return marks


def _compile_outside_words(pattern: str) -> regex.Pattern[str]:
    return regex.compile(f"(?:{UNBREAKABLE.pattern})(*SKIP)(*FAIL)|{pattern}")


_PAUSES_OUTSIDE_WORDS = _compile_outside_words(f"[{regex.escape(PAUSES)}]")


def blank_pauses(text: str) -> str:
    """Replace pause marks with spaces, except inside numbers, abbreviations and URLs."""
    return _PAUSES_OUTSIDE_WORDS.sub(" ", text)


def find_insertion_points(text: str, marks: MarkSet) -> list[bool]:
    """Return whether a mark may be inserted at each offset. The length is `len(text) + 1`."""
    allowed = [False] * (len(text) + 1)
    for cluster in regex.finditer(r"\X", text):
        allowed[cluster.end()] = not cluster[0].isspace()
    pause = f"[{regex.escape(PAUSES + ''.join(marks.canonical_marks))}]"
    closer = rf"[\s\p{{Cc}}\p{{Cf}}{regex.escape(CLOSERS)}]"
    for start, end in _find_atomic_spans(text):
        allowed[start + 1 : end] = [False] * (end - start - 1)
    # Disallow offsets next to a mark (even across whitespace and closers) or after an opener.
    for match in regex.finditer(f"(?:{closer}|{pause})++", text):
        if regex.search(pause, match[0]):
            allowed[match.start() : match.end() + 1] = [False] * (len(match[0]) + 1)
    for match in regex.finditer(f"[{regex.escape(OPENERS)}]", text):
        allowed[match.end()] = False
    return allowed


def _find_atomic_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans that no mark may split. In segmented Chinese, a number can have spaces."""
    for pattern in (UNBREAKABLE, PROTECTED):
        yield from (match.span() for match in pattern.finditer(text))
    for match in SEGMENTED_CHINESE.finditer(text):
        offsets = [offset for offset in range(*match.span()) if text[offset] != " "]
        yield from (word.span() for word in regex.compile(r"\S+").finditer(text, *match.span()))
        for start, end in _find_atomic_spans(match[0].replace(" ", "")):
            yield offsets[start], offsets[end - 1] + 1


def can_remove(text: str, span: MarkSpan) -> bool:
    """Return False if removing `span` would merge two numbers or Latin words."""
    return not regex.fullmatch(
        f"(?:{_LETTER}){{2}}", text[span.start - 1 : span.start] + text[span.end : span.end + 1]
    )
