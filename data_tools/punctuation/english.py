"""Half-width punctuation marks for the English clauses of Chinese text."""

from bisect import bisect_left, bisect_right

import regex

from data_tools.punctuation.edits import Edit
from data_tools.punctuation.marks import MarkSet

HALF_WIDTH_MARKS = dict(zip("，。？！；：", ",.?!;:", strict=True))
LATIN_RUN = regex.compile(r"[A-Za-z][ -~’]*+")
# Two words, of which one is no name, unlike in `iPhone Pro`.
ENGLISH = regex.compile(r"(?=.*?(?<![^ ])[a-z]{2,}\b).*?[A-Za-z][,.?!]? ++[A-Za-z]")
ENDS_IN_CLAUSE = regex.compile(r"(?r)\p{Han}[^，。？！、；：,.?!;:\p{Han}]*+$")


def adapt_to_english(line: str, edits: list[Edit], marks: MarkSet) -> list[Edit]:
    """Return the sorted `edits` with half-width marks in English, where `marks` has those forms.

    The mark after a run of English stays full-width if its clause began in Chinese.
    """
    positions, edits = [edit.position for edit in edits], edits.copy()
    for run in LATIN_RUN.finditer(line) if " " in line and edits else ():
        if not ENGLISH.match(run[0]):
            continue
        first, stop = bisect_right(positions, run.start()), bisect_right(positions, run.end())
        end = run.start() + len(run[0].rstrip(" ,.?!"))
        if bisect_left(positions, end) == first:  # No mark inside it starts an English clause.
            clause_start = positions[first - 1] if first else 0
            if ENDS_IN_CLAUSE.match(line, clause_start, end):
                continue
        for index in range(first, stop):
            mark = HALF_WIDTH_MARKS.get(edits[index].new, "")
            if marks.canonical_marks.get(mark) == edits[index].new:
                edits[index] = edits[index]._replace(new=mark)
    return edits
