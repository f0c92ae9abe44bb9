"""From a recipe to its model directories, tasks and resolved options. No weights are read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from dapt.artifacts.checkpoint_files import find_weight_file
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.artifacts.model_directory import build_vocabulary, find_model, load_tokenizer
from dapt.config import defaults
from dapt.config.recipe import Recipe, TaskOptions
from dapt.config.yaml_files import validate_options
from dapt.data.sampling import Schedule
from dapt.objectives.composition import merge_preprocessing_options
from dapt.objectives.traits import MAIN_MODEL
from dapt.training.run_record import RunRecord, apply_settings, read_run_record
from dapt.training.tasks import Task, load_tasks
from data_tools.common.errors import UserError
from data_tools.corpus.entity_boundaries import find_split_classes
from data_tools.readers import read_records

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a run, except the hardware.

    Attributes:
        recipe: With `max_length` and the stored settings. Other defaults are properties here.
        requested_recipe: As the user wrote it.
        record: What the run stored when it started.
        model_directories: By model name, with `MAIN_MODEL` first.
        encoder_config, tokenizer: Those of the main model.
        steps: The total number of optimizer steps.
    """

    recipe: Recipe
    requested_recipe: Recipe
    record: RunRecord
    model_directories: dict[str, Path]
    encoder_config: EncoderConfig
    tokenizer: "PreTrainedTokenizerBase"
    tasks: dict[str, Task]
    schedule: Schedule
    steps: int

    @property
    def first_task(self) -> Task:
        return next(iter(self.tasks.values()))

    @property
    def max_length(self) -> int:
        return self.first_task.processor.max_length

    @property
    def learning_rate(self) -> float:
        layer_count = self.encoder_config.num_hidden_layers
        return self.recipe.train.learning_rate or defaults.choose_learning_rate(layer_count)

    @property
    def evaluate_every(self) -> int:
        return self.recipe.train.evaluate_every or defaults.choose_evaluation_interval(self.steps)

    @property
    def encoder_pass_count(self) -> int:
        """The largest number of encoder passes that one backward pass covers."""
        objectives = (task.processor.objectives for task in self.tasks.values())
        return 1 + max(sum(o.traits.encoder_passes for o in group) for group in objectives)

    @property
    def keeps_best(self) -> bool:
        """Whether the best checkpoint becomes `model/`, instead of the last."""
        train = self.recipe.train
        traits = [objective.traits for objective in self.first_task.processor.objectives]
        is_default = any(t.fine_tunes and t.keeps_best for t in traits)
        is_implied = is_default or train.patience or train.monitor
        return train.keep == "best" if train.keep else bool(is_implied)

    @property
    def lacks_soft_labels(self) -> bool:
        """Whether a task has teachers, and not yet their probabilities."""
        tasks = self.tasks.values()
        return any(task.processor.teachers and task.training.soft_labels is None for task in tasks)

    @cached_property
    def monitor(self) -> str:
        """The `task.objective.score` that selects the best checkpoint."""
        pairs = [(name, o) for name, task in self.tasks.items() for o in task.processor.objectives]
        name, objective = max(pairs, key=lambda pair: pair[1].traits.fine_tunes)
        default = f"{name}.{objective.name}.{objective.build_metric().primary_score}"
        return self.recipe.train.monitor or default

    def resolve_recipe(self) -> Recipe:
        """Return the recipe with every default resolved."""
        tasks = {
            name: self.recipe.tasks[name].model_copy(
                update={"rows": task.processor.layout, "objectives": task.processor.objectives}
            )
            for name, task in self.tasks.items()
        }
        train = {
            "steps": self.steps,
            "epochs": None,
            "batch_tokens": self.schedule.batch_tokens,
            "learning_rate": self.learning_rate,
            "evaluate_every": self.evaluate_every,
            "monitor": self.monitor,
            "keep": "best" if self.keeps_best else "last",
        }
        return self.recipe.replace_options(train, tasks=tasks)


def build_run_config(
    recipe: Recipe, fold_index: int = 0, record: RunRecord | None = None
) -> RunConfig:
    """Tokenize and split the data, and resolve the options.

    Args:
        fold_index: The held-out fold, if the recipe has `train.folds`.
        record: The default is that of the run in `recipe.output`.
    """
    record = record or read_run_record(recipe.output)
    try:
        return _resolve_run(recipe, fold_index, record)
    except UserError:
        if not record.settings:
            raise
    # The stored settings are invalid now, so something changed. `validate_run_directory` names it.
    return _resolve_run(recipe, fold_index, RunRecord(record.format, record.identity))


