"""The commands, code, recipes and links in the documentation work unmodified."""

import inspect
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

import dapt
from dapt.cli import app
from dapt.config.comparison import load_comparison
from dapt.config.pipeline import load_pipeline_file
from dapt.config.recipe import load_recipe
from dapt.config.sweep import expand_grid
from dapt.config.yaml_files import read_yaml
from dapt.inference.predictor import Predictor
from docs import generate
from tests import factories
from tests.config.test_recipe import SHIPPED_RECIPES
from tests.factories import ROOT
from tests.runs import build_task, run_python, write_recipe_file

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
parametrize_pages = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def run_shell(tmp_path, monkeypatch):
    """Runs a bash script with a tiny model cached as bert-base-chinese. Returns its stdout."""
    monkeypatch.setitem(factories.SIZES, "num_hidden_layers", 4)
    model = factories.write_models(tmp_path / "tiny")["bert"]
    cache_directory = tmp_path / "hub/models--google-bert--bert-base-chinese"
    for part in ("refs", "snapshots"):
        (cache_directory / part).mkdir(parents=True)
    (cache_directory / "refs/main").write_text("0" * 40)
    model.rename(cache_directory / "snapshots" / ("0" * 40))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_CACHE": str(cache_directory.parent)}

    def run_script(script):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        process = subprocess.run(["bash", "-euo", "pipefail", "-c", script], **options)
        assert process.returncode == 0, process.stderr
        assert "Warning" not in process.stderr
        return process.stdout

    return run_script


def test_tutorial_runs(run_shell, tmp_path):
    # seeds=1, because each additional seed repeats the same three subprocesses.
    run_shell("".join(read_code_blocks("tutorial.md", "bash")).rstrip() + " seeds=1")
    assert (tmp_path / "first/labels.jsonl").read_text().count("\n") == 96
    assert "rtd" in (tmp_path / "first/comparison/report.html").read_text("utf-8")
    python_blocks = read_code_blocks("tutorial.md", "python")
    process = run_python("-c", *python_blocks, cwd=tmp_path / "first")
    assert re.fullmatch(r"([01] 0\.\d+\n){2}", process.stdout), process.stderr


def test_punctuation_example_runs(run_shell):
    last_line = run_shell(read_code_blocks("punctuation.md", "bash")[0]).splitlines()[-1]
    assert re.fullmatch("[，。？]?".join("房子还在卖吗我想明天去看看") + "[。？]", last_line)


def test_faq_guide_runs(run_shell, tmp_path):
    output = run_shell(read_code_blocks("faq.md", "bash")[0]).splitlines()
    assert len(json.loads(output[-2])["candidates"]) == 5
    process = run_python("-c", *read_code_blocks("faq.md", "python"), cwd=tmp_path)
    assert process.stdout.startswith("申请退款 未使用的道具"), process.stderr


def test_matching_guide_runs(run_shell, tmp_path):
    run_shell(read_code_blocks("matching.md", "bash")[0])
    results = (tmp_path / "matching/results.jsonl").read_text("utf-8").splitlines()
    assert len(results) == 96 and {"label", "query", "reply"} <= json.loads(results[0]).keys()


def test_deployment_guide_runs(run_shell):
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    script = read_code_blocks("deployment.md", "bash")[0].replace("8000", port)
    set_up = "trap 'kill $(jobs -p) || true' EXIT; export no_proxy=127.0.0.1\n"
    output = run_shell(f"{set_up}dapt init . --for match; dapt train recipe.yaml\n{script}")
    assert json.loads(output.splitlines()[-1])["results"][0]["label"] in ("0", "1")


def test_api_reference_has_every_signature():
    manual = (ROOT / "docs/api.md").read_text("utf-8")
    methods = [value for name, value in vars(Predictor).items() if not name.startswith("_")]
    for function in (dapt.train, dapt.load, dapt.build_index, *methods):
        parameters = inspect.signature(function).parameters.values()
        names = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
        assert f"{function.__name__}({', '.join(names).removeprefix('self, ')})`" in manual


