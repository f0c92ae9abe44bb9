"""From finished jobs to scores, differences and a verdict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from dapt.config.comparison import UNADAPTED, Comparison
from dapt.metrics.base import Metric
from dapt.training.run_config import RunConfig
from dapt.workflows.compare.budget import compute_step_cost
from dapt.workflows.compare.jobs import COUNTS_FILE, ComparisonJob
from dapt.workflows.compare.statistics import (
    MIN_SEED_COUNT,
    compute_confidence_interval,
    compute_detectable_gain,
    compute_test_score,
)
from dapt.workflows.compare.units import assign_test_units
from data_tools.common.ragged import Array

NOT_SIGNIFICANT = "no clear difference"
REFERENCE_PREFIX, NEW_ROWS_PREFIX = "reference_", "new_rows_"
GAIN_PREFIXES = {
    "over_unadapted": "",
    "over_reference": REFERENCE_PREFIX,
    "over_unadapted_on_new_rows": NEW_ROWS_PREFIX,
}
Results = dict[str, Any]


@dataclass(frozen=True)
class Gain:
    """The difference in F1 from another model, with its 95% confidence interval."""

    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = ""

    def __str__(self) -> str:
        bounds = "" if self.low is None else f", 95% interval {self.low:+.3f} to {self.high:+.3f}"
        return f"{self.difference:+.3f}{bounds}; {self.verdict}"


@dataclass
class Score:
    """One variant, after `step` steps of pretraining, on one downstream task.

    Attributes:
        flops: Those of the encoder, in pretraining up to `step`.
        scores, mean, spread: The `metric` of each seed, and their mean and standard deviation.
        seen_in_pretraining: The fraction of the scored text that the pretraining corpus has too.
        validation_in_training_share: The fraction of the user's validation file that the
            fine-tuning data has too.
        detectable_gain: The smallest gain over the unadapted model that these runs would show.
        mean_on_new_rows, over_unadapted_on_new_rows: Without the test units that recur in the
            fine-tuning data, which are the fraction `recurring_share`.
    """

    downstream: str
    variant: str
    step: int
    final: bool
    flops: float
    scores: list[float]
    mean: float
    spread: float | None
    over_unadapted: Gain = Gain()
    seen_in_pretraining: float | None = None
    validation_in_training_share: float | None = None
    model: str = ""
    fine_tuned: str = ""
    metric: str = "F1"
    over_reference: Gain = Gain()
    detectable_gain: float | None = None
    recurring_share: float | None = None
    mean_on_new_rows: float | None = None
    over_unadapted_on_new_rows: Gain = Gain()

    def to_row(self) -> dict[str, Any]:
        """Return the fields as a row of `results.csv`."""
        row: dict[str, Any] = {}
        for key, value in vars(self).items():
            if isinstance(value, Gain):
                row |= {GAIN_PREFIXES[key] + name: part for name, part in vars(value).items()}
            else:
                row[key] = value
        return row


def summarize_jobs(comparison: Comparison, jobs: Sequence[ComparisonJob]) -> Results:
    """Return the contents of `results.json`. A model is scored if all its seeds are complete."""
    options = comparison.options
    scores = [
        score
        for name in comparison.downstream
        for score in _score_task([job for job in jobs if job.downstream == name], options.reference)
    ]
    primary_task = next(name for name in comparison.downstream if name not in options.probes)
    final_scores = [score for score in scores if score.final and score.downstream == primary_task]
    best = max(final_scores, key=lambda score: score.mean, default=None)
    unscored = [name for name in options.variants if name not in {s.variant for s in final_scores}]
    return {
        "verdict": _format_verdict(best, options.reference, unscored, len(options.variants)),
        "best": best and {key: vars(best)[key] for key in ("variant", "model", "fine_tuned")},
        "budget": options.budget,
        "seeds": options.seeds,
        "probes": options.probes,
        "reference": options.reference,
        "scores": [score.to_row() for score in scores],
        "pretraining": {
            job.variant: _read_history(job)
            for job in jobs
            if not job.downstream and job.is_complete()
        },
        "settings": {
            job.variant: job.config.resolve_recipe().model_dump(
                mode="json", exclude_none=True, exclude={"output"}
            )
            for job in jobs
            if job.config and not job.downstream
        },
        "failures": [{"run": str(job), "reason": job.failure} for job in jobs if job.failure],
    }


def _score_task(jobs: Sequence[ComparisonJob], reference: str | None) -> list[Score]:
    """`jobs` are those of one downstream task."""
    scored = []
    for _, seeds in groupby(jobs, lambda job: (job.variant, job.step)):
        group = list(seeds)
        if all(job.is_complete() for job in group):
            counts = np.stack([np.load(job.output_directory / COUNTS_FILE) for job in group])
            scored.append((_score_seeds(group[0], counts), counts))
    final_counts = {score.variant: counts for score, counts in scored if score.final}
    is_new = ~assign_test_units(jobs[0].build_blind_config()).is_in_training if scored else None
    for score, counts in scored:
        baseline = final_counts.get(UNADAPTED) if score.variant != UNADAPTED else None
        if baseline is not None:
            gain = score.over_unadapted = compute_gain(counts, baseline)
            if gain.low is not None and gain.high is not None:
                score.detectable_gain = compute_detectable_gain((gain.high - gain.low) / 2)
        is_compared = score.final and score.variant not in (UNADAPTED, reference)
        if is_compared and reference in final_counts:
            score.over_reference = compute_gain(counts, final_counts[reference])
        if is_new is not None and len(is_new) == counts.shape[1]:
            _score_new_rows(score, counts, baseline, is_new)
    return [score for score, _ in scored]


def _score_new_rows(score: Score, counts: Array, baseline: Array | None, is_new: Array) -> None:
    score.recurring_share = float(1 - is_new.mean())
    if is_new.any():
        score.mean_on_new_rows = float(compute_test_score(counts[:, is_new].sum(1)).mean())
        if baseline is not None:
            score.over_unadapted_on_new_rows = compute_gain(counts[:, is_new], baseline[:, is_new])


def _score_seeds(job: ComparisonJob, counts: Array) -> Score:
    seed_scores, parent = compute_test_score(counts.sum(1)), job.parent
    score = Score(
        downstream=str(job.downstream),
        variant=job.variant,
        step=job.step,
        final=not parent or job.step == parent.step,
        flops=job.step * compute_step_cost(parent.config, "compute")
        if parent and parent.config
        else 0,
        scores=seed_scores.tolist(),
        mean=float(seed_scores.mean()),
        spread=float(seed_scores.std(ddof=1)) if len(seed_scores) > 1 else None,
        model=job.recipe.model,
        fine_tuned=str(job.output_directory / "model"),
    )
    if job.config:
        score.metric = get_score_name(job.config)
        score.validation_in_training_share = job.config.first_task.overlap
    if parent and parent.config and job.config:
        scored = job.config.first_task.validation
        corpora = (task.training for task in parent.config.tasks.values())
        score.seen_in_pretraining = scored.compute_overlap(*corpora)
    return score


def get_score_name(config: RunConfig) -> str:
    """Return the name of the first task's test score, such as F1."""
    objective = config.first_task.processor.predicting_objective
    return (objective.build_metric() if objective else Metric()).comparison_score


