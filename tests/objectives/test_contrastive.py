"""`contrastive` against brute force and sentence-transformers."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dapt
from dapt.config.recipe import load_recipe
from dapt.data.sampling import RowSampler
from dapt.training.run_config import build_run_config
from data_tools.common.errors import UserError
from tests.factories import CHAT, build_faq, write_lines, write_objects
from tests.runs import assert_same_model, read_losses, train_model

FAQ = build_faq(random.Random(1), 4)
PAIRS = list(zip(CHAT[:24], CHAT[24:48], strict=True))


@pytest.fixture
def validate_rows(recipe_factory, tmp_path):
    """Returns the untrained model, and its validation scores on the given rows."""

    def validate_rows(rows, **train):
        path = str(write_objects(tmp_path / "rows.jsonl", rows))
        task, train = {"validation": path}, {"steps": 0} | train
        recipe = recipe_factory("contrastive", path, task, train, max_length=128)
        scores = dapt.train(recipe)["main"]["contrastive"]
        return dapt.load(recipe["output"]), scores

    return validate_rows


def compute_expected_scores(model, positives, negatives):
    """The arguments are lists of (anchor, texts)."""
    losses, hits = [], []
    for (anchor, good), (_, bad) in zip(positives, negatives, strict=True):
        embeddings = model.embed_texts([anchor, *good, *bad]).astype(float)
        logits = np.exp(20 * embeddings[1:] @ embeddings[0])
        good_logits, bad_logits = logits[: len(good)], logits[len(good) :]
        losses.append(-np.log(good_logits / (good_logits + bad_logits.sum())).mean())
        hits.append(logits.argmax() < len(good))
    return pytest.approx([np.mean(losses), np.mean(hits)], abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(3, 20)), min_size=1), st.integers(20, 99))
def test_sampler_gives_each_row_a_positive_and_each_epoch_every_row(rows, batch_tokens):
    clusters, lengths = np.array(rows).T
    sampler, total = RowSampler(lengths, 0, "task", clusters), int(lengths.sum())
    ranges = [range(s, min(s + batch_tokens, total)) for s in range(0, total, batch_tokens)]
    batches = list(map(sampler.sample_rows, ranges))
    assert sorted(np.concatenate(batches)) == list(range(len(rows)))
    sizes = Counter(clusters)
    for batch in batches:
        assert all(n >= min(sizes[cluster], 2) for cluster, n in Counter(clusters[batch]).items())


@pytest.mark.parametrize("has_answers", [False, True])
def test_loss_on_intents_matches_brute_force(has_answers, validate_rows):
    rows = [row if has_answers else {k: row[k] for k in ("question", "intent")} for row in FAQ]
    model, scores = validate_rows([*rows, rows[0] | {"question": "你好", "intent": "alone"}])

    def select_questions(anchor, is_same):
        others = [row for row in FAQ if row is not anchor]
        selected = [r["question"] for r in others if (r["intent"] == anchor["intent"]) == is_same]
        return anchor["question"], selected + ["你好"] * (not is_same)

    sides = ([select_questions(row, is_same) for row in FAQ] for is_same in (True, False))
    assert [scores["loss"], scores["recall_at_1"]] == compute_expected_scores(model, *sides)


def test_loss_on_pairs_matches_sentence_transformers(validate_rows):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model, scores = validate_rows(
        [{"text_a": a, "text_b": b} for a, b in PAIRS], micro_batch_tokens=128
    )
    sides = [torch.tensor(model.embed_texts(list(side))) for side in zip(*PAIRS, strict=True)]
    loss = MultipleNegativesRankingLoss(SentenceTransformer(modules=[torch.nn.Identity()]))
    assert scores["loss"] == pytest.approx(
        float(loss.compute_loss_from_embeddings(sides, None)), abs=1e-4
    )


def test_negative_pairs_and_duplicates_are_handled_as_in_brute_force(validate_rows):
    (a, b), (c, d), (e, f) = PAIRS[:3]
    rows = [(a, b, 1), (c, b, 1), (e, f, 1), (a, d, 0)]
    model, scores = validate_rows({"text_a": x, "text_b": y, "label": z} for x, y, z in rows)
    positives = [(a, [b, b]), (c, [b, b]), (e, [f])]
    negatives = [(a, [f, d]), (c, [f, d]), (e, [b, b, d])]
    expected = compute_expected_scores(model, positives, negatives)
    assert [scores["loss"], scores["recall_at_1"]] == expected


@pytest.mark.parametrize("fgm", [0, 0.3])
def test_weights_do_not_depend_on_micro_batch_size(fgm, recipe_factory):
    whole, split = (
        recipe_factory(
            ["wwm", "contrastive"],
            "faq.jsonl",
            train={"micro_batch_tokens": size, "fgm": fgm, "log_every": 1},
            dropout=0,
        )
        for size in (1000, 50)
    )
    scores = [dapt.train(recipe)["main"]["contrastive"] for recipe in (whole, split)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
    assert read_losses(split) == pytest.approx(read_losses(whole), abs=1e-4)
    assert_same_model(whole, split, 2e-4)


@pytest.mark.parametrize("family", ["bert", "nezha", "electra"])
def test_sentence_transformers_gives_same_embeddings(family, recipe_factory, models):
    from sentence_transformers import SentenceTransformer

    directory = train_model(recipe_factory("contrastive", "faq.jsonl", model=str(models[family])))
    texts = [*CHAT[:5], "VIP iPhone", "".join(CHAT[:30])]
    oracle = SentenceTransformer(str(directory), trust_remote_code=family == "nezha", device="cpu")
    actual = dapt.load(directory).embed_texts(texts)
    np.testing.assert_allclose(actual, oracle.encode(texts), atol=1e-5)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["question,intent", *(f"{text},{i}" for i, text in enumerate(CHAT))], "needs no training"),
        (["text", *CHAT], "needs positive pairs"),
        (["text_a,text_b,label", *(f"{a},{b},0" for a, b in PAIRS)], "needs positive pairs"),
        (
            ["text_a,text_b,label", *(f"{a},{b},{i % 3}" for i, (a, b) in enumerate(PAIRS))],
            "Label them 1 and 0",
        ),
        (["text_a,text_b,label", "好,对,", *(f"{a},{b},1" for a, b in PAIRS)], "have no label"),
    ],
)
def test_unusable_data_is_rejected(lines, message, recipe_factory, tmp_path):
    recipe = recipe_factory("contrastive", str(write_lines(tmp_path / "rows.csv", lines)))
    with pytest.raises(UserError, match=message):
        build_run_config(load_recipe(recipe))


def test_answers_do_not_move_a_complete_intent_into_validation(recipe_factory):
    config = build_run_config(load_recipe(recipe_factory("contrastive", "faq.jsonl")))
    task = config.first_task
    assert len(set(task.rows.get_labels(task.training))) == 6
    assert len(task.rows) + len(task.validation.first_segment) == 96
    assert not config.keeps_best
