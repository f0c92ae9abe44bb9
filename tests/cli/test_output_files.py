"""Output files never overwrite inputs and preserve links and modes; incomplete runs resume."""

import gc
import json
import os
import shutil
import stat
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import dapt
from dapt.training import trainer
from data_tools.common.errors import UserError
from tests.factories import write_lines
from tests.runs import read_weights, run_python, train_model

CORRUPT_COMMAND = ["data", "corrupt", "--how", "commas"]


@pytest.fixture
def text_file(tmp_path):
    return write_lines(tmp_path / "in.txt", ["你好。再见。"])


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_output_never_replaces_an_input(
    link, text_file, run_command, recipe_factory, data, tmp_path
):
    model, output = train_model(recipe_factory("classify", "reviews.csv")), text_file
    if link:
        link(text_file, output := tmp_path / "link.txt")
    for arguments in (
        [*CORRUPT_COMMAND, text_file],
        [*CORRUPT_COMMAND, tmp_path / "in*.txt"],
        ["predict", model, text_file],
        ["data", "new-words", data / "chat.txt", "--dictionary", text_file],
    ):
        status, _, stderr = run_command(*arguments, "--output", output)
        assert (status, "is also an input" in stderr) == (1, True)
    assert run_command("predict", model, text_file, "--output", model / "config.json")[0] == 1
    assert text_file.read_text("utf-8") == "你好。再见。\n"
    (existing_output := model / "predictions.jsonl").touch()
    assert run_command("predict", model, text_file, "--output", existing_output)[0] == 0


def test_output_never_replaces_redirected_stdin(text_file):
    arguments = [*CORRUPT_COMMAND, "-", "--output", text_file]
    with text_file.open() as stdin:
        process = run_python("-m", "dapt", *arguments, stdin=stdin)
    assert "is also an input (stdin)" in process.stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_output_preserves_links_and_modes(link, text_file, run_command, tmp_path):
    (target := tmp_path / "target.txt").touch(0o640)
    link(target, output := tmp_path / "link.txt")
    run_command(*CORRUPT_COMMAND, text_file, "--output", output)
    assert target.read_text("utf-8").startswith("你好，")
    assert output.samefile(target)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_fifos_are_read_and_written(run_command, tmp_path):
    source, output = tmp_path / "in.fifo", tmp_path / "out.fifo"
    os.mkfifo(source), os.mkfifo(output)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(source.write_text, "你好。再见。\n", "utf-8")
        read_future = pool.submit(output.read_text, "utf-8")
        run_command(*CORRUPT_COMMAND, source, "--output", output)
        assert read_future.result().startswith("你好，")
    assert output.is_fifo()


def test_weight_files_follow_the_umask(recipe_factory, request):
    request.addfinalizer(partial(os.umask, os.umask(0o027)))
    paths = Path(train_model(recipe_factory("sop")).parent).rglob("*.*")
    files = [path for path in paths if path.suffix in (".json", ".safetensors")]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("folds", [None, 2])
@pytest.mark.parametrize(
    "corrupt_run",
    [
        lambda output: shutil.rmtree(output / "model"),
        lambda output: (output / "model/model.safetensors").unlink(),
        lambda output: truncate_file(output / "model/dapt_heads.safetensors"),
        lambda output: truncate_file(output / "result.json"),
        lambda output: truncate_file(output / "split.npz"),
    ],
)
def test_incomplete_run_is_completed_from_its_checkpoints(
    corrupt_run, folds, recipe_factory, capfd
):
    recipe = recipe_factory("match", "pairs.csv", train={"folds": folds, "steps": 2})
    (output := Path(recipe["output"])).joinpath("model").mkdir()
    scores = dapt.train(recipe)
    expected = {name: tensor.clone() for name, tensor in read_weights(output / "model").items()}
    assert expected
    corrupt_run(output)
    capfd.readouterr()
    assert dapt.train(recipe) == scores == json.loads((output / "result.json").read_text())
    assert "validation  main" not in capfd.readouterr().err
    torch.testing.assert_close(read_weights(output / "model"), expected, rtol=0, atol=0)


def test_corrupt_run_file_is_named_in_error(recipe_factory):
    dapt.train(recipe := recipe_factory())
    truncate_file(Path(recipe["output"], "run.json"))
    with pytest.raises(UserError, match=r"run\.json is corrupt"):
        dapt.train(recipe)


def test_resume_rejects_changed_model_config(recipe_factory, models, tmp_path):
    directory = shutil.copytree(models["bert"], tmp_path / "model")
    dapt.train(recipe := recipe_factory(model=str(directory), random_weights=True))
    config = json.loads((directory / "config.json").read_text()) | {"num_hidden_layers": 3}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"model \(its config\) changed"):
        dapt.train(recipe)


def test_each_fold_frees_its_model(recipe_factory, monkeypatch):
    references, live_counts, build_train_module = [], [], trainer.build_train_module

    def record_model(*arguments):
        gc.collect()
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(module := build_train_module(*arguments)))
        return module

    monkeypatch.setattr(trainer, "build_train_module", record_model)
    dapt.train(recipe_factory("match", "pairs.csv", train={"folds": 3, "steps": 1}))
    assert live_counts == [0, 0, 0]
