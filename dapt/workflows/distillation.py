"""The jobs that cache each teacher's probabilities, so that no teacher stays in memory."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from dapt.artifacts.model_directory import compute_model_digest, find_model, read_saved_vocabulary
from dapt.config.recipe import Recipe
from dapt.data.packing import chunk_rows
from dapt.data.rows import Rows
from dapt.data.windows import build_windows
from dapt.inference.loading import BackendOptions, load_pipeline
from dapt.inference.pipelines.base import Pipeline
from dapt.objectives.traits import Teacher
from dapt.training.run_config import RunConfig
from dapt.training.tasks import Task
from dapt.workflows.executor import InProcessJob, InProcessRunner, run_jobs
from data_tools.common.errors import UserError
from data_tools.common.files import write_atomically
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus
from data_tools.corpus.cache import load_corpus
from data_tools.readers.source import Source

log = logging.getLogger(__name__)
CHUNK_TOKENS = 65_536  # An interrupted job loses at most one chunk.


@dataclass(eq=False)
class TeacherJob(InProcessJob):
    """One teacher's probabilities for `sources`, as a `Corpus.soft_labels` in the cache."""

    teacher: Teacher
    sources: list[Source]
    task: Task
    recipe: Recipe

    @cached_property
    def corpus(self) -> Corpus:
        """The sources in the teacher's tokens. Its segments are those of the student's corpus."""
        config, cache = self.task.preprocessing, self.recipe.cache_directory
        student_corpus = load_corpus(self.sources, config, cache)
        tokenizer = read_saved_vocabulary(find_model(self.teacher.model)).definition
        if json.loads(tokenizer) == json.loads(config.tokenizer):
            return student_corpus
        corpus = load_corpus(self.sources, replace(config, tokenizer=tokenizer), cache)
        if not (
            self.task.processor.labelled or np.array_equal(corpus.length, student_corpus.length)
        ):
            raise UserError(
                f"{corpus.name}: the teacher {self.teacher.model} tags other tokens than the "
                "student. Set 'model' to the teacher, and 'layers' to the student's size."
            )
        return corpus

    @cached_property
    def path(self) -> Path:
        model_digest = compute_model_digest(find_model(self.teacher.model))
        options = self.task.preprocessing.ignored_labels, self.recipe.train.precision
        key = json.dumps([model_digest, self.teacher.task, self.corpus.fingerprint, options])
        return self.recipe.cache_directory / "teachers" / f"{xxh3_128_hexdigest(key.encode())}.npy"

    def is_complete(self) -> bool:
        return _load_array(self.path) is not None

    def run_job(self) -> None:
        """The first process to get the lock does the work, and the others wait for it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            if not self.is_complete():
                log.info("%s", self)
                pipeline = load_pipeline(*self.teacher, BackendOptions(self.recipe.train.precision))
                _save_array(self.path, self._compute_soft_labels(pipeline))
                for chunk_path in self.path.parent.glob(f"{self.path.stem}.*.npy"):
                    chunk_path.unlink()

    def _compute_soft_labels(self, pipeline: Pipeline) -> Array:
        corpus, label_count = self.corpus, len(pipeline.spec.labels)
        if self.task.processor.labelled:
            rows = pipeline.build_rows(corpus)
            soft_labels = np.zeros((len(corpus.length), label_count), np.float32)
            segments = rows.segment[rows.find_labelled_pieces()]
            soft_labels[segments] = self._compute_outputs(pipeline, rows)
            return soft_labels
        starts, lengths = corpus.start, corpus.length
        if pipeline.spec.rows == "document":
            starts, lengths = starts[corpus.first_segment], corpus.record_token_counts
        rows, output_indices = build_windows(starts, lengths, pipeline.spec.max_length - 2)
        outputs = self._compute_outputs(pipeline, rows)[output_indices]
        # A CRF gives tags instead of probabilities.
        return outputs if outputs.ndim == 2 else np.eye(label_count, dtype=np.float32)[outputs]

    def _compute_outputs(self, pipeline: Pipeline, rows: Rows) -> Array:
        parts = []
        for index, chunk in enumerate(chunk_rows(rows, rows.count_tokens(), CHUNK_TOKENS)):
            if (outputs := _load_array(path := self.path.with_suffix(f".{index}.npy"))) is None:
                _save_array(path, outputs := pipeline.compute_outputs(self.corpus, chunk))
            parts.append(np.array(outputs))
        return np.concatenate(parts) if parts else pipeline.compute_outputs(self.corpus, rows)

    def __str__(self) -> str:
        return f"Running the teacher {self.teacher.model} on {self.corpus.name}"


def add_soft_labels(config: RunConfig) -> RunConfig:
    """Return `config` with the mean of the teachers' probabilities in each task that has any."""
    tasks = dict(config.tasks)
    for name, task in config.tasks.items():
        if not (teachers := task.processor.teachers):
            continue
        training = validation = _run_teachers(teachers, task.sources, task, config.recipe)
        if task.validation.fingerprint != task.training.fingerprint:
            sources = config.recipe.tasks[name].validation or []
            validation = _run_teachers(teachers, sources, task, config.recipe)
        tasks[name] = replace(
            task,
            training=replace(task.training, soft_labels=training),
            validation=replace(task.validation, soft_labels=validation),
        )
    return replace(config, tasks=tasks)


def _run_teachers(
    teachers: list[Teacher], sources: list[Source], task: Task, recipe: Recipe
) -> Array:
    jobs = [TeacherJob(teacher, sources, task, recipe) for teacher in teachers]
    run_jobs(jobs, InProcessRunner())
    first, *others = (np.asarray(np.load(job.path, "r")) for job in jobs)
    return sum(others, first) / len(jobs) if others else first


def _load_array(path: Path) -> Array | None:
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, "r")
    return None


def _save_array(path: Path, array: Array) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array)
