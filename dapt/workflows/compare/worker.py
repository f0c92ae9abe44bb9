"""One job of a comparison: `python -m dapt.workflows.compare.worker RECIPE [--test]`."""

import shutil
import sys
from dataclasses import replace

import numpy as np

import dapt
from dapt.config.recipe import Recipe, load_recipe
from dapt.console import report_user_errors
from dapt.inference.loading import load_pipeline
from dapt.training.run_config import build_run_config
from dapt.workflows.compare.jobs import COUNTS_FILE
from dapt.workflows.compare.units import assign_test_units
from data_tools.common.files import write_atomically
from data_tools.common.ragged import Array


def run_worker(recipe: Recipe, scores_test_rows: bool) -> None:
    """Train `recipe`. After scoring the test rows, delete the checkpoints, which nothing reads."""
    dapt.train(recipe)
    if scores_test_rows:
        counts = count_test_outcomes(recipe)
        with write_atomically(recipe.output / COUNTS_FILE) as path, path.open("wb") as file:
            np.save(file, counts)
        for checkpoints in list(recipe.output.rglob("checkpoints")):
            shutil.rmtree(checkpoints)


def count_test_outcomes(recipe: Recipe) -> Array:
    """Return `Metric.count_outcomes` on the first task's test rows."""
    config = build_run_config(recipe)
    task, unit_ids = config.first_task, assign_test_units(config).ids
    pipeline, corpus = load_pipeline(recipe.output / "model", task.name), task.test
    objective = task.processor.predicting_objective
    assert corpus and objective, "a downstream task is blind, and its model has a predictor"
    rows = pipeline.build_rows(corpus)
    prepared = task.processor.prepare_batch(rows, corpus, training=False)
    labels = prepared.targets[objective.name].label
    assert labels is not None
    metric = replace(objective.build_metric(), decoder=pipeline.spec.decoder)
    counts = metric.count_outcomes(labels, pipeline.compute_outputs(corpus, rows), unit_ids)
    # The stored shape has a class for each label, whether it is scored or not.
    missing_count = max(len(pipeline.spec.labels) - counts.shape[1], 0)
    return np.pad(counts, [(0, 0), (0, missing_count), (0, 0)])


if __name__ == "__main__":
    with report_user_errors():
        run_worker(load_recipe(sys.argv[1]), "--test" in sys.argv[2:])
