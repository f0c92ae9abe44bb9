"""The recipe: one schema for pretraining and fine-tuning."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    model_validator,
)

from dapt.artifacts.model_directory import ModelName
from dapt.config.defaults import DEFAULT_MAX_LENGTH
from dapt.config.yaml_files import apply_overrides, read_yaml, validate_options
from dapt.data.layouts import Layout
from dapt.objectives import Objective
from dapt.objectives.composition import build_objective, compose_objectives, find_shared_layouts
from data_tools.common.errors import suggest_choice
from data_tools.common.files import get_default_cache_directory
from data_tools.common.options import DataFile, OneOrMany, Options, ResolvedPath, resolve_path
from data_tools.readers.datasets import is_table_object
from data_tools.readers.source import Source

NotEmpty = Field(min_length=1)
AnyObjective = Annotated[SerializeAsAny[Objective], BeforeValidator(build_objective)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class TaskOptions(Options):
    """One entry of `tasks`."""

    data: Annotated[list[Source], OneOrMany, NotEmpty]
    """One source or a list."""
    validation: Annotated[list[Source], OneOrMany] | None = None
    """One source or a list. The default is a small held-out split of `data`."""
    blind: bool = False
    """Reserve the validation rows as a test set, and validate on another split of `data`."""
    rows: Layout | None = None
    """`single`, `pair`, `dialogue` or `document`. The default follows from data and objectives."""
    objectives: Annotated[
        list[AnyObjective], OneOrMany, NotEmpty, AfterValidator(compose_objectives)
    ]
    """Names, or mappings with `name` and options. All share one batch."""

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.rows and self.rows not in (allowed := find_shared_layouts(self.objectives)):
            raise ValueError(f"these objectives take rows: {' or '.join(allowed)}, not {self.rows}")
        return self


class TrainOptions(Options):
    """The `train` section."""

    steps: NonNegativeInt | None = None
    """Optimizer steps. 0 only validates and saves, as for a zero-shot prompt."""
    epochs: PositiveFloat | None = None
    """Instead of `steps`: epochs of the task with the longest epoch. The default is 3."""
    batch_tokens: PositiveInt | None = None
    """Tokens per optimizer step, over all processes: 4096, or 1024 in fine-tuning."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward pass, for gradient accumulation. The default follows from free memory."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate: 1e-4 up to 6 layers, 5e-5 up to 12, and 2e-5 beyond."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The fraction of steps with linear warmup. Linear decay to zero follows."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay. Biases and LayerNorm have none."""
    clip: PositiveFloat = 1.0
    """Gradient clipping: the maximum L2 norm."""
    fgm: NonNegativeFloat = 0.0
    """The L2 norm of FGM's adversarial perturbation in each row. Above 0, it doubles the passes."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Validate and save an exponential moving average (EMA) of the weights, with this decay."""
    precision: Precision = "auto"
    """`fp32`, `bf16` or `fp16`. `auto` is bf16 where the hardware has it, else fp32."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, for less memory."""
    kernels: Literal["auto", "reference", "triton"] = "auto"
    """`auto` is Triton with CUDA graphs where that applies. `reference` or `triton` forces one."""
    compile: bool | Literal["auto", "static"] = "auto"
    """Compile the layers: `true`, `false`, or for `static` shapes. `auto` is for long GPU runs."""
    threads: PositiveInt | None = None
    """CPU threads for each process. The default divides all cores among the processes."""
    log_every: PositiveInt = 10
    """Steps between entries in `metrics.jsonl`."""
    report_to: Annotated[list[Literal["mlflow", "wandb", "swanlab"]], OneOrMany] = []
    """Experiment trackers, besides TensorBoard: `mlflow`, `wandb` or `swanlab`."""
    evaluate_every: PositiveInt | None = None
    """Steps between validations. The default is a sixth of the run, and 1000 at most."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. The default is a checkpoint every ten minutes."""
    keep_checkpoints: PositiveInt = 2
    """The number of latest checkpoints to keep, besides the best."""
    keep: Literal["best", "last"] | None = None
    """The weights of `model/`: `best` for a classifier, a tagger or `patience`, else `last`."""
    monitor: str | None = None
    """The `task.objective.metric` that selects the best. The default is that of fine-tuning."""
    patience: PositiveInt | None = None
    """Early stopping: the number of validations without improvement."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """k-fold cross-validation: the number of folds, whose models become an ensemble."""

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give 'steps' or 'epochs', not both")
        return self


class Recipe(Options):
    """A training run. Its field names are stored in `run.json`."""

    model: ModelName
    """A hub name, or a directory such as another run's `model/`."""
    output: ResolvedPath
    """The directory for everything that the run writes."""
    tasks: Annotated[dict[str, TaskOptions], NotEmpty]
    """Tasks by name."""
    layers: PositiveInt | None = None
    """Keep only the first layers."""
    random_weights: bool = False
    """Take only the config and the vocabulary from `model`."""
    embeddings: DataFile | None = None
    """A word2vec text file, projected and added to the token embeddings before training."""
    embeddings_weight: PositiveFloat = 0.3
    """The norm of the added vectors, as a fraction of the embeddings' norm."""
    seed: NonNegativeInt = 0
    """The seed of row order, masks, dropout and new heads."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """The maximum tokens in a row: 128, or as labelled texts need, up to the model's limit."""
    dropout: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The default is the model's own."""
    data_folder: ResolvedPath | None = None
    """The base directory of data paths. The default is the recipe's directory."""
    dictionary: Annotated[list[DataFile], OneOrMany] = []
    """jieba user dictionaries."""
    cache: ResolvedPath | None = None
    """The cache of tokenized corpora. The default is `$DAPT_CACHE`, or `~/.cache/dapt`."""
    schedule: Annotated[list[Annotated[list[str], OneOrMany, NotEmpty]], OneOrMany] = []
    """A round-robin cycle of tasks, one entry per step. A nested list shares an update."""
    schedule_order: Literal["fixed", "random"] = "fixed"
    """`random` shuffles each cycle, from the seed."""
    train: TrainOptions = Field(default_factory=TrainOptions)
    """The optimizer, precision, logging and checkpoints."""

    @model_validator(mode="before")
    @classmethod
    def _preprocess_values(cls, values: Any, info: ValidationInfo) -> Any:
        """An empty key means its default, and other paths depend on `data_folder` and `cache`."""
        if not isinstance(values, dict):
            return values
        for key in ("data_folder", "cache"):
            if info.context is not None and isinstance(values.get(key), str | Path):
                info.context[key] = resolve_path(values[key], info)
        return {key: value for key, value in values.items() if value is not None}

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        self.schedule = self.schedule or [[name] for name in self.tasks]
        scheduled = [name for group in self.schedule for name in group]
        for name in scheduled:
            if name not in self.tasks:
                raise ValueError(
                    f"schedule: there is no task '{name}'. {suggest_choice(name, self.tasks)}"
                )
        if unscheduled := [name for name in self.tasks if name not in scheduled]:
            raise ValueError(
                f"schedule: the task '{unscheduled[0]}' is missing. Add it, or remove the task."
            )
        if any(len(set(group)) < len(group) for group in self.schedule):
            raise ValueError("schedule: a task is duplicated in one shared update")
        return self

    @model_validator(mode="after")
    def _check_train_options(self) -> Self:
        train, objectives = self.train, self.list_objectives()
        if train.batch_tokens is not None and train.batch_tokens < self.min_batch_tokens:
            raise ValueError(
                f"train.batch_tokens ({train.batch_tokens}) must hold a complete row of each task "
                f"in a step: {self.min_batch_tokens} or more. Raise it, or lower max_length."
            )
        fine_tuning = [o.traits for _, o in objectives if o.traits.fine_tunes]
        classifies = [traits.needs_labels and traits.has_classes for traits in fine_tuning]
        if train.folds and classifies != [True]:
            raise ValueError("train.folds needs exactly one classifier of texts, pairs or replies")
        names = [f"{task}.{objective.name}" for task, objective in objectives]
        if train.monitor and (name := train.monitor.rpartition(".")[0]) not in names:
            hint = suggest_choice(name, names)
            raise ValueError(f"train.monitor is task.objective.metric. {hint}")
        return self

    @model_validator(mode="after")
    def _link_tasks(self) -> Self:
        objectives = {name: task.objectives for name, task in self.tasks.items()}
        for task in self.tasks.values():
            task.objectives = [objective.link_tasks(objectives) for objective in task.objectives]
        self.find_auxiliary_models()
        return self

    def replace_options(self, train: Mapping[str, Any] | None = None, **keys: Any) -> Self:
        """Return a copy with other `train` and top-level values, which are not validated."""
        return self.model_copy(update={"train": self.train.model_copy(update=train), **keys})

    def list_objectives(self) -> list[tuple[str, Objective]]:
        """Return every objective, with the name of its task."""
        return [(name, o) for name, task in self.tasks.items() for o in task.objectives]

    def find_fine_tuning_task(self) -> str:
        """Return the name of the first task that fine-tunes. There must be one."""
        return next(name for name, o in self.list_objectives() if o.traits.fine_tunes)

    def find_auxiliary_models(self) -> dict[str, str]:
        """Return the source of each auxiliary model, by name."""
        sources: dict[str, str] = {}
        for _, objective in self.list_objectives():
            for name, source, _ in objective.traits.auxiliary_models:
                if sources.setdefault(name, source) != source:
                    raise ValueError(f"all objectives that name a {name} must name the same one")
        return sources

    @property
    def cache_directory(self) -> Path:
        return self.cache or get_default_cache_directory()

    @property
    def min_batch_tokens(self) -> int:
        """The tokens of one complete row of each task in a step."""
        return (self.max_length or DEFAULT_MAX_LENGTH) * self.max_tasks_per_step

    @property
    def max_tasks_per_step(self) -> int:
        return max(map(len, self.schedule))

    @property
    def fine_tunes(self) -> bool:
        """Whether the first task fine-tunes, which selects the defaults."""
        return any(o.traits.fine_tunes for o in next(iter(self.tasks.values())).objectives)


RecipeLike = Recipe | Mapping[str, Any] | Path | str


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    """Validate a file or a mapping, whose paths are relative to the working directory."""
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(mode="json")
    if isinstance(recipe, Mapping):
        values, location, directory = _copy_containers(recipe), "recipe", Path.cwd()
    else:
        values, location, directory = (
            read_yaml(Path(recipe)),
            str(recipe),
            Path(recipe).absolute().parent,
        )
    apply_overrides(values, overrides)
    return validate_options(Recipe, values, location, directory)


def _copy_containers(value: Any) -> Any:
    """Overrides must not change the caller's values. A `Dataset` is too large to copy."""
    if isinstance(value, Mapping) and not is_table_object(value):
        return {key: _copy_containers(item) for key, item in value.items()}
    return list(map(_copy_containers, value)) if isinstance(value, list) else value


def write_recipe(recipe: Recipe, path: Path) -> None:
    """Write `recipe` as YAML that `load_recipe` reads."""
    values = recipe.model_dump(mode="json", exclude_none=True)
    path.write_text(yaml.safe_dump(values, allow_unicode=True, sort_keys=False), "utf-8")
