"""The grid of a sweep, from `key=a,b` arguments."""

from collections.abc import Sequence
from itertools import product
from math import prod

import yaml

from data_tools.common.errors import UserError

MAX_GRID_SIZE = 1000


def expand_grid(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the overrides of each grid point, by the text of those that vary.

    A comma inside brackets or quotes separates no values. A key with one value is fixed.
    """
    axes = list(map(_list_assignments, arguments))
    keys = [argument.partition("=")[0] for argument in arguments]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"{duplicates[0]} is given twice. List its values once, with commas.")
    if "seed" in keys:
        raise UserError("Every setting runs with several seeds. Set their number with --seeds.")
    if not 2 <= (size := prod(map(len, axes))) <= MAX_GRID_SIZE:
        raise UserError(
            f"The grid has {size:,} settings, and needs 2 to {MAX_GRID_SIZE:,}. List values with "
            "commas, as in train.learning_rate=5e-5,1e-4."
        )
    varying = [index for index, axis in enumerate(axes) if len(axis) > 1]
    return {" ".join(point[index] for index in varying): list(point) for point in product(*axes)}


def _list_assignments(argument: str) -> list[str]:
    key, _, text = argument.partition("=")
    try:
        sequence = yaml.compose(source := f"[{text}]", yaml.SafeLoader)
        nodes = sequence.value if isinstance(sequence, yaml.SequenceNode) else []
        values = [source[node.start_mark.index : node.end_mark.index] for node in nodes]
    except (yaml.YAMLError, RecursionError):
        values = []
    if not values:
        raise UserError(f"'{argument}' is not key=a,b. Put a value with commas in [] or in quotes.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]
