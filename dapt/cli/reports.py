"""The tables and plots of `dapt evaluate`."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.bar import Bar
from rich.table import Table
from rich.text import Text

from data_tools.common.errors import UserError

SHOWN_SUSPECT_COUNT = 10
PLOT_FORMATS = (".png", ".svg", ".pdf")


def build_tables(report: dict[str, Any]) -> Iterator[Table]:
    """Yield a table for each part of `report` that has one."""
    if "labels" in report:
        yield _build_label_table(report)
    if "curve" in report:
        table = Table("threshold", "coverage", "accuracy", "", box=None)
        for point in report["curve"]:
            cells = (f"{point[name]:.3f}" for name in ("threshold", "coverage", "accuracy"))
            table.add_row(*cells, Bar(1, 0, point["accuracy"], width=40))
        yield table
    if suspects := report.get("suspect_entries"):
        title = f"{len(suspects):,} FAQ entries disagree with their neighbors"
        table = Table("question", "intent", "suggested", title=title, box=None)
        for suspect in suspects[:SHOWN_SUSPECT_COUNT]:
            table.add_row(*(Text(suspect[name]) for name in ("question", "intent", "suggested")))
        yield table


def check_plot_path(path: Path) -> None:
    """Raise `UserError` before the evaluation, if the plot could not be written after it."""
    if path.suffix.lower() not in PLOT_FORMATS:
        raise UserError(f"--plot {path} must end in one of {', '.join(PLOT_FORMATS)}.")
    if not find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib: pip install matplotlib.")


def plot_coverage(report: dict[str, Any], path: Path) -> None:
    """Write the plot of accuracy against coverage."""
    from matplotlib.figure import Figure

    if "curve" not in report:
        raise UserError("--plot needs an index, and queries that have intents.")
    figure = Figure((5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Coverage", ylabel="Accuracy on the answered queries")
    axes.plot(*([point[name] for point in report["curve"]] for name in ("coverage", "accuracy")))
    axes.grid(alpha=0.3)
    figure.savefig(path)


def _build_label_table(report: dict[str, Any]) -> Table:
    """Return per-label scores, with the confusion matrix if it fits on a screen."""
    labels = report["labels"]
    confusion = report.get("confusion") if len(labels) <= 8 else None
    prediction_headings = [f"→ {name}" for name in labels] if confusion else []
    table = Table("label", "precision", "recall", "F1", "count", *prediction_headings, box=None)
    for row, (name, scores) in enumerate(labels.items()):
        cells = (f"{scores[metric]:.3f}" for metric in ("precision", "recall", "f1"))
        table.add_row(
            Text(name), *cells, *map(str, [scores["count"], *(confusion[row] if confusion else [])])
        )
    return table
