"""`metrics.jsonl`, TensorBoard events, experiment trackers, and progress on stderr."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch.utils.tensorboard import SummaryWriter

from dapt.console import console, format_duration
from dapt.training.evaluation import Evaluator
from dapt.training.state import Scores, StepOutput, TrainerState, flatten_scores
from dapt.training.trackers import escape_names, open_tracker
from data_tools.common.files import write_atomically

log = logging.getLogger(__name__)
PROGRESS_INTERVAL_SECONDS = 20
MAX_AVERAGED_STEPS = 50


class MetricsLogger:
    """Every process collects its steps and calls every method. The main process writes."""

    def __init__(self, evaluator: Evaluator, state: TrainerState) -> None:
        self.evaluator, self.state = evaluator, state
        self.config, self.context = evaluator.config, evaluator.context
        # By task group: its steps since the last entry, each with the run's tokens and seconds.
        self._pending: dict[str, deque[tuple[StepOutput, int, float]]] = {}
        self._status = ""
        self._last_line_time = -math.inf
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (self.context.is_main and console.is_terminal),
            transient=True,
        )
        self._bar_task = self._bar.add_task("", total=self.config.steps, completed=state.step)

    @contextmanager
    def open_files(self) -> Iterator[None]:
        """Open the logs for appending, without the entries that follow the current step."""
        with ExitStack() as stack:
            if self.context.is_main:
                output = self.config.recipe.output
                first_step = self.state.step + 1 if self.state.step else 0
                _truncate_log(output / "metrics.jsonl", first_step)
                self._file = stack.enter_context((output / "metrics.jsonl").open("a", 1, "utf-8"))
                self._writer = stack.enter_context(SummaryWriter(output, purge_step=first_step))
                trackers = (
                    open_tracker(n, self.config) for n in self.config.recipe.train.report_to
                )
                self._trackers = list(map(stack.enter_context, trackers))
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield

    def log_start(self) -> None:
        """Log the size of the run, and its precision and devices."""
        config, context = self.config, self.context
        log.info(
            "%s steps of %s tokens, in %s on %d × %s",
            *(f"{config.steps:,}", f"{config.schedule.batch_tokens:,}", context.precision),
            *(context.world_size, context.device.type),
        )

    def add_step(self, output: StepOutput) -> None:
        """Queue a step for `log_training`, without synchronizing with the device."""
        steps = self._pending.setdefault("+".join(output.outputs), deque(maxlen=MAX_AVERAGED_STEPS))
        steps.append((output, self.state.tokens, self.state.seconds))
        self._bar.update(self._bar_task, completed=output.step, description=self._format_progress())

    def log_training(self) -> None:
        """Write an entry for each task group since the last call, so that a cycle hides none."""
        for group, steps in sorted(self._pending.items(), key=lambda item: item[1][-1][0].step):
            last, tokens, seconds = steps[-1]
            applied = [step for step, _, _ in steps if not step.skipped] or [last]
            scores = {
                task: self.evaluator.compute_scores(
                    task, (output for step in applied for output in step.outputs[task])
                )
                for task in last.outputs
            }
            loss = sum(
                objective.weight * scores[task].get(objective.name, {}).get("loss", 0.0)
                for task in scores
                for objective in self.config.tasks[task].processor.objectives
            )
            totals = {"tokens": tokens, "seconds": round(seconds, 4)}
            totals["learning_rate"] = last.learning_rate
            padded_token_count = sum(self.context.all_gather(last.padded_token_count))
            totals["fill"] = last.token_count / padded_token_count
            entry = {"step": last.step, "task": group, "loss": loss, **totals, "scores": scores}
            self._write_entry(entry, "train", flatten_scores(scores) | totals)
            self._status = f"{group} loss {loss:.3f}"
        self._pending.clear()
        is_line_due = time.monotonic() - self._last_line_time > PROGRESS_INTERVAL_SECONDS
        if self._bar.disable and is_line_due:
            log.info("step %d/%d  %s", self.state.step, self.config.steps, self._format_progress())
            self._last_line_time = time.monotonic()

    def log_validation(self, scores: Scores) -> None:
        """Write an entry, and log each objective's loss, accuracy and primary score."""
        step, scalars = self.state.step, flatten_scores(scores)
        self._write_entry({"step": step, "validation": scores}, "validation", scalars)
        for task, metrics in self.evaluator.metrics.items():
            for name, metric in metrics.items():
                values = scores[task].get(name, {})
                keys = [key for key in values if key in ("loss", "accuracy", metric.primary_score)]
                text = ", ".join(f"{key} {values[key]:.4f}" for key in keys) or "no targets"
                if overlap := self.config.tasks[task].overlap:
                    text += f" ({overlap:.0%} of it is in training too)"
                log.info("step %d  validation  %s %s: %s", step, task, name, text)

    def _format_progress(self) -> str:
        state = self.state
        remaining = format_duration(state.seconds / state.step * (self.config.steps - state.step))
        speed = f"{state.tokens / state.seconds:,.0f} tokens/s"
        return f"{self._status}  {speed}  {remaining} left".strip()

    def _write_entry(self, entry: dict[str, Any], section: str, scalars: dict[str, float]) -> None:
        if self.context.is_main:
            self._file.write(json.dumps(_replace_non_finite(entry), ensure_ascii=False) + "\n")
            scalars = {f"{section}/{name}": value for name, value in scalars.items()}
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, entry["step"])
            for tracker in self._trackers:
                tracker.log(escape_names(scalars), entry["step"])


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _truncate_log(path: Path, first_step: int) -> None:
    """Steps from `first_step` on run again, and a killed run may have left an incomplete line."""
    if path.exists():
        complete_lines = path.read_bytes().split(b"\n")[:-1] if first_step else []
        with write_atomically(path) as temporary_path:
            lines = (line for line in complete_lines if json.loads(line)["step"] < first_step)
            temporary_path.write_bytes(b"".join(line + b"\n" for line in lines))
