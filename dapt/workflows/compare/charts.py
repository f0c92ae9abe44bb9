"""The report's charts, as SVG with text elements, so that Chinese needs no installed font."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}
METADATA = ("Creator", "Date", "Format", "Type")
ScoreRows = list[dict[str, Any]]


def assign_colors(scores: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Return the color of each variant. The first, which is the unadapted model, is grey."""
    variants = dict.fromkeys(score["variant"] for score in scores)
    return {name: f"C{n - 1}" if n else "grey" for n, name in enumerate(variants)}


def plot_gains(tasks: dict[str, ScoreRows], colors: dict[str, str]) -> str:
    """Return an SVG of the gains over the unadapted model, with a panel for each task."""
    title = "Gain over unadapted, with its 95% interval"
    with _create_figure(title, len(tasks) or 1) as (panels, svg):
        for axes, (name, scores) in zip(panels, tasks.items(), strict=False):
            _draw_gains(axes, scores, colors)
            axes.set_xlabel(f"{scores[0]['metric'] if scores else 'Score'} on {name}")
    return svg.getvalue()


def _draw_gains(axes: Axes, scores: ScoreRows, colors: dict[str, str]) -> None:
    finals = [score for score in scores if score["final"] and score["difference"] is not None]
    for row, score in enumerate(finals):
        half_width = None if score["low"] is None else (score["high"] - score["low"]) / 2
        axes.errorbar(
            score["difference"], row, xerr=half_width, fmt="o", c=colors[score["variant"]]
        )
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_yticks(range(len(finals)), [score["variant"] for score in finals])
    axes.set_ylim(max(len(finals), 1) - 0.5, -0.5)


def plot_cost(scores: ScoreRows, colors: dict[str, str]) -> str:
    """Return an SVG of each variant's F1 against its pretraining FLOPs."""
    start = [score for score in scores if not score["step"]]
    with _create_figure("Score against cost") as ([axes], svg):
        axes.set_xlabel("Pretraining, TFLOP")
        variants = list(dict.fromkeys(score["variant"] for score in scores))
        for variant in variants:
            points = [score for score in scores if score["variant"] == variant]
            points = [*start, *points] if points[0]["step"] else points
            costs, means = [p["flops"] / 1e12 for p in points], [p["mean"] for p in points]
            axes.plot(costs, means, "o-", c=colors[variant], zorder=2 + (len(points) == 1))
        axes.legend(axes.lines, variants, loc="upper left", bbox_to_anchor=(1, 1))
    return svg.getvalue()


def plot_losses(variant: str, history: dict[str, Any]) -> str:
    """Return an SVG of a variant's validation losses."""
    with _create_figure(variant) as ([axes], svg):
        axes.set_xlabel("Step")
        for by_step in history["validation_losses"].values():
            axes.plot(list(by_step), list(by_step.values()), "o-", markersize=3)
        axes.legend(axes.lines, list(history["validation_losses"]))
    return svg.getvalue()


@contextmanager
def _create_figure(title: str, panels: int = 1) -> Iterator[tuple[list[Axes], io.StringIO]]:
    """After the block, the buffer holds an `<svg>` element."""
    svg, document = io.StringIO(), io.StringIO()
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((4.6 * panels, 2.8), layout="constrained")
        figure.suptitle(title)
        yield list(figure.subplots(1, panels, sharex=True, squeeze=False)[0]), svg
        figure.savefig(document, format="svg", metadata=dict.fromkeys(METADATA))
    svg.write("".join(document.getvalue().partition("<svg")[1:]))
