"""match, prompt and classify: from training to predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import dapt
from dapt.metrics.scores import compute_roc_auc
from data_tools.common.errors import UserError
from tests.factories import CHAT, write_lines, write_objects
from tests.runs import build_task, read_log_entries, train_model

TRAIN_OPTIONS = {"steps": 80, "batch_tokens": 400, "learning_rate": 5e-3}
PROMPT = {"name": "prompt", "template": "{a}[SEP]{b}[MASK]", "words": {"1": "对", "0": "错"}}
PAIRS = [(CHAT[0], "房子很好"), (CHAT[1], "车位太差"), ("VIP🏠", "电梯满意"), (CHAT[2], "吗")]


@pytest.fixture(scope="module")
def dialogue_model(recipe_factory):
    return train_model(recipe_factory("match", "dialogues.jsonl", train=TRAIN_OPTIONS))


@pytest.fixture(scope="module")
def pair_model(recipe_factory):
    return train_model(recipe_factory("match", "pairs.csv", train=TRAIN_OPTIONS))


def get_probabilities(results):
    return np.array([list(result["probabilities"].values()) for result in results])


def test_match_learns_dialogues_and_pairs(dialogue_model, pair_model, data):
    for directory in (dialogue_model, pair_model):
        for file in ("dialogues.jsonl", "pairs.csv"):
            assert dapt.load(directory).evaluate(data / file)["f1"] > 0.9


@pytest.mark.parametrize("auxiliary_objectives", [[], [{"name": "wwm", "weight": 0.05}]])
def test_prompt_learns_with_and_without_masking(auxiliary_objectives, recipe_factory):
    recipe = recipe_factory([PROMPT, *auxiliary_objectives], "pairs.csv", train=TRAIN_OPTIONS)
    model = dapt.load(train_model(recipe))
    assert [result["label"] for result in model.predict(PAIRS[:2])] == ["1", "0"]


def test_zero_shot_prompt_matches_fill_mask_pipeline(recipe_factory, models, tokenizer):
    objective = PROMPT | {"template": "{b}意思[MASK]同：{a}"}
    model = dapt.load(train_model(recipe_factory(objective, "pairs.csv", train={"steps": 0})))
    fill_mask = transformers.pipeline("fill-mask", str(models["bert"]), tokenizer=tokenizer)
    candidates = fill_mask(f"{PAIRS[0][1]}意思[MASK]同：{PAIRS[0][0]}", targets=["错", "对"])
    scores = {candidate["token_str"]: candidate["score"] for candidate in candidates}
    expected = scores["对"] / sum(scores.values())
    assert get_probabilities(model.predict(PAIRS[0]))[0, 1] == pytest.approx(expected, abs=1e-6)
    assert len(model.predict([("[MASK]" * 50, "好" * 500)])) == 1


@pytest.mark.parametrize("family", ["bert", "ernie", "electra", "nezha"])
@pytest.mark.parametrize(("name", "source"), [("match", "pairs.csv"), ("classify", "reviews.csv")])
def test_probabilities_match_transformers(name, source, family, recipe_factory, models):
    recipe = recipe_factory(name, source, model=str(models[family]), train={"steps": 12})
    directory = train_model(recipe)
    inputs = PAIRS[:3] if name == "match" else CHAT[:3]
    reference_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        directory, trust_remote_code=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    encoded = tokenizer(inputs, padding=True, return_tensors="pt")
    expected = reference_model(**encoded).logits.softmax(1)
    results = dapt.load(directory).predict(inputs)
    assert list(results[0]["probabilities"]) == list(reference_model.config.id2label.values())
    np.testing.assert_allclose(get_probabilities(results), expected.detach(), atol=1e-6)


def test_predictions_ignore_batch_size_and_order(dialogue_model, data):
    lines = (data / "dialogues.jsonl").read_text("utf-8").splitlines()
    dialogues = [json.loads(line) for line in lines[:40]]
    expected = get_probabilities(dapt.load(dialogue_model).predict(dialogues))
    small_batch_model = dapt.load(dialogue_model, batch_tokens=1)
    reversed_probabilities = get_probabilities(small_batch_model.predict(dialogues[::-1]))
    split_offsets = np.cumsum([len(dialogue["replies"]) for dialogue in dialogues[::-1]])[:-1]
    actual = np.concatenate(np.split(reversed_probabilities, split_offsets)[::-1])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_predict_returns_result_for_long_and_empty_replies(dialogue_model):
    replies = ["房子很好", "车位太差"] * 30 + ["", "电梯满意" * 100]
    results = dapt.load(dialogue_model).predict({"query": CHAT[0], "replies": replies})
    assert len(results) == len(replies)
    is_correct = [result["label"] == "10"[i % 2] for i, result in enumerate(results[:60])]
    assert np.mean(is_correct) > 0.9
    assert results.pop(60)["label"] is None
    assert np.isfinite(get_probabilities(results)).all()
    assert len(dapt.load(dialogue_model).predict([("", ""), ("好" * 999, "")])) == 2
    assert dapt.load(dialogue_model).predict([]) == []


def test_predict_preserves_reply_order_of_contest_files(dialogue_model, run_command, tmp_path):
    queries = write_lines(tmp_path / "test.query.tsv", [f"7\t{CHAT[0]}", f"8\t{CHAT[1]}"])
    write_lines(tmp_path / "test.reply.tsv", ["8\t0\t房子很好", "7\t0\t车位太差", "8\t1\t电梯失望"])
    status, stdout, _ = run_command("predict", dialogue_model, queries, "--format", "tsv")
    assert (status, stdout) == (0, "8\t0\t1\n7\t0\t0\n8\t1\t0\n")
    first_result = json.loads(run_command("predict", dialogue_model, queries)[1].splitlines()[0])
    assert first_result["probability"] == first_result["probabilities"][first_result["label"]]
    expected_keys = ["row", "qid", "rid", "label", "probability", "probabilities", "truncated"]
    assert list(first_result) == expected_keys


def test_evaluate_matches_scikit_learn(pair_model, run_command, data, tmp_path):
    header, *rows = (data / "pairs.csv").read_text("utf-8").splitlines()
    rows = [row[:-1] + "10"[int(row[-1])] if i % 5 == 0 else row for i, row in enumerate(rows)]
    file = write_lines(tmp_path / "noisy.csv", [header, *rows])
    _, stdout, stderr = run_command("evaluate", pair_model, file, "--errors", 3)
    report, results = json.loads(stdout), dapt.load(pair_model).predict(file)
    labels, predictions = [row[-1] for row in rows], [result["label"] for result in results]
    assert report["confusion"] == metrics.confusion_matrix(labels, predictions).tolist()
    assert report["f1"] == pytest.approx(metrics.f1_score(labels, predictions, pos_label="1"))
    macro_f1 = metrics.f1_score(labels, predictions, average="macro")
    assert report["macro_f1"] == pytest.approx(macro_f1)
    auc = metrics.roc_auc_score(labels, get_probabilities(results)[:, 1])
    assert report["auc"] == pytest.approx(auc)
    error_probabilities = [
        result["probability"]
        for result, label in zip(results, labels, strict=True)
        if result["label"] != label
    ]
    expected_errors = sorted(error_probabilities, reverse=True)[:3]
    assert [error["probability"] for error in report["errors"]] == expected_errors
    assert rows[report["errors"][0]["line"] - 2].startswith(report["errors"][0]["texts"][0])
    assert "precision" in stderr


def test_early_stopping_keeps_best_model_and_threshold(recipe_factory, data, tmp_path):
    header, *rows = (data / "pairs.csv").read_text("utf-8").splitlines()
    noisy_rows = [row[:-1] + "01"[i % 3 == 0] for i, row in enumerate(rows)]
    file = write_lines(tmp_path / "noise.csv", [header, *noisy_rows])
    train = {"steps": 500, "evaluate_every": 2, "patience": 3, "keep_checkpoints": 1}
    recipe = recipe_factory("match", "pairs.csv", {"validation": str(file)}, train)
    scores = dapt.train(recipe)["main"]["match"]
    entries = read_log_entries(recipe)[1:]
    history = [entry["validation"]["main"]["match"] for entry in entries if "validation" in entry]
    assert scores == max(reversed(history), key=lambda evaluation: evaluation["f1"])
    assert history[-4] == max(history, key=lambda evaluation: evaluation["f1"])
    report = dapt.load(recipe["output"]).evaluate(file)
    assert report["threshold"] == scores["threshold"] != 0.5
    assert report["auc"] == pytest.approx(scores["auc"], abs=1e-3)


def test_tied_scores_keep_latest_model(recipe_factory):
    train = {"evaluate_every": 2, "monitor": "main.match.baseline"}
    recipe = recipe_factory("match", "pairs.csv", train=train)
    assert dapt.train(recipe) == read_log_entries(recipe)[-1]["validation"]


def test_folds_are_scored_out_of_fold_and_ensembled(recipe_factory):
    recipe = recipe_factory("match", "pairs.csv", train={"folds": 3})
    scores = dapt.train(recipe)["main"]["match"]
    assert scores["out_of_fold_f1"] == scores["f1"]
    folds = sorted(Path(recipe["output"], "folds").iterdir())
    fold_models = [dapt.load(fold / "model") for fold in folds]
    fold_probabilities = [get_probabilities(model.predict(PAIRS)) for model in fold_models]
    ensemble_probabilities = get_probabilities(dapt.load(recipe["output"]).predict(PAIRS))
    assert not np.allclose(fold_probabilities[0], fold_probabilities[1])
    np.testing.assert_allclose(ensemble_probabilities, np.mean(fold_probabilities, 0), atol=1e-6)


def test_class_weights_shift_probabilities(recipe_factory):
    def compute_positive_probability(class_weights):
        objective = {"name": "match", "class_weights": class_weights}
        recipe = recipe_factory(objective, "pairs.csv", train={"steps": 10, "keep": "last"})
        return get_probabilities(dapt.load(train_model(recipe)).predict(PAIRS))[:, 1].mean()

    positive_weighted = compute_positive_probability({"1": 20})
    balanced = compute_positive_probability("balanced")
    negative_weighted = compute_positive_probability({"0": 20})
    assert positive_weighted > balanced + 0.05 > negative_weighted + 0.1


def test_classify_preserves_labels_and_rejects_mismatched_inputs(recipe_factory, tmp_path):
    labels = ["no", "007", "投诉 <b>"]
    rows = [{"text": text, "label": labels[i % 3]} for i, text in enumerate(CHAT)]
    source = str(write_objects(tmp_path / "a.jsonl", rows))
    model = dapt.load(train_model(recipe_factory("classify", source)))
    assert set(model.predict("你好")[0]["probabilities"]) == set(labels)
    with pytest.raises(UserError, match="label '其他', which is not among"):
        model.evaluate([{"text": "你好", "label": "其他"}])
    with pytest.raises(UserError, match="needs single texts"):
        model.predict(PAIRS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": {"1": "🏠", "0": "错"}}, "'🏠' is not in the vocabulary"),
        ({"words": {"1": "不错", "0": "错"}}, "'不错' has 2 tokens"),
        ({"words": {"1": "错", "0": "错"}}, "two labels have the word"),
        ({"words": {"1": "对", "2": "错"}}, "none for the label '0'"),
        ({"template": "{a}{b}"}, "has one .MASK."),
        ({"template": "{a.__class__}[MASK]"}, "has {a} once"),
        ({"template": "{a}{b}[MASK]" + "好" * 50}, "shorten the template"),
    ],
)
def test_invalid_prompt_is_rejected(options, message, recipe_factory):
    with pytest.raises(UserError, match=message):
        build_task(recipe_factory(PROMPT | options, "pairs.csv"))


def test_missing_predictor_raises_user_error(models, pair_model):
    with pytest.raises(UserError, match="is not fine-tuned"):
        dapt.load(models["bert"])
    with pytest.raises(UserError, match="trained for match, not punctuation"):
        dapt.load(pair_model).punctuate("你好")
    with pytest.raises(UserError, match="Did you mean 'main'"):
        dapt.load(pair_model, task="mian")


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=30))
def test_roc_auc_matches_scikit_learn_with_ties(rows):
    is_positive, scores = map(np.array, zip(*rows, (True, 2), (False, 3), strict=True))
    expected = metrics.roc_auc_score(is_positive, scores)
    assert compute_roc_auc(is_positive, scores) == pytest.approx(expected)
