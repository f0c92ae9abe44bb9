"""Checkpoints: a complete model directory, the optimizer's state and the `TrainerState`."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from dapt.artifacts.model_directory import OPTIMIZER_FILE, STATE_FILE
from dapt.config.recipe import Recipe
from dapt.models.loading import read_tensors
from dapt.models.saving import write_tensors
from dapt.training.state import TrainerState
from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest, write_atomically, write_json

log = logging.getLogger(__name__)
CHECKPOINT_FORMAT = 1
SAVE_INTERVAL_SECONDS = 600


class Checkpointer:
    """The `checkpoints/step-N` directories of the run in `recipe.output`."""

    def __init__(self, recipe: Recipe) -> None:
        self.directory = recipe.output / "checkpoints"
        self.keep_count = recipe.train.keep_checkpoints
        self.restart_timer()

    @property
    def is_overdue(self) -> bool:
        """Whether `SAVE_INTERVAL_SECONDS` have passed since `restart_timer`."""
        return time.monotonic() - self._timer_start > SAVE_INTERVAL_SECONDS

    def restart_timer(self) -> None:
        """Start a new interval for `is_overdue`."""
        self._timer_start = time.monotonic()

    def get_path(self, step: int) -> Path:
        """Return the directory of the checkpoint of `step`."""
        return self.directory / f"step-{step}"

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, latest first."""
        suffixes = (path.name.removeprefix("step-") for path in self.directory.glob("step-*"))
        return sorted(map(int, filter(str.isdecimal, suffixes)), reverse=True)

    def find_latest_valid_checkpoint(self) -> Path | None:
        """Rename each later checkpoint that is corrupt, or whose best checkpoint is."""
        for path in map(self.get_path, self.list_steps()):
            if not (reason := self._find_corruption(path)):
                return path
            backup = path.with_name(f"damaged-{path.name}")
            log.warning("%s cannot be resumed: %s. Moved to %s.", path, reason, backup.name)
            shutil.rmtree(backup, ignore_errors=True)
            path.rename(backup)
        return None

    def save_checkpoint(
        self,
        state: TrainerState,
        optimizer_state: Mapping[str, Tensor],
        write_model: Callable[[Path], None],
    ) -> None:
        """Write a checkpoint atomically, with a digest of each file, and delete outdated ones."""
        try:
            self.directory.mkdir(exist_ok=True)
            for incomplete in self.directory.glob(".*.partial"):
                shutil.rmtree(incomplete)
            with write_atomically(self.get_path(state.step)) as directory:
                write_model(directory)
                write_tensors(optimizer_state, directory / OPTIMIZER_FILE)
                digests = {
                    path.relative_to(directory).as_posix(): compute_file_digest(path)
                    for path in filter(Path.is_file, directory.rglob("*"))
                }
                stored = {"format": CHECKPOINT_FORMAT, "state": asdict(state), "files": digests}
                write_json(directory / STATE_FILE, stored)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Step {state.step} could not be saved in {self.directory}: {error}. Earlier "
                "checkpoints are intact. Free disk space, and run the same command to resume."
            ) from None
        self._delete_outdated_checkpoints()

    def _find_corruption(self, path: Path) -> str | None:
        try:
            stored = json.loads((path / STATE_FILE).read_bytes())
        except (OSError, ValueError):
            return f"{path / STATE_FILE} is missing or incomplete"
        if stored["format"] > CHECKPOINT_FORMAT:
            raise UserError(f"{path} has checkpoint format {stored['format']}. Upgrade dapt.")
        for name, expected_digest in stored["files"].items():
            if not (path / name).exists() or compute_file_digest(path / name) != expected_digest:
                return f"{path / name} is missing or incomplete"
        if (best_step := stored["state"]["best_step"]) in (None, stored["state"]["step"]):
            return None
        return self._find_corruption(self.get_path(best_step))

    def _delete_outdated_checkpoints(self) -> None:
        steps, best_steps = self.list_steps(), set()
        for step in steps[: self.keep_count]:
            with suppress(OSError, ValueError):  # A corrupt checkpoint needs no best checkpoint.
                best_steps.add(read_state(self.get_path(step)).best_step)
        for step in set(steps[self.keep_count :]) - best_steps:
            shutil.rmtree(self.get_path(step))


def read_state(checkpoint: Path) -> TrainerState:
    """Return the state that the directory `checkpoint` was saved with."""
    return TrainerState(**json.loads((checkpoint / STATE_FILE).read_bytes())["state"])


def read_checkpoint(checkpoint: Path) -> tuple[TrainerState, dict[str, Tensor]]:
    """Return the trainer's and the optimizer's state. `load_model` reads the weights."""
    return read_state(checkpoint), read_tensors(checkpoint / OPTIMIZER_FILE)
