"""A comparison's results as tables, a CSV file, an HTML page and an SVG chart."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined
from rich.table import Column, Table

from dapt.config.comparison import UNADAPTED
from dapt.workflows.compare import charts
from dapt.workflows.compare.charts import ScoreRows
from dapt.workflows.compare.results import NEW_ROWS_PREFIX, REFERENCE_PREFIX, Results
from data_tools.common.files import write_atomically, write_json

WRAPPED_HEADINGS = ("Variant", "Verdict", "Score of each seed")


def write_reports(results: Results, directory: Path) -> None:
    """Write `results.json`, `results.csv`, `report.html` and `gains.svg`."""
    write_json(directory / "results.json", results)
    with write_atomically(directory / "results.csv") as path:
        _write_csv(results, path)
    with write_atomically(directory / "report.html") as path:
        path.write_text(_render_page(results), "utf-8")
    with write_atomically(directory / "gains.svg") as path:
        svg = charts.plot_gains(_group_by_task(results), charts.assign_colors(results["scores"]))
        path.write_text(svg, "utf-8")


def build_terminal_tables(results: Results) -> Iterator[Table]:
    """Yield the tables of each downstream task."""
    for name, scores in _group_by_task(results).items():
        for caption, (headings, *rows) in _build_tables(scores, results["reference"]).items():
            title = f"{name}: {caption}"
            columns = (
                Column(heading, no_wrap=heading not in WRAPPED_HEADINGS) for heading in headings
            )
            table = Table(*columns, title=title, title_justify="left", title_style="bold", box=None)
            for row in rows:
                table.add_row(*row)
            yield table


def _group_by_task(results: Results) -> dict[str, ScoreRows]:
    tasks: dict[str, ScoreRows] = {}
    for score in results["scores"]:
        probe = " (a probe for forgetting)" * (score["downstream"] in results["probes"])
        tasks.setdefault(score["downstream"] + probe, []).append(score)
    return tasks


def _build_tables(scores: ScoreRows, reference: str) -> dict[str, list[list[str]]]:
    """Return the rows of each table, by its caption. The first row has the headings."""
    tables: dict[str, list[list[str]]] = {}

    def add_row(caption: str, cells: dict[str, str]) -> None:
        tables.setdefault(caption, [["Variant", *cells]]).append([name, *cells.values()])

    for score in scores:
        name = score["variant"] + ("" if score["final"] else f", step {score['step']}")
        cells = {
            score["metric"]: f"{score['mean']:.3f}",
            "Seeds ±": _format_number(score["spread"], ".3f"),
        }
        cells |= _format_gain(score, "") | {
            "Seen": _format_number(score["seen_in_pretraining"], ".0%")
        }
        add_row(f"Against {UNADAPTED}", cells)
        cells = {"Score of each seed": " ".join(f"{value:.3f}" for value in score["scores"])}
        add_row(
            "By seed", cells | {"Detectable gain": _format_number(score["detectable_gain"], ".3f")}
        )
        if score[f"{REFERENCE_PREFIX}verdict"]:
            add_row(f"Against {reference}", _format_gain(score, REFERENCE_PREFIX))
        if score["recurring_share"] and score["mean_on_new_rows"] is not None:
            caption = (
                f"Without the {score['recurring_share']:.0%} of test rows that recur in training"
            )
            cells = {score["metric"]: f"{score['mean_on_new_rows']:.3f}"}
            add_row(caption, cells | _format_gain(score, NEW_ROWS_PREFIX))
    return tables


def _format_gain(score: dict[str, Any], prefix: str) -> dict[str, str]:
    gain, low, high = (
        _format_number(score[prefix + key], "+.3f") for key in ("difference", "low", "high")
    )
    interval = low and f"{low} to {high}"
    return {"Gain": gain, "95% interval": interval, "Verdict": score[f"{prefix}verdict"]}


def _format_number(number: float | None, specifier: str) -> str:
    return "" if number is None else format(number, specifier)


def _write_csv(results: Results, path: Path) -> None:
    rows = [{k: v for k, v in score.items() if k != "scores"} for score in results["scores"]]
    # With a BOM, Excel decodes Chinese names correctly.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerows(rows[:1])
        writer.writerows(map(_escape_formula, row.values()) for row in rows)


def _escape_formula(value: object) -> object:
    """Escape also after a separator, where a spreadsheet in another locale starts a cell."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t\r\n])(?=\s*[-=+@＝＋－＠])", r"\1'", value)


def _render_page(results: Results) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    colors = charts.assign_colors(results["scores"])
    tasks = {
        name: {
            "tables": _build_tables(scores, results["reference"]),
            "charts": [charts.plot_gains({name: scores}, colors), charts.plot_cost(scores, colors)],
        }
        for name, scores in _group_by_task(results).items()
    }
    curves = [charts.plot_losses(name, history) for name, history in results["pretraining"].items()]
    recipes = {
        name: yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        for name, settings in results["settings"].items()
    }
    return template.render(results, tasks=tasks, curves=curves, recipes=recipes)
