"""Speech that is scattered over cues, segments or words, and punctuated as one text."""

import html
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import regex
from more_itertools import constrained_batches, split_after, split_before

from data_tools.punctuation.edits import Edit

FindEdits = Callable[[Iterable[str]], Iterator[tuple[str, list[Edit]]]]
BLOCK_LINES = 2000
MARKUP = regex.compile(
    r"(?P<utterance>(?<=(?:^|[\r\n])(?:<[^<>\n]{1,99}>|\{\\[^{}\n]{0,99}\}|[ \t]){0,9})"
    r"(?:[-–—－](?![-–—\d])|>>|&gt;&gt;))"
    r"|<v(?:\.[\w.]*+)?[ \t]++(?P<speaker>[^<>\n]{1,99})>|\[(?P<speaker>SPEAKER_\d++)\]:?"
    r"|(?P<tag><rt>[^<>]{0,99}(?:</rt>)?|</?[A-Za-z\d|][^<>\n]{0,199}>|\{\\[^{}\n]{0,199}\})"
    r"|(?P<entity>&#?\w{1,9};)"
    # Line breaks, and notes such as [音乐] or a line of lyrics.
    r"|\\[Nnh]|[\r\n]++|\[[^\[\]\n]{0,40}\]|【[^【】\n]{0,40}】|[(（][^()（）\n]{0,20}[)）]|[♪♫][^\r\n]*+"
)


class Piece(NamedTuple):
    """Speech at `start:end` of the string `owner`.

    Attributes:
        text: Those characters, or the one that an entity such as `&amp;` stands for.
        separator: What joins it to the previous piece.
        changes_speaker: Whether another speaker starts here, which ends the previous sentence.
    """

    owner: int
    start: int
    end: int
    text: str
    separator: str
    changes_speaker: bool


class PieceCollector:
    """Collects the speech of consecutive strings, without their markup."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._speaker: object = None
        self._separator, self._changes_speaker = "", False

    def set_speaker(self, speaker: object) -> None:
        """None means that the speaker is unknown."""
        if speaker is not None and speaker != self._speaker:
            self._changes_speaker |= self._speaker is not None
            self._speaker = speaker

    def add_text(self, owner: int, text: str, offset: int = 0, separator: str = " ") -> None:
        """Add `text`, which is at `offset` of the string `owner`."""

        def add_piece(start: int, end: int, speech: str) -> None:
            if speech:
                span = owner, offset + start, offset + end
                self.pieces.append(Piece(*span, speech, self._separator, self._changes_speaker))
                self._separator, self._changes_speaker = "", False

        self._separator, start = self._separator or separator, 0
        for match in MARKUP.finditer(text):
            add_piece(start, match.start(), text[start : match.start()])
            if match["entity"]:
                add_piece(*match.span(), html.unescape(match[0]))
            elif not match["tag"]:  # A tag can be inside a word.
                self._separator = " "
            self._changes_speaker |= bool(match["utterance"])
            self.set_speaker(match["speaker"])
            start = match.end()
        add_piece(start, len(text), text[start:])


def edit_pieces(pieces: Sequence[Piece], find_edits: FindEdits) -> list[list[Edit]]:
    """Return the edits of each piece's `text`. Each speaker's turn is punctuated as one line."""
    utterances = list(split_before(pieces, lambda piece: piece.changes_speaker))
    lines = (
        "".join(piece.separator + piece.text for piece in utterance) for utterance in utterances
    )
    piece_edits = []
    for utterance, (_, edits) in zip(utterances, find_edits(lines), strict=True):
        ends = list(accumulate(len(piece.separator + piece.text) for piece in utterance))
        by_piece: list[list[Edit]] = [[] for _ in utterance]
        for edit in edits:  # An insertion between two pieces belongs to the first.
            index = bisect_left(ends, edit.position + len(edit.old))
            position = edit.position - ends[index] + len(utterance[index].text)
            by_piece[index].append(edit._replace(position=position))
        piece_edits += by_piece
    return piece_edits


def edit_joined_lines(
    lines: Iterable[str], find_edits: FindEdits
) -> Iterator[tuple[str, list[Edit]]]:
    """As `find_edits`, but only an empty line ends a sentence."""
    paragraphs = split_after(lines, lambda line: not line.strip())
    for block in constrained_batches(paragraphs, BLOCK_LINES, strict=False):
        pieces = [
            Piece(0, 0, len(line), line, " ", changes_speaker=not index)
            for paragraph in block
            for index, line in enumerate(paragraph)
        ]
        yield from zip((p.text for p in pieces), edit_pieces(pieces, find_edits), strict=True)


def transfer_edits(
    pieces: Sequence[Piece], edits: Sequence[Sequence[Edit]], targets: Sequence[Piece]
) -> list[list[Edit]] | None:
    """Return `edits` for another division of the same speech, or None if its characters differ."""

    def list_characters(side: Sequence[Piece]) -> list[tuple[int, int]]:
        texts = enumerate(piece.text for piece in side)
        return [(i, j) for i, text in texts for j, c in enumerate(text) if not c.isspace()]

    sources, destinations = list_characters(pieces), list_characters(targets)
    if [pieces[i].text[j] for i, j in sources] != [targets[i].text[j] for i, j in destinations]:
        return None
    transferred: list[list[Edit]] = [[] for _ in targets]
    for index, piece_edits in enumerate(edits):
        for edit in piece_edits:
            shift = 0 if edit.old else 1  # An insertion follows a character.
            target, offset = destinations[bisect_left(sources, (index, edit.position)) - shift]
            transferred[target].append(edit._replace(position=offset + shift))
    return transferred


def locate_edits(
    pieces: Sequence[Piece], edits: Sequence[Sequence[Edit]]
) -> Iterator[tuple[int, Edit]]:
    """Yield each edit's owner, and the edit at its position in that string."""
    for piece, piece_edits in zip(pieces, edits, strict=True):
        for edit in piece_edits:
            if len(piece.text) == piece.end - piece.start:
                yield piece.owner, edit._replace(position=piece.start + edit.position)
            elif edit.position == len(piece.text):  # An entity itself is never changed.
                yield piece.owner, edit._replace(position=piece.end)
