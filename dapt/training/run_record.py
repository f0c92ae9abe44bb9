"""What a run stores when it starts, so that it resumes with the same settings and split."""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from pydantic import BaseModel

from dapt.config.recipe import Recipe
from data_tools.common.errors import UserError
from data_tools.common.files import write_atomically, write_json
from data_tools.common.formats import RUN_FORMAT
from data_tools.common.ragged import Array

log = logging.getLogger(__name__)
RUN_FILE, SPLIT_FILE = "run.json", "split.npz"
SAVED_WORK = ("model/*", "result.json", "checkpoints/step-*", "folds/*/checkpoints/step-*")
# The fingerprint omits these keys. Files count by their contents, and sections key by key.
PATH_AND_SECTION_KEYS = {
    *("model", "output", "cache", "data_folder", "dictionary", "embeddings", "tasks", "train")
}
OBJECTIVE_PATH_KEYS = {"entities", "generator"}
# These keys of `train` change how a run executes, not what it learns.
EXECUTION_KEYS = {
    *("micro_batch_tokens", "precision", "gradient_checkpointing", "kernels", "compile", "threads"),
    *("log_every", "report_to", "evaluate_every", "save_every", "keep_checkpoints"),
}
FORMAT_1_MAX_LENGTH, FORMAT_1_EPOCHS = 128, 3


@dataclass(frozen=True)
class RunRecord:
    """The contents of `run.json` and `split.npz`. The default is a run that has not started.

    Attributes:
        identity: The run's fingerprint. It resumes only if that is unchanged.
        settings: The recipe with its defaults resolved.
        splits: By task: the role of each segment. Format 1 has none.
    """

    format: int = RUN_FORMAT
    identity: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, Array] = field(default_factory=dict)


def has_saved_work(output: Path) -> bool:
    """Return whether `output` has a model, a result or a checkpoint."""
    return any(next(output.glob(pattern), None) for pattern in SAVED_WORK)


def read_run_record(output: Path) -> RunRecord:
    """Return the record in `output`. That of a run which saved no work does not count."""
    path, has_work = output / RUN_FILE, has_saved_work(output)
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        if not has_work or isinstance(error, FileNotFoundError):
            return RunRecord()
        raise UserError(
            f"{path} is corrupt ({error}), so the run cannot be matched with its recipe. Restore "
            "the file, or set another 'output'. Its models and checkpoints still load."
        ) from None
    if stored.get("format", 1) > RUN_FORMAT:
        raise UserError(f"{output} has run format {stored['format']}. Upgrade dapt to resume it.")
    if not has_work:  # A comparison in format 1 gives its new runs that format.
        return RunRecord(1 if stored.get("format") == 1 else RUN_FORMAT)
    if "format" not in stored:
        return RunRecord(1, stored, _read_format_1_settings(output))
    return RunRecord(stored["format"], stored["identity"], stored["settings"], _read_splits(output))


def write_run_record(record: RunRecord, output: Path) -> None:
    """Write `split.npz`, and then `run.json`."""
    with write_atomically(output / SPLIT_FILE) as temporary_path, temporary_path.open("wb") as file:
        arrays: dict[str, Any] = {f"task:{name}": roles for name, roles in record.splits.items()}
        np.savez_compressed(file, **arrays)
    stored = {"format": record.format, "identity": record.identity, "settings": record.settings}
    write_json(output / RUN_FILE, stored)


def apply_settings(recipe: Recipe, record: RunRecord) -> Recipe:
    """Return `recipe` with the stored value of entry key that it leaves at the default."""
    if record.format == 1:
        recipe = recipe.replace_options(max_length=recipe.max_length or FORMAT_1_MAX_LENGTH)
    if not (settings := record.settings):
        return recipe
    tasks = {}
    for name, task in recipe.tasks.items():
        stored_task = settings["tasks"].get(name, {})
        stored_objectives = {entry["name"]: entry for entry in stored_task.get("objectives", [])}
        objectives = []
        for objective in task.objectives:
            stored = stored_objectives.get(objective.name, {})
            if changes := _find_changes(objective, stored, OBJECTIVE_PATH_KEYS):
                objective = objective.model_validate(dict(objective) | changes)
            objectives.append(objective)
        rows = task.rows or stored_task.get("rows")
        tasks[name] = task.model_copy(update={"objectives": objectives, "rows": rows})
    # Each fold has its own step count, so the duration is stored in epochs.
    excluded_keys = EXECUTION_KEYS | {"steps", *["epochs"] * (recipe.train.steps is not None)}
    train = _find_changes(recipe.train, settings["train"], excluded_keys)
    return recipe.replace_options(
        train, tasks=tasks, **_find_changes(recipe, settings, PATH_AND_SECTION_KEYS)
    )


def _find_changes(
    options: BaseModel, stored: Mapping[str, Any], excluded_keys: set[str]
) -> dict[str, Any]:
    current, non_default = (
        options.model_dump(mode="json"),
        options.model_dump(exclude_defaults=True),
    )
    default_keys = (current.keys() & stored.keys()) - non_default.keys() - excluded_keys
    return {key: stored[key] for key in default_keys if stored[key] != current[key]}


def _read_splits(output: Path) -> dict[str, Array]:
    try:
        with np.load(output / SPLIT_FILE) as arrays:
            return {name.removeprefix("task:"): arrays[name] for name in arrays}
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error):
        log.warning("%s is missing or corrupt, so the data is split again.", output / SPLIT_FILE)
        return {}


def _read_format_1_settings(output: Path) -> dict[str, Any]:
    """Its `run.json` has no settings, but each of its models has the resolved recipe."""
    for pattern in ("model", "checkpoints/step-*", "folds/*/checkpoints/step-*"):
        for path in output.glob(f"{pattern}/recipe.yaml"):
            try:
                settings: dict[str, Any] = yaml.safe_load(path.read_bytes())
                return settings | {"train": settings["train"] | {"epochs": FORMAT_1_EPOCHS}}
            except (yaml.YAMLError, TypeError, KeyError):  # Another checkpoint may be intact.
                continue
    return {}
