"""Writes docs/recipes.md and the editors' JSON Schema from the options: python -m docs.generate"""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from dapt.config.comparison import ComparisonOptions
from dapt.config.pipeline import PipelineOptions
from dapt.config.recipe import Recipe, TaskOptions, TrainOptions
from dapt.objectives import OBJECTIVES, Objective
from dapt.objectives.composition import build_objective
from data_tools.common.options import wrap_in_list
from data_tools.readers.source import Source

ROOT = Path(__file__).parents[1]
INTRODUCTION = """\
<!-- Written by `python -m docs.generate`. Edit that script, or the options' docstrings. -->
# Recipes

Pretraining and fine-tuning use one schema. Only `model`, `output` and `tasks` are required.

```yaml
model: google-bert/bert-base-chinese
output: runs/chat
tasks:
  words:
    data: chat.txt
    objectives: [wwm]
```

- Paths in a recipe are relative to its directory, and paths on the command line to the working
  directory. The shipped recipes read `data/` in the checkout, unless `data_folder=` names another.
- `key=value` overrides any key: `train.steps=50`, `tasks.words.objectives.0.rate=0.2`.
- Where a list is expected, a single value is accepted. An unknown key is an error.
- A recipe may nest 20 levels deep and hold 100,000 values.
- For completion in an editor, start the file with
  `# yaml-language-server: $schema=PATH/dapt/recipe.schema.json`. The package has that file.
"""


def format_table(options: type[BaseModel], skipped: Iterable[str] = ()) -> Iterator[str]:
    fields = {name: field for name, field in options.model_fields.items() if name not in skipped}
    if fields:
        yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in fields.items():
        value = "" if field.default in (None, []) or field.default_factory else field.default
        default = "required" if field.is_required() else json.dumps(value).strip('"')
        yield f"| `{name}` | {default} | {field.description} |"


def format_reference() -> str:
    sections = {
        "Top level": Recipe,
        "A task": TaskOptions,
        "A source": Source,
        "`train`": TrainOptions,
        "Every objective": Objective,
    }
    parts = [INTRODUCTION]
    for title, options in sections.items():
        parts += [f"## {title}\n", *format_table(options), ""]
    for name, objective_class in OBJECTIVES.items():
        common_keys = ["name", *["weight"] * (objective_class.model_fields["weight"].default == 1)]
        rows = list(format_table(objective_class, common_keys))
        parts += [
            f"### `{name}`\n",
            f"{inspect.getdoc(objective_class)}\n",
            *rows,
            *[""] * bool(rows),
        ]
    return "\n".join(
        [
            *parts,
            "## A comparison file\n",
            *format_table(ComparisonOptions),
            "",
            "## A pipeline file\n",
            *format_table(PipelineOptions),
            "",
        ]
    )


class ShortFormSchemaGenerator(GenerateJsonSchema):
    """pydantic cannot see that a string may replace a mapping, and a single value a list."""

    def function_before_schema(self, schema: Any) -> Any:
        function = schema["function"]["function"]
        if function is build_objective:
            return {"anyOf": list(self._iterate_objective_schemas())}
        result = super().function_before_schema(schema)
        return {"anyOf": [result, result["items"]]} if function is wrap_in_list else result

    def model_schema(self, schema: Any) -> Any:
        result = super().model_schema(schema)
        return result | {"type": ["object", "string"]} if schema["cls"] is Source else result

    def _iterate_objective_schemas(self) -> Iterator[Any]:
        plug_in = {"type": "string", "pattern": ":"}
        yield from ({"enum": list(OBJECTIVES)}, plug_in)
        yield {"type": "object", "properties": {"name": plug_in}, "required": ["name"]}
        for name, objective_class in OBJECTIVES.items():
            result = objective_class.model_json_schema()
            yield result | {"properties": result["properties"] | {"name": {"const": name}}}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_files() -> dict[Path, str]:
    schema = Recipe.model_json_schema(schema_generator=ShortFormSchemaGenerator)
    return {
        ROOT / "docs/recipes.md": format_reference(),
        ROOT / "dapt/recipe.schema.json": json.dumps(schema, ensure_ascii=False) + "\n",
    }


if __name__ == "__main__":
    for path, text in build_files().items():
        path.write_text(text, "utf-8")
