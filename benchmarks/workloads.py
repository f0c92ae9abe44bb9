"""The recipes that are timed, and the options that every training benchmark takes."""

from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks import machine
from dapt.config.recipe import Recipe, load_recipe
from dapt.models.device import resolve_precision
from data_tools.common.files import write_json
from data_tools.readers import read_texts

MODEL = "google-bert/bert-base-chinese"
CHAT = {
    "queries": "real_estate/unlabelled.query.tsv",
    "replies": "real_estate/unlabelled.reply.tsv",
}
BATCH_TOKENS = 16_384 if machine.DEVICE == "cuda" else 1536
NEZHA = {"model_type": "nezha", "max_relative_position": 64}

RandomWeights = Annotated[bool, typer.Option(help="Download nothing.")]
Steps = Annotated[int, typer.Option(min=1, max=50, help="The number of timed steps.")]
Compile = Annotated[bool, typer.Option(help="torch.compile, for all.")]


def build_recipe(
    data: Path, directory: str, tasks: dict[str, Any], train: dict[str, Any], **keys: Any
) -> Recipe:
    """With `random_weights`, the model is created in `directory`. `nezha` is such a model too."""
    train = train | {
        "precision": resolve_precision(train["precision"], torch.device(machine.DEVICE))
    }
    family = NEZHA if keys.get("model") == "nezha" else {}
    values = {"model": MODEL, "output": f"{directory}/run", "data_folder": data, "tasks": tasks}
    recipe = load_recipe(values | {"train": train} | keys)
    if not (recipe.random_weights or family):
        return recipe
    _write_base_sized_model(model := Path(directory, "model"), recipe, family)
    return recipe.replace_options(model=str(model), random_weights=True)


def _write_base_sized_model(directory: Path, recipe: Recipe, family: dict[str, Any]) -> None:
    """Write bert-base-chinese's config, with the corpus's characters."""
    sources = (source for task in recipe.tasks.values() for source in task.data)
    characters = {c for source in sources for text in read_texts(source) for c in text.lower()}
    printable = sorted(c for c in characters if c.isprintable() and c != " ")
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *printable,
        *(f"##{c}" for c in printable),
    ]
    tokens += [f"[unused{index}]" for index in range(21128 - len(tokens))]
    config = transformers.BertConfig(vocab_size=len(tokens)).to_diff_dict() | family
    directory.mkdir(exist_ok=True)
    write_json(directory / "config.json", config)
    (directory / "vocab.txt").write_text("\n".join(tokens) + "\n", "utf-8")
