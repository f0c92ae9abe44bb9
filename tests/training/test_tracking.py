"""`train.report_to` and `curves.png`."""

from pathlib import Path

import pytest
from matplotlib.image import imread

import dapt
from dapt.training import curves
from dapt.training.curves import collect_curves, write_curves
from data_tools.common.errors import UserError
from tests.runs import read_log_entries, read_losses
from tests.training.common import build_config


def test_mlflow_gets_every_logged_score(recipe_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tmp_path.as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    recipe = recipe_factory(
        "punctuation", "marks.txt", train={"report_to": "mlflow", "log_every": 2}
    )
    scores, client = dapt.train(recipe)["main"]["punctuation"], mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("dapt").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/main.punctuation.loss")
    assert [point.value for point in history] == pytest.approx(read_losses(recipe))
    assert run.data.metrics["validation/main.punctuation.f1_uff0c"] == scores["f1_，"]
    assert (run.info.status, run.data.params["learning_rate"]) == ("FINISHED", "0.003")


def test_missing_tracker_is_reported_before_training(recipe_factory, monkeypatch):
    monkeypatch.setattr("dapt.training.trackers.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        dapt.train(recipe_factory(train={"report_to": "wandb"}))


def test_run_plots_the_logged_values_of_each_task(recipe_factory, monkeypatch):
    monkeypatch.setattr(curves, "write_curves", write_curves)
    tasks = {"词$^$": {"data": "chat.txt", "objectives": "wwm"}}
    tasks["pairs"] = {"data": "pairs.csv", "objectives": "match"}
    dapt.train(recipe := recipe_factory(tasks=tasks, train={"log_every": 1, "evaluate_every": 3}))
    losses, scores = collect_curves(build_config(recipe))["pairs"]
    entries = read_log_entries(recipe)
    assert losses["match, training"] == [
        (e["step"], e["loss"]) for e in entries if e.get("task") == "pairs"
    ]
    assert [step for step, _ in scores["match, f1"]] == [0, 3, 6]
    assert imread(Path(recipe["output"], "curves.png")).shape[:2] == (640, 1000)


def test_version_flag_prints_the_version(run_command):
    assert run_command("--version") == (0, f"dapt {dapt.__version__}\n", "")
