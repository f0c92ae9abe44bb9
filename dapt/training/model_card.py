"""The model card."""

import html
import re
from pathlib import Path
from typing import Any

import yaml

from dapt.artifacts.model_directory import HUB_NAME
from dapt.artifacts.predictor_spec import read_predictor_specs
from dapt.artifacts.transformers_head import find_transformers_head
from dapt.training.run_config import RunConfig
from dapt.training.state import TrainerState, flatten_scores

TEMPLATE = """\
---
{metadata}---

# {title}

A {layers}-layer {family} model, trained with dapt from {base} for {steps:,} steps ({tokens:,}
tokens). `recipe.yaml` holds every setting. The licence of the starting model, and the terms of
the training text, apply to it.

## Usage

`MODEL` is this directory, or its name on the hub.

```python
{usage}
```

## Training data

| Task | Objectives | Files | Rows |
|---|---|---|---|
{tasks}

## Scores

| Validation score | Before | After |
|---|---|---|
{scores}

The same validation data selected the checkpoint and any threshold, if the recipe tunes those.
"""
EXAMPLES = {
    "pair": '[("有电梯吗", "有两部")]',
    "dialogue": '[{"query": "有电梯吗", "replies": ["有两部", "您贵姓"]}]',
}
METHODS = {"punctuation": "punctuate", "embedding": "embed_texts"}


def write_model_card(directory: Path, config: RunConfig, state: TrainerState) -> None:
    """Write `README.md` for the model in `directory`, with the scores of step 0 and of `state`."""
    recipe, first_scores = config.recipe, flatten_scores(state.first_scores)
    scores = (
        f"| {_escape_markdown(name)} | {first_scores.get(name, float('nan')):.4f} | {value:.4f} |"
        for name, value in flatten_scores(state.scores).items()
    )
    tasks = []
    for name, task in config.tasks.items():
        objectives = ", ".join(objective.name for objective in task.processor.objectives)
        files = ", ".join(source.dataset_id or Path(str(source)).name for source in task.sources)
        cells = map(_escape_markdown, (name, objectives, files, f"{len(task.rows):,}"))
        tasks.append(f"| {' | '.join(cells)} |")
    is_hub_model, family = bool(HUB_NAME.fullmatch(recipe.model)), config.encoder_config.model_type
    base = recipe.model if is_hub_model else Path(recipe.model).name
    tags, usage = _describe_usage(directory, config)
    metadata: dict[str, Any] = {"language": "zh", "tags": ["dapt", family], **tags}
    if is_hub_model and not recipe.random_weights:
        metadata["base_model"] = base
    card = TEMPLATE.format(
        metadata=yaml.safe_dump(metadata),
        title=_escape_markdown(recipe.output.name),
        family=family,
        layers=config.encoder_config.num_hidden_layers,
        base="random weights" if recipe.random_weights else _escape_markdown(base),
        steps=state.step,
        tokens=state.tokens,
        usage=usage,
        tasks="\n".join(tasks),
        scores="\n".join(scores),
    )
    (directory / "README.md").write_text(card, "utf-8")


def _describe_usage(directory: Path, config: RunConfig) -> tuple[dict[str, str], str]:
    """Return the hub's library and pipeline tags, and an example."""
    specs = read_predictor_specs(directory)
    if not (spec := next(iter(specs.values()), None)):
        heads = (task.processor.heads["model"] for task in config.tasks.values())
        tag = "fill-mask" if any("vocabulary" in names for names in heads) else "feature-extraction"
        trust = ", trust_remote_code=True" * config.encoder_config.has_relative_positions
        usage = (
            f'from transformers import pipeline\n\npipeline("{tag}", MODEL{trust})("有电[MASK]吗")'
        )
        return {"library_name": "transformers", "pipeline_tag": tag}, usage
    call = f"{METHODS.get(spec.pipeline, 'predict')}({EXAMPLES.get(spec.rows, '["有电梯吗"]')})"
    tags = {"library_name": "dapt", "pipeline_tag": "text-classification"}
    if spec.pipeline == "embedding":
        tags = {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
    elif head := find_transformers_head(specs):
        tags = {"library_name": "transformers", "pipeline_tag": head.pipeline_tag}
    elif spec.pipeline == "ner":
        tags["pipeline_tag"] = "token-classification"
    return tags, f"import dapt\n\ndapt.load(MODEL).{call}"


def _escape_markdown(name: str) -> str:
    return re.sub(r"([\\`*|\[\]])", r"\\\1", html.escape(" ".join(name.split())))
