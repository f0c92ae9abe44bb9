"""`dapt data vocab`: a model whose vocabulary suits a corpus."""

import logging
from pathlib import Path

from dapt.artifacts.model_directory import (
    build_vocabulary,
    find_model,
    load_tokenizer,
    read_manifest,
    replace_tokens,
)
from dapt.artifacts.predictor_spec import read_predictor_specs
from dapt.models.embedding_table import change_vocabulary
from dapt.models.loading import load_model
from dapt.models.saving import save_model
from data_tools.common.errors import UserError
from data_tools.common.files import create_directory_atomically
from data_tools.tokenization.segmenter import Segmenter
from data_tools.tokenization.vocabulary_selection import Mode, RecordReader, select_tokens

log = logging.getLogger(__name__)


def adapt_vocabulary(
    model: str,
    read_records: RecordReader,
    segmenter: Segmenter,
    mode: Mode,
    min_count: int,
    output: Path,
) -> None:
    """Write a copy of `model` to the new directory `output`, with tokens from the records."""
    directory = find_model(model)
    manifest, tokenizer = read_manifest(directory), load_tokenizer(directory)
    if manifest.get("members"):
        raise UserError(f"{model} is an ensemble of folds. Change the vocabulary before training.")
    with create_directory_atomically(output) as target:
        old = build_vocabulary(tokenizer)
        selection = select_tokens(read_records, old, segmenter, mode, min_count)
        loaded = load_model(directory)
        change_vocabulary(loaded, selection.parts)
        pad_token_id = selection.tokens.index("[PAD]")
        loaded.config = loaded.config.model_copy(update={"pad_token_id": pad_token_id})
        tokenizer = replace_tokens(tokenizer, selection.tokens)
        save_model(loaded, tokenizer, target, predictors=read_predictor_specs(directory))
    added_count = sum(token not in old.ids for token in selection.tokens if token)
    log.info(
        "%s has %s tokens: %s kept of %s, and %s new.",
        *(output, f"{len(selection.tokens):,}", f"{len(selection.tokens) - added_count:,}"),
        *(f"{len(old.tokens):,}", f"{added_count:,}"),
    )
