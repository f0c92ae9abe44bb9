"""Fine-tuning beside the grouped Trainer: python -m benchmarks.fine_tuning DATA_DIRECTORY"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import side_by_side
from benchmarks.workloads import Compile, RandomWeights, Steps, build_recipe

TASKS = {
    "pairs": {"data": "medical_pairs/train.csv", "objectives": "match"},
    "punctuation": {"data": "punctuation/ted_zh.train.tagged", "objectives": "punctuation"},
    "crf": {"data": "ner/train.bio", "objectives": {"name": "ner", "tagger": "bilstm_crf"}},
}


def main(
    data: Path,
    tasks: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(TASKS),
    random_weights: RandomWeights = False,
    layers: int | None = None,
    batch_tokens: int = 1024,
    steps: Steps = 50,
    precision: str = "auto",
    compile: Compile = False,
) -> None:
    train = {"batch_tokens": batch_tokens, "precision": precision, "compile": compile}
    for name in tasks.split(","):
        with tempfile.TemporaryDirectory() as directory:
            keys = {"random_weights": random_weights, "layers": layers}
            recipe = build_recipe(data, directory, {name: TASKS[name]}, train, **keys)
            side_by_side.compare_trainers(name, recipe, steps, ["grouped"])


if __name__ == "__main__":
    typer.run(main)
