"""An HTML page that highlights punctuation edits."""

from collections.abc import Iterable, Iterator
from html import escape

from data_tools.punctuation.edits import Edit

HEAD = """\
<!doctype html>
<html lang="zh"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>标点修改 · Punctuation edits</title>
<style>
body { max-width: 42em; margin: 2em auto; padding: 0 1em; font: 18px/2 sans-serif }
p { white-space: pre-wrap; overflow-wrap: anywhere; margin: .5em 0 }
del, ins { border-radius: 3px; font-weight: bold; text-spacing-trim: space-all }
del { background: #fdd; color: #a00 }
ins { background: #cfc; color: #050; text-decoration: none }
header { color: #555; border-bottom: 1px solid #ccc }
</style>
<header><del>删去 removed</del> <ins>添加 added</ins></header>"""


def render_edits_page(lines: Iterable[tuple[str, list[Edit]]]) -> Iterator[str]:
    """Yield the lines of the page, with all text escaped."""
    yield HEAD
    for line, edits in lines:
        parts, offset = [], 0
        for edit in edits:
            parts.append(escape(line[offset : edit.position]))
            for tag, mark in (("del", edit.old), ("ins", edit.new)):
                if mark:
                    parts.append(f'<{tag} title="{edit.confidence:.0%}">{escape(mark)}</{tag}>')
            offset = edit.position + len(edit.old)
        yield f"<p>{''.join(parts)}{escape(line[offset:])}</p>"
    yield "</html>"
