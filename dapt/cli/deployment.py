"""Commands that deploy a trained model."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import dapt
from dapt.cli.model_options import BatchTokens, Encoder, ModelDirectory, Precision, Reranker, Task
from dapt.cli.results import format_json, write_lines
from dapt.cli.sources import build_source
from dapt.process_settings import disable_logging, reuse_freed_memory
from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command(epilog="Example: dapt export runs/chat/model uer_model --format uer")
def export(
    model: ModelDirectory,
    output: Annotated[Path, typer.Argument(help="A new directory.")],
    format: Annotated[
        Literal["transformers", "uer", "onnx"],
        typer.Option(help="transformers also strips a checkpoint, or converts a UER-py directory."),
    ] = "transformers",
    int8: Annotated[bool, typer.Option("--int8", help="Quantize the ONNX graph.")] = False,
    packed: Annotated[
        bool, typer.Option("--packed", help="The fastest ONNX graph, which only dapt runs.")
    ] = False,
    validation: Annotated[
        Path | None, typer.Option(help="Labelled data on which to compare the export and MODEL.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest loss on --validation. Default: 0.005.")
    ] = None,
    task: Task = None,
) -> None:
    """Write a model for deployment, or in another tool's format."""
    onnx_options = {"int8": int8, "packed": packed, "validation": validation, "task": task}
    if format != "onnx" and (name := next(filter(onnx_options.get, onnx_options), None)):
        raise UserError(f"--{name} goes with --format onnx.")
    if tolerance is not None and not validation:
        raise UserError("--tolerance goes with --validation.")
    source = build_source(validation) if validation else None
    from dapt.export.formats import export_transformers, export_uer
    from dapt.export.onnx_directory import DEFAULT_TOLERANCE, export_onnx

    if format != "onnx":
        return (export_uer if format == "uer" else export_transformers)(model, output)
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    with disable_logging(logging.WARNING):  # The exporter and the quantizer log internals.
        scores = export_onnx(model, output, task, int8, packed, source, tolerance)
    write_lines([format_json(scores)] if scores else [])


@app.command(epilog="Example: dapt serve match=exports/match faq=faq_index --port 8000")
def serve(
    models: Annotated[list[str], typer.Argument(help="Models, exports or indexes: [NAME=]PATH.")],
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="DAPT_API_KEY", help="Clients send it as a bearer token.")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Allow a public --host without a key.")
    ] = False,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="For each request.")] = 1 << 20,
    max_inputs: Annotated[int, typer.Option(min=1, help="For each request.")] = 256,
    max_queue_length: Annotated[int, typer.Option(min=1, help="Waiting requests.")] = 256,
    encoder: Encoder = None,
    reranker: Reranker = None,
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
) -> None:
    """Answer HTTP requests. Concurrent requests share batches."""
    if not all(map(find_spec, ["fastapi", "uvicorn", "prometheus_client"])):
        raise UserError("The server needs the extra: pip install 'chinese-dapt[serve]'.")
    from dapt.inference.retrieval.storage import is_index
    from dapt.serving.app import Limits, build_app
    from dapt.serving.server import resolve_address, run_server

    family, address = resolve_address(host, port, may_be_public=bool(api_key) or no_api_key)
    paths, predictors = _name_models(models), {}
    if (encoder or reranker) and not any(map(is_index, paths.values())):
        raise UserError("--encoder and --reranker go with an index.")
    reuse_freed_memory()
    for name, path in paths.items():
        options: dict[str, Any] = {"encoder": encoder, "reranker": reranker}
        options = options if is_index(path) else {}
        predictors[name] = dapt.load(path, None, precision, batch_tokens=batch_tokens, **options)
        log.info("%s: %s", name, path)
    limits = Limits(max_body_bytes, max_inputs, max_queue_length)
    run_server(build_app(predictors, limits, api_key), family, address, port, max_body_bytes)


def _name_models(arguments: list[str]) -> dict[str, str]:
    """The default name is that of the directory, or for a `model/` that of its run."""
    paths: dict[str, str] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or Path(argument).exists():
            directory, path = Path(argument).absolute(), argument
            name = (directory.parent if directory.name == "model" else directory).name
        if paths.setdefault(name, path) != path:
            raise UserError(f"Two models have the name '{name}'. Give each as NAME=PATH.")
    return paths
