"""Reads JSON values from lines or from one array, with bounded memory and nesting depth."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError
from data_tools.readers.lines import MAX_LINE_LENGTH, is_valid_unicode, open_text, read_lines

MAX_DEPTH = 100
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|([][{}])')
WHITESPACE = re.compile(r"[\s\ufeff]*")


def parse_json(text: str, location: str) -> Any:
    """Return the value of `text`. Invalid or too deeply nested JSON is an error at `location`."""
    _check_depth(text, location)
    try:
        return json.loads(text)
    except ValueError as error:
        raise _describe_syntax_error(error, location) from None


def read_json_values(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) from JSON lines, one array, or a sequence of indented objects."""
    with open_text(path, encoding) as file:
        start = file.read(1000).lstrip("\ufeff").lstrip()
    if re.match(r"\[|\{\s*\n", start):
        yield from _read_stream(path, encoding, is_array=start[0] == "[")
        return
    for line_number, line in read_lines(path, encoding):
        if line.strip():
            yield line_number, parse_json(line, f"{path}, line {line_number}")


def _read_stream(path: Path, encoding: str | None, is_array: bool) -> Iterator[tuple[int, Any]]:
    decoder, buffer, offset, line = json.JSONDecoder(), "", 0, 1
    with open_text(path, encoding) as file:

        def advance_to(end: int) -> str:
            """Move past `end` and any whitespace, and return the next character."""
            nonlocal buffer, offset, line
            end = WHITESPACE.match(buffer, end).end()  # type: ignore[union-attr]
            line, offset = line + buffer.count("\n", offset, end), end
            if len(buffer) - offset < MAX_LINE_LENGTH and (chunk := file.read(2 * MAX_LINE_LENGTH)):
                buffer, offset = buffer[offset:] + chunk, 0
                return advance_to(0)
            return buffer[offset : offset + 1]

        character = advance_to(0)
        if is_array:
            character = advance_to(offset + 1)
        while character not in ("", "]"):
            location = f"{path}, line {line}"
            try:
                value, end = decoder.raw_decode(buffer, offset)
            except (ValueError, RecursionError) as error:
                _check_depth(buffer[offset : offset + 10 * MAX_DEPTH], location)
                raise _describe_syntax_error(error, location) from None
            _check_depth(text := buffer[offset:end], location)
            if not is_valid_unicode(text):
                raise UserError(f"{location}: not valid {file.encoding}. Set 'encoding'.")
            yield line, value
            if (character := advance_to(end)) == ",":
                character = advance_to(offset + 1)
        if character != "]" * is_array or (is_array and advance_to(offset + 1)):
            raise UserError(
                f"{path}, line {line}: not JSON. Expected one complete array, or an object on "
                "each line."
            )


def _check_depth(text: str, location: str) -> None:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        brackets = filter(None, STRING_OR_BRACKET.findall(text))
        if max(accumulate(1 if token in "[{" else -1 for token in brackets), default=0) > MAX_DEPTH:
            raise UserError(f"{location}: the JSON is nested over {MAX_DEPTH} levels deep.")


def _describe_syntax_error(error: Exception, location: str) -> UserError:
    return UserError(
        f"{location}: not JSON ({getattr(error, 'msg', error)}). Expected an object on each line "
        f"or an array of objects, each of {MAX_LINE_LENGTH:,} characters at most."
    )
