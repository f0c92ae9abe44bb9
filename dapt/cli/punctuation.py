"""`dapt punctuate`."""

import codecs
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dapt.cli.model_options import (
    BatchTokens,
    Confidence,
    Ensemble,
    ModelDirectory,
    Precision,
    Task,
    load_predictor,
)
from dapt.cli.results import format_json, write_chunks, write_lines
from dapt.cli.sources import Output, add_source_options
from data_tools.common.errors import UserError

if TYPE_CHECKING:
    from dapt.inference.pipelines.punctuation_stream import PunctuationStream
    from data_tools.punctuation.edits import Edit
    from data_tools.readers.documents import Document
    from data_tools.readers.source import Source

log = logging.getLogger(__name__)
app = typer.Typer()
OutputFormat = Literal["text", "json", "html", "srt", "vtt"]
READ_BYTES = 4096


@app.command(epilog="Example: echo 今天能看房吗可以的 | dapt punctuate runs/marks/model")
@add_source_options(omit=("label", "replies"), default_file=Path("-"))
def punctuate(
    model: ModelDirectory,
    source: "Source",
    correct: Annotated[bool, typer.Option("--correct", help="Correct existing marks.")] = False,
    confidence: Confidence = None,
    format: Annotated[
        OutputFormat,
        typer.Option(help="json and html show each edit. srt and vtt convert a JSON transcript."),
    ] = "text",
    join_lines: Annotated[
        bool, typer.Option("--join-lines", help="Only an empty line ends a sentence.")
    ] = False,
    recut: Annotated[
        bool, typer.Option("--recut", help="Write a JSON transcript as a cue for each sentence.")
    ] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Write to stdout while the text arrives.")
    ] = False,
    output: Output = None,
    task: Task = None,
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
    ensemble: Ensemble = None,
) -> None:
    """Insert punctuation marks in text, subtitles or a recognizer's JSON. Nothing else changes."""
    from data_tools.readers.documents import read_document

    if stream and (correct or recut or output or format != "text" or source.text):
        raise UserError("--stream reads plain text, inserts marks, and writes to stdout.")
    document = None if stream else read_document(source)
    is_transcript = document is not None and document.kind == "transcript"
    if (recut or format in ("srt", "vtt")) and not is_transcript:
        raise UserError("--recut and --format srt or vtt need a recognizer's JSON, with its times.")
    predictor = load_predictor(model, task, precision, batch_tokens, ensemble)
    if stream:
        _write_stream(predictor.open_stream(), source)
    elif document and is_transcript:
        values = [predictor.punctuate_transcript(v, correct, confidence) for v in document.values]
        write_lines(_format_transcripts(values, format, recut), output)
    elif document:
        edits = predictor.edit_subtitles(document.text, correct, confidence)
        if format == "text":
            write_chunks([_encode_subtitles(document, edits)], output)
        else:
            write_lines(_format_edits(iter([(document.text, edits)]), format), output)
    else:
        edited = predictor.edits(source, correct, confidence, join_lines)
        write_lines(_format_edits(edited, format), output)


def _format_edits(
    edited: "Iterator[tuple[str, list[Edit]]]", format: OutputFormat
) -> Iterator[str]:
    from dapt.cli.edits_page import render_edits_page
    from data_tools.punctuation.edits import apply_edits

    if format == "html":
        return render_edits_page(edited)
    if format == "json":
        objects = (
            {"text": apply_edits(line, edits), "edits": [edit._asdict() for edit in edits]}
            for line, edits in edited
        )
        return map(format_json, objects)
    # A cell can have line breaks, and each row must stay one line.
    return (apply_edits(*pair).replace("\n", " ") for pair in edited)


def _format_transcripts(values: list[Any], format: OutputFormat, recuts: bool) -> Iterator[str]:
    from data_tools.punctuation.cues import build_cues, format_cues

    if format in ("text", "json") and not recuts:
        return map(format_json, values)
    recordings = [
        item for value in values for item in (value if isinstance(value, list) else [value])
    ]
    if len(recordings) != 1 or format in ("json", "html"):
        raise UserError("Cues need --format srt or vtt, and a transcript of one recording.")
    return format_cues(build_cues(recordings[0], recuts), "vtt" if format == "vtt" else "srt")


def _encode_subtitles(document: "Document", edits: "list[Edit]") -> bytes:
    from data_tools.punctuation.edits import apply_edits

    text = apply_edits(document.text, edits)
    try:
        return text.encode(document.encoding)
    except UnicodeError:
        log.warning("%s lacks the new marks, so the result is UTF-8.", document.encoding)
        return text.encode()


def _write_stream(stream: "PunctuationStream", source: "Source") -> None:
    from data_tools.readers.detection import is_subtitle_file
    from data_tools.readers.lines import detect_encoding, open_bytes

    path, encoding = Path(str(source.path)), source.encoding
    with ExitStack() as stack:
        file: Any = sys.stdin.buffer
        if path.name != "-" and path.is_file():
            file, encoding = (
                stack.enter_context(open_bytes(path)),
                encoding or detect_encoding(path),
            )
        elif path.name != "-":
            file = stack.enter_context(path.open("rb"))
        chunks = codecs.iterdecode(
            iter(lambda: file.read1(READ_BYTES), b""), encoding or "utf-8-sig"
        )
        try:
            for index, chunk in enumerate(chunks):
                if index == 0 and (is_subtitle_file(path, chunk) or chunk.startswith(('{"', "[{"))):
                    raise UserError("--stream reads plain text. Remove it for subtitles and JSON.")
                write_chunks([stream.push_text(chunk).encode()])
        except UnicodeError:
            raise UserError(
                f"The input is not valid {encoding or 'UTF-8'}. Set --encoding."
            ) from None
        finally:  # Also after Ctrl-C or an invalid byte, so that no text is lost.
            write_chunks([stream.finish_text().encode()])
