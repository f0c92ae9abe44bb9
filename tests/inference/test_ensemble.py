"""Ensembles of separately trained models, input fields in results, and out-of-fold predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import dapt
from data_tools.common.errors import UserError
from tests.factories import write_lines, write_objects
from tests.runs import train_model

PROMPT = {"name": "prompt", "template": "{a}[MASK]{b}", "words": {"0": "错", "1": "对"}}


@pytest.fixture(scope="module")
def matchers(recipe_factory):
    tasks = [("match", "dialogues.jsonl"), ("match", "pairs.csv"), (PROMPT, "pairs.csv")]
    return [train_model(recipe_factory(*task)) for task in tasks]


def run_predict(run_command, *arguments):
    status, output, log = run_command("predict", *arguments)
    assert status == 0, log
    return [json.loads(line) for line in output.splitlines()]


def test_ensemble_averages_probabilities_and_thresholds_across_layouts(matchers, data, run_command):
    file, flags = data / "dialogues.jsonl", [f"--ensemble={model}" for model in matchers[1:]]
    members = [dapt.load(model) for model in matchers]
    expected = np.mean([[r["probabilities"]["1"] for r in m.predict(file)] for m in members], 0)
    threshold = np.mean([member.pipeline.spec.decoder.threshold for member in members])
    results = run_predict(run_command, matchers[0], file, *flags)
    assert [result["probabilities"]["1"] for result in results] == pytest.approx(expected, abs=1e-6)
    assert [result["label"] == "1" for result in results] == (expected >= threshold).tolist()
    report = json.loads(run_command("evaluate", matchers[0], file, *flags)[1])
    assert report["threshold"] == pytest.approx(threshold)


def test_tagger_ensemble_averages_on_the_shortest_windows(recipe_factory):
    lengths, texts = (48, 16), ["房子和车位还有吗" * 4]
    long, short = (
        train_model(recipe_factory("punctuation", "marks.txt", max_length=n)) for n in lengths
    )
    pipelines = [dapt.load(model).pipeline for model in (long, short)]
    pipelines[0].spec = pipelines[0].spec.model_copy(update={"max_length": 16})
    expected = np.mean([next(p.compute_token_outputs(texts))[1] for p in pipelines], 0)
    actual = next(dapt.load(long, ensemble=[short]).pipeline.compute_token_outputs(texts))[1]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_incompatible_members_are_rejected(matchers, recipe_factory, data, run_command, tmp_path):
    trimmed, crf = tmp_path / "trimmed", {"name": "ner", "tagger": "bilstm_crf"}
    run_command(
        "data",
        "vocab",
        data / "pairs.csv",
        "--model",
        matchers[0],
        "--mode=trim",
        "--output",
        trimmed,
    )
    members = {
        "need the same task and labels": train_model(recipe_factory("classify", "reviews.csv")),
        "have different tokenizers": trimmed,
        "has a CRF": train_model(recipe_factory(crf, "names.bio")),
    }
    for message, member in members.items():
        with pytest.raises(UserError, match=message):
            dapt.load(matchers[0], ensemble=[member])


def test_input_fields_are_copied_without_replacing_result_fields(matchers, run_command, tmp_path):
    table = write_lines(
        tmp_path / "a.csv", ["id,query1,query2,label,input_label", "007,在吗,很好,x,y"]
    )
    (result,) = run_predict(run_command, matchers[1], table, "--with-input")
    (plain,) = run_predict(run_command, matchers[1], table)
    fields = {
        "id": "007",
        "query1": "在吗",
        "query2": "很好",
        "input_input_label": "x",
        "input_label": "y",
    }
    assert result == plain | fields

    dialogue = {"user": 3, "query": "在吗", "replies": ["很好", "太差"], "labels": [1, 0]}
    results = run_predict(
        run_command, matchers[0], write_objects(tmp_path / "a.jsonl", [dialogue]), "--with-input"
    )
    keys = "user", "query", "reply", "input_label"
    assert [[result[key] for key in keys] for result in results] == [
        [3, "在吗", "很好", "1"],
        [3, "在吗", "太差", "0"],
    ]


@pytest.mark.parametrize(
    ("objective", "source"), [("classify", "reviews.csv"), ("ner", "names.bio")]
)
def test_plain_text_is_copied_as_text(objective, source, recipe_factory, tmp_path):
    model, lines = dapt.load(train_model(recipe_factory(objective, source))), ["你好", "", "北京"]
    results = model.predict(write_lines(tmp_path / "a.txt", lines), with_input=True)
    assert [result["text"] for result in results] == lines


def test_out_of_fold_rows_have_their_own_folds_prediction(recipe_factory, data, tmp_path):
    dialogues = [
        json.loads(line) for line in (data / "dialogues.jsonl").read_text("utf-8").splitlines()
    ]
    dialogues[0]["labels"][0] = "skip"
    file = write_objects(tmp_path / "a.jsonl", dialogues)
    recipe = recipe_factory(
        {"name": "match", "ignore_labels": "skip"}, str(file), train={"folds": 2}
    )
    scores = dapt.train(recipe)["main"]["match"]
    lines = Path(recipe["output"], "out_of_fold.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    expected = [
        ([d["query"], reply], str(label))
        for d in dialogues
        for reply, label in zip(d["replies"], d["labels"], strict=True)
    ]
    assert [(row["row"], (row["texts"], row["gold"])) for row in rows] == list(enumerate(expected))[
        1:
    ]
    f1 = f1_score([row["gold"] for row in rows], [row["label"] for row in rows], pos_label="1")
    assert f1 == pytest.approx(scores["out_of_fold_f1"])
    by_fold = [
        dapt.load(Path(recipe["output"], "folds", index, "model")).predict(file) for index in "01"
    ]
    for row in rows[3:]:  # The first dialogue lost a reply in training.
        assert row["probabilities"] == pytest.approx(
            by_fold[row["fold"]][row["row"]]["probabilities"], abs=1e-5
        )
