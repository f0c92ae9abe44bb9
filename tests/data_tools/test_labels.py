"""Label normalization and validation. An implausible label set is rejected before training."""

import numpy as np
import pytest
import torch
import transformers

import dapt
from dapt.objectives import Head, Objective, Targets
from data_tools.common.errors import UserError
from data_tools.common.labels import find_label_problem, get_label_key, select_positive_label
from tests.factories import write_lines, write_objects
from tests.runs import build_task, train_model


@pytest.fixture
def build_recipe(recipe_factory, tmp_path):
    def build_recipe(labels, name="match", /, **options):
        keys = ("text",) if name == "classify" else ("text_a", "text_b")
        rows = [{k: f"{k}{i}" for k in keys} | {"label": label} for i, label in enumerate(labels)]
        return recipe_factory(
            {"name": name, **options}, str(write_objects(tmp_path / "a.jsonl", rows))
        )

    return build_recipe


def get_objective(recipe):
    return build_task(recipe).processor.objectives[0]


def test_label_key_ignores_only_case_width_spaces_and_trailing_zeros():
    classes = [
        ["Yes", " yes", "ＹＥＳ"],
        ["0.2", "0.200", ".2"],
        ["1", "1.0", "１"],
        ["10"],
        ["007"],
    ]
    classes += [["7"], ["不 匹配", "不匹配"], ["."], ["0", "0.0"]]
    keys = [{get_label_key(label) for label in spellings} for spellings in classes]
    assert all(len(class_keys) == 1 for class_keys in keys)
    assert len(set.union(*keys)) == len(classes)


