"""`dapt pipeline`."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
import yaml

import dapt
from dapt import cli
from dapt.config.pipeline import load_pipeline_file
from dapt.workflows.subprocess_runner import SubprocessRunner
from tests.factories import ROOT
from tests.runs import assert_same_model


@pytest.fixture
def write_pipeline(recipe_factory, data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "adapt.yaml").write_text(yaml.safe_dump(recipe_factory()))
    teacher, student = (
        recipe_factory("match", "pairs.csv"),
        recipe_factory({"name": "distill", "teacher": "${teacher}"}, "pairs.csv"),
    )
    del teacher["output"], student["output"]
    stages = {
        "words": "dapt data new-words chat.txt --min-count 3",
        "adapt": {"recipe": "adapt.yaml", "dictionary": "${words}", "train": {"steps": 4}},
        "teacher": teacher | {"model": "${adapt}"},
        "student": student | {"layers": 1},
        "stats": {"command": "stats reviews.csv --model ${adapt}"},
    }

    def write_pipeline(**changes):
        values = {"output": "out", "data_folder": "data", "stages": stages | changes}
        (path := tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
        return path

    return write_pipeline


@pytest.fixture
def run_stages(run_command, monkeypatch):
    """Return the stages that started. They run in this process, which saves start-up time."""

    def run_in_process(runner, job):
        job.output_directory.mkdir(exist_ok=True)
        _, _, module, *arguments = job.prepare_command()
        with chdir(job.working_directory or "."):
            cli.app(["train"] * (module == "dapt.run") + arguments, standalone_mode=False)
        assert job.is_complete()
        started.append(job)
        return True

    def run_stages(*arguments):
        started.clear()
        status, _, log = run_command("pipeline", *arguments)
        assert status == 0, log
        return [job.stage.name for job in started]

    started = []
    monkeypatch.setattr(SubprocessRunner, "start_job", run_in_process)
    monkeypatch.setattr(SubprocessRunner, "wait_for_jobs", lambda runner: started)
    return run_stages


def test_only_changed_stages_and_their_dependents_run_again(write_pipeline, run_stages, tmp_path):
    file, output = write_pipeline(), tmp_path / "out"
    assert set(run_stages(file)) == {"words", "adapt", "teacher", "student", "stats"}
    assert run_stages(file) == run_stages(file, "stages.adapt.train.log_every=1") == []
    weights = (output / "student/model/model.safetensors").read_bytes()

    assert run_stages(file, "stages.teacher.seed=1") == ["teacher", "student"]
    (backup,) = output.glob("replaced-student.*")
    assert (backup / "model/model.safetensors").read_bytes() == weights
    assert (output / "student/model/model.safetensors").read_bytes() != weights

    with (tmp_path / "data/reviews.csv").open("a", encoding="utf-8") as reviews:
        reviews.write("很好,好\n")
    assert run_stages(file, "stages.teacher.seed=1") == ["stats"]
    assert (
        len(run_stages(write_pipeline(words="data new-words chat.txt --min-count 3 --top 1"))) == 5
    )
    assert len((output / "words/words.txt").read_text("utf-8").split()) == 1
    assert len(list(output.glob("replaced-adapt.*"))) == 1


def test_killed_pipeline_resumes_to_the_same_weights(write_pipeline, run_command, tmp_path):
    file = write_pipeline()
    values = yaml.safe_load(file.read_text())
    values["stages"] = {name: values["stages"][name] for name in ("words", "adapt")}
    values["stages"]["adapt"]["train"] = {"steps": 300, "save_every": 20}
    file.write_text(yaml.safe_dump(values, sort_keys=False))
    process = subprocess.Popen([sys.executable, "-m", "dapt", "pipeline", file], cwd=ROOT)
    while not any(tmp_path.glob("out/adapt/checkpoints/step-*")) and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    assert process.wait() == -9

    status, output, log = run_command("pipeline", file)
    assert (status, "stage words" in log) == (0, False), log
    assert json.loads(output)["adapt"]["scores"]["main"]["wwm"]["loss"] > 0
    stage_log = (tmp_path / "out/adapt/log.txt").read_text("utf-8")
    assert "Saved step" in stage_log and "Resuming after step" in stage_log
    assert (
        run_command("train", tmp_path / "out/adapt/recipe.yaml", f"output={tmp_path / 'unbroken'}")[
            0
        ]
        == 0
    )
    assert_same_model({"output": tmp_path / "out/adapt"}, {"output": tmp_path / "unbroken"})


def test_failed_stage_stops_only_its_dependents(write_pipeline, run_command, models, tmp_path):
    (tmp_path / "data/chat.txt").write_bytes(b"\xff\xff\xff\x80\x81" * 9)
    status, output, _ = run_command(
        "pipeline", write_pipeline(stats=f"data stats reviews.csv --model {models['bert']}")
    )
    results = json.loads(output)
    assert status == 1 and "chat.txt" in results["words"]["failure"]
    assert results["student"]["failure"] == "It depends on stage teacher, which failed."
    assert Path(results["stats"]["result"]).exists()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("data new-words absent.txt", "absent.txt: no such file"),
        ("data new-words chat.txt --topp 3", "--topp"),
        ("data new-word chat.txt", "Did you mean 'new-words'"),
        ("data new-words chat.txt --output a", "remove --output"),
        ("data new-words 'chat.txt", "invalid command"),
        ({"command": "stats chat.txt", "seed": 1}, "takes no other key"),
        ({"recipe": "adapt.yaml", "model": "${adpat}"}, "Did you mean 'adapt'"),
        ({"recipe": "adapt.yaml", "model": "${last}"}, "is not an earlier stage"),
        ({"recipe": "adapt.yaml", "train": {"step": 1}}, "unknown key 'step'"),
        ({"recipe": "adapt.yaml", "output": "elsewhere"}, "remove 'output'"),
        ({"recipe": "adapt.yaml", "tasks.main.objectives": "nsp"}, "nsp needs pairs"),
        (
            {"recipe": "adapt.yaml", "model": "${adapt}", "tasks.main.data": "absent.txt"},
            "no such file",
        ),
        ({"recipe": "adapt.yaml", "model": "./absent", "dictionary": "${words}"}, "no such model"),
    ],
)
def test_mistake_in_the_last_stage_stops_the_first(
    stage, message, write_pipeline, run_command, tmp_path
):
    status, _, log = run_command("pipeline", write_pipeline(last=stage))
    assert status == 1 and "stages.last" in log and message in log
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("domain", ["real_estate", "game"])
def test_shipped_pipelines_chain_their_stages(domain):
    stages = load_pipeline_file(ROOT / "recipes" / domain / "pipeline.yaml").stages
    assert [stage.dependencies for stage in stages.values()][:4] == [
        [],
        ["words"],
        ["adapt"],
        ["adapt", "teacher"],
    ]
    assert all(task.blind for task in stages["teacher"].recipe.tasks.values())


def test_index_stage_runs_again_when_its_faq_changes(recipe_factory, run_stages, data, tmp_path):
    faq = Path(shutil.copy(data / "faq.jsonl", tmp_path))
    encoder = recipe_factory("contrastive", "faq.jsonl")
    del encoder["output"]
    stages = {"encoder": encoder, "faq": "dapt index ${encoder} faq.jsonl"}
    (file := tmp_path / "pipeline.yaml").write_text(
        yaml.safe_dump({"output": "o", "stages": stages})
    )
    assert (run_stages(file), run_stages(file)) == (["encoder", "faq"], [])
    faq.write_text('{"question": "你好", "intent": "好"}', "utf-8")
    assert run_stages(file) == ["faq"]
    assert dapt.load(tmp_path / "o/faq/index").search_intents("你好")[0]["intent"] == "好"
