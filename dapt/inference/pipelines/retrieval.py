"""The pipeline that finds the FAQ entry for each query, or rejects the query."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np

from dapt.inference.inputs import convert_to_records
from dapt.inference.pipelines.base import Pipeline, add_input_fields
from dapt.inference.pipelines.embedding import EmbeddingPipeline
from dapt.inference.retrieval import DEFAULT_TOP_K
from dapt.inference.retrieval.entries import NO_INTENT, get_intent, normalize_question, select_rows
from dapt.inference.retrieval.evaluation import compute_ranking_scores, find_suspect_entries
from dapt.inference.retrieval.storage import Index
from dapt.inference.retrieval.voting import (
    NEIGHBOR_COUNT,
    VOTER_COUNT,
    RankedIntent,
    rank_intents,
    weigh_votes,
)
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import Record, RecordType, split_into_blocks

MIN_EXACT_MATCH_SIMILARITY = 0.9  # An int8 encoder does not give exactly 1 for an equal text.


class Ranking(NamedTuple):
    """The intents for a query, best first. `score` is the similarity of its nearest question."""

    intents: list[RankedIntent]
    score: float


class RetrievalPipeline(EmbeddingPipeline):
    """An index with its encoder. `reranker` is a classifier of pairs, with a positive label."""

    methods = ("search_intents", "embed_texts")

    def __init__(self, encoder: EmbeddingPipeline, index: Index, reranker: Pipeline | None) -> None:
        super().__init__(encoder.spec, encoder.vocabulary, encoder.backend)
        self.faq, self.search, self.reranker = index.faq, index.search, reranker
        self.threshold = index.settings.threshold

    def predict_records(
        self, records: Iterable[Record], with_input: bool = False, top_k: int = DEFAULT_TOP_K
    ) -> Iterator[dict[str, Any]]:
        """A row with two texts is a question and its answer, as in an FAQ."""
        for block in split_into_blocks(records):
            for record in (record for record in block if record.kind == RecordType.DIALOGUE):
                raise UserError(
                    f"{record.location}: expected a query, but found a dialogue. To search for "
                    "its question alone, name that column with --text."
                )
            rankings = self._rank_queries([record.texts[0] for record in block])
            for record, ranking in zip(block, rankings, strict=True):
                result = {"row": record.row, **self._format_ranking(ranking, top_k)}
                yield add_input_fields(result, record.get_input_fields(0)) if with_input else result

    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        if not (rows := [row for row in select_rows(records) if row.texts[0].strip()]):
            raise UserError("There is nothing to score: the input has no queries.")
        faq, labels = self.faq, self.faq.find_intent_ids(rows)
        if (labels == NO_INTENT).all() and (label := next(filter(None, map(get_intent, rows)), "")):
            raise UserError(f"The index has none of the input's intents, such as '{label}'.")
        blocks = split_into_blocks([row.texts[0] for row in rows])
        rankings = [ranking for block in blocks for ranking in self._rank_queries(block)]
        intents, scores = zip(*rankings, strict=True)
        report = compute_ranking_scores(labels, intents, np.array(scores), self.threshold)
        errors = [
            {"line": row.line, "texts": row.texts[:1], "label": get_intent(row)}
            | {"predicted": faq.intents[best.intent], "question": faq.questions[best.entry]}
            | {"score": score}
            for row, label, ((best, *_), score) in zip(rows, labels, rankings, strict=True)
            if best.intent != label and score >= self.threshold
        ]
        if error_count:
            report["errors"] = nlargest(error_count, errors, key=lambda error: error["score"])
        retrieved = np.array(
            [item.entry for ranking in intents for item in ranking[:DEFAULT_TOP_K]]
        )
        return report | {"suspect_entries": find_suspect_entries(faq, self.search, retrieved)}

    def _rank_queries(self, queries: Sequence[str]) -> list[Ranking]:
        """An empty query has no intents."""
        if not (texts := list(dict.fromkeys(filter(str.strip, queries)))):
            return [Ranking([], 0.0)] * len(queries)
        entries, similarities = self.search.find_neighbors(self.embed_texts(texts), NEIGHBOR_COUNT)
        voters, keys = entries[:, :VOTER_COUNT], list(map(normalize_question, texts))
        for row, rank in np.argwhere(similarities[:, :VOTER_COUNT] > MIN_EXACT_MATCH_SIMILARITY):
            if normalize_question(self.faq.questions[voters[row, rank]]) == keys[row]:
                similarities[row, rank] = 1
        weights = weigh_votes(similarities)
        if self.reranker:
            weights *= self._rerank_voters(self.reranker, texts, voters)
        scores = similarities.max(1).clip(max=1).tolist()
        rankings = {
            text: Ranking(rank_intents(self.faq, entries[row], weights[row]), scores[row])
            for row, text in enumerate(texts)
        }
        return [rankings.get(query, Ranking([], 0.0)) for query in queries]

    def _rerank_voters(self, reranker: Pipeline, queries: Sequence[str], voters: Array) -> Array:
        """Return the (queries, voters) probabilities that a query and a question match."""
        rows = zip(queries, voters.tolist(), strict=True)
        pairs = ((query, self.faq.questions[entry]) for query, row in rows for entry in row)
        results = reranker.predict_records(convert_to_records(pairs))
        probabilities = [result["probabilities"][reranker.spec.positive] for result in results]
        return np.reshape(probabilities, voters.shape)

    def _format_ranking(self, ranking: Ranking, top_k: int) -> dict[str, Any]:
        faq, (intents, score) = self.faq, ranking
        best = intents[0] if intents and score >= self.threshold else None
        result: dict[str, Any] = {"intent": best and faq.intents[best.intent]}
        if faq.intent_answers:
            answer = best and (faq.answers[best.entry] or faq.intent_answers.get(best.intent))
            result["answer"] = answer
        candidates = [
            {"intent": faq.intents[intent], "question": faq.questions[entry], "score": votes}
            for intent, entry, votes in intents[:top_k]
        ]
        return result | {"score": score, "candidates": candidates}