def test_label_spellings_merge_in_training_and_evaluation(build_recipe):
    recipe = build_recipe(["yes", "no"] * 30 + ["Yes", "ＮＯ"], class_weights={"NO": 2})
    assert get_objective(recipe).class_weights == {"no": 2}
    report = dapt.load(train_model(recipe)).evaluate(
        {"text_a": "好", "text_b": "吗", "label": "YES"}
    )
    assert {name: scores["count"] for name, scores in report["labels"].items()} == {
        "no": 0,
        "yes": 1,
    }


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0.2", "0.20", "1.4", "3.75"] * 5, "scores"),
        (["账号", "充值", "账号,充值"] * 5, "multi-label"),
        (["a b", "b a", "c"] * 5, "multi-label"),
        ([["账号", "充值"], ["账号"]] * 5, "multi-label"),
        (range(500), "500 different labels in 500 rows"),
        (["yes", "no"] * 15 + ["-"], r"set ignore_labels: \['-'\]"),
        ([0, 1] * 30 + [-1] * 2, r"set ignore_labels: \['-1'\]"),
        (["yes", "no"] * 30 + ["ye"], "typing error"),
        (["猫", "狗"] * 5, "Set 'positive'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_implausible_labels_are_rejected(labels, message, build_recipe):
    with pytest.raises(UserError, match=message):
        build_task(build_recipe(labels))


@pytest.mark.parametrize(
    "labels",
    [
        "-1 0 1",
        "1 2 3 4 5",
        "+ -",
        "售后/退款 售后/换货 咨询",
        "none joy anger",
        "news_edu news_car",
    ],
)
def test_find_label_problem_accepts_valid_classes(labels):
    assert find_label_problem(dict.fromkeys(labels.split(), 10)) is None


def test_placeholder_label_can_be_ignored_or_listed(build_recipe, capfd):
    labels = ["yes", "no"] * 15 + ["-", None]
    recipe = build_recipe(labels, ignore_labels=["-", ""])
    model = dapt.load(train_model(recipe))
    assert "2 rows are dropped by ignore_labels; positive label yes" in capfd.readouterr().err
    rows = [{"text_a": "好", "text_b": "吗", "label": label} for label in labels]
    assert [model.evaluate(rows)[key] for key in ("count", "skipped")] == [30, 2]
    assert len(model.predict(rows)) == 32
    assert len(get_objective(build_recipe(labels[:-1], labels=["yes", "no", "-"])).labels) == 3


def test_ignore_labels_drops_replies_from_dialogue(recipe_factory, tmp_path):
    entry = {"replies": ["好", "差差", "吗"], "labels": [1, "-", 0]}
    path = write_objects(tmp_path / "a.jsonl", ({"query": f"{i}"} | entry for i in range(9)))
    corpus = build_task(recipe_factory({"name": "match", "ignore_labels": "-"}, str(path))).training
    assert (corpus.length.tolist(), corpus.label.tolist()) == ([1] * 27, [-1, 1, 0] * 9)


@pytest.mark.parametrize(
    "labels",
    [
        *("匹配 不匹配", "相关 无关", "重复 非重复", "有效 无效", "Match not_match", "1 0", "1 -1"),
        *(
            "similar dissimilar",
            "relevant irrelevant",
            "好评 差评",
            "不错 差",
            "spam ham",
            "同 不同",
        ),
    ],
)
def test_positive_label_follows_label_meaning(labels):
    positive, negative = labels.split()
    assert (
        select_positive_label(positive, negative)
        == select_positive_label(negative, positive)
        == positive
    )


def test_positive_label_is_independent_of_frequency(build_recipe):
    assert get_objective(build_recipe(["匹配"] * 20 + ["不匹配"] * 3)).positive == "匹配"
    labels = ["猫"] * 20 + ["狗"] * 20
    assert get_objective(build_recipe(labels, positive="猫")).labels == ["狗", "猫"]
    assert get_objective(build_recipe(labels, labels=["猫", "狗"])).positive == "狗"
    scores = dapt.train(build_recipe(labels, "classify"))["main"]["classify"]
    assert "macro_f1" in scores
    assert "f1" not in scores


def write_products(path):
    lines = []
    for index in range(80):
        model, size = f"p{index % 7}0", f"{index // 7}8g"
        tagged = [("我", None), (model, "MODEL"), (size, "SIZE")]
        for text, entity_type in tagged:
            lines += [
                f"{c} {'BI'[i > 0]}-{entity_type}" if entity_type else f"{c} O"
                for i, c in enumerate(text)
            ]
        lines.append("")
    return write_lines(path, lines)


def test_entity_boundary_inside_token_is_learned_and_saved_in_tokenizer(recipe_factory, tmp_path):
    path = write_products(tmp_path / "a.bio")
    directory = train_model(
        recipe_factory("ner", str(path), train={"steps": 80, "learning_rate": 0.01})
    )
    (result,) = dapt.load(directory).predict(["我p3028g"])
    assert [entity["text"] for entity in result["entities"]] == ["p30", "28g"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert tokenizer.tokenize("我p3028g") == list("我p3028g")


def test_misaligned_entities_count_as_false_negatives(recipe_factory, tmp_path):
    source = write_lines(tmp_path / "a.bio", [f"{i} O\nvip B-A\n有 O\n" for i in range(40)])
    gold = write_lines(
        tmp_path / "b.bio", ["1 O\nv B-A\ni I-A\np B-A\n有 O\n", "2 O\nv B-A\ni I-A\np I-A\n有 O"]
    )
    recipe = recipe_factory(
        "ner", str(source), {"validation": str(gold)}, {"steps": 40, "keep": "last"}
    )
    scores = dapt.train(recipe)["main"]["ner"]
    report = dapt.load(recipe["output"]).evaluate(gold)
    assert report.pop("labels") == {"A": report | {"count": 3}}
    assert report == {key: scores[key] for key in report}
    assert report["recall"] <= 1 / 3


class SoftLabels(Objective):
    def heads(self):
        return {"soft": Head("classifier", ("low", "high"))}

    def prepare(self, batch, rng):
        return Targets(batch.row_start, np.full(len(batch.row_start), 0.9))

    def judge(self, forward):
        label = forward.targets(self.name).label
        torch.testing.assert_close(label, torch.full((len(label),), 0.9))
        return forward.classify(forward.head("soft", forward.states(self.name)), label)


def test_plugin_float_labels_are_preserved(recipe_factory):
    name = f"{__name__}:SoftLabels"
    scores = dapt.train(recipe_factory(name, train={"steps": 40}))["main"][name]
    assert scores["loss"] == pytest.approx(-0.9 * np.log(0.9) - 0.1 * np.log(0.1), abs=0.01)


def test_reserved_head_name_is_rejected(build_recipe):
    with pytest.raises(UserError, match="reserves the name 'type'"):
        dapt.train(build_recipe([0, 1] * 9, head="type"))
