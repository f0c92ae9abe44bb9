"""YAML files and `key=value` overrides, validated against a schema."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from data_tools.common.errors import UserError
from data_tools.common.options import CommandLineText
from data_tools.readers.lines import read_lines

MAX_DEPTH, MAX_VALUES = 20, 100_000
# By parent key: the key that a plain string sets, where a mapping is allowed too.
SHORT_FORMS = {"objectives": "name", "data": "path", "validation": "path"}


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file of any supported encoding."""
    if path.is_dir():
        raise UserError(
            f"{path} is a directory. Name a file in it, such as {path / 'recipe.yaml'}."
        )
    if not path.is_file():
        raise UserError(f"{path}: no such file. `dapt init DIR` writes a recipe to start from.")
    values = parse_yaml("\n".join(line for _, line in read_lines(path)), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold keys and values, such as `output: runs/first`.")
    return values


def parse_yaml(text: str, location: str, text_type: type[str] = str) -> Any:
    """Parse `text`. Scalars other than null and plain integers are `text_type`, for the schema.

    YAML's implicit typing would turn the label `no` into False, and the label `007` into 7.
    """
    node_counter = count()

    def convert_node(node: yaml.Node, depth: int) -> Any:
        line = f"{location}, line {node.start_mark.line + 1}"
        if depth > MAX_DEPTH or next(node_counter) > MAX_VALUES:
            raise UserError(f"{line}: over {MAX_DEPTH} levels or {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            items, merged = {}, {}
            for key, item in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in items:
                    raise UserError(
                        f"{location}, line {key.start_mark.line + 1}: a key is duplicated, or is "
                        "not a scalar. Remove one, or put a text with { or [ in quotes."
                    )
                items[key.value] = convert_node(item, depth + 1)
            if isinstance(items.get("<<"), dict):
                merged = items.pop("<<")
            return merged | items
        if node.tag.endswith(":null"):
            return None
        is_integer = node.tag.endswith(":int") and re.fullmatch(r"0|[1-9]\d{0,18}", node.value)
        return int(node.value) if is_integer else text_type(node.value)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"{location}: over {MAX_DEPTH} levels of nesting.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f"{location}, line {mark.line + 1}" if mark else location
        raise UserError(
            f"{line}: not valid YAML ({getattr(error, 'problem', error)}). Check the indentation, "
            "and put a text that starts with [, { or * in quotes."
        ) from None
    return root and convert_node(root, 0)


def apply_overrides(values: dict[str, Any], assignments: Sequence[str]) -> None:
    """Apply each `a.b.0.c=value` to `values` in place. An integer indexes a list."""
    for assignment in assignments:
        key_path, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"'{assignment}' is not key=value, such as train.steps=50.")
        assign_value(values, key_path.split("."), parse_yaml(text, assignment, CommandLineText))


def assign_value(container: Any, keys: list[str], value: Any, parent: str = "") -> Any:
    """Set `value` at the path `keys` of `container`, whose own key is `parent`. Return it."""
    if not keys:
        return value
    key, *remaining_keys = keys
    if isinstance(container, list):
        if not key.isdecimal() or int(key) >= len(container):
            raise UserError(f"'{parent}' is a list, with the indices 0 to {len(container) - 1}.")
        container[int(key)] = assign_value(container[int(key)], remaining_keys, value, parent)
        return container
    if isinstance(container, str) and parent in SHORT_FORMS:
        container = {SHORT_FORMS[parent]: container}
    container = container if isinstance(container, dict) else {}
    if parent == "train" and key in ("steps", "epochs") and value is not None:
        container.pop("epochs" if key == "steps" else "steps", None)
    container[key] = assign_value(container.get(key), remaining_keys, value, key)
    return container


def validate_options[Schema: BaseModel](
    schema: type[Schema], values: Any, location: str, directory: Path
) -> Schema:
    """Resolve paths against `directory`. The first error is a `UserError` naming `location`."""
    try:
        return schema.model_validate(values, context={"directory": directory})
    except ValidationError as error:
        first = error.errors()[0]
        keys = [str(key) for key in first["loc"] if not re.search(r"[\[-]\w", str(key))]
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        if first["type"] == "missing":
            problem = "this key is required"
        elif first["type"] != "value_error" and isinstance(first["input"], str | int):
            problem += f", not '{first['input']}'"
        message = ": ".join(filter(None, [location, ".".join(keys), problem]))
        raise UserError(message if message.endswith("?") else message + ".") from None
