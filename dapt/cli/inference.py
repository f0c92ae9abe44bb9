"""`dapt predict` and `dapt evaluate`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dapt.cli.model_options import (
    BatchTokens,
    Confidence,
    Encoder,
    Ensemble,
    ModelDirectory,
    Precision,
    Reranker,
    Task,
    WithInput,
    load_predictor,
)
from dapt.cli.results import format_json, format_tsv_row, write_lines
from dapt.cli.sources import Output, add_source_options
from dapt.console import console
from data_tools.common.errors import UserError

if TYPE_CHECKING:
    from data_tools.readers.source import Source

app = typer.Typer()
TSV_FIELDS = ("label", "labels", "intent", "score")


@app.command(epilog="Example: dapt predict runs/match/model pairs.csv > labels.jsonl")
@add_source_options(omit=("label",))
def predict(
    model: ModelDirectory,
    source: "Source",
    output: Output = None,
    format: Annotated[
        Literal["jsonl", "tsv"], typer.Option(help="tsv is qid, rid, label; or row, label.")
    ] = "jsonl",
    with_input: WithInput = False,
    task: Task = None,
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
    ensemble: Ensemble = None,
) -> None:
    """Label each text, pair or reply, in the order of the input."""
    if with_input and format == "tsv":
        raise UserError("--with-input goes with --format jsonl.")
    predictor = load_predictor(model, task, precision, batch_tokens, ensemble)
    results = predictor.stream(source, with_input)
    write_lines(map(format_json, results) if format == "jsonl" else _format_tsv(results), output)


def _format_tsv(results: Iterable[dict[str, Any]]) -> Iterator[str]:
    for result in results:
        if not (name := next((key for key in TSV_FIELDS if key in result), None)):
            raise UserError("This model finds entities, which do not fit --format tsv.")
        keys = [result["qid"], result["rid"]] if "rid" in result else [str(result["row"])]
        value = ",".join(result[name] or ()) if name == "labels" else result[name]
        yield format_tsv_row([*keys, "" if value is None else str(value)])


@app.command(epilog="Example: dapt evaluate runs/match/model test.csv --errors 10")
@add_source_options()
def evaluate(
    model: ModelDirectory,
    source: "Source",
    errors: Annotated[int, typer.Option(min=0, help="List the most confident errors.")] = 0,
    corrupt: Annotated[
        Literal["commas", "random", "none"] | None,
        typer.Option(help="Score a punctuation model's corrections of this corruption."),
    ] = None,
    confidence: Confidence = None,
    task: Task = None,
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
    ensemble: Ensemble = None,
    encoder: Encoder = None,
    reranker: Reranker = None,
    plot: Annotated[
        Path | None, typer.Option(help="For an index: an image of accuracy against coverage.")
    ] = None,
) -> None:
    """Score a model or an index on labelled data: JSON on stdout, and tables on stderr."""
    from dapt.cli.reports import build_tables, check_plot_path, plot_coverage

    if plot:
        check_plot_path(plot)
    predictor = load_predictor(model, task, precision, batch_tokens, ensemble, encoder, reranker)
    report = predictor.evaluate(source, errors, corrupt, confidence)
    for table in build_tables(report):
        console.print(table, soft_wrap=False)
    write_lines([format_json(report)])
    if plot:
        plot_coverage(report, plot)
