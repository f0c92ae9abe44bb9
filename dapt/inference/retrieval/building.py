"""`dapt index`: embedding an FAQ, and updating its index."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from dapt.artifacts.checkpoint_files import find_weight_file
from dapt.artifacts.model_directory import NEZHA_CODE, compute_source_digest, find_model
from dapt.artifacts.onnx_export import is_export
from dapt.inference.inputs import Inputs, convert_to_records
from dapt.inference.loading import BackendOptions, load_encoder, load_index_encoder
from dapt.inference.pipelines.embedding import EmbeddingPipeline
from dapt.inference.retrieval.entries import NO_INTENT, Faq, build_faq, select_rows
from dapt.inference.retrieval.neighbors import VectorSearch, build_inverted_file
from dapt.inference.retrieval.rejection import estimate_threshold, tune_threshold
from dapt.inference.retrieval.storage import (
    ENCODER_DIRECTORY,
    Index,
    IndexSettings,
    is_index,
    read_index,
    write_index,
)
from data_tools.common.errors import UserError
from data_tools.common.files import create_directory_atomically
from data_tools.common.ragged import Array
from data_tools.common.records import Record, split_into_blocks
from data_tools.readers.source import Source

log = logging.getLogger(__name__)
# Besides the weights. A model's directory may have other files, such as its training data's paths.
ENCODER_FILES = (
    *("*config.json", "dapt.json", "dapt_heads.safetensors", "task.json", "*.onnx"),
    *("tokenizer.json", "vocab.txt", "special_tokens_map.json", "added_tokens.json"),
    *("modules.json", "1_Pooling/config.json", *NEZHA_CODE),
)


def build_index(
    model: str | Path,
    faq_inputs: Inputs,
    output: Path,
    validation: Inputs | None,
    update: bool,
    options: BackendOptions,
) -> dict[str, Any]:
    """Write the index, and return its summary. The arguments are those of `dapt.build_index`."""
    name = str(faq_inputs) if isinstance(faq_inputs, Path | Source) else "The input"
    faq = build_faq(convert_to_records(faq_inputs), name)
    queries = None if validation is None else select_rows(convert_to_records(validation))
    if queries is not None and (faq.find_intent_ids(queries) == NO_INTENT).all():
        raise UserError("No validation query has an intent of the FAQ. Label them with those.")
    source = Path(model, ENCODER_DIRECTORY) if is_index(model) else find_model(model)
    if is_index(output):
        if not update:
            raise UserError(f"{output} is an index already. Pass --update, or name a new one.")
        try:
            with FileLock(output / ".lock", 0):
                return _update_index(source, faq, output, queries, options)
        except Timeout:
            raise UserError(f"Another process is updating {output}. Try again later.") from None
    with create_directory_atomically(output) as directory:
        encoder = load_encoder(source, options)
        _copy_encoder(source, directory / ENCODER_DIRECTORY)
        fingerprint = compute_source_digest(directory / ENCODER_DIRECTORY)
        return _write_entries(encoder, fingerprint, faq, queries, None, directory)


def _update_index(
    source: Path, faq: Faq, output: Path, queries: list[Record] | None, options: BackendOptions
) -> dict[str, Any]:
    previous = read_index(output)
    if compute_source_digest(source) != (fingerprint := previous.settings.encoder_fingerprint):
        raise UserError(
            f"{source} is not the encoder of {output}, so the stored embeddings do not apply. "
            "Name the index itself as MODEL, or another --output."
        )
    encoder = load_index_encoder(output, previous.settings, None, options)
    return _write_entries(encoder, fingerprint, faq, queries, previous, output)


def _write_entries(
    encoder: EmbeddingPipeline,
    fingerprint: str,
    faq: Faq,
    queries: list[Record] | None,
    previous: Index | None,
    directory: Path,
) -> dict[str, Any]:
    embeddings, embedded_count = _embed_questions(encoder, faq.questions, previous)
    search = VectorSearch(embeddings, build_inverted_file(embeddings))
    is_tuned = bool(queries or (previous and previous.settings.is_threshold_tuned))
    if queries:
        query_embeddings = encoder.embed_texts([query.texts[0] for query in queries])
        scores = search.find_neighbors(query_embeddings, 1).similarities[:, 0]
        threshold = tune_threshold(scores, faq.find_intent_ids(queries) != NO_INTENT)
    elif previous and is_tuned:
        log.info("The threshold stays the one that --validation tuned.")
        threshold = previous.settings.threshold
    else:
        threshold = estimate_threshold(faq, search)
    settings = IndexSettings(
        encoder_fingerprint=fingerprint,
        spec=encoder.spec,
        threshold=threshold,
        is_threshold_tuned=is_tuned,
    )
    write_index(Index(settings, faq, search), directory)
    counts = {"questions": len(faq.questions), "intents": len(faq.intents)}
    return counts | {"embedded": embedded_count, "threshold": threshold}


def _embed_questions(
    encoder: EmbeddingPipeline, questions: Sequence[str], previous: Index | None
) -> tuple[Array, int]:
    """Return the embeddings, and the number of distinct questions that `previous` lacked."""
    stored = {text: row for row, text in enumerate(previous.faq.questions if previous else ())}
    first_rows: dict[str, int] = {}
    sources = np.array([first_rows.setdefault(text, row) for row, text in enumerate(questions)])
    size = previous.search.embeddings.shape[1] if previous else encoder.embedding_size
    embeddings, embedded_count = np.empty((len(questions), size), np.float32), 0
    for block in split_into_blocks(first_rows):
        if new := [text for text in block if text not in stored]:
            embeddings[[first_rows[text] for text in new]] = encoder.embed_texts(new)
            embedded_count += len(new)
        if previous and (old := [text for text in block if text in stored]):
            stored_embeddings = previous.search.embeddings[[stored[text] for text in old]]
            embeddings[[first_rows[text] for text in old]] = stored_embeddings
    is_duplicate = sources != np.arange(len(sources))
    embeddings[is_duplicate] = embeddings[sources[is_duplicate]]
    return embeddings, embedded_count


def _copy_encoder(source: Path, target: Path) -> None:
    paths = [path for pattern in ENCODER_FILES for path in source.glob(pattern)]
    for path in paths if is_export(source) else [*paths, find_weight_file(source)]:
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
