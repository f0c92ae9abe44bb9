"""Automatic splits do not leak, and the overlap of a user-provided split is reported."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import dapt
from dapt.config.recipe import load_recipe
from dapt.training import splitting
from dapt.training.run_config import build_run_config
from tests.factories import CHAT, write_lines, write_objects
from tests.runs import build_task


def get_texts(corpus):
    return set(corpus.digest[corpus.segments][corpus.length[corpus.segments] > 0].tolist())


def get_questions(corpus):
    return set(corpus.digest[corpus.first_segment].tolist())


def get_pairs(corpus):
    return set(
        map(frozenset, zip(corpus.digest[corpus.first_segment], corpus.second_digest, strict=True))
    )


def get_groups(corpus):
    return set(corpus.group[corpus.first_segment].tolist())


def list_splits(recipe):
    """Return the task with the automatic split, then the task of each of three folds."""
    with_folds = load_recipe(recipe, ["train.folds=3"])
    return [
        build_task(recipe),
        *(build_run_config(with_folds, index).tasks["main"] for index in range(3)),
    ]


def write_pairs(path, pairs, **columns):
    rows = (
        {"text_a": first, "text_b": second, "label": index % 2}
        | {name: values[index] for name, values in columns.items()}
        for index, (first, second) in enumerate(pairs)
    )
    return str(write_objects(path, rows))


def test_split_keeps_pairs_with_common_text_together(recipe_factory, tmp_path):
    pairs = [(f"问{i // 4}", f"问{i // 4}的{i}") for i in range(200)]
    pairs += [(f"问{i // 4}的 {i}", f"答{i}") for i in range(0, 200, 3)]
    tasks = list_splits(recipe_factory("match", write_pairs(tmp_path / "a.jsonl", pairs)))
    for task in tasks:
        assert len(task.validation.first_segment) > 20
        assert len(task.training.first_segment) + len(task.validation.first_segment) == len(pairs)
        assert not get_texts(task.training) & get_texts(task.validation)
    assert sum(len(task.validation.first_segment) for task in tasks[1:]) == len(pairs)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("user_count", [0, 12, 300])
def test_split_keeps_groups_questions_and_swapped_pairs_together(
    seed, user_count, recipe_factory, tmp_path
):
    rng = random.Random(seed)
    pairs = [[f"问{rng.randrange(200 * (seed + 1))}" for _ in "ab"] for _ in range(300)]
    pairs += [pair[::-1] for pair in rng.sample(pairs, 50 * seed)]
    users = [rng.randrange(user_count or 1) for _ in pairs]
    source = {"path": write_pairs(tmp_path / "a.jsonl", pairs, user=users)}
    for task in list_splits(
        recipe_factory("match", source | ({"group": "user"} if user_count else {}))
    ):
        assert len(task.validation.first_segment)
        for get_keys in [get_questions, get_pairs, *[get_groups] * bool(user_count)]:
            assert not get_keys(task.training) & get_keys(task.validation)


def test_generic_replies_do_not_link_questions(recipe_factory):
    task = build_task(recipe_factory("match", "pairs.csv"))
    assert 0.08 < len(task.validation.first_segment) / len(task.training.first_segment) < 0.13
    assert not get_questions(task.training) & get_questions(task.validation)


@pytest.mark.parametrize("layout", ["json", "tables"])
def test_dialogues_are_split_by_group(layout, recipe_factory, tmp_path):
    entry = {"replies": ["有的", "好"], "labels": [1, 0]}
    rows = ({"query": f"问{i}", "user": f"u{i // 10}"} | entry for i in range(200))
    source = {"path": write_objects(tmp_path / "a.jsonl", rows)}
    if layout == "tables":
        queries = ["user\tqid\ttext", *(f"u{i // 10}\t{i}\t问{i}" for i in range(200))]
        replies = (f"{i // 2}\t{i % 2}\t有的\t{i % 2}" for i in range(400))
        source = {"queries": write_lines(tmp_path / "q.tsv", queries)}
        source["replies"] = write_lines(tmp_path / "r.tsv", replies)
    for task in list_splits(recipe_factory("match", source | {"group": "user"})):
        assert len(get_groups(task.training) ^ get_groups(task.validation)) == 20


@pytest.mark.parametrize("repeat_count", [1, 4])
def test_split_of_long_documents_is_disjoint_and_covers_file(
    repeat_count, recipe_factory, tmp_path
):
    lines = [CHAT[i % 9] if i % 10 == 0 else f"第{i}句" for i in range(4000)] * repeat_count
    random.Random(0).shuffle(lines)
    path = write_lines(tmp_path / "a.txt", [*lines[:1500], "", *lines[1500:]])
    task = build_task(recipe_factory(source=str(path)))
    assert not get_texts(task.training) & get_texts(task.validation)
    assert len(task.validation.segments) > 0.03 * len(lines)
    assert np.histogram(task.validation.segments, 4, (0, len(lines)))[0].min() > 0


def test_split_keeps_short_documents_unsplit(recipe_factory, tmp_path):
    lines = (f"第{i}句" + "\n" * (i % 12 == 11) for i in range(2400))
    task = build_task(recipe_factory(source=str(write_lines(tmp_path / "a.txt", lines))))
    assert set(task.validation.segment_count) == {12}


@pytest.mark.parametrize("held_fold", [None, 0, 2])
def test_training_excludes_validation_data_of_other_tasks(held_fold, recipe_factory, tmp_path):
    pairs = [(f"甲{index}", f"乙{index}") for index in range(300)]
    tasks = {
        "main": {"data": write_pairs(tmp_path / "a.jsonl", pairs), "objectives": "match"},
        "swapped": {"data": write_pairs(tmp_path / "b.jsonl", [p[::-1] for p in pairs[50:]])},
        "lines": {"data": str(write_lines(tmp_path / "c.txt", next(zip(*pairs, strict=True))))},
    }
    tasks["swapped"]["objectives"], tasks["lines"]["objectives"] = "similarity", "wwm"
    recipe = load_recipe(
        recipe_factory(tasks=tasks, train={"folds": None if held_fold is None else 3})
    )
    main, swapped, lines = build_run_config(recipe, held_fold).tasks.values()
    for first, second in ((main, swapped), (swapped, main)):
        assert not get_pairs(first.validation) & get_pairs(second.training)
    for first, second in ((main, lines), (lines, main)):
        assert not get_questions(first.validation) & get_questions(second.training)


def test_split_of_mined_pairs_has_disjoint_texts(recipe_factory, run_command, tmp_path):
    rows = ({"question": f"{CHAT[i % 30]}{i}", "intent": f"k{i % 30}"} for i in range(600))
    path = tmp_path / "pairs.jsonl"
    run_command("data", "pairs", write_objects(tmp_path / "faq.jsonl", rows), "--output", path)
    pairs = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    assert [pair["label"] for pair in pairs] == [1, 0] * 600
    for pair in pairs:
        stems = {pair[key].rstrip("0123456789") for key in ("text_a", "text_b")}
        assert (len(stems) == 1) == pair["label"]
    for task in list_splits(recipe_factory("match", str(path))):
        assert not get_texts(task.training) & get_texts(task.validation)


@pytest.mark.parametrize("folds", [None, 2])
def test_validation_file_overlap_is_reported_with_scores(folds, recipe_factory, tmp_path, capfd):
    pairs = [(f"甲{index}", f"乙{index}") for index in range(100)]
    validation = write_pairs(tmp_path / "b.jsonl", [pair[::-1] for pair in pairs[70:]] + pairs[:10])
    source = write_pairs(tmp_path / "a.jsonl", pairs[10:])
    recipe = recipe_factory("match", source, {"validation": validation}, {"folds": folds})
    dapt.train(recipe)
    assert "75.0% of the validation file is in training too" in capfd.readouterr().err
    result = json.loads(Path(recipe["output"], "result.json").read_text())
    assert result["main"]["match"]["validation_in_training_share"] == 0.75


def test_run_keeps_split_and_settings_when_defaults_change(recipe_factory, monkeypatch):
    recipe = recipe_factory("match", "pairs.csv", max_length=None)
    recipe["train"] = {"precision": "fp32"}
    before = build_run_config(load_recipe(recipe))
    dapt.train(recipe)
    monkeypatch.setattr(splitting, "LABELLED_BUDGET", (0.5, 10**6))
    monkeypatch.setattr("dapt.config.defaults.DEFAULT_MAX_LENGTH", 64)
    monkeypatch.setattr("dapt.config.defaults.DEFAULT_EPOCHS", 1)
    after = build_run_config(load_recipe(recipe))
    assert (after.max_length, after.steps) == (before.max_length, before.steps)
    assert np.array_equal(
        *(config.tasks["main"].validation.first_segment for config in (before, after))
    )
