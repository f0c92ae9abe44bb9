"""SRT and WebVTT. Subtitle parsers normalize what they write, so this edits the file's own text."""

import regex

from data_tools.common.errors import UserError
from data_tools.punctuation.edits import Edit
from data_tools.punctuation.pieces import FindEdits, PieceCollector, edit_pieces, locate_edits

_TIME = r"\d++:\d++(?::\d++)?(?:[,.]\d++)?"
_TIMING = rf"[ \t\ufeff]*+{_TIME}[ \t]*+-->[ \t]*+{_TIME}[^\r\n]*+"
_BREAK = r"(?:\r\n?+|\n)"
# A cue's text ends at a blank line, or where the next cue follows without one.
CUE = regex.compile(
    rf"(?<![^\r\n]){_TIMING}"
    rf"(?P<text>(?:{_BREAK}(?!(?:[ \t]*+\d++[ \t]*+{_BREAK})?{_TIMING})[^\S\r\n]*+[^\r\n]++)*+)"
)


def edit_subtitles(document: str, find_edits: FindEdits) -> list[Edit]:
    """Return the edits of `document`. All are in the cues' text, whose context runs across cues."""
    collector, cue_count = PieceCollector(), 0
    for cue in CUE.finditer(document):
        collector.add_text(0, cue["text"], cue.start("text"))
        cue_count += 1
    if not cue_count and document.strip("\ufeff \r\n") not in ("", "WEBVTT"):
        raise UserError(
            "The subtitles have no cue with times such as 00:00:01,000 --> 00:00:03,000. "
            "Convert them to SRT or WebVTT."
        )
    edits = edit_pieces(collector.pieces, find_edits)
    return [edit for _, edit in locate_edits(collector.pieces, edits)]
