"""FAQ search against brute force, and the index as stored data."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score

import dapt
from dapt.inference.retrieval import neighbors, storage
from dapt.inference.retrieval.entries import Faq
from dapt.inference.retrieval.neighbors import VectorSearch, build_inverted_file
from dapt.inference.retrieval.rejection import tune_threshold
from dapt.inference.retrieval.voting import rank_intents, weigh_votes
from data_tools.common.errors import UserError
from tests.factories import CHAT, NOUNS, build_faq, write_lines, write_objects
from tests.runs import train_model

FAQ = build_faq(random.Random(2), 12)
QUERIES = [row | {"question": "还有" + row["question"]} for row in build_faq(random.Random(3), 3)]
TEXTS = [row["question"] for row in QUERIES] + CHAT[:10]


@pytest.fixture(scope="module")
def encoder(recipe_factory):
    return train_model(recipe_factory("contrastive", "faq.jsonl", train={"steps": 30}))


@pytest.fixture
def build_index(encoder, tmp_path):
    def build_index(rows=FAQ, name="index", **options):
        dapt.build_index(encoder, rows, tmp_path / name, **options)
        return tmp_path / name

    return build_index


def sample_unit_vectors(rng, count, size=16):
    vectors = rng.normal(size=(count, size)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_same_results(actual, expected):
    def list_names(results):
        return [(r["intent"], r.get("answer"), r["candidates"][0]["question"]) for r in results]

    assert list_names(actual) == list_names(expected)
    assert [r["score"] for r in actual] == pytest.approx([r["score"] for r in expected], abs=1e-5)


def test_starter_answers_a_question_in_three_commands(run_command, models, tmp_path):
    assert run_command("init", tmp_path, "--for", "faq")[0] == 0
    faq, index = tmp_path / "faq.jsonl", tmp_path / "index"
    entry = json.loads(faq.read_text("utf-8").splitlines()[2])
    overrides = f"model={models['bert']}", "layers=2", "train.epochs=1"
    assert run_command("train", tmp_path / "recipe.yaml", *overrides)[0] == 0
    assert run_command("index", tmp_path / "run", faq, "--output", index)[0] == 0
    queries = write_lines(tmp_path / "queries.txt", [entry["question"]])
    result = json.loads(run_command("search", index, queries, "--top-k", 2)[1])
    assert (result["intent"], result["answer"]) == (entry["intent"], entry["answer"])
    assert len(result["candidates"]) == 2


@given(st.integers(1, 300), st.integers(1, 150), st.integers(1, 30))
def test_exact_search_matches_brute_force(entry_count, query_count, count):
    rng = np.random.default_rng(entry_count)
    embeddings, queries = (sample_unit_vectors(rng, n) for n in (entry_count, query_count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbors, "MAX_MATRIX_ELEMENTS", 1)
        indices, similarities = VectorSearch(embeddings).find_neighbors(queries, count)
    matrix = queries @ embeddings.T
    np.testing.assert_allclose(similarities, -np.sort(-matrix, 1)[:, :count], atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(matrix, indices, 1), similarities, atol=1e-6)


def test_approximate_search_has_recall_of_98_percent(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_EXACT_SIZE", 1000)
    rng = np.random.default_rng(0)
    embeddings, queries = sample_unit_vectors(rng, 8000, 8), sample_unit_vectors(rng, 500, 8)
    inverted_file = build_inverted_file(embeddings)
    assert inverted_file.nprobe < inverted_file.nlist / 4
    found = VectorSearch(embeddings, inverted_file).find_neighbors(queries, 100).indices[:, :10]
    expected = np.argsort(-queries @ embeddings.T, 1)[:, :10]
    assert np.mean([np.isin(*pair) for pair in zip(expected, found, strict=True)]) >= 0.98


def test_approximate_index_is_stored_and_gives_exact_results(build_index, monkeypatch):
    exact = dapt.load(build_index())
    monkeypatch.setattr(neighbors, "MAX_EXACT_SIZE", 10)
    approximate = dapt.load(build_index(name="approximate"))
    assert approximate.pipeline.search.inverted_file.ntotal == len(FAQ)
    assert_same_results(approximate.search_intents(TEXTS), exact.search_intents(TEXTS))


def test_search_matches_brute_force_vote(build_index, encoder):
    index = dapt.load(build_index(FAQ[9:]))
    questions = dapt.load(encoder).embed_texts([row["question"] for row in FAQ[9:]])
    sizes = Counter(row["intent"] for row in FAQ[9:])
    for text, result in zip(TEXTS, index.search_intents(TEXTS, top_k=100), strict=True):
        similarities, votes = questions @ index.embed_texts([text])[0], Counter()
        for entry in np.argsort(-similarities)[:20]:
            intent = FAQ[9 + entry]["intent"]
            votes[intent] += 1 / (1 - similarities[entry]) / sizes[intent]
        expected = {intent: votes[intent] / votes.total() for intent in NOUNS}
        scores = {candidate["intent"]: candidate["score"] for candidate in result["candidates"]}
        assert scores == pytest.approx(expected, abs=2e-3)
        assert result["score"] == pytest.approx(similarities.max(), abs=1e-5)
        is_answered = similarities.max() >= index.pipeline.threshold
        assert result["intent"] == (votes.most_common(1)[0][0] if is_answered else None)


@pytest.mark.parametrize(
    ("rare_size", "rare_similarity", "expected"), [(1, 0.93, 0), (50, 0.93, 1), (50, 1.0, 0)]
)
def test_vote_overrules_a_wrong_label_but_no_small_intent_or_exact_match(
    rare_size, rare_similarity, expected
):
    intent_ids = [0, *[1] * 50, *[0] * (rare_size - 1)]
    faq = Faq(["rare", "frequent"], [], intent_ids, [])
    weights = weigh_votes(np.array([rare_similarity, *[0.9] * 19]))
    assert rank_intents(faq, np.arange(20), weights)[0].intent == expected


def test_default_threshold_answers_paraphrases_and_rejects_other_text(build_index):
    index = dapt.load(build_index())
    paraphrases = [row for row in build_faq(random.Random(4), 24) if row not in FAQ]
    results = index.search_intents(paraphrases)
    assert (
        np.mean([r["intent"] == p["intent"] for r, p in zip(results, paraphrases, strict=True)])
        > 0.85
    )
    others = [text for text in CHAT if not any(noun[0] in text for noun in NOUNS)]
    assert np.mean([result["intent"] is None for result in index.search_intents(others)]) > 0.6


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=30))
def test_tuned_threshold_maximizes_balanced_accuracy(rows):
    scores, has_intent = map(np.array, zip(*rows, (5, True), (5, False), strict=True))
    best = max(
        np.mean((scores >= t)[has_intent]) + np.mean((scores < t)[~has_intent]) for t in range(11)
    )
    is_answered = scores >= tune_threshold(scores, has_intent)
    assert balanced_accuracy_score(has_intent, is_answered) == pytest.approx(best / 2)


def test_updated_index_equals_rebuilt_index(build_index, encoder):
    index = build_index()
    changed = [*FAQ[5:-1], FAQ[-1] | {"intent": "新", "answer": "对"}, *QUERIES[:4], QUERIES[0]]
    summary = dapt.build_index(index, changed, index, update=True)
    rebuilt = dapt.load(build_index(changed, "rebuilt"))
    assert summary == {"questions": len(changed), "intents": 7, "embedded": 4} | {
        "threshold": pytest.approx(rebuilt.pipeline.threshold, abs=1e-5)
    }
    assert dapt.load(index).pipeline.faq == rebuilt.pipeline.faq
    assert_same_results(dapt.load(index).search_intents(TEXTS), rebuilt.search_intents(TEXTS))
    assert len(list(index.glob("data-*"))) == 1


def test_update_keeps_tuned_threshold_and_survives_a_crash(build_index, monkeypatch):
    index = build_index(validation=[*QUERIES, *({"question": text} for text in CHAT[:20])])
    before = dapt.load(index)
    assert before.pipeline.threshold != dapt.load(build_index(name="default")).pipeline.threshold
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(storage, "write_json", lambda *_: 1 / 0)
        build_index(FAQ[30:], update=True)
    assert dapt.load(index).search_intents(TEXTS) == before.search_intents(TEXTS)
    assert (
        dapt.load(build_index(FAQ[30:], update=True)).pipeline.threshold
        == before.pipeline.threshold
    )
    assert len(list(index.glob("data-*"))) == 1


def test_index_holds_its_encoder_and_rejects_another(build_index, encoder, models, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "copy")
    dapt.build_index(copy, FAQ, index := tmp_path / "index")
    shutil.rmtree(copy)
    assert dapt.load(index, encoder=encoder).search_intents(TEXTS) == dapt.load(
        index
    ).search_intents(TEXTS)
    with pytest.raises(UserError, match="is not the encoder of"):
        dapt.load(index, encoder=models["bert"])
    with pytest.raises(UserError, match="is not the encoder of"):
        dapt.build_index(models["bert"], FAQ, index, update=True)
    with pytest.raises(UserError, match="Pass --update"):
        build_index()


@pytest.mark.parametrize(
    "pattern", ["index.json", "*/embeddings.npy", "*/entries.json", "*/model.s*"]
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_corrupt_index_is_reported(pattern, is_deleted, build_index):
    (path,) = (index := build_index()).glob(pattern)
    path.unlink() if is_deleted else path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    with pytest.raises(UserError, match="is missing or corrupt"):
        dapt.load(index)


def test_newer_index_format_is_rejected(build_index):
    (build_index() / "index.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade dapt"):
        dapt.load(build_index(update=True))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no FAQ entries"),
        ([{"intent": "车位", "answer": "还有"}], "no column of questions"),
        ([{"question": "", "intent": ""}], "has no FAQ entries"),
        ([*FAQ[:2], FAQ[2] | {"question": " "}], "line 3: the question is empty"),
        ([*FAQ[:2], FAQ[2] | {"intent": None}], "line 3: no intent"),
    ],
)
def test_invalid_faq_is_rejected_and_writes_nothing(rows, message, build_index, tmp_path):
    with pytest.raises(UserError, match=message):
        build_index(rows)
    assert not list(tmp_path.iterdir())


def test_empty_query_is_rejected_without_candidates(build_index):
    results = dapt.load(build_index()).search_intents(["", FAQ[0]["question"], " "])
    empty = {"intent": None, "answer": None, "score": 0, "candidates": []}
    assert results[::2] == [{"row": 0} | empty, {"row": 2} | empty]
    assert results[1]["intent"] == FAQ[0]["intent"]


def test_duplicate_question_gets_the_intent_of_its_neighbors(
    build_index, run_command, encoder, tmp_path
):
    path = write_objects(
        tmp_path / "faq.jsonl", [FAQ[0] | {"intent": NOUNS[1]}, *FAQ[:12], *FAQ[13:]]
    )
    assert "several intents" in run_command("index", encoder, path, "--output", tmp_path / "i")[2]
    (result,) = dapt.load(tmp_path / "i").search_intents([FAQ[0]["question"]])
    assert [candidate["intent"] for candidate in result["candidates"][:2]] == NOUNS[:2]


def test_faq_without_intents_is_grouped_by_answer(build_index, tmp_path):
    lines = ["问题;答案", *(f"{row['question']};{row['answer']}" for row in FAQ)]
    (path := tmp_path / "FAQ.CSV").write_bytes("\r\n".join(lines).encode("gb18030"))
    (result,) = dapt.load(build_index(path)).search_intents(FAQ[15]["question"])
    assert (result["intent"], result["answer"]) == (FAQ[12]["question"], FAQ[15]["answer"])


def test_reranker_multiplies_each_vote_by_its_probability(build_index, recipe_factory, encoder):
    reranker = train_model(recipe_factory("similarity", "pairs.csv", train={"steps": 90}))
    index = build_index(FAQ[::12])
    plain, reranked = (
        {c["question"]: c["score"] for c in model.search_intents(CHAT[:1], 6)[0]["candidates"]}
        for model in (dapt.load(index), dapt.load(index, reranker=reranker))
    )
    results = dapt.load(reranker).predict([(CHAT[0], question) for question in plain])
    votes = np.array([result["probabilities"]["1"] for result in results]) * list(plain.values())
    assert reranked == pytest.approx(dict(zip(plain, votes / votes.sum(), strict=True)), abs=1e-5)
    assert reranked != pytest.approx(plain, abs=0.01)
    with pytest.raises(UserError, match="must be a match or similarity model"):
        dapt.load(index, reranker=encoder)


def test_evaluate_matches_search_and_lists_mislabelled_entry(build_index, run_command, tmp_path):
    index = build_index([FAQ[0] | {"intent": NOUNS[1]}, *FAQ[1:]])
    labelled = [*QUERIES, *(row | {"intent": NOUNS[3]} for row in FAQ[1:3])]
    path = write_objects(tmp_path / "test.jsonl", [*labelled, *({"question": t} for t in CHAT[:9])])
    status, output, _ = run_command(
        "evaluate", index, path, "--errors", 2, "--plot", tmp_path / "c.svg"
    )
    report, labels = json.loads(output), [row["intent"] for row in labelled]
    (*results,) = dapt.load(index).search_intents(path, top_k=6)
    rankings = [[c["intent"] for c in result["candidates"]] for result in results[: len(labels)]]
    ranks = np.array([ranking.index(y) + 1 for ranking, y in zip(rankings, labels, strict=True)])
    is_answered = np.array([result["intent"] is not None for result in results])
    expected = {
        "recall_at_1": np.mean(ranks == 1),
        "recall_at_5": np.mean(ranks <= 5),
        "mrr": np.mean(1 / ranks),
        "macro_f1": f1_score(labels, [ranking[0] for ranking in rankings], average="macro"),
        "answered": is_answered[:-9].mean(),
        "rejected_without_intent": 1 - is_answered[-9:].mean(),
    }
    assert (status, {name: report[name] for name in expected}) == (0, pytest.approx(expected))
    assert report["curve"][-1]["accuracy"] == pytest.approx(np.sum(ranks == 1) / len(results))
    assert {error["texts"][0] for error in report["errors"]} == {r["question"] for r in FAQ[1:3]}
    (suspect,) = report["suspect_entries"]
    assert (suspect["question"], suspect["suggested"]) == (FAQ[0]["question"], NOUNS[0])
    assert "Coverage" in (tmp_path / "c.svg").read_text("utf-8")


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embed_command_matches_sentence_transformers_model(pooling, models, run_command, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(models["bert"]), max_seq_length=12)
    oracle = SentenceTransformer(modules=[transformer, modules.Pooling(32, pooling)], device="cpu")
    oracle.save(str(tmp_path / "model"), create_model_card=False)
    texts = [*CHAT[:9], "", "".join(CHAT[:3])]
    path, output = write_objects(tmp_path / "texts.jsonl", texts), tmp_path / "vectors.npy"
    assert run_command("embed", tmp_path / "model", path, "--output", output)[0] == 0
    expected = oracle.encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(np.load(output), expected, atol=1e-5)
