"""`regress`, and `classify` with `multi_label`, against SciPy and scikit-learn."""

import json

import numpy as np
import pandas
import pytest
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import f1_score

import dapt
from data_tools.common.errors import UserError
from tests.factories import NOUNS, write_lines
from tests.runs import assert_same_model, write_recipe_file

MULTI_LABEL = {"name": "classify", "multi_label": True}


def test_regression_learns_scores_in_their_units(recipe_factory, data, run_command):
    path = data / "scores.csv"
    recipe = recipe_factory("regress", "scores.csv", {"validation": "scores.csv"}, {"steps": 90})
    scores = dapt.train(recipe)["main"]["regress"]
    labels, model = pandas.read_csv(path)["label"], dapt.load(recipe["output"])
    predictions = np.array([result["score"] for result in model.predict(path)])
    errors = abs(predictions - labels)
    expected = {
        "spearman": spearmanr(labels, predictions)[0],
        "pearson": pearsonr(labels, predictions)[0],
        "mae": errors.mean(),
    }
    report = model.evaluate(path, errors=1)
    for actual in (scores, report):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert expected["mae"] < 0.3 * labels.std()
    assert report["errors"][0]["line"] == errors.argmax() + 2
    assert model.predict([("好", "")]) == [{"row": 0, "score": None, "truncated": False}]
    line = run_command("predict", recipe["output"], path, "--format", "tsv")[1].split("\n")[0]
    assert float(line.split("\t")[1]) == pytest.approx(predictions[0])


def test_multi_label_classifier_learns_sets(recipe_factory, data):
    path = data / "topics.jsonl"
    train = {"steps": 150, "learning_rate": 8e-3}
    recipe = recipe_factory(MULTI_LABEL, "topics.jsonl", {"validation": "topics.jsonl"}, train)
    scores, model = dapt.train(recipe)["main"]["classify"], dapt.load(recipe["output"])
    rows = list(map(json.loads, path.read_text("utf-8").splitlines()))
    gold, predicted = (
        [[noun in row["labels"] for noun in NOUNS[:3]] for row in side]
        for side in (rows, model.predict(path))
    )
    expected = [f1_score(gold, predicted, average=average) for average in ("micro", "macro")]
    report = model.evaluate(path)
    assert (
        [scores["f1"], scores["macro_f1"]]
        == pytest.approx(expected)
        == [report["f1"], report["macro_f1"]]
    )
    assert expected[0] > 0.9 and report["count"] == len(rows)


@pytest.mark.parametrize("format_cell", ["|".join, "、".join, str])
def test_label_lists_in_cells_train_as_json_lists_do(format_cell, recipe_factory, data, tmp_path):
    table = pandas.read_json(data / "topics.jsonl", lines=True)
    table.assign(labels=table["labels"].map(format_cell)).to_csv(
        tmp_path / "topics.csv", index=False
    )
    recipes = [
        recipe_factory(MULTI_LABEL, source)
        for source in ("topics.jsonl", str(tmp_path / "topics.csv"))
    ]
    assert dapt.train(recipes[0]) == dapt.train(recipes[1])
    assert_same_model(*recipes)


@pytest.mark.parametrize(
    ("objective", "labels", "train", "message"),
    [
        ("regress", ["1", "2.5", "-"], {}, "'-', which is not a number"),
        ("regress", ["1", "nan"], {}, "not a number"),
        ("regress", ["1", "1.0"], {}, "needs different scores"),
        ("regress", ["1", "2"], {"folds": 2}, "train.folds needs"),
        ("classify", ["0.5", "1.5", "2.5"], {}, "the objective is regress"),
        (MULTI_LABEL, ["好", ""], {}, "needs 2 to"),
    ],
)
def test_unusable_labels_are_rejected(objective, labels, train, message, recipe_factory, tmp_path):
    lines = ["text,label", *(f"房子{i},{label}" for i, label in enumerate(labels * 9))]
    with pytest.raises(UserError, match=message):
        dapt.train(
            recipe_factory(objective, str(write_lines(tmp_path / "a.csv", lines)), train=train)
        )


@pytest.mark.parametrize(
    ("objective", "source", "score", "title"),
    [
        ("regress", "scores.csv", "spearman", "Spearman"),
        (MULTI_LABEL, "topics.jsonl", "macro_f1", "F1"),
    ],
)
def test_comparison_reports_the_score_of_evaluate(
    objective, source, score, title, recipe_factory, data, run_command, started_jobs, tmp_path
):
    downstream = write_recipe_file(recipe_factory(objective, source, {"validation": source}))
    comparison = {"output": str(tmp_path / "out"), "base": str(write_recipe_file(recipe_factory()))}
    comparison |= {"variants": {"wwm": {}}, "downstream": {"task": str(downstream)}, "seeds": [0]}
    status, _, log = run_command("compare", write_recipe_file(comparison))
    assert status == 0, log
    for row in json.loads((tmp_path / "out/results.json").read_bytes())["scores"]:
        expected = dapt.load(row["fine_tuned"]).evaluate(data / source)[score]
        assert (row["metric"], row["mean"]) == (title, pytest.approx(expected, abs=1e-4))
