"""`make demo`: adapt four layers to the starter's model-written chat, and show what changed."""

import json
import tempfile
from pathlib import Path

import transformers
from rich import print
from rich.table import Table

import dapt
from dapt.config.recipe import load_recipe

# None of these sentences is in the sample.
MASKED_SENTENCES = [
    "明天上午方便[MASK]房吗？",
    "我想用公积金[MASK]款。",
    "这个小区的[MASK]业费贵吗？",
    "房子离地[MASK]站很近。",
    "买这套房首[MASK]要多少？",
]


def predict_masks(model: str | Path, layers: int | None) -> list[str]:
    fill_mask = transformers.pipeline(
        "fill-mask", str(model), model_kwargs={"num_hidden_layers": layers}, top_k=3
    )
    return [
        "  ".join(
            f"{prediction['token_str']} {prediction['score']:.0%}" for prediction in predictions
        )
        for predictions in fill_mask(MASKED_SENTENCES)
    ]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        starter = Path(dapt.__file__).with_name("starters") / "adapt.yaml"
        recipe = load_recipe(starter).replace_options(output=Path(directory))
        dapt.train(recipe)
        entries = map(json.loads, (recipe.output / "metrics.jsonl").read_text("utf-8").splitlines())
        losses = [e["validation"]["chat"]["wwm"]["loss"] for e in entries if "validation" in e]
        before = predict_masks(recipe.model, recipe.layers)
        after = predict_masks(recipe.output / "model", recipe.layers)

    table = Table("", f"before (first {recipe.layers} layers)", "after")
    table.add_row("validation loss", f"{losses[0]:.2f}", f"{losses[-1]:.2f}", end_section=True)
    for row in zip(MASKED_SENTENCES, before, after, strict=True):
        table.add_row(row[0].replace("[MASK]", "＿"), *row[1:])
    print(table)


if __name__ == "__main__":
    main()
