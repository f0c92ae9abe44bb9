"""Find a checkpoint's weights and vocabulary, or say why they cannot be used."""

from pathlib import Path

from dapt.artifacts import tensorflow_format
from data_tools.common.errors import UserError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt")
TRAINER_FILE = "training_args.bin"
LFS_POINTER_PREFIX = b"version https://git-lfs."


def find_weight_file(directory: Path) -> Path:
    """Return the safetensors or PyTorch weights in `directory`, or raise `UserError`."""
    candidates = [directory / name for name in WEIGHT_FILES if (directory / name).exists()]
    others = [path for path in directory.glob("*.bin*") if path.name != TRAINER_FILE]
    if not candidates and len(others) == 1:
        candidates = others  # UER-py's have any name, such as model.bin-50000.
    if candidates:
        # After a clone without git-lfs, users often download just one of the weight files.
        return reject_lfs_pointer(min(candidates, key=_is_lfs_pointer))
    if checkpoint := tensorflow_format.find_checkpoint(directory):
        commands = tensorflow_format.build_export_commands(reject_lfs_pointer(checkpoint))
        raise UserError(
            f"{directory} is a TensorFlow checkpoint ({checkpoint.name}). Download the model's "
            "PyTorch release, or export its weights in a new Python 3.14 environment:\n  "
            + "\n  ".join(commands)
        )
    raise UserError(
        f"{directory} has no {' or '.join(WEIGHT_FILES)}, nor one other .bin file. "
        "To start from its config alone, set 'random_weights: true'."
    )


def find_vocabulary_file(directory: Path) -> Path:
    """Return the file that transformers builds the tokenizer from."""
    for name in VOCABULARY_FILES:
        if (directory / name).exists():
            return reject_lfs_pointer(directory / name)
    if other := next(directory.glob("*vocab*.txt", case_sensitive=False), None):
        remedy = f"If {other.name} is the model's vocabulary, rename it to vocab.txt."
    else:
        remedy = "Copy vocab.txt there from the model's release, or the model it was trained from."
    raise UserError(f"{directory} has no vocab.txt or tokenizer.json. {remedy}")


def reject_lfs_pointer(path: Path) -> Path:
    """Return `path`, unless it is the placeholder that git leaves without git-lfs."""
    if _is_lfs_pointer(path):
        raise UserError(
            f"{path} is a git-lfs pointer, not the file itself. Install git-lfs and run "
            f"`git lfs install && git lfs pull` in {path.parent}, or download the file over it."
        )
    return path


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX
