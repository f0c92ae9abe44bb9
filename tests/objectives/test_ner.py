"""The CRF, named entities, and the adversary."""

from itertools import product

import pytest
import torch

import dapt
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.crf import CRF, BiLSTMCRF
from dapt.objectives import adversary
from tests.objectives.batches import build_module_and_batch
from tests.runs import train_model

ADVERSARIAL_TASKS = {
    "marks": {"data": "marks.txt", "objectives": ["punctuation", "adversary"]},
    "names": {"data": "names.bio", "objectives": ["ner", "adversary"]},
}


@pytest.mark.parametrize("seed", range(5))
def test_crf_matches_brute_force(seed):
    torch.manual_seed(seed)
    crf, lengths = CRF(3), torch.tensor([4, 1, 3, 2])
    for parameter in crf.parameters():
        parameter.data.normal_(std=0.05)
    emissions, tags = torch.randn(4, 4, 3), torch.randint(3, (4, 4))
    mask = torch.arange(4) < lengths[:, None]
    log_likelihoods = crf.compute_log_likelihood(emissions, tags, mask)
    best_paths = crf.decode_viterbi(emissions, mask)
    transitions, start_scores, end_scores = crf.get_transition_scores()
    for row, length in enumerate(lengths.tolist()):
        paths = list(product(range(3), repeat=length))
        scores = torch.stack(
            [
                start_scores[path[0]]
                + sum(emissions[row, index, tag] for index, tag in enumerate(path))
                + sum(transitions[path[index - 1], path[index]] for index in range(1, length))
                + end_scores[path[-1]]
                for path in paths
            ]
        )
        path_index = paths.index(tuple(tags[row, :length].tolist()))
        torch.testing.assert_close(log_likelihoods[row], scores.log_softmax(0)[path_index])
        assert tuple(best_paths[row, :length].tolist()) == paths[scores.argmax()]


def test_tagger_processes_rows_independently(models):
    torch.manual_seed(0)
    tagger = BiLSTMCRF(EncoderConfig.from_directory(models["bert"]), 3)
    rows = [(torch.randn(n, 32), torch.arange(n), torch.randint(3, (n,))) for n in (2, 6, 1)]

    def run_tagger(hidden_states, offsets, tags, max_shape):
        emissions = tagger(hidden_states, offsets, max_shape)
        return emissions.compute_loss(tags), emissions.decode_tags()

    loss, tags = run_tagger(*map(torch.cat, zip(*rows, strict=True)), (4, 8))
    single_row_results = [run_tagger(*row, (1, len(row[0]))) for row in rows]
    torch.testing.assert_close(loss, sum(row_loss for row_loss, _ in single_row_results))
    assert torch.equal(tags, torch.cat([row_tags for _, row_tags in single_row_results]))


@pytest.mark.parametrize("tagger", ["linear", "bilstm_crf"])
def test_ner_learns_entities_and_returns_input_offsets(tagger, recipe_factory, data):
    train = {"steps": 50, "learning_rate": 0.01}
    recipe = recipe_factory({"name": "ner", "tagger": tagger}, "names.bio", train=train)
    model = dapt.load(train_model(recipe))
    assert model.evaluate(data / "names.bio")["f1"] > 0.95
    result, empty_result = model.predict([" 王小明去了 北京学校", ""])
    assert result["entities"] == [
        {"text": "王小明", "label": "PER", "start": 1, "end": 4},
        {"text": "北京", "label": "LOC", "start": 7, "end": 9},
    ]
    assert empty_result == {"row": 1, "entities": []}


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def test_adversary_reverses_only_encoder_gradient(recipe_factory, monkeypatch):
    recipe = recipe_factory(tasks=ADVERSARIAL_TASKS, dropout=0)

    def compute_gradients(task_bias=1.0):
        module, batch = build_module_and_batch(recipe, 200, "names")
        encoder, head = module.model.encoder, module.model.heads["adversary"]
        head.out.bias.data[1] = task_bias
        module("names", batch, {"ner": 0, "adversary": 1})[0].backward()
        return flatten_gradients(encoder), flatten_gradients(head)

    encoder_gradient, head_gradient = compute_gradients(task_bias=-1.0)
    assert head_gradient.any()
    assert not encoder_gradient.any(), "misclassified rows must give the encoder no gradient"
    encoder_gradient, head_gradient = compute_gradients()
    monkeypatch.setattr(adversary, "reverse_gradient", lambda hidden_states: hidden_states)
    unreversed_encoder_gradient, unreversed_head_gradient = compute_gradients()
    assert encoder_gradient.any() and head_gradient.any()
    torch.testing.assert_close(encoder_gradient, -unreversed_encoder_gradient)
    torch.testing.assert_close(head_gradient, unreversed_head_gradient)


def test_adversarial_model_predicts_both_tasks(recipe_factory):
    train = {"steps": 160, "batch_tokens": 300, "learning_rate": 8e-3}
    directory = train_model(
        recipe_factory(tasks=ADVERSARIAL_TASKS, schedule_order="random", train=train)
    )
    result = dapt.load(directory).punctuate("因为阳台很好所以厨房不错")
    assert result == "因为阳台很好，所以厨房不错。"
    assert dapt.load(directory, "names").predict("张三在上海房子")[0]["entities"]
