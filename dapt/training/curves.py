"""`curves.png`: the loss and the validation scores of each task."""

import json
import warnings
from collections import defaultdict

from dapt.training.run_config import RunConfig
from data_tools.common.files import write_atomically

CURVES_FILE = "curves.png"
Curves = dict[str, list[tuple[int, float]]]


def collect_curves(config: RunConfig) -> dict[str, tuple[Curves, Curves]]:
    """Return, by task, the (step, value) points of its losses and of its validation scores."""
    curves: dict[str, tuple[Curves, Curves]] = {}
    lines = (config.recipe.output / "metrics.jsonl").read_text("utf-8").splitlines()
    entries = list(map(json.loads, lines))
    for name, task in config.tasks.items():
        losses, scores = curves.setdefault(name, (defaultdict(list), defaultdict(list)))
        for objective in task.processor.objectives:
            primary_score = objective.build_metric().primary_score.replace("loss", "accuracy")
            for entry in entries:
                split = "validation" if "validation" in entry else "training"
                by_task = entry.get("validation") or entry.get("scores", {})
                values, step = by_task.get(name, {}).get(objective.name, {}), entry["step"]
                if values.get("loss") is not None:
                    losses[f"{objective.name}, {split}"].append((step, values["loss"]))
                if split == "validation" and (value := values.get(primary_score)) is not None:
                    scores[f"{objective.name}, {primary_score}"].append((step, value))
    return curves


def write_curves(config: RunConfig) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    curves = collect_curves(config)
    # Task names are users' text, and the font may lack their characters.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure((10, 3.2 * len(curves)), layout="constrained")
        rows = figure.subplots(len(curves), 2, squeeze=False)
        for row, (task, panels) in zip(rows, curves.items(), strict=True):
            for axes, title, panel in zip(row, ("loss", "validation"), panels, strict=True):
                for label, points in panel.items():
                    marker = "" if label.endswith("training") else "o"
                    axes.plot(*zip(*points, strict=True), label=label, marker=marker)
                axes.set(title=f"{task}: {title}", xlabel="step")
                axes.legend(frameon=False)
        with write_atomically(config.recipe.output / CURVES_FILE) as path:
            figure.savefig(path, format="png")
