"""`train.report_to`: experiment trackers, through accelerate's classes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from dapt.training.run_config import RunConfig
from data_tools.common.errors import UserError

PROJECT_NAME = "dapt"
RUN_NAME_KEYS = {"mlflow": "run_name", "wandb": "name", "swanlab": "experiment_name"}


@contextmanager
def open_tracker(name: str, config: RunConfig) -> Iterator[Any]:
    """Start a run that has the output directory's name, and the `train` options as parameters."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    if not find_spec(name):
        raise UserError(f"train.report_to has {name}, which is not installed: pip install {name}.")
    options = {RUN_NAME_KEYS[name]: config.recipe.output.name}
    tracker = LOGGER_TYPE_TO_CLASS[name](PROJECT_NAME, **options)
    tracker.start()
    try:
        recipe = config.resolve_recipe()
        values = recipe.model_dump(mode="json", include={"layers", "seed", "max_length", "dropout"})
        tracker.store_init_configuration(values | recipe.train.model_dump(mode="json"))
        yield tracker
    finally:
        tracker.finish()


def escape_names(scalars: Mapping[str, float]) -> dict[str, float]:
    """MLflow rejects a punctuation mark in a name, as in `f1_，`, so it becomes its code point."""
    return {
        re.sub(r"[^\w./ -]|\.$", lambda match: f"u{ord(match[0]):04x}", name): value
        for name, value in scalars.items()
    }
