"""Finding a model directory, and reading its manifest and tokenizer."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ValidationInfo
from xxhash import xxh3_128_hexdigest

from dapt.artifacts.checkpoint_files import VOCABULARY_FILES, WEIGHT_FILES, find_vocabulary_file
from dapt.artifacts.onnx_export import TASK_FILE, is_export, read_export
from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest
from data_tools.common.options import resolve_path
from data_tools.tokenization.tokens import Vocabulary, build_word_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MODEL_FORMAT = 2
MANIFEST_FILE = "dapt.json"
HEADS_FILE = "dapt_heads.safetensors"
STATE_FILE, OPTIMIZER_FILE = "training.json", "optimizer.safetensors"
ignore_training_state = shutil.ignore_patterns(STATE_FILE, OPTIMIZER_FILE)
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
NEZHA_CODE = ("attention.py", "modeling_nezha.py")
SMALL_FILES = ["*.json", "vocab.txt", HEADS_FILE, *NEZHA_CODE]


def _resolve_model_name(name: Any, info: ValidationInfo) -> Any:
    directory = resolve_path(name, info)
    if not isinstance(directory, Path):
        return name
    # "runs/model" looks like a hub name, but not when a directory "runs" is here.
    is_local = directory.exists() or ("/" in str(name) and directory.parent.exists())
    return str(name) if HUB_NAME.fullmatch(str(name)) and not is_local else str(directory)


ModelName = Annotated[str, BeforeValidator(_resolve_model_name)]


def find_model(name: str | Path, weights: bool = True) -> Path:
    """Return the directory of a local model or run, or download a hub model."""
    directory = Path(name)
    if directory.is_dir():
        is_run = (directory / "run.json").exists() and (directory / "model").is_dir()
        return directory / "model" if is_run else directory
    if not HUB_NAME.fullmatch(str(name)):
        raise UserError(
            f"{name}: no such model directory. Name one with weights, config.json and vocab.txt."
        )
    from huggingface_hub import snapshot_download

    patterns = (
        [[*SMALL_FILES, file, "fold-*/*"] for file in WEIGHT_FILES] if weights else [SMALL_FILES]
    )
    required_files = WEIGHT_FILES if weights else ("config.json", "bert_config.json")
    reason = "it has no PyTorch weights"
    # The cached copy comes first: a run then needs no network, and resumes on the same weights.
    for is_cached, allowed in [(True, patterns[0]), *((False, allowed) for allowed in patterns)]:
        try:
            directory = Path(
                snapshot_download(str(name), allow_patterns=allowed, local_files_only=is_cached)
            )
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            reason = str(error).strip().partition("\n")[0]
            if is_cached:
                continue
            break
        has_model = any((directory / file).exists() for file in required_files)
        if has_model and (not is_cached or _has_other_files(directory, weights)):
            return directory
    raise UserError(
        f"The model '{name}' is not a local directory, and its download failed ({reason}). "
        "Check the name, or set HF_ENDPOINT to a mirror."
    )


def _has_other_files(directory: Path, weights: bool) -> bool:
    """Another tool may have cached the weights alone."""
    has_vocabulary = any((directory / name).exists() for name in VOCABULARY_FILES)
    is_complete = not (weights and read_manifest(directory)) or is_model_complete(directory)
    return has_vocabulary and is_complete


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the contents of `dapt.json`, or {} for a model that dapt did not save."""
    if not (path := directory / MANIFEST_FILE).exists():
        return {}
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Copy it again.") from None
    if manifest["format"] > MODEL_FORMAT:
        raise UserError(
            f"{directory} has model format {manifest['format']}. Upgrade dapt to read it."
        )
    return manifest


def compute_model_digest(directory: Path) -> str:
    """Return a digest of the files that determine a saved model's predictions."""
    if is_export(directory):
        names = [TASK_FILE, "tokenizer.json", *read_export(directory)[0].graphs]
        return xxh3_128_hexdigest(
            "".join(compute_file_digest(directory / n) for n in names).encode()
        )
    digests = [
        compute_file_digest(directory / member / name)
        for member in [".", *read_manifest(directory).get("members", [])]
        for name in (*WEIGHT_FILES, HEADS_FILE, MANIFEST_FILE, "config.json", *VOCABULARY_FILES)
        if (directory / member / name).exists()
    ]
    return xxh3_128_hexdigest("".join(digests).encode())


def compute_source_digest(directory: Path) -> str:
    """Return the digest of a model, or for an export that of the model that it was made from."""
    source_digest = is_export(directory) and read_export(directory)[0].source_digest
    return source_digest or compute_model_digest(directory)


def is_model_complete(directory: Path) -> bool:
    """Return whether every file needed to load a saved model exists, and is not truncated."""
    from safetensors import SafetensorError, safe_open

    try:
        manifest, *_ = (
            json.loads((directory / name).read_bytes())
            for name in (MANIFEST_FILE, "config.json", "tokenizer.json")
        )
        for name in ["model.safetensors", *[HEADS_FILE] * bool(manifest["heads"])]:
            safe_open(directory / name, "numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return all(is_model_complete(directory / member) for member in manifest.get("members", []))


def load_tokenizer(directory: Path) -> "PreTrainedTokenizerBase":
    """Load the tokenizer, with lowercasing if the vocabulary has no capital letters."""
    find_vocabulary_file(directory)
    from transformers import BertTokenizer

    tokenizer = BertTokenizer.from_pretrained(directory)
    has_capitals = any(re.fullmatch("(##)?[A-Z]", token) for token in tokenizer.get_vocab())
    if has_capitals or tokenizer.do_lower_case:
        return tokenizer
    return BertTokenizer.from_pretrained(directory, do_lower_case=True)


def read_saved_vocabulary(directory: Path) -> Vocabulary:
    """Read `tokenizer.json` without transformers, which takes longer to import than a model."""
    try:
        return Vocabulary((directory / "tokenizer.json").read_text("utf-8"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(
            f"{directory}: tokenizer.json is unusable ({error}). Copy it again."
        ) from None


def replace_tokens(
    tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str]
) -> "PreTrainedTokenizerBase":
    """Return a tokenizer with the same settings, and the vocabulary `tokens`."""
    settings = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "model_max_length")
    vocabulary = {token: token_id for token_id, token in enumerate(tokens) if token}
    replacement = type(tokenizer)(
        vocabulary, **{name: getattr(tokenizer, name) for name in settings}
    )
    added = tokenizer.added_tokens_decoder.values()
    replacement.add_tokens(
        [token for token in added if token.content in vocabulary and not token.special]
    )
    replacement.add_tokens(build_word_tokens(tokens))
    return replacement


def build_vocabulary(tokenizer: "PreTrainedTokenizerBase") -> Vocabulary:
    """Return the `Vocabulary` of a transformers tokenizer."""
    return Vocabulary(tokenizer.backend_tokenizer.to_str())
