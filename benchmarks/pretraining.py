"""Masking beside transformers.Trainer: python -m benchmarks.pretraining DATA_DIRECTORY"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import side_by_side, stock
from benchmarks.workloads import (
    BATCH_TOKENS,
    CHAT,
    MODEL,
    Compile,
    RandomWeights,
    Steps,
    build_recipe,
)

CORPORA = {"chat": CHAT, "reviews": "game/reviews.train.csv"}


def build_masking_task(corpus: str) -> dict[str, Any]:
    return {"data": CORPORA[corpus], "rows": "single", "objectives": "wwm"}


def main(
    data: Path,
    corpus: Annotated[str, typer.Option(help=" or ".join(CORPORA))] = "chat",
    model: Annotated[str, typer.Option(help="nezha is a NEZHA with random weights.")] = MODEL,
    random_weights: RandomWeights = False,
    layers: int | None = None,
    max_length: int = 64,
    batch_tokens: int = BATCH_TOKENS,
    steps: Steps = 50,
    precision: str = "auto",
    compile: Compile = False,
    static: Annotated[bool, typer.Option(help="Compile dapt for static shapes.")] = False,
    peers: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(stock.PEERS),
) -> None:
    tasks = {"text": build_masking_task(corpus)}
    train = {"batch_tokens": batch_tokens, "precision": precision}
    train["compile"] = "static" if static else compile
    keys = {"model": model, "random_weights": random_weights, "layers": layers}
    with tempfile.TemporaryDirectory() as directory:
        recipe = build_recipe(data, directory, tasks, train, max_length=max_length, **keys)
        title = f"{model}, {corpus}, max_length {max_length}"
        side_by_side.compare_trainers(title, recipe, steps, filter(None, peers.split(",")))


if __name__ == "__main__":
    typer.run(main)
