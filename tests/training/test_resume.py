"""Resuming after a signal or a full disk gives the same result as an uninterrupted run."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import dapt
from dapt.training.run_directory import lock_directory
from data_tools.common.errors import UserError
from tests.factories import CHAT, write_lines
from tests.runs import assert_same_model, read_log_entries, read_losses, train_model
from tests.training.common import ROUND_ROBIN_TASKS, train_with_fault


@pytest.fixture(scope="module")
def build_recipe(recipe_factory):
    train = {"steps": 12, "save_every": 4, "log_every": 1, "evaluate_every": 5}
    return lambda: recipe_factory(tasks=ROUND_ROBIN_TASKS, train=train | {"batch_tokens": 700})


@pytest.fixture(scope="module")
def uninterrupted(build_recipe):
    dapt.train(recipe := build_recipe())
    return recipe


def remove_final_outputs(recipe):
    shutil.rmtree(Path(recipe["output"], "model"))
    Path(recipe["output"], "result.json").unlink()


def read_logged_steps(recipe):
    return [entry["step"] for entry in read_log_entries(recipe)]


def assert_resumes(recipe, uninterrupted, capfd, step):
    """Check that `recipe` resumes after `step`, or restarts if it is 0, and return stderr."""
    capfd.readouterr()
    dapt.train(recipe)
    stderr = capfd.readouterr().err
    assert f"Resuming after step {step}\n" in stderr if step else "Resuming" not in stderr
    assert_same_model(recipe, uninterrupted)
    assert read_logged_steps(recipe) == read_logged_steps(uninterrupted)
    assert read_losses(recipe) == read_losses(uninterrupted)
    return stderr


@pytest.mark.parametrize(
    ("fault", "call_number", "exit_code", "message", "saved_step"),
    [
        ("kill", 8, -signal.SIGKILL, "", 4),
        ("kill-saving", 2, -signal.SIGKILL, "", 4),
        ("kill-building", 1, -signal.SIGKILL, "", 0),
        ("terminate", 7, 130, "Saved step 7", 7),
        ("interrupt", 2, 130, "Saved step 2", 2),
        ("disk-full", 2, 1, "Step 8 could not be saved", 4),
    ],
)
def test_run_resumes_after_fault(
    fault, call_number, exit_code, message, saved_step, build_recipe, uninterrupted, tmp_path, capfd
):
    recipe = build_recipe() | {"cache": str(tmp_path)}
    process = train_with_fault(recipe, fault, call_number)
    assert process.returncode == exit_code, process.stderr
    assert message in process.stderr if message else "Saved step" not in process.stderr
    assert "Traceback" not in process.stderr
    assert_resumes(recipe, uninterrupted, capfd, saved_step)
    assert not [*tmp_path.rglob("*.partial"), *Path(recipe["output"]).rglob("*.partial")]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "training.json"])
def test_resume_falls_back_from_truncated_checkpoint(name, build_recipe, uninterrupted, capfd):
    dapt.train(recipe := build_recipe())
    remove_final_outputs(recipe)
    os.truncate(Path(recipe["output"], "checkpoints/step-12", name), 100)
    os.truncate(log_path := Path(recipe["output"], "metrics.jsonl"), log_path.stat().st_size - 9)
    stderr = assert_resumes(recipe, uninterrupted, capfd, 8)
    assert f"{name} is missing or incomplete" in stderr


def test_resume_rejects_and_preserves_checkpoint_of_newer_format(build_recipe):
    dapt.train(recipe := build_recipe())
    remove_final_outputs(recipe)
    state_path = Path(recipe["output"], "checkpoints/step-12/training.json")
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match="Upgrade dapt"):
        dapt.train(recipe)
    assert state_path.exists()


def test_finished_run_returns_scores_without_training(uninterrupted, capfd):
    entries_before = read_log_entries(uninterrupted)
    scores = dapt.train(uninterrupted, ["train.log_every=7", "train.precision=bf16"])
    assert "is finished" in capfd.readouterr().err
    assert read_log_entries(uninterrupted) == entries_before
    assert scores == entries_before[-1]["validation"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rate=0.1", "train.learning_rate was 0.003, and is 0.1"),
        ("seed=1", "seed was not set, and is 1"),
        ("tasks.wwm.objectives.rate=0.2", "tasks.wwm.wwm.rate"),
        ("schedule=[sop,wwm,rtd]", "schedule was"),
    ],
)
def test_resume_rejects_changed_recipe(override, message, uninterrupted):
    with pytest.raises(UserError, match=message):
        dapt.train(uninterrupted, [override])


def test_resume_rejects_changed_text_or_weights(recipe_factory, tmp_path, uninterrupted):
    recipe = recipe_factory(source=str(write_lines(tmp_path / "a.txt", CHAT)))
    dapt.train(recipe)
    with pytest.raises(UserError, match=r"model \(its weights\) changed"):
        dapt.train(recipe | {"model": uninterrupted["output"]})
    write_lines(tmp_path / "a.txt", CHAT[1:])
    with pytest.raises(UserError, match=r"tasks\.main\.data \(its text"):
        dapt.train(recipe)


def test_run_does_not_overwrite_foreign_model(recipe_factory, models):
    recipe = recipe_factory()
    shutil.copytree(models["bert"], Path(recipe["output"], "model"))
    with pytest.raises(UserError, match="from elsewhere"):
        dapt.train(recipe)


def test_run_rejects_locked_output_directory(recipe_factory):
    recipe = recipe_factory()
    output_directory = Path(recipe["output"])
    with lock_directory(output_directory), pytest.raises(UserError, match="Another run is using"):
        dapt.train(recipe)


def test_latest_checkpoints_are_retained_and_load_as_models(uninterrupted, recipe_factory):
    checkpoints = Path(uninterrupted["output"], "checkpoints")
    assert {path.name for path in checkpoints.iterdir()} == {"step-8", "step-12"}
    assert train_model(recipe_factory(model=str(checkpoints / "step-8"))).exists()


@pytest.mark.parametrize(
    ("objective", "source"), [("match", "pairs.csv"), ("punctuation", "marks.txt")]
)
def test_resumed_run_restores_tuned_decoder(objective, source, recipe_factory):
    train = {"steps": 8, "evaluate_every": 4, "save_every": 1, "keep_checkpoints": 8}
    recipe = recipe_factory(objective, source, train=train | {"learning_rate": 1e-4})
    output_directory = train_model(recipe).parent
    expected = dapt.load(output_directory / "checkpoints/step-6").pipeline.spec.decoder
    assert expected != type(expected)()
    for name in ("model", *(f"checkpoints/step-{step}" for step in (6, 7, 8))):
        shutil.rmtree(output_directory / name)
    dapt.train(recipe)
    assert dapt.load(output_directory / "checkpoints/step-6").pipeline.spec.decoder == expected
