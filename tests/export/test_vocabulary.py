"""`dapt data vocab`, and initialization from external word vectors."""

import numpy as np
import pytest
import torch
import transformers

import dapt
from dapt.models.loading import load_model
from data_tools.common.errors import UserError
from tests.factories import CHAT, list_tokens, write_lines
from tests.runs import build_task, train_model

FREQUENT_TEXTS = ["用公积金买房", "“犇”🏠🏠", "售后和服务好，电梯和服务好，一件和服"]
DOMAIN_TEXTS = [*FREQUENT_TEXTS * 5, "罕见的VIP"]


@pytest.fixture
def adapt_vocabulary(run_command, models, tmp_path):
    def adapt_vocabulary(mode, model=models["bert"], lines=DOMAIN_TEXTS):
        output = tmp_path / mode
        options = ["--model", model, "--mode", mode, "--output", output]
        text_file = write_lines(tmp_path / "a.txt", lines)
        status, _, stderr = run_command("data", "vocab", text_file, *options)
        assert status == 0, stderr
        return output

    return adapt_vocabulary


def load_with_transformers(directory):
    options = {"trust_remote_code": True}
    model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        directory, output_loading_info=True, **options
    )
    assert not loading_info["missing_keys"]
    return transformers.AutoTokenizer.from_pretrained(directory, **options), model


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("characters", "公 积 金 “ 犇 ” 🏠 ##🏠 和 服 务 的 vip 车"),
        ("mixed", "公积金 “ 犇 ” 🏠 ##🏠 和 服务 的 vip 车"),
        ("words", "公积金 “ 犇 ” 🏠 ##🏠 和 服务 [UNK] [UNK] [UNK]"),
        ("trim", "公 积 金 [UNK] [UNK] [UNK] [UNK] 和 [UNK] [UNK] 的 vip [UNK]"),
    ],
)
def test_vocab_mode_writes_loadable_and_trainable_model(
    mode, expected, adapt_vocabulary, recipe_factory
):
    directory, sample = adapt_vocabulary(mode), "公积金“犇”🏠🏠和服务的VIP车"
    recipe = recipe_factory(model=str(directory))
    for model_directory in (directory, train_model(recipe)):
        tokenizer, model = load_with_transformers(model_directory)
        assert tokenizer.tokenize(sample) == expected.split()
        assert len(tokenizer) == model.config.vocab_size
        assert (model_directory / "vocab.txt").read_text("utf-8").count("\n") == len(tokenizer)
        assert model(**tokenizer(sample, return_tensors="pt")).logits.isfinite().all()
    token_ids = build_task(recipe).processor.vocabulary.encode_text(sample)
    assert token_ids == tokenizer(sample, add_special_tokens=False).input_ids


@pytest.mark.parametrize("family", ["bert", "generator", "nezha"])
@pytest.mark.parametrize("mode", ["mixed", "trim"])
def test_shared_tokens_keep_their_logits(mode, family, adapt_vocabulary, models, recipe_factory):
    base_directory = train_model(recipe_factory(model=str(models[family]), train={"steps": 0}))
    old_tokenizer, old_model = load_with_transformers(base_directory)
    new_tokenizer, new_model = load_with_transformers(adapt_vocabulary(mode, base_directory))
    shared_tokens = sorted(old_tokenizer.get_vocab().keys() & new_tokenizer.get_vocab().keys())

    def compute_logits(tokenizer, model):
        logits = model(**tokenizer("好的[MASK]vip", return_tensors="pt")).logits
        return logits[..., tokenizer.convert_tokens_to_ids(shared_tokens)]

    expected = compute_logits(old_tokenizer, old_model)
    torch.testing.assert_close(compute_logits(new_tokenizer, new_model), expected)


def test_new_word_is_initialized_to_mean_of_its_characters(adapt_vocabulary):
    tokenizer, model = load_with_transformers(adapt_vocabulary("mixed"))
    word_id, *character_ids = tokenizer.convert_tokens_to_ids(["公积金", *"公积金"])
    for parameter in (model.get_input_embeddings().weight, model.cls.predictions.bias):
        torch.testing.assert_close(parameter[word_id], parameter[character_ids].mean(0))
    assert tokenizer.decode([word_id]) == "公积金"


def test_trimming_preserves_classifier_predictions(adapt_vocabulary, recipe_factory):
    base_directory = train_model(recipe_factory("classify", "reviews.csv"))
    trimmed_directory = adapt_vocabulary("trim", base_directory, CHAT[:9])
    expected = dapt.load(base_directory).predict(CHAT[:9])
    trimmed = dapt.load(trimmed_directory)
    assert trimmed.predict(CHAT[:9]) == expected
    assert len(trimmed.pipeline.vocabulary.tokens) < len(list_tokens()) / 2


def test_vocab_rejects_existing_output_directory(run_command, models, data):
    options = ["--model", models["bert"], "--output", models["ernie"]]
    assert "already exists" in run_command("data", "vocab", data / "chat.txt", *options)[2]


def test_word_vectors_are_projected_and_added(recipe_factory, models, vocabulary, tmp_path):
    known_tokens, vectors = "房子看好", np.array([[1, 0], [1, 0], [0, 2], [-1, 1]])
    lines = [f"{token} {x} {y} " for token, (x, y) in zip(known_tokens, vectors, strict=True)]
    file = write_lines(tmp_path / "vectors.txt", ["5 2", "不在词表 9 9", *lines])
    recipe = recipe_factory(embeddings=str(file), embeddings_weight=0.5, train={"steps": 0})
    base_embeddings, embeddings = (
        load_model(directory).encoder.embeddings.words.weight.detach()
        for directory in (models["bert"], train_model(recipe))
    )
    ids, deltas = vocabulary.encode_text(known_tokens), embeddings - base_embeddings
    assert sorted(deltas.any(1).nonzero()[:, 0].tolist()) == sorted(ids)
    centered, base_rows = vectors - vectors.mean(0), base_embeddings[ids].numpy()
    projected = centered @ np.linalg.lstsq(centered, base_rows)[0]
    expected = 0.5 * projected * np.linalg.norm(base_rows) / np.linalg.norm(projected)
    np.testing.assert_allclose(deltas[ids], expected, atol=1e-6)

    write_lines(file, [*lines, "的 1"])
    with pytest.raises(UserError, match=r"embeddings \(its contents\) changed"):
        dapt.train(recipe)
    with pytest.raises(UserError, match="line 5: expected a word and 2 numbers"):
        dapt.train(recipe_factory(embeddings=str(file)))