def compute_gain(counts: Array, baseline: Array) -> Gain:
    """Return the gain of one model's (seeds, units, classes, 3) `counts` over `baseline`."""
    score, baseline_score = (compute_test_score(side.sum(1)).mean() for side in (counts, baseline))
    difference = float(score - baseline_score)
    if counts.shape != baseline.shape:
        return Gain(difference, verdict="not comparable: its tokenizer gives other rows")
    if not (bounds := compute_confidence_interval(counts, baseline)):
        return Gain(difference, verdict=f"an interval needs {MIN_SEED_COUNT} seeds")
    low, high = bounds
    verdict = "better" if low > 0 else "worse" if high < 0 else NOT_SIGNIFICANT
    return Gain(difference, low, high, verdict)


def _format_verdict(
    best: Score | None, reference: str | None, unscored: list[str], count: int
) -> str:
    """`unscored` are those of the `count` variants whose jobs failed."""
    if best is None:
        return "No model could be scored."
    sentences = []
    if len(unscored) < count:
        sentences.append(_describe_best(best, reference, bool(unscored)))
    if unscored:
        sentences.append(f"Failed, and so not compared: {', '.join(unscored)}.")
    if overlap := best.validation_in_training_share:
        sentences.append(f"{overlap:.0%} of the scored rows are in the fine-tuning data too.")
    return " ".join(sentences)


def _describe_best(best: Score, reference: str | None, has_failures: bool) -> str:
    if best.variant == UNADAPTED:
        subject = "No scored variant" if has_failures else "No variant"
        score = f"{best.metric} {best.mean:.3f}"
        return f"{subject} beat the unadapted model on {best.downstream} ({score})."
    text = f"{best.variant} scored highest on {best.downstream} ({best.metric} {best.mean:.3f})."
    if best.over_unadapted.difference is None:
        return f"{text} The unadapted model could not be scored."
    text += f" Against unadapted: {best.over_unadapted}."
    if best.detectable_gain and best.over_unadapted.verdict == NOT_SIGNIFICANT:
        text += f" These runs can detect a gain of about {best.detectable_gain:.3f}."
    if best.over_reference.difference is not None:
        text += f" Against {reference}: {best.over_reference}."
    return text


def _read_history(job: ComparisonJob) -> dict[str, Any]:
    lines = (job.output_directory / "metrics.jsonl").read_bytes().splitlines()
    entries = [json.loads(line) for line in lines]
    last = [entry for entry in entries if "tokens" in entry][-1]
    losses: dict[str, dict[int, float]] = {}
    for entry in entries:
        for task, objectives in entry.get("validation", {}).items():
            for name, scores in objectives.items():
                losses.setdefault(f"{task}.{name}", {})[entry["step"]] = scores["loss"]
    totals = {"steps": job.step, "tokens": last["tokens"], "seconds": last["seconds"]}
    return totals | {"validation_losses": losses}
