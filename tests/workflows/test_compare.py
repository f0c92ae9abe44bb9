"""`dapt compare`: job planning, execution and reports."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import dapt
from dapt.config.comparison import load_comparison
from dapt.config.recipe import load_recipe
from dapt.training.estimate import estimate_run
from dapt.training.run_config import build_run_config
from dapt.workflows.compare import statistics, worker
from dapt.workflows.compare.jobs import COUNTS_FILE, plan_comparison
from dapt.workflows.compare.report import write_reports
from dapt.workflows.compare.results import summarize_jobs
from data_tools.common.errors import UserError
from tests.factories import write_lines
from tests.runs import build_task

INJECTION_NAME = '=1+1;=2 <script>alert("中")</script> $x$'


def build_variant(*objectives):
    return {"tasks": {"main": {"data": "chat.txt", "objectives": list(objectives)}}}


def plan_pretraining_jobs(path):
    return [job for job in plan_comparison(load_comparison(path)) if not job.downstream]


@pytest.fixture
def write_comparison(recipe_factory, tmp_path):
    def write_comparison(**keys):
        values = {
            "output": "out",
            "base": recipe_factory(train={"steps": 12}),
            "variants": {"wwm": {}},
            "downstream": {"match": recipe_factory("match", "pairs.csv")},
        }
        (tmp_path / "compare.yaml").write_text(yaml.safe_dump(values | keys, sort_keys=False))
        return tmp_path / "compare.yaml"

    return write_comparison


@pytest.mark.parametrize(
    ("budget", "steps"), [("compute", [12, 6, 24, 8]), ("tokens", [12, 12, 12, 12])]
)
def test_plan_gives_variants_equal_budgets(budget, steps, write_comparison):
    round_robin = {"tasks": {name: build_variant(name)["tasks"]["main"] for name in ("wwm", "rtd")}}
    variants = {"wwm": None, "rtd": build_variant("rtd"), "shallow": {"layers": 1}}
    variants["round_robin"] = round_robin
    jobs = plan_pretraining_jobs(write_comparison(variants=variants, budget=budget))
    assert [job.recipe.train.steps for job in jobs] == steps


def test_variant_inherits_unset_training_options(write_comparison):
    variants = {"faster": {"train": {"learning_rate": 5e-4}}, "epochs": {"train": {"epochs": 9}}}
    jobs = plan_pretraining_jobs(write_comparison(variants=variants))
    options = [job.recipe.train for job in jobs]
    actual = [(train.steps, train.batch_tokens, train.learning_rate) for train in options]
    assert actual == [(12, 256, 5e-4), (12, 256, 3e-3)]


def test_small_budget_adjusts_batch_size_or_fails_job(write_comparison, recipe_factory):
    variants = {"rtd": build_variant("rtd"), "large": {"train": {"batch_tokens": 2048}}}
    path = write_comparison(variants=variants, base=recipe_factory(train={"steps": 3}))
    rtd, large = plan_pretraining_jobs(path)
    assert 2 * rtd.recipe.train.steps * rtd.recipe.train.batch_tokens == 3 * 256
    assert "2.67 times the budget" in large.failure


def test_verdict_names_failures_when_no_variant_is_scored(
    write_comparison, recipe_factory, started_jobs, run_command
):
    base = recipe_factory(task={"blind": True})
    assert run_command("compare", write_comparison(base=base, seeds=1))[0] == 0
    broken = {"tasks": {"main": {"data": "absent.txt", "objectives": "wwm"}}}
    path = write_comparison(base=base, seeds=1, variants={"broken": broken})
    exit_code, stdout, _ = run_command("compare", path)
    assert exit_code == 1
    assert json.loads(stdout)["verdict"] == "Failed, and so not compared: broken."


@pytest.mark.parametrize("validation", [None, "dialogues.jsonl"])
def test_blind_task_excludes_test_rows_from_training_and_validation(validation, recipe_factory):
    default_task, blind_task = (
        build_task(recipe_factory("match", "pairs.csv", {"validation": validation, "blind": blind}))
        for blind in (False, True)
    )
    segments = sorted([*blind_task.training.first_segment, *blind_task.validation.first_segment])
    assert segments == default_task.training.first_segment.tolist()
    assert blind_task.validation.fingerprint == default_task.training.fingerprint


@pytest.mark.parametrize(
    ("objective", "source", "metric"),
    [
        ("match", "dialogues.jsonl", "f1"),
        ("classify", "reviews.csv", "macro_f1"),
        ("ner", "names.bio", "f1"),
    ],
)
def test_worker_counts_reproduce_evaluate_score(objective, source, metric, recipe_factory, data):
    train = {"steps": 5, "learning_rate": 5e-3}
    recipe = load_recipe(
        recipe_factory(objective, source, {"validation": source, "blind": True}, train)
    )
    worker.run_worker(recipe, scores_test_rows=True)
    expected = dapt.load(recipe.output).evaluate(data / source)[metric]
    assert 0 < expected < 1
    totals = np.load(recipe.output / COUNTS_FILE).sum(0)
    assert statistics.compute_test_score(totals) == pytest.approx(expected)
    assert not (recipe.output / "checkpoints").exists()


def test_compare_runs_only_new_or_changed_jobs(write_comparison, started_jobs, run_command):
    def run_compare(**keys):
        started_jobs.clear()
        assert run_command("compare", write_comparison(**{"seeds": [0]} | keys))[0] == 0
        return started_jobs

    plan = run_command("compare", write_comparison(), "--plan")[2]
    assert "Pending" in plan and "New heads" not in plan
    assert not started_jobs
    assert run_compare() == ["unadapted → match, seed 0", "pretraining wwm", "wwm → match, seed 0"]
    assert run_compare() == []
    assert run_compare(seeds=2) == ["unadapted → match, seed 1", "wwm → match, seed 1"]
    for objectives in (["mlm"], ["mlm", "sop"]):
        variants = {"mlm": build_variant(*objectives), "wwm": {}}
        assert run_compare(variants=variants) == ["pretraining mlm", "mlm → match, seed 0"]


def test_compare_writes_consistent_and_escaped_reports(
    write_comparison, started_jobs, recipe_factory, run_command, tmp_path
):
    downstream = {
        "标点": recipe_factory("punctuation", "marks.txt"),
        "match": recipe_factory("match", "pairs.csv"),
    }
    variants = {INJECTION_NAME: {"tasks": {"main": {"data": "pairs.csv", "objectives": "wwm"}}}}
    path = write_comparison(variants=variants, downstream=downstream, probes="标点", checkpoints=1)
    exit_code, stdout, stderr = run_command("compare", path)
    results = json.loads((tmp_path / "out/results.json").read_text("utf-8"))
    unadapted, midpoint, final = results["scores"][3:]
    assert (exit_code, json.loads(stdout)["verdict"]) == (0, results["verdict"])
    assert "on match" in results["verdict"] and results["verdict"] in stderr
    assert [score["step"] for score in (unadapted, midpoint, final)] == [0, 6, 12]
    assert final["flops"] == 2 * midpoint["flops"] > 0
    assert final["difference"] == pytest.approx(np.mean(final["scores"]) - unadapted["mean"])
    assert final["low"] < 0 < final["high"] and final["verdict"] == "no clear difference"
    assert final["seen_in_pretraining"] > 0 == results["scores"][2]["seen_in_pretraining"]
    assert Path(results["best"]["model"], "config.json").exists()

    html = (tmp_path / "out/report.html").read_text("utf-8")
    assert html.count("<svg") == 5 and "标点 (a probe for forgetting)" in html
    assert "<script" not in html and "&lt;script&gt;" in html and " src=" not in html
    assert INJECTION_NAME in ElementTree.parse(tmp_path / "out/gains.svg").getroot().itertext()
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as csv_file:
        last_row = list(csv.DictReader(csv_file))[-1]
    assert last_row["variant"].startswith("'=1+1;'=2")
    assert float(last_row["low"]) == final["low"]


def test_summarize_jobs_compares_variants_with_reference(write_comparison, tmp_path):
    """The counts are synthetic: 200 positive rows, and no false positives."""
    true_positive_counts = {"unadapted": 100, "mlm": 110, "wwm": 150, "rtd": 190}
    variants = {"mlm": build_variant("mlm"), "wwm": {}, "rtd": build_variant("rtd")}

    def summarize_comparison(**keys):
        comparison = load_comparison(write_comparison(variants=variants, **keys))
        jobs = [job for job in plan_comparison(comparison) if job.downstream]
        for job in jobs:
            predictions = np.arange(200) < true_positive_counts[job.variant]
            job.recipe.output.mkdir(parents=True, exist_ok=True)
            counts = np.stack([np.ones(200), predictions, predictions], 1)[:, None]
            np.save(job.recipe.output / COUNTS_FILE, counts)
        return summarize_jobs(comparison, jobs)

    results = summarize_comparison()
    scores = results["scores"]
    f1 = {name: 2 * count / (200 + count) for name, count in true_positive_counts.items()}
    assert [score["reference_verdict"] for score in scores] == ["", "worse", "", "better"]
    assert scores[3]["reference_difference"] == pytest.approx(f1["rtd"] - f1["wwm"])
    assert scores[3]["difference"] == pytest.approx(f1["rtd"] - f1["unadapted"])
    assert "Against wwm: +0.117" in results["verdict"]
    write_reports(results, tmp_path)
    assert "<caption>Against wwm</caption>" in (tmp_path / "report.html").read_text("utf-8")
    scores = summarize_comparison(reference="mlm")["scores"]
    verdicts = [score["reference_verdict"] for score in scores]
    assert verdicts == ["", "", "better", "better"]


def test_overrides_apply_to_referenced_recipe_files(write_comparison, recipe_factory, tmp_path):
    for name, recipe in {
        "adapt": recipe_factory(),
        "match": recipe_factory("match", "pairs.csv"),
    }.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    path = write_comparison(base="adapt.yaml", downstream={"a": "match.yaml", "ab": "match.yaml"})
    overrides = ["base.train.steps=3", "downstream.a.train.epochs=2", "seeds=1"]
    comparison = load_comparison(path, overrides)
    assert comparison.base.train.steps == comparison.variants["wwm"].train.steps == 3
    options = [recipe.train for recipe in comparison.downstream.values()]
    assert [(train.steps, train.epochs) for train in options] == [(None, 2), (6, None)]
    with pytest.raises(UserError, match=r"match\.yaml: train: unknown key 'epoch'"):
        load_comparison(path, ["downstream.a.train.epoch=2"])


@pytest.mark.parametrize("folds", [None, 2])
def test_planned_step_count_matches_trained_step_count(
    folds, write_comparison, recipe_factory, started_jobs, run_command, tmp_path
):
    train = {"steps": None, "epochs": 2, "batch_tokens": 128, "folds": folds}
    downstream = {"match": recipe_factory("match", "pairs.csv", train=train)}
    path = write_comparison(downstream=downstream, seeds=1)
    stderr = run_command("compare", path)[2]
    (recipe_path,) = (tmp_path / "out/runs").glob("unadapted-*/model/recipe.yaml")
    assert re.search(rf"fine-tuning match +{load_recipe(recipe_path).train.steps} ", stderr)


def test_failed_jobs_are_reported_and_other_jobs_continue(write_comparison, run_command, tmp_path):
    nan_objective = {"name": "tests.fault_injection:NanLossMasking", "nan_passes": list(range(99))}
    # nsp fails because chat.txt has no document boundaries.
    variants = {"nsp": build_variant("nsp"), "nan_loss": build_variant(nan_objective), "wwm": {}}
    path = write_comparison(variants=variants, seeds=1, workers=2)
    exit_code, _, stderr = run_command("compare", path)
    results = json.loads((tmp_path / "out/results.json").read_text("utf-8"))
    reasons = [failure["reason"] for failure in results["failures"]]
    assert exit_code == 1 and "Some runs failed" in stderr
    assert [score["variant"] for score in results["scores"]] == ["unadapted", "wwm"]
    assert results["scores"][1]["verdict"] == "an interval needs 3 seeds"
    assert "nsp needs" in reasons[0] and "not finite" in reasons[1]
    assert reasons[2:] == ["It depends on pretraining nan_loss, which failed."]


def test_load_comparison_rejects_invalid_keys(write_comparison, recipe_factory):
    keys_by_message = {
        "variants.wwm: unknown key 'layer'": {"variants": {"wwm": {"layer": 1}}},
        "is always included": {"variants": {"unadapted": {}}},
        "Did you mean 'match'": {"probes": "mtach"},
        "reference: no variant 'wm'": {"reference": "wm"},
        "not a probe": {"probes": "match"},
        "a seed is duplicated": {"seeds": [1, 1]},
        "is not a fine-tuning recipe": {"downstream": {"a": recipe_factory()}},
        "absent.yaml: no such file": {"base": "absent.yaml"},
    }
    for message, keys in keys_by_message.items():
        with pytest.raises(UserError, match=message):
            load_comparison(write_comparison(**keys))


def test_report_has_seeds_settings_and_scores_without_recurring_rows(
    write_comparison, recipe_factory, data, started_jobs, run_command, tmp_path
):
    header, *rows = (data / "pairs.csv").read_text("utf-8").splitlines()
    new_rows = [f"北京{index}{row}" for index, row in enumerate(rows[:60])]
    recurring_rows = list({row.partition(",")[0]: row for row in rows}.values())[:20]
    new_file = write_lines(tmp_path / "new.csv", [header, *new_rows])
    test_file = write_lines(tmp_path / "test.csv", [header, *new_rows, *recurring_rows])
    downstream = {"match": recipe_factory("match", "pairs.csv", {"validation": str(test_file)})}
    _, _, log = run_command("compare", write_comparison(downstream=downstream))
    results = json.loads((tmp_path / "out/results.json").read_text("utf-8"))
    unadapted, adapted = results["scores"]
    models = [dapt.load(run) for run in (tmp_path / "out/runs").glob("wwm-match-*")]
    expected = np.mean([model.evaluate(new_file)["f1"] for model in models])
    assert (adapted["recurring_share"], adapted["mean_on_new_rows"]) == pytest.approx(
        (0.25, expected)
    )
    assert adapted["new_rows_difference"] == pytest.approx(expected - unadapted["mean_on_new_rows"])
    assert adapted["detectable_gain"] > adapted["high"] - adapted["difference"] > 0
    assert "3 seeds on 80 test questions or rows detect a gain of about" in log
    assert results["settings"]["wwm"]["tasks"]["main"]["objectives"][0]["rate"] == 0.15
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert " ".join(f"{score:.3f}" for score in adapted["scores"]) in page
    assert "Without the 25% of test rows" in page and "learning_rate: 0.003" in page


def test_disk_estimate_bounds_the_files_of_a_run(recipe_factory):
    recipe = recipe_factory(train={"save_every": 1, "ema_decay": 0.9})
    estimate = estimate_run(build_run_config(load_recipe(recipe)))
    dapt.train(recipe)
    size = sum(path.stat().st_size for path in Path(recipe["output"]).rglob("*.safetensors"))
    assert size < estimate.model_bytes + estimate.checkpoint_bytes < 2 * size
