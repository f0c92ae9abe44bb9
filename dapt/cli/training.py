"""Commands that read or write a recipe."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

import dapt
from dapt.cli import data, retrieval
from dapt.cli.results import format_json, write_lines
from dapt.console import console, format_duration, is_main_process
from data_tools.common.errors import UserError

if TYPE_CHECKING:
    from dapt.config.pipeline import PipelineFile, Stage

log = logging.getLogger(__name__)
app = typer.Typer()
# The first file of each becomes recipe.yaml.
STARTERS = {
    "adapt": ["adapt.yaml", "chat.txt", "words.txt"],
    "match": ["match.yaml", "dialogues.jsonl"],
    "punctuate": ["punctuate.yaml", "chat.txt"],
    "faq": ["faq.yaml", "faq.jsonl"],
}
STARTERS["compare"] = [*STARTERS["adapt"], *STARTERS["match"], "compare.yaml"]
RecipeFile = Annotated[Path, typer.Argument(help="A YAML recipe.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value, for any key.")]
OnlyPlan = Annotated[bool, typer.Option("--plan", help="Only show the runs, time and disk use.")]


@app.command(epilog="Example: dapt init first --for match")
def init(
    directory: Annotated[Path, typer.Argument(help="Created if it is missing.")],
    purpose: Annotated[
        Literal["adapt", "match", "faq", "punctuate", "compare"],
        typer.Option("--for", help="The task."),
    ] = "adapt",
) -> None:
    """Write a recipe and sample data, ready to train."""
    recipe, *others = STARTERS[purpose]
    copies = {directory / "recipe.yaml": recipe} | {directory / name: name for name in others}
    if existing := [path for path in copies if path.exists()]:
        raise UserError(f"{existing[0]} already exists. Name another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for path, name in copies.items():
        shutil.copyfile(Path(dapt.__file__).with_name("starters") / name, path)
    if purpose == "compare":
        log.info("Next: dapt compare %s", directory / "compare.yaml")
    else:
        log.info("Next: accelerate launch -m dapt.run %s", directory / "recipe.yaml")
    if purpose == "faq":
        paths = (directory / name for name in ("run", "faq.jsonl", "index"))
        log.info("Then: dapt index %s %s --output %s", *paths)


@app.command(epilog="Example: dapt train first/recipe.yaml train.steps=50")
def train(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Train a recipe, and print its validation scores. An interrupted run resumes."""
    scores = dapt.train(recipe, overrides or ())
    if is_main_process():
        write_lines([format_json(scores)])


@app.command(epilog="Example: dapt check first/recipe.yaml")
def check(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """A dry run: report data statistics, show corrupted examples, and estimate the time."""
    from dapt.config.recipe import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from dapt.cli.checking import build_task_table, describe_task
    from dapt.training.run_config import build_run_config
    from dapt.training.run_directory import validate_run_directory

    config = build_run_config(loaded)
    validate_run_directory(config, writes_record=False)
    reports = {name: describe_task(task) for name, task in config.tasks.items()}
    for name, task in config.tasks.items():
        console.rule(Text(name))
        console.print(build_task_table(task, reports[name]), soft_wrap=False)
    from dapt.training.estimate import estimate_run

    seconds = round(estimate_run(config).seconds)
    log.info(
        "%s steps, in about %s on one process here.", f"{config.steps:,}", format_duration(seconds)
    )
    write_lines([format_json({"tasks": reports, "steps": config.steps, "seconds": seconds})])


@app.command(epilog="Example: dapt compare first/compare.yaml seeds=5")
def compare(
    file: Annotated[Path, typer.Argument(help="A YAML file of variants and downstream recipes.")],
    overrides: Overrides = None,
    plan: OnlyPlan = False,
) -> None:
    """Pretrain variants, fine-tune each, and report. Finished runs are reused."""
    from dapt.config.comparison import load_comparison

    comparison = load_comparison(file, overrides or ())
    from dapt.workflows.compare.workflow import run_comparison

    if results := run_comparison(comparison, plan):
        write_lines([format_json({key: results[key] for key in ("verdict", "best", "failures")})])
        _report_failures(results["failures"])


@app.command(
    epilog="Example: dapt sweep first/recipe.yaml train.learning_rate=5e-5,1e-4 train.fgm=0,0.1"
)
def sweep(
    recipe: RecipeFile,
    grid: Annotated[list[str], typer.Argument(help="key=a,b for values to try, or key=value.")],
    downstream: Annotated[
        Path | None,
        typer.Option(help="For a pretraining RECIPE: the fine-tuning recipe to rank by."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs for each setting.")] = 3,
    output: Annotated[
        Path | None, typer.Option(help="The default is the recipe's output, with -sweep.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Concurrent runs. The default is one for each GPU.")
    ] = None,
    plan: OnlyPlan = False,
) -> None:
    """Train each combination of settings with several seeds, and rank them."""
    from dapt.workflows.sweep import run_sweep

    if results := run_sweep(recipe, grid, downstream, seeds, output, workers, plan):
        write_lines([format_json(results)])
        _report_failures(results["failures"])


@app.command(epilog="Example: dapt pipeline recipes/game/pipeline.yaml stages.adapt.layers=4")
def pipeline(
    file: Annotated[Path, typer.Argument(help="A YAML file of stages.")],
    overrides: Overrides = None,
) -> None:
    """Run data commands and recipes as stages. Only new, changed or interrupted ones run."""
    from dapt.config.pipeline import load_pipeline_file

    loaded = load_pipeline_file(file, overrides or ())
    for stage in loaded.stages.values():
        if not stage.recipe:
            _check_command(stage, loaded)
    from dapt.workflows.pipeline.workflow import run_pipeline

    results = run_pipeline(loaded)
    write_lines([format_json(results)])
    _report_failures([result for result in results.values() if "failure" in result])


def _check_command(stage: "Stage", pipeline: "PipelineFile") -> None:
    """Parse the arguments of a data command, and find the files that no earlier stage writes."""
    from data_tools.readers.source import find_matching_files

    name, *arguments = stage.command[stage.command[0] == "data" :]
    command = typer.main.get_group(data.app if name != "index" else retrieval.app).commands[name]
    try:
        values = command.make_context(name, arguments).params
        files = [values.get(key) for key in ("file", "replies", "validation")]
        for file in filter(None, [*files, *(values.get("dictionary") or ())]):
            path = pipeline.working_directory / Path(file).expanduser()
            if not path.is_relative_to(pipeline.options.output):
                find_matching_files(path)
    except (typer.TyperException, UserError) as error:
        reason = error.format_message() if isinstance(error, typer.TyperException) else error
        raise UserError(f"stages.{stage.name}: {reason}") from None


def _report_failures(failures: list[object]) -> None:
    if failures:
        raise UserError("Some runs failed. Fix the cause, and run the same command again.")
