"""A run directory belongs to one recipe, and to one running command at a time."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout

from dapt.artifacts.model_directory import is_model_complete
from dapt.config import defaults
from dapt.training.fingerprint import describe_changes, get_run_fingerprint
from dapt.training.run_config import RunConfig
from dapt.training.run_record import (
    PATH_AND_SECTION_KEYS,
    RunRecord,
    has_saved_work,
    write_run_record,
)
from dapt.training.state import Scores
from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest, write_atomically

log = logging.getLogger(__name__)
RESULT_FILE = "result.json"


@contextmanager
def lock_directory(output: Path) -> Iterator[None]:
    """Create `output` and hold its lock. Raise `UserError` if another process holds it."""
    lock = FileLock(output / ".lock")
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is using {output}. Wait, or set another 'output'.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {output}: {error}. Set another 'output'.") from None
    try:
        yield
    finally:
        lock.release()


def validate_run_directory(config: RunConfig, writes_record: bool) -> None:
    """Reject a directory with the work of another recipe. Optionally record a new run there."""
    output, fingerprint = config.recipe.output, get_run_fingerprint(config)
    if config.record.identity is not None:
        if changes := describe_changes(config.record.identity, fingerprint):
            raise UserError(
                f"{output} holds a run of a different recipe: {'; '.join(changes[:6])}. "
                "Undo the change to resume it, or set another 'output'."
            )
    elif has_saved_work(output):
        raise UserError(f"{output} holds a model or results from elsewhere. Set another 'output'.")
    elif writes_record:
        excluded_keys = PATH_AND_SECTION_KEYS - {"tasks", "train"}
        settings = config.resolve_recipe().model_dump(mode="json", exclude=excluded_keys)
        settings["train"]["epochs"] = config.recipe.train.epochs or defaults.DEFAULT_EPOCHS
        splits = {name: task.roles for name, task in config.tasks.items() if task.roles is not None}
        write_run_record(RunRecord(config.record.format, fingerprint, settings, splits), output)


def read_result(output: Path) -> Scores | None:
    """Return the scores of a finished run, or None if they or its complete model are missing."""
    try:
        scores: Scores = json.loads((output / RESULT_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return scores if is_model_complete(output / "model") else None


def has_same_weights(model: Path, source: Path) -> bool:
    """Return whether `model` is a complete copy of `source`, and not of an earlier attempt."""
    weight_files = (directory / "model.safetensors" for directory in (model, source))
    return is_model_complete(model) and len(set(map(compute_file_digest, weight_files))) == 1


@contextmanager
def replace_model(output: Path) -> Iterator[Path]:
    """Yield a path at which to write `model/`. The files of an existing one move to a backup."""
    with write_atomically(model := output / "model") as temporary_path:
        yield temporary_path
        if model.is_dir() and any(model.iterdir()):
            backup = Path(mkdtemp(prefix="replaced-model-", dir=output))
            log.warning("%s was incomplete or out of date. Its files are now in %s.", model, backup)
            for path in list(model.iterdir()):
                shutil.move(path, backup)
