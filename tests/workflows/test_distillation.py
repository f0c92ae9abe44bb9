"""`distill`, from the teachers' cached probabilities to the student's predictions."""

import json
import shutil

import numpy as np
import pytest
import torch

import dapt
from dapt.config.recipe import load_recipe
from dapt.inference.backends.torch_backend import TorchBackend
from dapt.models.device import copy_to_device
from dapt.training.model_builder import build_train_module
from dapt.training.run_config import build_run_config
from dapt.workflows import distillation
from data_tools.common.errors import UserError
from data_tools.readers import read_records
from data_tools.readers.source import Source
from tests.factories import write_lines, write_objects
from tests.objectives.batches import sample_packed_batch
from tests.runs import train_model

PROMPT = {"name": "prompt", "template": "{b}[SEP]{a}[MASK]", "words": {"0": "错", "1": "对"}}
TEACHERS = {
    "texts": ("classify", "reviews.csv"),
    "pairs": ("match", "pairs.csv"),
    "replies": ("match", "dialogues.jsonl"),
    "prompt": (PROMPT, "pairs.csv"),
    "punctuation": ("punctuation", "marks.txt"),
    "ner": ("ner", "names.bio"),
    "crf": ({"name": "ner", "tagger": "bilstm_crf"}, "names.bio"),
}
TRAIN = {"steps": 100, "learning_rate": 6e-3}


@pytest.fixture(scope="module")
def get_teacher(recipe_factory):
    directories = {}

    def get_teacher(name):
        if name not in directories:
            directories[name] = str(train_model(recipe_factory(*TEACHERS[name], train=TRAIN)))
        return directories[name]

    return get_teacher


def read_inputs(name, data):
    """Return the teacher's training texts without their labels, as `predict` takes them."""
    texts = [record.texts for record in read_records(Source(path=data / TEACHERS[name][1]))]
    if name == "replies":
        return [{"query": query, "replies": replies} for query, *replies in texts]
    if name == "punctuation":
        return [text.translate(dict.fromkeys(map(ord, "，。？"))) for (text,) in texts]
    return [{"text_a": row[0], "text_b": row[1]} if row[1:] else row[0] for row in texts]


def build_recipe(recipe_factory, teacher, source, train=None, **options):
    objective = {"name": "distill", "teacher": teacher, **options}
    return recipe_factory(objective, str(source), train=TRAIN | (train or {}), layers=1)


def load_task(recipe):
    return distillation.add_soft_labels(build_run_config(load_recipe(recipe))).first_task


def list_probabilities(model, inputs):
    return np.array([[*result["probabilities"].values()] for result in model.predict(inputs)])


@pytest.mark.parametrize("name", TEACHERS)
def test_student_follows_its_teacher_from_unlabelled_data(
    name, get_teacher, recipe_factory, data, tmp_path
):
    inputs = read_inputs(name, data)
    unlabelled, unseen = write_objects(tmp_path / "a.jsonl", inputs[30:]), inputs[:30]
    student = dapt.load(train_model(build_recipe(recipe_factory, get_teacher(name), unlabelled)))
    teacher = dapt.load(get_teacher(name))
    assert student.pipeline.spec.decoder == teacher.pipeline.spec.decoder
    if student.pipeline.spec.pipeline == "classification":
        actual, expected = (list_probabilities(model, unseen)[:, 1] for model in (student, teacher))
        assert np.corrcoef(actual, expected)[0, 1] > 0.85
    else:
        assert student.evaluate(data / TEACHERS[name][1])["f1"] > 0.85


def test_soft_labels_are_the_mean_of_teachers_with_other_layouts(get_teacher, recipe_factory, data):
    teachers = [get_teacher(name) for name in ("replies", "pairs", "prompt")]
    corpus = load_task(build_recipe(recipe_factory, teachers, "dialogues.jsonl")).training
    outputs = [list_probabilities(dapt.load(model), data / "dialogues.jsonl") for model in teachers]
    actual = corpus.soft_labels[corpus.record_start_type == 0]
    np.testing.assert_allclose(actual, np.mean(outputs, 0), atol=1e-5)


def test_loss_mixes_gold_and_tempered_teacher(get_teacher, recipe_factory, data, tmp_path):
    rows = [
        {"text": text, "label": "好" if index % 2 else None}
        for index, text in enumerate(read_inputs("texts", data))
    ]
    recipe = build_recipe(
        recipe_factory,
        get_teacher("texts"),
        write_objects(tmp_path / "a.jsonl", rows),
        temperature=2,
    )
    config = distillation.add_soft_labels(build_run_config(load_recipe(recipe)))
    task, module = config.first_task, build_train_module(config, None).eval()
    module.model.heads["classify_of_main"].out.weight.data *= 50
    batch = copy_to_device(sample_packed_batch(task, 300), module.device)
    output = module("main", batch)[1]["distill"]

    segments = task.sample_batch(1, range(300)).batch.rows.segment[batch.targets["distill"].index]
    gold = torch.from_numpy(task.training.label[segments]).long()
    logits, teacher = output.outputs.log(), torch.tensor(task.training.soft_labels[segments]).log()
    soft = 4 * torch.nn.functional.cross_entropy(
        logits / 2, (teacher / 2).softmax(1), reduction="none"
    )
    hard = torch.nn.functional.cross_entropy(logits, gold.clamp(min=0), reduction="none")
    assert set(gold.tolist()) == {-1, task.training.label_names.index("好")}
    torch.testing.assert_close(output.loss, torch.where(gold < 0, soft, (soft + hard) / 2).sum())


