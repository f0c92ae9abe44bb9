"""Atomic writes: a crash leaves the old content or the new content, never a partial file."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from data_tools.common.errors import UserError


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    target = target.resolve()  # Write to a symbolic link's target, and preserve the link.
    temporary_path = target.with_name(f".{target.name}.partial")
    _remove_path(temporary_path)
    try:
        if target.is_file():  # Restrict access before writing, since `target` may be private.
            temporary_path.touch(0o600)
        yield temporary_path
        for path in temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if target.is_file() and target.stat().st_nlink > 1:
            shutil.copyfile(temporary_path, target)  # Renaming would detach its other hard links.
            return
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        _remove_path(temporary_path)


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Like `write_atomically`, for a new directory. `target` must be absent or empty."""
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise UserError(f"{target} already exists. Specify a new directory.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(target) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path


def get_default_cache_directory() -> Path:
    """Return `$DAPT_CACHE`, or else `dapt` in the user's cache directory."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DAPT_CACHE") or cache_home / "dapt")


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", "utf-8")


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal XXH3-128 digest of the file's content."""
    hasher = xxh3_128()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    return hasher.hexdigest()
