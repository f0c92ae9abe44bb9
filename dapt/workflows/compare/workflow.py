"""The workflow of `dapt compare`."""

import logging
from collections.abc import Sequence

from dapt.config.comparison import Comparison
from dapt.console import console
from dapt.workflows.compare.execution import run_after_plan
from dapt.workflows.compare.jobs import ComparisonJob, plan_comparison
from dapt.workflows.compare.report import build_terminal_tables, write_reports
from dapt.workflows.compare.results import Results, summarize_jobs

log = logging.getLogger(__name__)


class ComparisonWorkflow:
    """The `Workflow` of a comparison file. Constructing it tokenizes all the data."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.jobs = comparison, plan_comparison(comparison)

    def plan_jobs(self) -> list[ComparisonJob]:
        return self.jobs

    def collect_results(self, jobs: Sequence[ComparisonJob]) -> Results:
        results = summarize_jobs(self.comparison, jobs)
        write_reports(results, self.comparison.options.output)
        return results


def run_comparison(comparison: Comparison, only_plans: bool = False) -> Results | None:
    """Return the contents of `results.json`, or None after only showing the plan."""
    options, workflow = comparison.options, ComparisonWorkflow(comparison)
    if results := run_after_plan(workflow, options.output, options.workers, only_plans):
        for table in build_terminal_tables(results):
            console.print(table, "", soft_wrap=False)
        log.info("%s\nThe report is %s", results["verdict"], options.output / "report.html")
    return results
