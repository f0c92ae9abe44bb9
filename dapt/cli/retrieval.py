"""Commands for embeddings and FAQ search."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dapt
from dapt.cli.model_options import BatchTokens, Encoder, Precision, Reranker, WithInput
from dapt.cli.results import format_json, write_lines
from dapt.cli.sources import Output, add_source_options, build_source
from dapt.inference.retrieval import DEFAULT_TOP_K, MAX_TOP_K
from dapt.process_settings import reuse_freed_memory
from data_tools.common.errors import UserError

if TYPE_CHECKING:
    from data_tools.readers.source import Source

app = typer.Typer()
BiEncoder = Annotated[
    str, typer.Argument(help="A contrastive or sentence-transformers model, or its export.")
]


@app.command(epilog="Example: dapt embed runs/faq/model questions.txt --output questions.npy")
@add_source_options(omit=("label", "replies"))
def embed(
    model: BiEncoder,
    source: "Source",
    output: Annotated[Path, typer.Option(help="A .npy file, with a row for each input row.")],
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
) -> None:
    """Write each text's embedding, with an L2 norm of 1."""
    import numpy as np

    from dapt.inference.loading import BackendOptions, load_encoder
    from dapt.inference.predictor import Predictor
    from data_tools.common.files import write_atomically

    reuse_freed_memory()
    encoder = load_encoder(model, BackendOptions(precision, None, batch_tokens))
    output.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output) as path, path.open("wb") as file:
        np.save(file, Predictor(encoder).embed_texts(source))


@app.command(epilog="Example: dapt index runs/faq/model faq.csv --output faq_index")
@add_source_options(omit=("replies",))
def index(
    model: BiEncoder,
    source: "Source",
    output: Annotated[Path, typer.Option(help="A new directory, or the index to update.")],
    validation: Annotated[
        Path | None, typer.Option(help="Queries that tune the threshold. Some may have no intent.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Replace the entries, and embed only new questions.")
    ] = False,
    precision: Precision = None,
) -> None:
    """Index an FAQ of question, intent and optionally answer."""
    queries = build_source(validation) if validation else None
    reuse_freed_memory()
    write_lines([format_json(dapt.build_index(model, source, output, queries, update, precision))])


@app.command(epilog="Example: echo 怎么退货 | dapt search faq_index")
@add_source_options(omit=("label", "replies"), default_file=Path("-"))
def search(
    index: Annotated[str, typer.Argument(help="The output of dapt index.")],
    source: "Source",
    top_k: Annotated[
        int, typer.Option(min=1, max=MAX_TOP_K, help="The candidate intents for each query.")
    ] = DEFAULT_TOP_K,
    reranker: Reranker = None,
    model: Encoder = None,
    with_input: WithInput = False,
    output: Output = None,
    precision: Precision = None,
    batch_tokens: BatchTokens = None,
) -> None:
    """Find the FAQ entry that answers each query. The intent is null if none does."""
    from dapt.inference.retrieval.storage import is_index

    if not is_index(index):
        raise UserError(f"{index} is not an index. Build one with dapt index.")
    reuse_freed_memory()
    predictor = dapt.load(index, None, precision, None, batch_tokens, (), model, reranker)
    write_lines(map(format_json, predictor.stream_intents(source, top_k, with_input)), output)
