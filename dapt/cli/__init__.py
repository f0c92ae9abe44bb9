"""The commands. Each imports what it needs when it runs, so that help and errors are quick."""

from collections.abc import Sequence
from typing import Annotated

import typer

import dapt
from dapt.cli import data, deployment, inference, punctuation, retrieval, training
from dapt.console import report_user_errors

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (training, inference, punctuation, retrieval, deployment):
    app.add_typer(commands.app)
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dapt {dapt.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Domain-adaptive pretraining and fine-tuning for Chinese BERT and NEZHA."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default that of `sys.argv`, and exit."""
    with report_user_errors():
        app(arguments, prog_name="dapt")
