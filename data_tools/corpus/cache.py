"""The corpus cache. Each corpus is built once, under a file lock, and then memory-mapped."""

import json
import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128

from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest, write_atomically, write_json
from data_tools.common.progress import ProgressLogger
from data_tools.common.ragged import Array
from data_tools.corpus import COLUMN_TYPES, Corpus
from data_tools.corpus.corpus_builder import (
    Block,
    CorpusBuilder,
    PreprocessingConfig,
    load_tokenization_tools,
    tokenize_block,
)
from data_tools.readers.lines import get_extension
from data_tools.readers.source import Source

log = logging.getLogger(__name__)
CACHE_VERSION = 4
METADATA_FILE = "corpus.json"
# Runs store the fingerprint, so it excludes these keys and `CACHE_VERSION`.
READING_KEYS = ("ignored_labels", "expects_pairs", "run_format", "label_lists")
# These keys of a source do not affect its records, once its files count by their contents.
LOCATION_KEYS = {"path", "queries", "replies", "ref", "dataset", "split", "weight"}
MIN_PARALLEL_BYTES = 8_000_000


def load_corpus(
    sources: Sequence[Source], config: PreprocessingConfig, cache_directory: Path
) -> Corpus:
    """Return the memory-mapped corpus of `sources`, building it on a cache miss."""
    name = ", ".join(map(str, sources))
    fingerprint = _compute_fingerprint(sources, config)
    reading_options = [getattr(config, key) for key in READING_KEYS]
    key = json.dumps([CACHE_VERSION, fingerprint, reading_options])
    directory = cache_directory / xxh3_128(key.encode()).hexdigest()
    if not (metadata := _read_metadata(directory)):
        try:
            cache_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_suffix(".lock")):
                if not (metadata := _read_metadata(directory)):
                    log.info("Tokenizing %s", name)
                    shutil.rmtree(directory, ignore_errors=True)
                    metadata = _build_corpus(sources, config, directory)
        except OSError as error:
            raise UserError(
                f"Cannot write to {cache_directory}: {error}. Set 'cache' to a writable path."
            ) from None
    columns = {
        column: _map_column(directory / column, dtype) for column, dtype in COLUMN_TYPES.items()
    }
    if not len(columns["ids"]):
        raise UserError(f"{name} contains no text. Add text, or specify another file.")
    corpus = Corpus.from_columns(name, fingerprint, metadata["labels"], columns)
    counts = {key: metadata[key] for key in ("ignored_count", "source_segment_counts")}
    return replace(corpus, **counts)


def _read_metadata(directory: Path) -> dict[str, Any] | None:
    """Return None if the corpus is missing, or any of its files is corrupt."""
    try:
        metadata: dict[str, Any] = json.loads((directory / METADATA_FILE).read_bytes())
        return metadata if metadata["digests"] == _digest_columns(directory) else None
    except (OSError, ValueError, LookupError, TypeError, UserError):
        return None


def _digest_columns(directory: Path) -> list[str]:
    return [compute_file_digest(directory / column) for column in COLUMN_TYPES]


def _map_column(path: Path, dtype: type) -> Array:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _compute_fingerprint(sources: Sequence[Source], config: PreprocessingConfig) -> str:
    """Hash file contents but not paths, so that runs still resume after their data moves."""
    settings = {k: v for k, v in asdict(config).items() if k not in READING_KEYS} | {
        "dictionaries": [compute_file_digest(path) for path in config.dictionaries],
        "entities": config.entities and compute_file_digest(config.entities),
    }
    source_keys = [
        [source.model_dump(exclude=LOCATION_KEYS, exclude_defaults=True)]
        + [[get_extension(file), compute_file_digest(file)] for file in source.list_files()]
        for source in sources
    ]
    return xxh3_128(json.dumps([1, settings, source_keys]).encode()).hexdigest()


def _build_corpus(
    sources: Sequence[Source], config: PreprocessingConfig, directory: Path
) -> dict[str, Any]:
    builder = CorpusBuilder(config)
    blocks = builder.build_blocks(builder.read_sources(sources))
    byte_count = sum(file.stat().st_size for source in sources for file in source.list_files())
    # References are validated serially, so that the error names the first invalid line.
    parallel = byte_count >= MIN_PARALLEL_BYTES and not any(source.ref for source in sources)
    with write_atomically(directory) as temporary:
        temporary.mkdir()
        _write_columns(_tokenize_blocks(blocks, config, directory.name, parallel), temporary)
        metadata = {"labels": list(builder.label_ids), "ignored_count": builder.ignored_count}
        metadata["source_segment_counts"] = builder.source_segment_counts
        write_json(temporary / METADATA_FILE, metadata | {"digests": _digest_columns(temporary)})
    return metadata


def _tokenize_blocks(
    blocks: Iterable[Block], config: PreprocessingConfig, fingerprint: str, parallel: bool
) -> Iterable[dict[str, Array]]:
    if not parallel:
        return (_load_and_tokenize(block, config, fingerprint) for block in blocks)
    from joblib import Parallel, delayed

    pool = Parallel(n_jobs=-1, return_as="generator", batch_size=1, idle_worker_timeout=5)
    results: Iterable[dict[str, Array]] = pool(
        delayed(_load_and_tokenize)(block, config, fingerprint) for block in blocks
    )
    return results


def _load_and_tokenize(
    block: Block, config: PreprocessingConfig, fingerprint: str
) -> dict[str, Array]:
    return tokenize_block(block, *load_tokenization_tools(config, fingerprint), config.marks)


def _write_columns(parts: Iterable[dict[str, Array]], directory: Path) -> None:
    with ExitStack() as stack:
        files = {name: stack.enter_context((directory / name).open("wb")) for name in COLUMN_TYPES}
        progress = ProgressLogger("tokens written")
        for columns in progress.track_items(parts, lambda part: len(part["ids"])):
            for name, values in columns.items():
                files[name].write(values.tobytes())
