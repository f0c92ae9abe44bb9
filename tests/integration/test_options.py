"""Options that no other test covers."""

import json

import pytest
import torch
import transformers

import dapt
from dapt.models.loading import load_model
from data_tools.common.errors import UserError
from tests.factories import CHAT, write_lines
from tests.objectives.test_masking import sample_masked_batch
from tests.runs import build_task, read_log_entries, train_model


def test_masking_and_shuffling_rates_are_applied(recipe_factory, vocabulary):
    recipe = recipe_factory({"name": "mlm", "rate": 0.4, "masked": 1, "random": 0})
    batch, is_target = sample_masked_batch(recipe, "mlm")
    assert is_target[batch.is_text].mean() == pytest.approx(0.4, abs=0.01)
    assert (batch.ids[is_target] == vocabulary.mask_id).all()

    def count_shuffled_tokens(rate):
        recipe = recipe_factory({"name": "word_order", "rate": rate})
        _, is_shuffled = sample_masked_batch(recipe, "word_order")
        return is_shuffled.sum()

    assert count_shuffled_tokens(1) == pytest.approx(10 * count_shuffled_tokens(0.1), rel=0.1)


def test_positive_label_and_threshold_determine_predictions(recipe_factory):
    objective = {"name": "match", "positive": "0", "threshold": 0}
    model = dapt.load(train_model(recipe_factory(objective, "pairs.csv")))
    assert {result["label"] for result in model.predict([("好", text) for text in CHAT])} == {"0"}


def test_tasks_with_same_head_name_share_head(recipe_factory):
    def build_tasks(**options):
        objective = {"name": "match", "head": "both"}
        return {
            "pairs": {"data": "pairs.csv", "objectives": objective},
            "dialogues": {"data": "dialogues.jsonl", "objectives": objective | options},
        }

    unused_heads = load_model(train_model(recipe_factory(tasks=build_tasks()))).unused_heads
    assert set(unused_heads) == {"both", "vocabulary", "pooler", "next_sentence"}
    with pytest.raises(UserError, match="'both' is shared"):
        dapt.train(recipe_factory(tasks=build_tasks(labels=["0", "1", "2"])))


def test_ner_tags_and_punctuation_boost_are_applied(recipe_factory):
    tags = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
    task = build_task(recipe_factory({"name": "ner", "tags": tags}, "names.bio"))
    assert task.processor.heads["model"]["ner"].labels == tuple(tags)
    model = dapt.load(
        train_model(recipe_factory({"name": "punctuation", "boost": 1e6}, "marks.txt"))
    )
    assert len(model.punctuate("房子和车位")) == 10


def test_monitor_keeps_lowest_loss_and_epochs_set_training_length(recipe_factory):
    train = {"steps": None, "epochs": 2, "learning_rate": 0.01, "evaluate_every": 10, "threads": 1}
    task_options = {"validation": "chat.txt"}  # Its loss increases as the model fits marks.txt.
    recipe = recipe_factory("wwm", "marks.txt", task_options, train | {"monitor": "main.wwm.loss"})
    best_loss = dapt.train(recipe)["main"]["wwm"]["loss"]
    entries = read_log_entries(recipe)
    validations = [entry["validation"] for entry in entries if "validation" in entry]
    losses = [scores["main"]["wwm"]["loss"] for scores in validations]
    assert best_loss == min(losses[1:]) != losses[-1]
    epoch_count = entries[-2]["tokens"] / build_task(recipe).sampler.tokens_per_epoch
    assert 1.99 <= epoch_count < 2.1
    with pytest.raises(UserError, match=r"Did you mean 'main\.wwm\.loss'"):
        dapt.train(recipe_factory(train={"monitor": "main.wwm.los"}))


def test_untied_decoder_is_trained_and_saved(models, recipe_factory, tmp_path):
    config = transformers.AutoConfig.from_pretrained(models["bert"], tie_word_embeddings=False)
    config.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_bytes((models["bert"] / "vocab.txt").read_bytes())
    directory = train_model(recipe_factory(model=str(tmp_path), random_weights=True))
    reference_model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
    reference_decoder = reference_model.get_output_embeddings()
    head_tensors = load_model(directory).unused_heads["vocabulary"].tensors
    assert torch.equal(reference_decoder.weight, head_tensors["decoder.weight"])
    assert torch.equal(reference_decoder.bias, head_tensors["bias"])
    assert reference_decoder.bias.any(), "the bias starts at zero"
    assert not torch.equal(reference_decoder.weight, reference_model.get_input_embeddings().weight)


def test_reader_and_runtime_options_are_applied(run_command, recipe_factory, tmp_path):
    model, file = train_model(recipe_factory("match", "pairs.csv")), tmp_path / "a.csv"
    file.write_bytes("甲,乙,結果\n房子,很好,1\n房子,太差,0\n".encode("big5"))
    reader_options = ["--text", "甲", "--text", 1, "--encoding", "big5", "--task", "main"]
    report = json.loads(run_command("evaluate", model, file, *reader_options, "--label", "結果")[1])
    assert report["count"] == 2
    queries = write_lines(tmp_path / "q.tsv", ["1\t房子"])
    reply_options = ["--replies", write_lines(tmp_path / "r.tsv", ["1\t0\t很好", "1\t1\t太差"])]
    runtime_options = ["--precision", "bf16", "--batch-tokens", 8]

    def predict_probabilities(*arguments):
        stdout = run_command("predict", model, *arguments)[1]
        return [json.loads(line)["probabilities"]["1"] for line in stdout.splitlines()]

    fp32_probabilities = predict_probabilities(file, *reader_options)
    bf16_probabilities = predict_probabilities(queries, *reply_options, *runtime_options)
    assert fp32_probabilities != bf16_probabilities == pytest.approx(fp32_probabilities, abs=0.01)


def test_data_command_options_are_applied(run_command, data, tmp_path):
    length_options = ["--min-count", 2, "--keep-phrases", "--min-length", 3, "--max-length", 3]
    words = run_command("data", "new-words", data / "chat.txt", *length_options)[1].split()
    assert {len(word) for word in words} == {3}
    file = write_lines(tmp_path / "a.txt", ["So it is, is it? It is."])
    corrupt_command = ["data", "corrupt", file, "--marks", "english"]
    assert run_command(*corrupt_command, "--how", "commas")[1] == "So it is, is it, It is,\n"
    assert run_command(*corrupt_command, "--rate", 0)[1] == file.read_text()
