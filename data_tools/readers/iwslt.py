"""IWSLT XML: each `doc` is a document, and each `seg` in it a segment."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.parsers import expat

from data_tools.common.errors import UserError
from data_tools.common.records import Record
from data_tools.readers.lines import detect_encoding, read_lines, read_prefix
from data_tools.readers.source import Source

MAX_DEPTH = 100
ENCODING_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""")
SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "big5": "big5hkscs", "iso8859-1": "cp1252"}


class _SegmentParser:
    """Collects `seg` elements. Unlike ElementTree, expat reports lines and can reject entities."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        self._current: Record | None = None
        self._depth = 0
        self._inside_document = False
        self.has_segments = False
        self.parser = expat.ParserCreate("utf-8")
        self.parser.StartElementHandler = self._handle_start
        self.parser.EndElementHandler = self._handle_end
        self.parser.CharacterDataHandler = self._handle_text
        self.parser.EntityDeclHandler = self._reject_entity

    def _build_error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.parser.CurrentLineNumber}: {problem}.")

    def _handle_start(self, name: str, _attributes: Any) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._build_error(f"the XML is nested over {MAX_DEPTH} levels deep")
        if name.lower() == "seg":
            line, self.has_segments = self.parser.CurrentLineNumber, True
            self._current = Record([""], self.path, line, continues=self._inside_document)

    def _handle_end(self, name: str) -> None:
        self._depth -= 1
        if name.lower() == "seg" and self._current:
            self._current.texts[0] = " ".join(self._current.texts[0].split())
            self.records.append(self._current)
            self._current, self._inside_document = None, True
        elif name.lower() == "doc":
            self._inside_document = False

    def _handle_text(self, text: str) -> None:
        if self._current:
            self._current.texts[0] += text

    def _reject_entity(self, *_: Any) -> None:
        raise self._build_error("entity declarations are not supported. Inline their text")


def read_iwslt(path: Path, source: Source) -> Iterator[Record]:
    """Yield one record per `seg` element, with whitespace collapsed."""
    segments = _SegmentParser(path)
    try:
        for _, line in read_lines(path, source.encoding or _find_declared_encoding(path)):
            segments.parser.Parse(line + "\n")
            yield from segments.records
            segments.records.clear()
        segments.parser.Parse("", True)
    except expat.ExpatError as error:
        problem = expat.ErrorString(error.code)
        raise UserError(f"{path}, line {error.lineno}: not valid XML ({problem}).") from None
    if not segments.has_segments:
        raise UserError(f"{path} has no <seg> elements. Only IWSLT XML is supported.")
    yield from segments.records


def _find_declared_encoding(path: Path) -> str | None:
    """Return the declared encoding, or None if there is none or the content is UTF.

    Editors leave the declaration unchanged when they convert a file to or from UTF-8.
    """
    declaration = ENCODING_DECLARATION.match(read_prefix(path, 200))
    if not declaration or declaration[1].lower().startswith(b"utf"):
        return None
    with suppress(UserError):  # Raised for an encoding that detection does not support.
        if detect_encoding(path).startswith("utf"):
            return None
    name = declaration[1].decode()
    try:
        return SUPERSETS.get(codecs.lookup(name).name, name)
    except LookupError:
        raise UserError(f"{path} declares the unknown encoding {name}. Set 'encoding'.") from None