def test_only_a_file_with_punctuation_has_gold_tags(get_teacher, recipe_factory, data, tmp_path):
    recipe = build_recipe(recipe_factory, get_teacher("punctuation"), "marks.txt")
    unpunctuated = write_lines(tmp_path / "a.txt", read_inputs("punctuation", data)[:5])
    recipe["tasks"]["main"]["data"] = ["marks.txt", str(unpunctuated)]
    corpus = load_task(recipe).training
    token_count = corpus.length[-5:].sum()
    assert (corpus.tags[-token_count:] == -1).all() and (corpus.tags[:-token_count] >= 0).all()


def test_teacher_runs_once_and_an_interrupted_job_keeps_its_chunks(
    get_teacher, recipe_factory, tmp_path, monkeypatch
):
    teacher, calls, compute_outputs = get_teacher("pairs"), [], TorchBackend.compute_outputs

    def count_calls(backend, batch):
        calls.append(batch)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return compute_outputs(backend, batch)

    expected = load_task(build_recipe(recipe_factory, teacher, "pairs.csv")).training.soft_labels
    recipe = build_recipe(recipe_factory, teacher, "pairs.csv") | {"cache": str(tmp_path)}
    monkeypatch.setattr(distillation, "CHUNK_TOKENS", 1000)
    monkeypatch.setattr(TorchBackend, "compute_outputs", count_calls)
    with pytest.raises(KeyboardInterrupt):
        load_task(recipe)
    np.testing.assert_allclose(load_task(recipe).training.soft_labels, expected, atol=1e-5)
    np.testing.assert_equal(calls[3].input_ids, calls[2].input_ids)
    calls.clear()
    load_task(recipe)
    assert not calls and len(list(tmp_path.glob("teachers/*.npy"))) == 1


def test_run_depends_on_the_teachers_weights_and_not_its_path(
    get_teacher, recipe_factory, tmp_path
):
    recipe = build_recipe(recipe_factory, get_teacher("pairs"), "pairs.csv", {"steps": 1})
    scores, key = dapt.train(recipe), "tasks.main.objectives.teacher"
    assert (
        dapt.train(recipe, [f"{key}={shutil.copytree(get_teacher('pairs'), tmp_path / 'copy')}"])
        == scores
    )
    with pytest.raises(UserError, match=r"teacher \(its weights\) changed"):
        dapt.train(recipe, [f"{key}={get_teacher('prompt')}"])


def test_classifier_may_have_another_vocabulary_than_its_teacher(
    get_teacher, recipe_factory, data, run_command, tmp_path
):
    teacher, model = get_teacher("texts"), tmp_path / "trimmed"
    run_command(
        "data",
        "vocab",
        data / "reviews.csv",
        "--model",
        teacher,
        "--mode",
        "trim",
        "--output",
        model,
    )
    expected, actual = (
        load_task(
            build_recipe(recipe_factory, teacher, "reviews.csv") | {"model": str(start)}
        ).training
        for start in (teacher, model)
    )
    assert not np.array_equal(actual.ids, expected.ids)
    np.testing.assert_array_equal(actual.soft_labels, expected.soft_labels)


def test_check_runs_no_teacher(get_teacher, recipe_factory, run_command, tmp_path):
    recipe = build_recipe(recipe_factory, get_teacher("pairs"), "pairs.csv") | {
        "cache": str(tmp_path)
    }
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert run_command("check", path)[0] == 0
    assert not (tmp_path / "teachers").exists()


def test_unsuitable_teachers_and_data_are_rejected(get_teacher, recipe_factory, models):
    pairs, texts = get_teacher("pairs"), get_teacher("texts")
    recipes_by_message = {
        "is not fine-tuned": build_recipe(recipe_factory, str(models["bert"]), "pairs.csv"),
        "need the same task and labels": build_recipe(recipe_factory, [pairs, texts], "pairs.csv"),
        "distill needs pairs or dialogues": build_recipe(recipe_factory, pairs, "chat.txt"),
        "has no task 'other'": build_recipe(
            recipe_factory, pairs, "pairs.csv", teacher_task="other"
        ),
        "folds needs exactly one": build_recipe(recipe_factory, pairs, "pairs.csv", {"folds": 2}),
    }
    for message, recipe in recipes_by_message.items():
        with pytest.raises(UserError, match=message):
            dapt.train(recipe)