def _resolve_run(requested_recipe: Recipe, fold_index: int, record: RunRecord) -> RunConfig:
    """The fastest checks come first."""
    recipe = apply_settings(requested_recipe, record)
    for options in recipe.tasks.values():
        for source in options.data + (options.validation or []):
            source.list_files()
    recipe = recipe.replace_options(tasks=_load_dependencies(recipe))
    directory = find_model(recipe.model, weights=not recipe.random_weights)
    encoder_config = EncoderConfig.from_directory(directory)
    encoder_config = encoder_config.apply_overrides(recipe.layers, recipe.dropout)
    if not recipe.random_weights:
        find_weight_file(directory)
    length_limit = encoder_config.max_position_embeddings
    if not encoder_config.has_relative_positions and (recipe.max_length or 0) > length_limit:
        raise UserError(
            f"max_length is {recipe.max_length}, but {recipe.model} has only {length_limit} "
            "positions. Lower it: longer text is split."
        )
    directories = {MAIN_MODEL: directory}
    for name, model_name in recipe.find_auxiliary_models().items():
        directories[name] = find_model(model_name, weights=not recipe.random_weights)

    tokenizer = load_tokenizer(directory)
    if record.format > 1:
        _add_entity_boundary_tokens(tokenizer, recipe)
    vocabulary = build_vocabulary(tokenizer)
    if len(vocabulary.tokens) > encoder_config.vocab_size:
        raise UserError(
            f"{directory}: the vocabulary has {len(vocabulary.tokens)} tokens, but the model only "
            f"{encoder_config.vocab_size}. Restore its original vocabulary."
        )
    length_follows_data = record.format > 1 and not requested_recipe.max_length
    tasks = load_tasks(recipe, vocabulary, length_limit, length_follows_data, fold_index, record)
    recipe = recipe.replace_options(max_length=next(iter(tasks.values())).processor.max_length)
    schedule, steps = _build_schedule(recipe, tasks)
    model = directories, encoder_config, tokenizer
    return RunConfig(recipe, requested_recipe, record, *model, tasks, schedule, steps)


def _load_dependencies(recipe: Recipe) -> dict[str, TaskOptions]:
    """Return the recipe's tasks, validated again with the traits that their objectives load."""
    tasks = {}
    for name, task in recipe.tasks.items():
        values = dict(task) | {"objectives": [o.load_dependencies() for o in task.objectives]}
        tasks[name] = validate_options(TaskOptions, values, f"tasks.{name}", Path.cwd())
    return tasks


def _build_schedule(recipe: Recipe, tasks: dict[str, Task]) -> tuple[Schedule, int]:
    """Return the schedule, and the total number of steps."""
    train = recipe.train
    default_tokens = (
        defaults.FINE_TUNING_BATCH_TOKENS
        if recipe.fine_tunes
        else defaults.PRETRAINING_BATCH_TOKENS
    )
    batch_tokens = train.batch_tokens or max(default_tokens, recipe.min_batch_tokens)
    shuffle_seed = recipe.seed if recipe.schedule_order == "random" else None
    schedule = Schedule(recipe.schedule, batch_tokens, shuffle_seed)
    if train.steps is not None:
        return schedule, train.steps
    epoch_sizes = {name: task.sampler.tokens_per_epoch for name, task in tasks.items()}
    return schedule, schedule.count_steps(train.epochs or defaults.DEFAULT_EPOCHS, epoch_sizes)


def _add_entity_boundary_tokens(tokenizer: "PreTrainedTokenizerBase", recipe: Recipe) -> None:
    """Make each digit or letter a token, if a gold entity starts or ends inside a sequence of them.

    transformers rebuilds a saved tokenizer's splitting rules, but keeps its added tokens.
    """
    tasks = recipe.tasks.values()
    tagged = (task for task in tasks if merge_preprocessing_options(task.objectives).get("tagged"))
    records = (record for task in tagged for source in task.data for record in read_records(source))
    for pattern in find_split_classes(records):
        characters = sorted(filter(pattern.fullmatch, tokenizer.get_vocab()))
        tokenizer.add_tokens([AddedToken(character, normalized=True) for character in characters])
