"""Building a task's objectives from the recipe, and checking that they can share a batch."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from dapt.data.layouts import Layout
from dapt.objectives import OBJECTIVES
from dapt.objectives.base import Objective
from dapt.objectives.classification import Classify
from dapt.objectives.multi_label import MultiLabelClassify
from dapt.objectives.traits import MLM_LOGITS, Stage
from data_tools.common.errors import suggest_choice

DEFAULT_PROVIDERS = {MLM_LOGITS: "wwm"}
"""By feature: the objective that is added to a task which requires it and has no provider."""


def build_objective(value: Any, info: ValidationInfo) -> Objective:
    """Return the objective for a name, or for a mapping with `name` and options."""
    if isinstance(value, Objective):
        return value
    options = value if isinstance(value, dict) else {"name": value}
    name = options.get("name")
    if not isinstance(name, str):
        raise ValueError("an objective is a name, or a mapping such as {name: wwm, rate: 0.2}")
    if ":" in name:
        objective_class = _import_plug_in(name, (info.context or {}).get("directory", Path.cwd()))
    elif name in OBJECTIVES:
        objective_class = OBJECTIVES[name]
    else:
        raise ValueError(f"unknown objective '{name}'. {suggest_choice(name, OBJECTIVES)}")
    objective = objective_class.model_validate(options, context=info.context)
    if type(objective) is Classify and objective.multi_label:
        return MultiLabelClassify.model_validate(options, context=info.context)
    return objective


def _import_plug_in(name: str, recipe_directory: Path) -> type[Objective]:
    module, _, attribute = name.partition(":")
    sys.path += [path for path in map(str, (recipe_directory, Path.cwd())) if path not in sys.path]
    try:
        value = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot import '{name}' ({error}). Install it, or put it beside the recipe."
        ) from None
    if not (isinstance(value, type) and issubclass(value, Objective)) or inspect.isabstract(value):
        raise ValueError(f"'{name}' is not an Objective with heads, prepare and judge")
    return value


def compose_objectives(objectives: list[Objective]) -> list[Objective]:
    """Return a task's objectives in execution order. Raise `ValueError` for a conflict."""
    objectives = [*_build_missing_providers(objectives), *objectives]
    names = [objective.name for objective in objectives]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"'{duplicates[0]}' is listed twice. Use its 'weight', or a second task.")

    arranging = [o for o in objectives if o.traits.stage == Stage.ARRANGE]
    labelled = [o for o in objectives if o.traits.needs_labels or o.traits.fine_tunes]
    _reject_combination(arranging, "each determines the contents of a row")
    for feature in {feature for o in objectives for feature in o.traits.provides}:
        providers = [o for o in objectives if feature in o.traits.provides]
        _reject_combination(providers, f"each computes {feature}")
    _reject_combination(labelled, "a row has one label")
    coupled = [o for o in objectives if o.traits.needs_global_batch]
    _reject_combination(coupled, "each gathers the complete batch")
    for objective in labelled:
        others = [o for o in objectives if o.traits.stage <= Stage.SWAP and o is not objective]
        _reject_combination([objective, *others], "a label is not valid for a rearranged row")
    if not find_shared_layouts(objectives):
        layouts = "; ".join(f"{o.name} takes {' or '.join(o.traits.layouts)}" for o in objectives)
        raise ValueError(f"the objectives have no row layout in common: {layouts}. Use two tasks.")
    merge_preprocessing_options(objectives)
    return sorted(objectives, key=lambda objective: (objective.traits.stage, objective.name))


def _build_missing_providers(objectives: Sequence[Objective]) -> list[Objective]:
    provided = {feature for objective in objectives for feature in objective.traits.provides}
    missing = {f: o.name for o in objectives for f in o.traits.requires if f not in provided}
    for feature in missing.keys() - DEFAULT_PROVIDERS.keys():
        raise ValueError(f"{missing[feature]} requires '{feature}', which no objective provides")
    return [OBJECTIVES[name](name=name) for name in map(DEFAULT_PROVIDERS.__getitem__, missing)]


def _reject_combination(objectives: Sequence[Objective], reason: str) -> None:
    if len(objectives) > 1:
        names = " and ".join(objective.name for objective in objectives)
        raise ValueError(f"{names} cannot share a batch: {reason}. Use separate tasks.")


def find_shared_layouts(objectives: Sequence[Objective]) -> list[Layout]:
    """Return the row layouts that all `objectives` accept."""
    first, *others = (objective.traits.layouts for objective in objectives)
    return [layout for layout in first if all(layout in layouts for layouts in others)]


def merge_preprocessing_options(objectives: Sequence[Objective]) -> dict[str, Any]:
    """Return the `PreprocessingConfig` fields of a task. Raise `ValueError` for a conflict."""
    merged: dict[str, Any] = {}
    for objective in objectives:
        for key, value in objective.get_preprocessing_options().items():
            if merged.setdefault(key, value) != value:
                raise ValueError(f"the objectives of one task need the same '{key}'")
    return merged
