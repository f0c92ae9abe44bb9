"""The CLI: help, startup imports, `dapt check`, progress output and user errors."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from dapt.cli import app
from data_tools.common import progress
from tests.factories import CHAT, ROOT, write_lines
from tests.runs import run_python, train_model, write_recipe_file


@pytest.fixture(scope="module")
def classifier_directory(recipe_factory):
    return train_model(recipe_factory("classify", "reviews.csv"))


def iterate_command_paths(group, path=()):
    for name, subcommand in group.commands.items():
        if hasattr(subcommand, "commands"):
            yield from iterate_command_paths(subcommand, (*path, name))
        else:
            yield (*path, name)


COMMAND_PATHS = list(iterate_command_paths(typer.main.get_command(app)))


@pytest.mark.parametrize("path", COMMAND_PATHS, ids=" ".join)
def test_help_has_example(path, run_command):
    status, stdout, _ = run_command(*path, "--help")
    assert status == 0
    assert re.search(f"Example: .*dapt {' '.join(path)} ", " ".join(stdout.split()))


def test_starter_trains_under_accelerate_with_progress_bar(run_command, models, tmp_path):
    assert run_command("init", tmp_path / "first")[0] == 0
    assert "already exists" in run_command("init", tmp_path / "first")[2]
    options = [tmp_path / "first/recipe.yaml", f"model={models['bert']}", "layers=1"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    launcher += ["--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen(
        [*launcher, ROOT / "dapt/run.py", *options],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        stdout=subprocess.PIPE,
        stderr=slave_fd,
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with pytest.raises(OSError):  # Reading raises EIO once the process closes the pty.
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        scores = json.loads(process.stdout.read())
    assert process.returncode == 0
    assert scores == json.loads((tmp_path / "first/run/result.json").read_text())
    assert re.search(r"━.*tokens/s.*left", terminal_output.decode())
    assert "warn" not in terminal_output.decode().lower()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.main.data=absent.txt", "absent.txt: no such file"),
        ("train.setps=3", "Did you mean 'steps'?"),
        ("model=./absent", "no such model directory"),
        ("model=absent-owner/absent", "its download failed"),
        ("layers=3", "layers is 3, but the model has 2"),
        ("max_length=200", "only 160 positions"),
    ],
)
def test_user_error_prints_one_line_and_writes_nothing(
    override, message, run_command, recipe_factory
):
    recipe = recipe_factory()
    status, stdout, stderr = run_command("train", write_recipe_file(recipe), override)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr
    assert not list(Path(recipe["output"]).iterdir())


def test_train_rejects_directory_as_recipe(run_command, tmp_path):
    assert "is a directory" in run_command("train", tmp_path)[2]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "RECIPE", "train.setps=3"]])
def test_help_and_recipe_errors_import_no_torch(arguments, recipe_factory):
    recipe_file = write_recipe_file(recipe_factory())
    arguments = [recipe_file if argument == "RECIPE" else argument for argument in arguments]
    imports = run_python("-X", "importtime", "-m", "dapt", *arguments).stderr
    assert " typer\n" in imports
    assert not re.search(r" (torch|transformers|sklearn)\n", imports)


def test_predict_imports_neither_transformers_nor_dynamo(classifier_directory, data):
    arguments = ["predict", classifier_directory, data / "chat.txt"]
    imports = run_python("-X", "importtime", "-m", "dapt", *arguments).stderr
    assert " torch\n" in imports
    assert not re.search(r" (transformers|torch._dynamo)\n", imports)


def test_progress_is_logged_to_stderr(run_command, classifier_directory, data, monkeypatch):
    commands_by_message = {
        "tokens processed": ["predict", classifier_directory, data / "chat.txt"],
        f"{len(CHAT)} records read": ["data", "new-words", data / "chat.txt"],
    }
    baselines = {
        message: run_command(*arguments) for message, arguments in commands_by_message.items()
    }
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    for message, arguments in commands_by_message.items():
        _, baseline_stdout, baseline_stderr = baselines[message]
        status, stdout, stderr = run_command(*arguments)
        assert (status, stdout) == (0, baseline_stdout)
        assert (message in baseline_stderr, message in stderr) == (False, True)


def test_broken_pipe_prints_no_error(tmp_path):
    file = write_lines(tmp_path / "a.txt", CHAT * 200)
    shell_command = f"'{sys.executable}' -m dapt data corrupt '{file}' --how commas | head -n 1"
    process = subprocess.run(shell_command, shell=True, capture_output=True, text=True, cwd=ROOT)
    assert (process.stdout.count("\n"), process.stderr) == (1, "")


def test_check_reports_statistics_without_training(run_command, recipe_factory, tmp_path):
    lines = ["你好", "好" * 100, "🏠", "房子"]
    training_file = write_lines(tmp_path / "a.txt", lines)
    validation_file = write_lines(tmp_path / "b.txt", "好🏠你在")
    sources = {"data": str(training_file), "validation": str(validation_file)}
    tasks = {
        "text": sources | {"objectives": ["rtd", "sop"]},
        "pairs": {"data": "pairs.csv", "objectives": "match"},
        "marks": {"data": "marks.txt", "objectives": "punctuation"},
    }
    recipe = recipe_factory(tasks=tasks, max_length=24)
    status, stdout, stderr = run_command("check", write_recipe_file(recipe))
    report = json.loads(stdout)
    text_report, pair_report = report["tasks"]["text"], report["tasks"]["pairs"]
    assert (status, report["steps"], text_report["rows"]) == (0, 6, 8)
    assert (text_report["split_share"], text_report["validation_in_training_share"]) == (0.25, 0.25)
    assert text_report["unknown_share"] == 1 / 105
    assert sum(pair_report["labels"].values()) == pair_report["rows"]
    assert 0 < pair_report["truncated_share"] < 1
    for fragment in ("[MASK]", "⟨changed⟩", "⟨1⟩", "⟨？⟩", "in about"):
        assert fragment in stderr
    assert not list(Path(recipe["output"]).iterdir())


def test_failed_command_preserves_output_file(run_command, classifier_directory, tmp_path):
    output = write_lines(tmp_path / "out", ["kept"])
    invalid_file = write_lines(tmp_path / "a.jsonl", ['{"text": "好"}', "{"])
    status, _, stderr = run_command(
        "predict", classifier_directory, invalid_file, "--output", output
    )
    assert (status, output.read_text()) == (1, "kept\n")
    assert "a.jsonl, line 2" in stderr
