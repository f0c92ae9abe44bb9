"""Options for reading a file, shared by every command that takes one."""

import inspect
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dapt.cli.results import reject_overwriting
from dapt.console import console
from data_tools.common.formats import Format

if TYPE_CHECKING:
    from data_tools.readers.source import Source

MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|onnx)|(.*config|dapt|tokenizer|run|task|index|entries)\.json|vocab\.txt"
)
Command = Callable[..., None]
File = Annotated[Path, typer.Argument(help="A file, a glob in quotes, or - for stdin.")]
Output = Annotated[Path | None, typer.Option(help="A file to write, instead of stdout.")]
SOURCE_OPTIONS: dict[str, Any] = {
    "text": Annotated[
        list[str] | None,
        typer.Option(help="The text column, by name or position from 0. Twice for pairs."),
    ],
    "label": Annotated[
        str | None, typer.Option(help="The label column, by name or position from 0.")
    ],
    "replies": Annotated[
        Path | None,
        typer.Option(help="The replies to FILE's questions. X.query.tsv finds X.reply.tsv itself."),
    ],
    "input_format": Annotated[Format | None, typer.Option(help="The default is detected.")],
    "separator": Annotated[str | None, typer.Option(help="Of columns, such as ; or tab.")],
    "header": Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether row 1 names the columns.")
    ],
    "encoding": Annotated[str | None, typer.Option(help="The default is detected.")],
}


def add_source_options(
    *, omit: tuple[str, ...] = (), default_file: Path | None = None
) -> Callable[[Command], Command]:
    """Replace a command's `source` parameter with FILE and the `SOURCE_OPTIONS` not in `omit`."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(file: Path, **arguments: Any) -> None:
            options = {name: arguments.pop(name, None) for name in SOURCE_OPTIONS}
            if arguments.get("stream"):  # A pipe is read while it is written, and not copied.
                reject_overwriting(None, [file], reads_stdin=str(file) == "-")
                return command(source=build_source(file, must_exist=False, **options), **arguments)
            with ExitStack() as stack:
                if options["replies"]:
                    options["replies"] = stack.enter_context(open_input(options["replies"]))
                source = build_source(stack.enter_context(open_input(file)), **options)
                inputs = [*source.list_files(), *(arguments.get("dictionary") or ())]
                models = [arguments.get(key) for key in ("model", "index", "reranker")]
                models += arguments.get("ensemble") or ()
                for name in filter(None, models):
                    paths = (*Path(name).glob("*"), *Path(name).glob("*/*"))
                    inputs += [path for path in paths if MODEL_FILE.fullmatch(path.name)]
                reject_overwriting(arguments.get("output"), inputs, reads_stdin=str(file) == "-")
                command(source=source, **arguments)

        def build_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
            kind = inspect.Parameter.KEYWORD_ONLY
            return inspect.Parameter(name, kind, default=default, annotation=annotation)

        parameters = []
        for name, parameter in inspect.signature(command).parameters.items():
            if name == "source":
                parameters.append(build_parameter("file", File, default_file or parameter.empty))
            else:
                parameters.append(build_parameter(name, parameter.annotation, parameter.default))
        parameters += [
            build_parameter(name, annotation, None)
            for name, annotation in SOURCE_OPTIONS.items()
            if name not in omit
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {p.name: p.annotation for p in parameters}
        del run_command.__wrapped__
        return run_command

    return decorate_command


def build_source(
    file: Path,
    text: list[str] | None = None,
    label: str | None = None,
    replies: Path | None = None,
    input_format: Format | None = None,
    must_exist: bool = True,
    **options: Any,
) -> "Source":
    """Return the source that a command's FILE and `SOURCE_OPTIONS` describe."""
    from dapt.config.yaml_files import validate_options
    from data_tools.readers.source import Source

    def parse_column(column: str) -> int | str:
        return int(column) if column.isdecimal() else column

    pair = [
        file.with_name(re.sub(r"(query|reply)(?=\.)", side, file.name))
        for side in ("query", "reply")
    ]
    files = {"path": file}
    if replies:
        files = {"queries": file, "replies": replies}
    elif (
        not (text or input_format == "text") and pair[0] != pair[1] and all(map(Path.exists, pair))
    ):
        files = {"queries": pair[0], "replies": pair[1]}
    options |= {"text": list(map(parse_column, text or ())) or None, "format": input_format}
    options["label"] = label and parse_column(label)
    source = validate_options(Source, files | options, str(file), Path.cwd())
    if must_exist:
        source.list_files()
    return source


@contextmanager
def open_input(file: Path) -> Iterator[Path]:
    """Yield a path that can be read repeatedly. A pipe is copied to a private temporary file."""
    is_stdin = str(file) == "-"
    if not is_stdin and (file.is_file() or file.is_dir() or not file.exists()):
        yield file
        return
    if is_stdin and sys.stdin.isatty():
        console.print("Type the text, then press Ctrl-D.")
    with TemporaryDirectory() as directory, ExitStack() as stack:
        pipe = sys.stdin.buffer if is_stdin else stack.enter_context(file.open("rb"))
        with (copy := Path(directory, "stdin" if is_stdin else file.name)).open("wb") as copy_file:
            shutil.copyfileobj(pipe, copy_file)
        yield copy