def test_plug_in_examples_train(recipe_factory):
    task_options = yaml.safe_load(read_code_blocks("plug-ins.md", "yaml")[0])
    recipe = recipe_factory(task_options["objectives"])
    file = write_recipe_file(recipe)
    code = "".join(read_code_blocks("plug-ins.md", "python")[:2])
    file.with_name("ngrams.py").write_text(code, "utf-8")
    scores = dapt.train(file, ["train.steps=40"])["main"]
    assert scores["ngrams:LastToken"]["loss"] < 0.3
    batch = build_task(recipe).sample_batch(1, range(20_000)).batch
    assert batch.corrupted[batch.is_text].mean() == pytest.approx(0.15, abs=0.015)
    assert batch.corrupted[1:][batch.corrupted[:-1]].mean() > 0.5


@parametrize_pages
def test_commands_parse_and_their_shipped_recipes_load(page):
    pattern = r"(?:^|`|\| )dapt ((?:[a-z][^`>\n]*? )[^`>\n]*[./][^`>\n]*)"
    text = page.read_text("utf-8")
    code = "\n".join([*read_code_blocks(page, "bash"), *re.findall(r"`dapt [^`]+`", text)])
    lines = re.findall(pattern, code.replace("\\\n", ""), re.MULTILINE)
    assert lines or page.name != "tutorial.md", "the pattern must match commands"
    for line in lines:
        command, arguments = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        parameters = command.make_context("dapt", arguments).params
        if command.name == "sweep":
            for overrides in expand_grid(parameters["grid"]).values():
                assert load_recipe(ROOT / parameters["recipe"], overrides)
        elif command.name == "pipeline" and str(parameters["file"]).startswith("recipes/"):
            assert load_pipeline_file(ROOT / parameters["file"], parameters["overrides"] or ())
        elif str(parameters.get("recipe")).startswith("recipes/"):
            assert load_recipe(ROOT / parameters["recipe"], parameters["overrides"] or ())
        elif str(parameters.get("file")).endswith("/compare.yaml"):
            assert load_comparison(ROOT / parameters["file"], parameters["overrides"] or ())


@parametrize_pages
def test_complete_recipes_load_and_links_resolve(page):
    for values in map(yaml.safe_load, read_code_blocks(page, "yaml")):
        assert "model" not in values or load_recipe(values)
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = (page.parent / (name or page.name)).read_text("utf-8").lower()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.replace("-", " ")


def test_generated_files_are_up_to_date():
    for path, text in generate.build_files().items():
        assert path.read_text("utf-8") == text, "run `python -m docs.generate`"
        assert "| None |" not in text, "an option has no docstring"


def test_json_schema_accepts_shipped_recipes_and_rejects_misspellings():
    schema = json.loads((ROOT / "dapt/recipe.schema.json").read_text("utf-8"))
    validator = jsonschema.Draft202012Validator(schema)
    for path in SHIPPED_RECIPES:
        validator.validate(json.loads(json.dumps(yaml.safe_load(path.read_text("utf-8")))))
    recipe = read_yaml(ROOT / "recipes/game/sentiment.yaml")
    for objectives in ("wmm", [{"name": "wwm", "rat": 1}]):
        recipe["tasks"]["reviews"]["objectives"] = objectives
        assert not validator.is_valid(recipe)


@pytest.mark.parametrize("domain", ["game", "real_estate"])
def test_shipped_comparisons_load(domain, tmp_path):
    path = ROOT / f"recipes/{domain}/compare.yaml"
    comparison = load_comparison(path, [f"data_folder={tmp_path}"])
    for recipe in [*comparison.variants.values(), *comparison.downstream.values()]:
        assert recipe.layers == 4
        assert all(str(task.data[0]).startswith(str(tmp_path)) for task in recipe.tasks.values())
