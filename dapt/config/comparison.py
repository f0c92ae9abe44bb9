"""The comparison file, and the recipes that it expands to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from dapt.config.recipe import NotEmpty, Recipe
from dapt.config.yaml_files import apply_overrides, assign_value, read_yaml, validate_options
from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.options import OneOrMany, Options, ResolvedPath

UNADAPTED = "unadapted"
MODEL_KEYS = {"model", "layers", "random_weights"}
RecipeOrFile = Annotated[dict[str, Any] | ResolvedPath, Field(union_mode="left_to_right")]


def _expand_seed_count(value: Any) -> Any:
    return list(range(value)) if isinstance(value, int) and value <= 1000 else value


class ComparisonOptions(Options):
    """The keys of a comparison file."""

    output: ResolvedPath
    """The directory for all runs and the report."""
    base: RecipeOrFile
    """The pretraining recipe, or its file. Its length sets the budget."""
    variants: Annotated[dict[str, dict[str, Any] | None], NotEmpty]
    """By name: the top-level keys to replace in `base`. Those of `train` are merged."""
    downstream: Annotated[dict[str, RecipeOrFile], NotEmpty]
    """By name: a fine-tuning recipe, or its file. The first non-probe gives the verdict."""
    seeds: Annotated[list[NonNegativeInt], BeforeValidator(_expand_seed_count), NotEmpty] = [
        0,
        1,
        2,
    ]
    """Fine-tuning seeds, or their number."""
    probes: Annotated[list[str], OneOrMany] = []
    """The `downstream` tasks from the general domain, which measure forgetting."""
    reference: str | None = None
    """A variant as a second baseline. The default is the first that changes nothing."""
    budget: Literal["compute", "tokens"] = "compute"
    """The cost that is equal for all variants: `compute` of the encoder, or `tokens`."""
    checkpoints: Annotated[int, Field(ge=0, le=20)] = 0
    """How many evenly spaced checkpoints of each variant are scored too."""
    workers: PositiveInt | None = None
    """The number of concurrent runs. The default is one for each GPU, or one."""
    data_folder: ResolvedPath | None = None
    """Replaces that of every recipe."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if UNADAPTED in self.variants:
            raise ValueError(f"variants: '{UNADAPTED}' is always included. Use another name")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: a seed is duplicated")
        for name in self.probes:
            if name not in self.downstream:
                raise ValueError(
                    f"probes: no task '{name}'. {suggest_choice(name, self.downstream)}"
                )
        if set(self.probes) == set(self.downstream):
            raise ValueError("downstream needs a task that is not a probe")
        if self.reference is None:
            self.reference = next((name for name, keys in self.variants.items() if not keys), None)
        elif self.reference not in self.variants:
            hint = suggest_choice(self.reference, self.variants)
            raise ValueError(f"reference: no variant '{self.reference}'. {hint}")
        return self


@dataclass
class Comparison:
    """Validated recipes by name. Those of `downstream` start from the unadapted model."""

    options: ComparisonOptions
    base: Recipe
    variants: dict[str, Recipe]
    downstream: dict[str, Recipe]


def load_comparison(path: Path, overrides: Sequence[str] = ()) -> Comparison:
    """Read the file at `path`. `overrides` also apply to the recipe files that it names."""
    values, directory = read_yaml(path), path.absolute().parent
    file_overrides = _apply_inline_overrides(values, overrides)
    options = validate_options(ComparisonOptions, values, str(path), directory)
    common: dict[str, Any] = {"output": options.output}
    if options.data_folder:
        common["data_folder"] = options.data_folder

    def build_recipe(value: dict[str, Any] | Path, key: str, changes: dict[str, Any]) -> Recipe:
        if isinstance(value, Path):
            apply_overrides(file_values := read_yaml(value), file_overrides[key])
            return validate_options(Recipe, file_values | changes, str(value), value.parent)
        return validate_options(Recipe, value | changes, f"{path}: {key}", directory)

    base = build_recipe(options.base, "base", common)
    variants = {}
    for name, keys in options.variants.items():
        outdated = {"schedule"} if keys and "tasks" in keys else set()
        base_values = base.model_dump(mode="json", exclude=outdated, exclude_none=True)
        changes = dict(keys or {})
        if isinstance(changes.get("train"), dict):
            for key, value in changes.pop("train").items():  # The others stay those of the base.
                assign_value(base_values, ["train", key], value)
        variants[name] = build_recipe(base_values | changes, f"variants.{name}", common)
    downstream = {
        name: build_recipe(
            value, f"downstream.{name}", common | base.model_dump(include=MODEL_KEYS)
        )
        for name, value in options.downstream.items()
    }
    for name, recipe in downstream.items():
        if not recipe.fine_tunes:
            raise UserError(
                f"{path}: downstream.{name} is not a fine-tuning recipe. Its first task needs "
                "an objective that predicts labels, entities or punctuation."
            )
    return Comparison(options, base, variants, downstream)


def _apply_inline_overrides(
    values: dict[str, Any], overrides: Sequence[str]
) -> dict[str, list[str]]:
    """Update `values`, and return the overrides for recipe files, by the key that names each."""
    file_overrides = defaultdict(list)
    for assignment in overrides:
        recipes = {"base": values.get("base")}
        if isinstance(downstream := values.get("downstream"), dict):
            recipes |= {f"downstream.{name}": value for name, value in downstream.items()}
        for key, value in recipes.items():
            if isinstance(value, str) and assignment.startswith(f"{key}."):
                file_overrides[key].append(assignment.removeprefix(f"{key}."))
                break
        else:
            apply_overrides(values, [assignment])
    return file_overrides
