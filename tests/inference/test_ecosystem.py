"""`model/` in transformers and sentence-transformers, its model card, and hub downloads."""

import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import dapt
from dapt.artifacts.model_directory import find_model
from tests.factories import CHAT
from tests.runs import train_model

TEXT, PAIRS = "张三去了北京房子很好", [(CHAT[0], "房子很好"), (CHAT[1], "太差")]
MULTI_LABEL = {"name": "classify", "multi_label": True}


@pytest.mark.parametrize(
    ("family", "objective", "source"),
    [
        ("bert", "ner", "names.bio"),
        ("nezha", "punctuation", "marks.txt"),
        ("electra", "ner", "names.bio"),
    ],
)
def test_token_classification_pipeline_gives_same_probabilities(
    family, objective, source, recipe_factory, models
):
    directory = train_model(recipe_factory(objective, source, model=str(models[family])))
    tag = transformers.pipeline(
        "token-classification", str(directory), trust_remote_code=True, device="cpu"
    )
    pipeline = dapt.load(directory).pipeline
    ((_, expected),) = pipeline.compute_token_outputs([TEXT])
    tokens, labels = tag(TEXT, ignore_labels=[]), ["O", *pipeline.spec.labels[1:]]
    assert [token["entity"] for token in tokens] == [labels[i] for i in expected.argmax(1)]
    np.testing.assert_allclose([token["score"] for token in tokens], expected.max(1), atol=1e-5)
    assert tag.tokenizer.model_max_length == 160
    assert ModelCard.load(directory / "README.md").data.pipeline_tag == "token-classification"


@pytest.mark.parametrize(
    ("objective", "source"), [("similarity", "pairs.csv"), ("regress", "scores.csv")]
)
def test_cross_encoder_gives_same_outputs(objective, source, recipe_factory):
    from sentence_transformers import CrossEncoder

    directory = train_model(recipe_factory(objective, source))
    results = dapt.load(directory).predict(PAIRS)
    expected = [r["score"] if "score" in r else list(r["probabilities"].values()) for r in results]
    actual = CrossEncoder(str(directory), device="cpu").predict(
        PAIRS, apply_softmax=objective != "regress"
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_text_classification_pipeline_gives_multi_label_probabilities(recipe_factory):
    directory = train_model(recipe_factory(MULTI_LABEL, "topics.jsonl"))
    (scores,) = transformers.pipeline(
        "text-classification", str(directory), top_k=None, device="cpu"
    )([TEXT])
    (result,) = dapt.load(directory).predict([TEXT])
    assert {s["label"]: s["score"] for s in scores} == pytest.approx(
        result["probabilities"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("family", "objective", "source"),
    [
        ("electra", "match", "dialogues.jsonl"),
        ("bert", {"name": "ner", "tagger": "bilstm_crf"}, "names.bio"),
    ],
)
def test_head_without_stock_class_fails_to_load_instead_of_being_random(
    family, objective, source, recipe_factory, models
):
    directory = train_model(
        recipe_factory(objective, source, train={"steps": 0}, model=str(models[family]))
    )
    for name in ("AutoModelForSequenceClassification", "AutoModelForTokenClassification"):
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            getattr(transformers, name).from_pretrained(directory)
    assert (
        transformers.AutoModel.from_pretrained(directory)(torch.tensor([[4, 5]]))[0]
        .isfinite()
        .all()
    )
    card, namespace = ModelCard.load(directory / "README.md"), {"MODEL": directory}
    *imports, call = card.text.split("```python\n")[1].split("\n```")[0].splitlines()
    exec("\n".join(imports), namespace)
    assert eval(call, namespace)[0]["row"] == 0 and source in card.text


def test_adapted_sentence_transformers_model_keeps_its_pooling(recipe_factory, models, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Transformer(str(models["bert"]), max_seq_length=12),
        modules.Pooling(32, "cls"),
    ]
    SentenceTransformer(modules=layers, device="cpu").save(str(tmp_path), create_model_card=False)
    directory = train_model(recipe_factory(model=str(tmp_path)))
    oracle = SentenceTransformer(str(directory), device="cpu")
    assert (oracle.max_seq_length, oracle[1].pooling_mode) == (12, "cls")
    expected = oracle.encode(CHAT[:9], normalize_embeddings=True)
    np.testing.assert_allclose(dapt.load(directory).embed_texts(CHAT[:9]), expected, atol=1e-5)


def test_hub_download_completes_a_partial_cache(recipe_factory, models, tmp_path, monkeypatch):
    recipe = recipe_factory(
        "classify", "reviews.csv", train={"folds": 2}, model=str(models["nezha"])
    )
    published = train_model(recipe)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(published / name, tmp_path)

    def download_snapshot(name, allow_patterns, local_files_only):
        for path in () if local_files_only else filter(lambda p: p.is_file(), published.rglob("*")):
            if any(
                fnmatch(relative := str(path.relative_to(published)), p) for p in allow_patterns
            ):
                (tmp_path / relative).parent.mkdir(exist_ok=True)
                shutil.copy(path, tmp_path / relative)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert (find_model("owner/name") / "modeling_nezha.py").exists()
    assert dapt.load("owner/name").predict(CHAT[:3]) == dapt.load(published).predict(CHAT[:3])
    card = ModelCard.load(train_model(recipe_factory(model="owner/name")) / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("owner/name", "fill-mask")


def test_evaluate_lists_entity_errors_and_scores_by_label(recipe_factory, run_command, tmp_path):
    directory = train_model(recipe_factory("ner", "names.bio", train={"steps": 60}))
    rows = [
        {"text": "张三去了北京", "entities": [[0, 2, "PER"], [4, 6, label]]}
        for label in ("LOC", "PER")
    ]
    (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = json.loads(run_command("evaluate", directory, path, "--errors", 5)[1])
    (error,) = report["errors"]
    assert (error["line"], error["missed"][0]["label"], error["spurious"][0]["label"]) == (
        2,
        "PER",
        "LOC",
    )
    assert report["labels"]["PER"] == pytest.approx(
        {"precision": 1, "recall": 2 / 3, "f1": 0.8, "count": 3}
    )


def test_evaluate_lists_punctuation_errors_with_context(punctuation_model):
    report = punctuation_model.evaluate(["因为房子。很好所以车位不错。"], errors=5)
    assert [(e["texts"], e["label"], e["predicted"]) for e in report["errors"]] == [
        (["因为房子很好", "所以车位不错"], "none", "，"),
        (["因为房子", "很好所以车位不错"], "。", "none"),
    ]
