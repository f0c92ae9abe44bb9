"""ONNX exports run in onnxruntime and match the predictions of `dapt.load`."""

import json

import numpy as np
import pytest
import transformers
from scipy.special import softmax

import dapt
from tests.factories import CHAT, ROOT
from tests.inference.test_classification import get_probabilities
from tests.runs import train_model

onnxruntime = pytest.importorskip(
    "onnxruntime", reason="onnxruntime is not installed; it has no build for Python 3.15"
)
PAIRS = [(CHAT[0], "房子很好"), ("".join(CHAT[:6]), "车位太差"), ("好", "好")]


@pytest.fixture
def export_model(run_command, recipe_factory, models, tmp_path):
    """Trains and exports a model. Returns its predictor, and a function for its ONNX logits."""

    def export_model(family, objective, source, *options):
        train = {"steps": 12, "learning_rate": 5e-3, "keep": "last"}
        recipe = recipe_factory(
            objective, source, train=train, model=str(models[family]), max_length=128
        )
        directory = train_model(recipe)
        result = run_command("export", directory, tmp_path, "--format", "onnx", *options)
        assert result == (0, "", "")
        assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)

        def compute_logits(inputs):
            return session.run(None, dict(tokenizer(inputs, padding=True, return_tensors="np")))[0]

        return dapt.load(directory), compute_logits

    return export_model


@pytest.mark.parametrize(
    ("family", "pooling", "options"), [("nezha", "cls", []), ("bert", "mean", ["--int8"])]
)
def test_onnx_pair_probabilities_match_predictor(family, pooling, options, export_model):
    objective = {"name": "match", "pooling": pooling}
    model, compute_logits = export_model(family, objective, "pairs.csv", *options)
    tolerance = 0.01 if options else 1e-5
    for inputs in (PAIRS, PAIRS[2:]):
        expected = get_probabilities(model.predict(inputs))
        np.testing.assert_allclose(softmax(compute_logits(inputs), 1), expected, atol=tolerance)


def test_onnx_reply_logits_are_mean_of_token_logits(export_model):
    model, compute_logits = export_model("bert", "match", "dialogues.jsonl")
    token_logits = compute_logits([("你好", "房子很好[SEP]太差")])[0]
    reply_logits = [token_logits[4:8].mean(0), token_logits[9:11].mean(0)]
    dialogue = {"query": "你好", "replies": ["房子很好", "太差"]}
    expected = get_probabilities(model.predict(dialogue))
    np.testing.assert_allclose(softmax(reply_logits, 1), expected, atol=1e-5)


def test_onnx_punctuation_probabilities_match_pipeline(export_model, tmp_path):
    model, compute_logits = export_model("electra", "punctuation", "marks.txt")
    ((_, expected),) = model.pipeline.compute_token_outputs(["房子和车位还有吗"])
    token_logits = compute_logits(["房子和车位还有吗", "好" * 20])[0, 1:9]
    np.testing.assert_allclose(softmax(token_logits, 1), expected, atol=1e-5)
    assert json.loads((tmp_path / "task.json").read_text("utf-8"))["labels"] == ["none", *"，。？"]


@pytest.mark.parametrize("flag", ["--int8", "--packed"])
def test_export_rejects_onnx_flags_without_onnx(flag, run_command, models, tmp_path):
    assert "goes with --format onnx" in run_command("export", models["bert"], tmp_path, flag)[2]
