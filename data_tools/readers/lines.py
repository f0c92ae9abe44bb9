"""Decodes files into lines of text. No other module decodes text files."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from data_tools.common.errors import UserError

MAX_LINE_LENGTH = 1_000_000
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "gb18030", "big5hkscs", "cp1252"]
SAMPLE_BYTES = 200_000
NON_LATIN_BYTES = re.compile(rb"[\x80-\xff]{6}")
# By extension: the signature, and the standard module. zstd is in Python 3.14.
COMPRESSIONS = {
    ".gz": (rb"\x1f\x8b", "gzip"),
    ".bz2": (rb"BZh[1-9]1AY&SY", "bz2"),
    ".xz": (rb"\xfd7zXZ", "lzma"),
    ".zst": (rb"\x28\xb5\x2f\xfd", "compression.zstd"),
}


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, decompressing it if it is compressed."""
    with path.open("rb") as file:
        start = file.read(10)
    modules = [module for signature, module in COMPRESSIONS.values() if re.match(signature, start)]
    modules += COMPRESSIONS.get(path.suffix.lower(), ())[1:]
    return cast(IO[bytes], import_module(modules[0]).open(path)) if modules else path.open("rb")


def get_extension(path: Path) -> str:
    """Return the lowercase extension of `path`, without the dot and before a compression's."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix.removeprefix(".")


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O, decompression and decoding errors to a `UserError` that names `path`."""
    try:
        yield
    except Exception as error:
        is_corrupt = type(error).__name__ in ("LZMAError", "ZstdError")  # Imported on demand.
        if not (is_corrupt or isinstance(error, OSError | EOFError | zlib.error | UnicodeError)):
            raise
        raise UserError(f"{path} cannot be read: {error}") from None


def read_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of `path`, after decompression."""
    with report_read_errors(path), open_bytes(path) as file:
        return file.read(byte_count)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open `path` as text. Undecodable bytes become surrogates, so callers can report the line."""
    with report_read_errors(path):
        encoding = encoding or detect_encoding(path)
        with io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape") as file:
            yield file


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield (1-based line number, line without terminator). Only LF, CR and CRLF end a line."""
    with open_text(path, encoding) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{path}, line {line_number}: longer than {MAX_LINE_LENGTH:,} characters. "
                    "Split it into shorter lines."
                )
            if not is_valid_unicode(line):
                raise UserError(
                    f"{path}, line {line_number}: not valid {file.encoding}. "
                    "Save the whole file in one encoding, or set 'encoding'."
                )
            yield line_number, line.removeprefix("\ufeff")


def is_valid_unicode(line: str) -> bool:
    """Return False if `line` has surrogates, left by undecodable bytes or invalid JSON escapes."""
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def detect_encoding(path: Path) -> str:
    """Return the encoding of `path`. ASCII lines are not sampled, as they favor Windows-1252."""
    sample = b""
    with open_bytes(path) as file:
        while len(sample) < SAMPLE_BYTES // 10 and (block := file.read(SAMPLE_BYTES)):
            block += file.readline(SAMPLE_BYTES)
            if b"\0" in block:  # UTF-16 cannot be split at newline bytes.
                sample += block
            elif not block.isascii():
                sample += b"".join(line for line in block.splitlines(True) if not line.isascii())
    # Short GB2312 text can be misdetected as Big5, but Big5 text is rarely valid GB2312.
    is_gb2312 = "\ufffd" not in sample.decode("gb2312", "replace")
    candidates = [name for name in ENCODINGS if not (is_gb2312 and name == "big5hkscs")]
    encoding = chardet.detect(sample, include_encodings=candidates, compat_names=False)["encoding"]
    # Windows-1252 decodes almost any bytes, so it is also detected for corrupt Chinese text.
    if encoding is None or (encoding == "cp1252" and NON_LATIN_BYTES.search(sample)):
        raise UserError(
            f"{path} is not UTF-8, UTF-16, GB18030, Big5 or Windows-1252 text throughout. Set "
            "'encoding' (--encoding) to read another encoding, or to locate the corrupt line."
        )
    return encoding
