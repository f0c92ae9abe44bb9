"""The files of an index. Replacing `index.json` switches to new data atomically."""

import json
import shutil
from dataclasses import fields
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.inference.retrieval.entries import Faq
from dapt.inference.retrieval.neighbors import VectorSearch, import_faiss
from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest, write_atomically, write_json

INDEX_FORMAT = 1
INDEX_FILE, ENCODER_DIRECTORY = "index.json", "encoder"
ENTRIES_FILE, EMBEDDINGS_FILE, INVERTED_FILE = "entries.json", "embeddings.npy", "faiss.npy"
DATA_PREFIX = "data-"
DATA_PATTERN = f"{DATA_PREFIX}*/{EMBEDDINGS_FILE}"


class IndexSettings(BaseModel):
    """What `index.json` holds besides the list of files.

    Attributes:
        encoder_fingerprint: The digest of the model that the encoder is, or was exported from.
        is_threshold_tuned: Whether validation queries set `threshold`.
    """

    model_config = ConfigDict(frozen=True)

    encoder_fingerprint: str
    spec: PredictorSpec
    threshold: float
    is_threshold_tuned: bool


class _Manifest(BaseModel):
    format: Literal[1]
    settings: IndexSettings
    data_directory: Annotated[str, Field(pattern=rf"^{DATA_PREFIX}\w+$")]
    digests: dict[Literal["entries.json", "embeddings.npy", "faiss.npy"], str]


class Index(NamedTuple):
    settings: IndexSettings
    faq: Faq
    search: VectorSearch


def is_index(directory: str | Path) -> bool:
    """Return whether `directory` is an index, even one that has lost its `index.json`."""
    has_files = Path(directory, INDEX_FILE).exists() or any(Path(directory).glob(DATA_PATTERN))
    return has_files and not Path(directory, "config.json").exists()


def read_index(directory: Path) -> Index:
    """Verify every file against its digest. The embeddings are memory-mapped."""
    try:
        values = json.loads((directory / INDEX_FILE).read_bytes())
        if (version := values["format"]) > INDEX_FORMAT:
            raise UserError(f"{directory} has index format {version}. Upgrade dapt to read it.")
        manifest = _Manifest(**values)
    except (OSError, ValueError, LookupError, TypeError):
        raise build_corruption_error(directory / INDEX_FILE) from None
    data = directory / manifest.data_directory
    for name, digest in manifest.digests.items():
        if not (data / name).is_file() or compute_file_digest(data / name) != digest:
            raise build_corruption_error(data / name)
    search = VectorSearch(np.asarray(np.load(data / EMBEDDINGS_FILE, mmap_mode="r")))
    if INVERTED_FILE in manifest.digests:
        search.inverted_file = import_faiss().deserialize_index(np.load(data / INVERTED_FILE))
    return Index(manifest.settings, Faq(**json.loads((data / ENTRIES_FILE).read_bytes())), search)


def write_index(index: Index, directory: Path) -> None:
    """Write a new data directory, switch `index.json` to it, and then delete the earlier ones."""
    data = Path(mkdtemp(prefix=DATA_PREFIX, dir=directory))
    shutil.copymode(directory, data)  # mkdtemp makes it private, whatever the umask.
    arrays = {EMBEDDINGS_FILE: index.search.embeddings}
    if index.search.inverted_file is not None:
        arrays[INVERTED_FILE] = import_faiss().serialize_index(index.search.inverted_file)
    for name, array in arrays.items():
        with write_atomically(data / name) as path, path.open("wb") as file:
            np.save(file, array)
    write_json(data / ENTRIES_FILE, {f.name: getattr(index.faq, f.name) for f in fields(Faq)})
    manifest: dict[str, Any] = {
        "format": INDEX_FORMAT,
        "settings": index.settings.model_dump(mode="json"),
        "data_directory": data.name,
        "digests": {name: compute_file_digest(data / name) for name in (ENTRIES_FILE, *arrays)},
    }
    write_json(directory / INDEX_FILE, manifest)
    for outdated in {path.parent for path in directory.glob(DATA_PATTERN)} - {data}:
        shutil.rmtree(outdated, ignore_errors=True)  # On Windows, a reader may have it open.


def build_corruption_error(path: Path) -> UserError:
    return UserError(f"{path} is missing or corrupt. Copy the index again, or build a new one.")
