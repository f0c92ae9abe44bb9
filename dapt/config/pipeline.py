"""The pipeline file: recipes and data commands as stages, which refer to earlier results."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from dapt.config.recipe import NotEmpty, Recipe
from dapt.config.yaml_files import apply_overrides, assign_value, read_yaml, validate_options
from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.options import Options, ResolvedPath

REFERENCE = re.compile(r"\$\{([^{}]*)\}")
RECIPE_OVERRIDE = re.compile(r"stages\.[^.=]+\.(?!command=|recipe=)")
# By command: the name of its result in the stage's directory.
RESULT_NAMES = {
    "new-words": "words.txt",
    "vocab": "model",
    "pairs": "pairs.jsonl",
    "corrupt": "text.txt",
    "dedup": "data.txt",
    "ref": "references.jsonl",
    "stats": "stats.json",
    "index": "index",
}
StageName = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


class PipelineOptions(Options):
    """The keys of a pipeline file."""

    output: ResolvedPath
    """The directory in which each stage has a subdirectory of its name."""
    stages: Annotated[dict[StageName, dict[str, Any] | str], NotEmpty]
    """By name, in order: a recipe, its file, `recipe: FILE` with overrides, or `command: …`."""
    data_folder: ResolvedPath | None = None
    """Replaces that of every recipe. It is also the base directory of the commands' paths."""
    processes: PositiveInt | None = None
    """The processes that train each recipe. The default is one for each GPU, or one."""


@dataclass
class Stage:
    """A recipe or a data command.

    Attributes:
        result: What `${name}` stands for: a recipe's `model/`, or a command's output.
        dependencies: The names of the stages that it refers to.
        arguments: Those that follow `dapt` or `dapt data`, without `--output`.
    """

    name: str
    directory: Path
    result: Path
    dependencies: list[str]
    recipe: Recipe | None = None
    arguments: Sequence[str] = ()

    @property
    def command(self) -> list[str]:
        """The arguments of `dapt` that run a command stage."""
        group = [] if self.arguments[0] == "index" else ["data"]
        return [*group, *self.arguments, "--output", str(self.result)]


@dataclass
class PipelineFile:
    """Validated stages, in order. Commands run in `working_directory`."""

    options: PipelineOptions
    stages: dict[str, Stage]
    working_directory: Path


def load_pipeline_file(path: Path, overrides: Sequence[str] = ()) -> PipelineFile:
    """Read the file at `path`. `stages.NAME.key=value` overrides a key of that stage's recipe."""
    values, directory = read_yaml(path), path.absolute().parent
    recipe_overrides = list(filter(RECIPE_OVERRIDE.match, overrides))
    apply_overrides(values, [text for text in overrides if text not in recipe_overrides])
    options = validate_options(PipelineOptions, values, str(path), directory)
    pipeline = PipelineFile(options, {}, options.data_folder or directory)
    assignments: dict[str, list[str]] = {name: [] for name in options.stages}
    for _, name, assignment in (text.split(".", 2) for text in recipe_overrides):
        if name not in assignments:
            hint = suggest_choice(name, assignments)
            raise UserError(f"{path}: there is no stage '{name}'. {hint}")
        assignments[name].append(assignment)
    for name in options.stages:
        # The validated options have lost the type that marks a path from the command line.
        definition = values["stages"][name]
        builder = _StageBuilder(pipeline, name, path)
        pipeline.stages[name] = builder.build_stage(definition, assignments[name])
    return pipeline


class _StageBuilder:
    def __init__(self, pipeline: PipelineFile, name: str, path: Path) -> None:
        self.pipeline, self.name, self.base_directory = pipeline, name, path.absolute().parent
        self.location, self.directory = f"{path}: stages.{name}", pipeline.options.output / name
        self.dependencies: dict[str, None] = {}

    def build_stage(self, definition: dict[str, Any] | str, assignments: list[str]) -> Stage:
        if isinstance(definition, str):
            is_command = re.match(r"(dapt|data)\s", definition)
            definition = {"command" if is_command else "recipe": definition}
        if "command" not in definition:
            recipe = self._build_recipe(dict(definition), assignments)
            result = self.directory / "model"
            return Stage(self.name, self.directory, result, list(self.dependencies), recipe)
        if len(definition) > 1 or assignments:
            raise UserError(f"{self.location}: a command takes no other key. Use its flags.")
        arguments = self._split_command(definition["command"])
        result = self.directory / RESULT_NAMES[arguments[0]]
        return Stage(self.name, self.directory, result, list(self.dependencies), None, arguments)

    def _build_recipe(self, definition: dict[str, Any], assignments: list[str]) -> Recipe:
        values, directory = {}, self.base_directory
        if file := definition.pop("recipe", None):
            recipe_path = self.base_directory / str(file)
            values, directory = read_yaml(recipe_path), recipe_path.parent
        if "output" in definition:
            raise UserError(f"{self.location}: remove 'output'. It is always {self.directory}.")
        for key, value in definition.items():
            # A stage that sets one key of `train` keeps the recipe's others.
            is_merged = key == "train" and isinstance(value, dict)
            items = {f"train.{k}": v for k, v in value.items()} if is_merged else {key: value}
            for key_path, item in items.items():
                assign_value(values, key_path.split("."), item)
        apply_overrides(values, assignments)
        values["output"] = self.directory
        if data_folder := self.pipeline.options.data_folder:
            values["data_folder"] = data_folder
        values = self._substitute_references(values)
        return validate_options(Recipe, values, self.location, directory)

    def _split_command(self, command: Any) -> list[str]:
        try:
            is_split = isinstance(command, list)
            words = list(map(str, command)) if is_split else shlex.split(str(command))
        except ValueError as error:
            raise UserError(f"{self.location}: invalid command ({error}).") from None
        for prefix in ("dapt", "data"):
            words = words[1:] if words[:1] == [prefix] else words
        if (name := next(iter(words), "")) not in RESULT_NAMES:
            hint = suggest_choice(name, RESULT_NAMES)
            raise UserError(f"{self.location}: '{name}' is not a data command, nor index. {hint}")
        if any(word.partition("=")[0] == "--output" for word in words):
            raise UserError(f"{self.location}: remove --output. It is always in {self.directory}.")
        return self._substitute_references(words)

    def _substitute_references(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._substitute_references(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._substitute_references, value))
        has_reference = isinstance(value, str) and REFERENCE.search(value)
        return REFERENCE.sub(self._resolve_reference, value) if has_reference else value

    def _resolve_reference(self, match: re.Match[str]) -> str:
        if (name := match[1]) not in (stages := self.pipeline.stages):
            hint = suggest_choice(name, stages) if stages else "This is the first stage."
            raise UserError(f"{self.location}: {match[0]} is not an earlier stage. {hint}")
        self.dependencies[name] = None
        return str(stages[name].result)
