"""The job of each stage. A stage is complete if its result has the current inputs."""

import json
import logging
import re
import sys
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from filelock import FileLock, Timeout

from dapt.artifacts.model_directory import compute_model_digest, find_model
from dapt.artifacts.onnx_export import is_export
from dapt.config.pipeline import Stage
from dapt.config.recipe import Recipe, write_recipe
from dapt.training.fingerprint import describe_changes, get_run_fingerprint
from dapt.training.run_config import build_run_config
from dapt.training.run_directory import read_result
from dapt.workflows.subprocess_runner import SubprocessJob
from data_tools.common.errors import UserError
from data_tools.common.files import compute_file_digest, write_json
from data_tools.readers.source import find_matching_files

log = logging.getLogger(__name__)
STAGE_FILE = "stage.json"
LOCK_TIMEOUT_SECONDS = 300


@dataclass(eq=False)
class StageJob(SubprocessJob):
    """Its inputs count by content, so it is compared only once its dependencies are complete."""

    stage: Stage
    _is_verified: bool = field(default=False, init=False)

    @property
    def output_directory(self) -> Path:
        return self.stage.directory

    @abstractmethod
    def has_result(self) -> bool:
        """Return whether the directory has a complete result, of any inputs."""

    @abstractmethod
    def find_changes(self) -> list[str]:
        """Return how the inputs differ from those of the work in the directory."""

    def is_complete(self) -> bool:
        if self._is_verified or not self.has_result():
            return self._is_verified
        with suppress(UserError):  # Starting the job reports it.
            are_inputs_ready = all(job.is_complete() for job in self.dependencies)
            self._is_verified = are_inputs_ready and not self.find_changes()
        return self._is_verified

    def discard_outdated_work(self) -> None:
        """Move the directory to a backup if the inputs have changed."""
        if changes := self.find_changes():
            directory = self.output_directory
            backup = Path(mkdtemp(prefix=f"replaced-{directory.name}.", dir=directory.parent))
            log.info("%s: %s. Its earlier files are in %s.", self, "; ".join(changes[:3]), backup)
            directory.replace(backup)
            directory.mkdir()

    def __str__(self) -> str:
        return f"stage {self.stage.name}"


@dataclass(eq=False)
class RecipeJob(StageJob):
    """Trains `recipe` on `process_count` processes."""

    recipe: Recipe
    process_count: int

    def has_result(self) -> bool:
        return read_result(self.output_directory) is not None

    def find_changes(self) -> list[str]:
        config = build_run_config(self.recipe)
        stored = config.record.identity
        return describe_changes(stored, get_run_fingerprint(config)) if stored else []

    def prepare_command(self) -> list[str]:
        # The run of a pipeline that was killed may still be saving its checkpoint.
        with suppress(Timeout), FileLock(self.output_directory / ".lock", LOCK_TIMEOUT_SECONDS):
            self.discard_outdated_work()
        write_recipe(self.recipe, recipe_path := self.output_directory / "recipe.yaml")
        command = [sys.executable, "-m"]
        if (count := self.process_count) > 1:
            command += "torch.distributed.run", "--standalone", f"--nproc-per-node={count}", "-m"
        return [*command, "dapt.run", str(recipe_path)]


@dataclass(eq=False)
class CommandJob(StageJob):
    """Runs a data command, which writes its result atomically."""

    base_directory: Path

    @property
    def working_directory(self) -> Path:
        return self.base_directory

    def has_result(self) -> bool:
        return self.stage.result.exists() and (self.output_directory / STAGE_FILE).exists()

    def find_changes(self) -> list[str]:
        if not self.stage.result.exists():
            return []
        with suppress(OSError, ValueError):
            stored = json.loads((self.output_directory / STAGE_FILE).read_bytes())
            return describe_changes(stored, self._compute_fingerprint())
        return [f"{STAGE_FILE} is missing or corrupt"]

    def prepare_command(self) -> list[str]:
        self.discard_outdated_work()
        write_json(self.output_directory / STAGE_FILE, self._compute_fingerprint())
        return [sys.executable, "-m", "dapt", *self.stage.command]

    def _compute_fingerprint(self) -> dict[str, Any]:
        words = []
        for word in self.stage.arguments:
            words += word.split("=", 1) if word.startswith("--") else [word]
        digests = [self._hash_argument(word) for word in words]
        pairs = zip(words, digests, strict=True)
        command = " ".join(word if digest is None else "FILE" for word, digest in pairs)
        return {"command": command, "input (its contents)": list(filter(None, digests))}

    def _hash_argument(self, word: str) -> list[str] | None:
        """Return the digests of the files or the model that `word` names, if it names any."""
        path = self.base_directory / Path(word).expanduser()
        if any(path.glob("*config.json")) or any(path.glob("run.json")) or is_export(path):
            return [compute_model_digest(find_model(path))]
        # A command reads X.reply.tsv too, if it is given X.query.tsv.
        names = {re.sub(r"(query|reply)(?=\.)", side, path.name) for side in ("query", "reply")}
        siblings = filter(Path.is_file, map(path.with_name, sorted(names - {path.name})))
        with suppress(UserError):
            return list(map(compute_file_digest, [*find_matching_files(path), *siblings]))
        return None
