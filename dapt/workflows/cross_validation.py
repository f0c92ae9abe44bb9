"""k-fold cross-validation: a model for each fold, out-of-fold scores, and their ensemble."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dapt.artifacts.model_directory import MANIFEST_FILE, read_manifest
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.config.recipe import Recipe
from dapt.inference.loading import load_pipeline
from dapt.metrics.classification import ClassificationMetric
from dapt.training.distributed import DistributedContext
from dapt.training.run_config import RunConfig, build_run_config
from dapt.training.run_directory import RESULT_FILE, has_same_weights, read_result, replace_model
from dapt.training.run_record import RunRecord
from dapt.training.state import Scores
from dapt.training.tasks import OVERLAP_METRIC
from dapt.training.trainer import Trainer
from dapt.workflows.executor import InProcessJob
from dapt.workflows.out_of_fold import write_out_of_fold
from data_tools.common.errors import UserError
from data_tools.common.files import write_json
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus

log = logging.getLogger(__name__)


@dataclass(eq=False)
class FoldJob(InProcessJob):
    """Trains the model that holds out the fold `index`."""

    index: int
    config: RunConfig
    context: DistributedContext

    @property
    def model_directory(self) -> Path:
        return self.config.recipe.output / "model"

    def is_complete(self) -> bool:
        return read_result(self.config.recipe.output) is not None

    def run_job(self) -> None:
        log.info("%s", self)
        self.config.recipe.output.mkdir(parents=True, exist_ok=True)
        Trainer.from_latest_checkpoint(self.config, self.context).run_training()
        self.context.release_models()

    def __str__(self) -> str:
        return f"Fold {self.index + 1} of {self.config.recipe.train.folds}"


class CrossValidation:
    """The `Workflow` of a recipe with `train.folds`."""

    def __init__(self, recipe: Recipe, record: RunRecord, context: DistributedContext) -> None:
        self.recipe, self.record, self.context = recipe, record, context
        self.task = recipe.find_fine_tuning_task()

    def plan_jobs(self) -> list[FoldJob]:
        jobs = []
        for index in range(self.recipe.train.folds or 0):
            recipe = self.recipe.replace_options(output=self.recipe.output / "folds" / str(index))
            jobs.append(FoldJob(index, build_run_config(recipe, index, self.record), self.context))
        if not jobs[0].config.tasks[self.task].processor.predicting_objective:
            raise UserError(
                f"train.folds: the plug-in of '{self.task}' has no build_predictor_spec."
            )
        return jobs

    def collect_results(self, jobs: Sequence[FoldJob]) -> Scores:
        return self.context.run_on_main(lambda: self._combine_folds(jobs))

    def _combine_folds(self, jobs: Sequence[FoldJob]) -> Scores:
        """Tune the decoder on all out-of-fold outputs, and write the ensemble and its scores."""
        output, tasks = self.recipe.output, [job.config.tasks[self.task] for job in jobs]
        objective = tasks[0].processor.predicting_objective
        assert objective, "`plan_jobs` has checked it"
        parts = [
            self._predict_corpus(job.model_directory, task.validation)
            for job, task in zip(jobs, tasks, strict=True)
        ]
        segments, outputs = map(np.concatenate, zip(*parts, strict=True))
        labels = tasks[0].training.label[segments]
        metric = objective.build_metric().fit_decision_rule(labels, outputs)
        spec = tasks[0].processor.build_predictor_spec(metric.decoder)
        folds = np.repeat(range(len(jobs)), [len(part) for part, _ in parts])
        write_out_of_fold(output, tasks[0], spec, segments, folds, outputs)

        def compute_scores(labels: Array, outputs: Array) -> dict[str, float]:
            scores = {}
            if isinstance(metric, ClassificationMetric):
                scores["loss"] = metric.compute_loss(labels, outputs)
            return scores | metric.compute_scores(labels, outputs)

        scores = out_of_fold = compute_scores(labels, outputs)
        if not has_same_weights(output / "model", jobs[0].model_directory):
            self._write_ensemble(jobs, spec)
        if (test := tasks[0].test) and not self.recipe.tasks[self.task].blind:
            segments, outputs = self._predict_corpus(output / "model", test)
            scores = compute_scores(test.label[segments], outputs)
            # Any two folds together train on all the data.
            corpora = [task.training for job in jobs[:2] for task in job.config.tasks.values()]
            scores[OVERLAP_METRIC] = overlap = test.compute_overlap(*corpora)
            log.info("%.1f%% of the validation file is in training too", 100 * overlap)
        scores = scores | {f"out_of_fold_{name}": value for name, value in out_of_fold.items()}
        result = {self.task: {objective.name: scores}}
        write_json(output / RESULT_FILE, result)
        log.info("The ensemble of %d folds is in %s", len(jobs), output / "model")
        return result

    def _write_ensemble(self, jobs: Sequence[FoldJob], spec: PredictorSpec) -> None:
        """The first fold is the model itself, and the others are its subdirectories."""
        with replace_model(self.recipe.output) as directory:
            members = [f"fold-{job.index}" for job in jobs[1:]]
            for job, name in zip(jobs, [".", *members], strict=True):
                shutil.copytree(job.model_directory, directory / name)
            manifest = read_manifest(directory)
            manifest["members"] = members
            manifest["predictors"][self.task] = spec.model_dump(mode="json")
            write_json(directory / MANIFEST_FILE, manifest)

    def _predict_corpus(self, model: Path, corpus: Corpus) -> tuple[Array, Array]:
        """Return the labelled segments of `corpus`, and the outputs of `model` for them."""
        pipeline = load_pipeline(model, self.task)
        rows = pipeline.build_rows(corpus)
        return rows.segment[rows.find_labelled_pieces()], pipeline.compute_outputs(corpus, rows)
