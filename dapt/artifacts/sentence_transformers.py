"""The files with which sentence-transformers loads a model directory as a bi-encoder."""

import json
import shutil
from pathlib import Path
from typing import Any

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from data_tools.common.errors import UserError
from data_tools.common.files import write_json

MODULES_FILE, LENGTH_FILE = "modules.json", "sentence_bert_config.json"
POOLING_FILE = "1_Pooling/config.json"
MODULE_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
POOLING_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}
"""By readout: the key in `POOLING_FILE` that every version of the library reads."""


def write_pooling_files(directory: Path, spec: PredictorSpec, hidden_size: int) -> None:
    """Write the modules that compute the embeddings of `spec`."""
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(MODULE_PATHS.items())
    ]
    write_json(directory / MODULES_FILE, modules)
    write_json(directory / LENGTH_FILE, {"max_seq_length": spec.max_length})
    flags = {flag: kind == spec.readout.kind for kind, flag in POOLING_FLAGS.items()}
    (directory / POOLING_FILE).parent.mkdir(exist_ok=True)
    write_json(directory / POOLING_FILE, {"word_embedding_dimension": hidden_size, **flags})


def copy_pooling_files(source: Path, directory: Path) -> None:
    """Keep the modules of the sentence-transformers model `source`, if it is one."""
    if not (modules := _read_json(source / MODULES_FILE)):
        return
    for name in {Path(module["path"]).name for module in modules} - {"", ".."}:
        if (source / name).is_dir():
            shutil.copytree(source / name, directory / name, dirs_exist_ok=True)
    shutil.copyfile(source / MODULES_FILE, directory / MODULES_FILE)
    lengths = _read_json(source / LENGTH_FILE) or {}
    write_json(directory / LENGTH_FILE, lengths | {"max_seq_length": _read_max_length(source)})


def read_embedding_spec(directory: Path) -> PredictorSpec:
    """Return the pooling that these files describe, or without them mean pooling."""
    modules = _read_json(directory / MODULES_FILE) or []
    names = [module["type"].rpartition(".")[2] for module in modules]
    pooling = _read_json(directory / POOLING_FILE) or {"pooling_mode": "mean"}
    kinds = {flag: kind for kind, flag in POOLING_FLAGS.items()}
    flags = [kinds.get(key, key) for key in pooling if "pooling_mode_" in key and pooling[key]]
    mode: Any = pooling.get("pooling_mode") or " and ".join(flags)
    if mode not in list(POOLING_FLAGS) or set(names) - MODULE_PATHS.keys():
        raise UserError(
            f"{directory} has the modules {', '.join(names)}, with {mode} pooling. Only mean or "
            "cls pooling without further layers is supported."
        )
    options: dict[str, Any] = {"max_length": _read_max_length(directory), "truncation": "head"}
    return PredictorSpec(pipeline="embedding", readout=Readout(kind=mode), labels=[], **options)


def _read_max_length(directory: Path) -> int:
    """Version 6 stores the limit with the tokenizer."""
    max_length = EncoderConfig.from_directory(directory).max_position_embeddings
    limits = {LENGTH_FILE: "max_seq_length", "tokenizer_config.json": "model_max_length"}
    lengths = ((_read_json(directory / name) or {}).get(key) for name, key in limits.items())
    return int(min(next(filter(None, lengths), max_length), max_length))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Copy it again.") from None
