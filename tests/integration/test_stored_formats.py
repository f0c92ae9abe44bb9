"""Models, runs and a comparison in each stored format."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import dapt
from data_tools.common.errors import UserError
from tests.fixtures import extract_archive
from tests.fixtures.write_stored_files import INPUTS, INTERRUPTED, MULTITASK, TASKS
from tests.runs import read_weights


@pytest.fixture(autouse=True, params=[1, 2], ids="format-{}".format)
def format_version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(extract_archive(request.param, tmp_path))
    return request.param


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.parametrize("name", INPUTS)
def test_model_predicts_the_same(name):
    stored = read_json("predictions.json")[name]
    results = dapt.load(f"finished/{name}").predict(stored["inputs"])
    for result, expected in zip(results, stored["results"], strict=True):
        assert {key: result[key] for key in expected} == {
            key: pytest.approx(value, abs=1e-5) if key.startswith("probabilit") else value
            for key, value in expected.items()
        }


def test_model_punctuates_the_same():
    stored = read_json("predictions.json")["punctuation"]
    assert dapt.load("finished/punctuation").punctuate(stored["inputs"]) == stored["results"]


@pytest.mark.parametrize(
    ("format_version", "name"),
    [*((1, name) for name in INTERRUPTED), *((2, name) for name in [*INTERRUPTED, *MULTITASK])],
    indirect=["format_version"],
)
def test_interrupted_run_resumes_to_the_same_weights(name, capfd):
    scores = dapt.train(f"{name}.yaml", [f"output=interrupted/{name}"])
    assert "Resuming after step 2" in capfd.readouterr().err
    actual, expected = (
        read_weights(f"{state}/{name}/model") for state in ("interrupted", "finished")
    )
    # A tagger's head now has a copy under the names of transformers.
    assert all(":classifier." in key for key in actual.keys() - expected.keys())
    actual = {key: actual[key] for key in expected}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(scores, read_json(f"finished/{name}/result.json"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", TASKS)
def test_finished_run_is_finished_unless_its_recipe_changes(name, format_version, capfd):
    overrides = ["max_length=128"] if format_version == 1 else []
    assert dapt.train(f"{name}.yaml", overrides) == read_json(f"finished/{name}/result.json")
    assert "is finished" in capfd.readouterr().err
    with pytest.raises(UserError, match="seed was not set, and is 1"):
        dapt.train(f"{name}.yaml", ["seed=1"])


def test_comparison_keeps_its_runs_and_scores_new_ones_on_the_same_rows(run_command):
    expected = read_json("comparison/results.json")["scores"]
    (repeated_run,) = Path("comparison/runs").glob("base-pairs-*")
    shutil.rmtree(repeated_run)
    status, _, log = run_command("compare", "comparison.yaml")
    assert (status, log.count(" took ")) == (0, 1), log
    assert len(list(Path("comparison/runs").iterdir())) == 3
    scores = read_json("comparison/results.json")["scores"]
    assert [score["mean"] for score in scores] == pytest.approx([s["mean"] for s in expected])
    assert scores[-1]["difference"] == pytest.approx(expected[-1]["difference"])
