"""The object that `dapt.load` returns."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, starmap
from typing import Any, overload

from dapt.inference.inputs import Inputs, convert_to_records
from dapt.inference.pipelines.base import Pipeline
from dapt.inference.pipelines.embedding import EmbeddingPipeline
from dapt.inference.pipelines.punctuation import PunctuationPipeline
from dapt.inference.pipelines.punctuation_evaluation import score_correction
from dapt.inference.pipelines.punctuation_stream import DEFAULT_LOOK_AHEAD, PunctuationStream
from dapt.inference.pipelines.retrieval import RetrievalPipeline
from dapt.inference.retrieval import DEFAULT_TOP_K, MAX_TOP_K
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import Record, get_single_text
from data_tools.punctuation.edits import Corruption, Edit, apply_edits
from data_tools.punctuation.pieces import FindEdits, edit_joined_lines
from data_tools.punctuation.subtitles import edit_subtitles
from data_tools.punctuation.transcripts import punctuate_transcript
from data_tools.readers.source import Source


class Predictor:
    """Inputs are a `Path`, a `Source`, a DataFrame, or a list of texts, pairs or JSON objects."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def predict(self, inputs: Inputs, with_input: bool = False) -> list[dict[str, Any]]:
        """Return a result for each text, pair or reply, in order.

        It has `label`, `probability` and `probabilities`, or for an NER model `entities`.
        `with_input` adds the fields of its input row.
        """
        return list(self.stream(inputs, with_input))

    def stream(self, inputs: Inputs, with_input: bool = False) -> Iterator[dict[str, Any]]:
        """As `predict`, without holding the input or the results in memory."""
        results = self.pipeline.predict_records(self._read_records(inputs), with_input)
        if isinstance(inputs, Source) and inputs.replies:  # That file may have any order.
            return iter(sorted(results, key=lambda result: result["row"]))
        return results

    def evaluate(
        self,
        inputs: Inputs,
        errors: int = 0,
        corrupt: Corruption | None = None,
        confidence: float | None = None,
    ) -> dict[str, Any]:
        """Return scores on labelled inputs, or on punctuated text.

        Args:
            errors: How many of the most confident errors to list.
            corrupt: Score the correction of this corruption, instead of punctuation restoration.
            confidence: As in `punctuate`.
        """
        records = self._read_records(inputs)
        if not corrupt:
            return self.pipeline.evaluate_records(records, errors)
        marks = self._get_punctuation_pipeline().marks
        find_edits = self._bind_options(True, confidence)
        return score_correction(find_edits, marks, records, corrupt, errors)

    def embed_texts(self, texts: Inputs) -> Array:
        """Return a bi-encoder's (texts, hidden size) embeddings, each with an L2 norm of 1."""
        if not isinstance(self.pipeline, EmbeddingPipeline):
            name = self.pipeline.spec.objective_name
            raise UserError(f"This model was trained for {name}. Embeddings need contrastive.")
        return self.pipeline.embed_texts(list(_read_texts(texts, "an embedding")))

    def search_intents(
        self, queries: Inputs, top_k: int = DEFAULT_TOP_K, with_input: bool = False
    ) -> list[dict[str, Any]]:
        """Return an index's result for each query, in order.

        It has `intent` (None if rejected), `answer` if the FAQ has any, `score` and `candidates`.
        """
        return list(self.stream_intents(queries, top_k, with_input))

    def stream_intents(
        self, queries: Inputs, top_k: int = DEFAULT_TOP_K, with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        """As `search_intents`, without holding the queries or the results in memory."""
        if not isinstance(self.pipeline, RetrievalPipeline):
            raise UserError("This is a model, not an index. Build one with dapt.build_index.")
        if not 1 <= top_k <= MAX_TOP_K:
            raise UserError(f"top_k is {top_k}, and must be from 1 to {MAX_TOP_K}.")
        return self.pipeline.predict_records(convert_to_records(queries), with_input, top_k)

    def edits(
        self,
        lines: Inputs,
        correct: bool = False,
        confidence: float | None = None,
        join_lines: bool = False,
    ) -> Iterator[tuple[str, list[Edit]]]:
        """Yield each line with the edits that `punctuate` would apply to it."""
        return self._bind_options(correct, confidence, join_lines)(_read_texts(lines))

    @overload
    def punctuate(
        self, text: str, correct: bool = ..., confidence: float | None = ..., join_lines: bool = ...
    ) -> str: ...
    @overload
    def punctuate(
        self,
        text: list[str],
        correct: bool = ...,
        confidence: float | None = ...,
        join_lines: bool = ...,
    ) -> list[str]: ...
    def punctuate(
        self,
        text: str | list[str],
        correct: bool = False,
        confidence: float | None = None,
        join_lines: bool = False,
    ) -> str | list[str]:
        """Return `text` with punctuation marks inserted in each of its lines.

        Args:
            correct: Also replace or remove existing marks.
            confidence: The confidence that a correction must exceed. The default is 0.99.
            join_lines: Sentences continue across the lines of a text, except across empty ones.
        """
        # The empty line after each text separates it from the next.
        texts = [[*item.split("\n"), ""] for item in _read_texts(text)]
        find_edits = self._bind_options(correct, confidence, join_lines)
        lines = starmap(apply_edits, find_edits(chain(*texts)))
        results = ["\n".join(islice(lines, len(text_lines)))[:-1] for text_lines in texts]
        return results[0] if isinstance(text, str) else results

    def edit_subtitles(
        self, text: str, correct: bool = False, confidence: float | None = None
    ) -> list[Edit]:
        """Return the edits that `punctuate_subtitles` would apply."""
        return edit_subtitles(text, self._bind_options(correct, confidence))

    def punctuate_subtitles(
        self, text: str, correct: bool = False, confidence: float | None = None
    ) -> str:
        """Return the contents of an SRT or WebVTT file, with marks in the text of its cues."""
        return apply_edits(text, self.edit_subtitles(text, correct, confidence))

    def punctuate_transcript(
        self, transcript: Any, correct: bool = False, confidence: float | None = None
    ) -> Any:
        """Return a copy of Whisper's or FunASR's result, with marks in its texts and words."""
        return punctuate_transcript(transcript, self._bind_options(correct, confidence))

    def open_stream(self, look_ahead: int = DEFAULT_LOOK_AHEAD) -> PunctuationStream:
        """Return a stream that commits a token's mark once `look_ahead` tokens follow it."""
        return PunctuationStream(self._get_punctuation_pipeline(), look_ahead)

    def _bind_options(
        self, correct: bool, confidence: float | None, joins_lines: bool = False
    ) -> FindEdits:
        pipeline = self._get_punctuation_pipeline()
        find_edits = partial(pipeline.find_edits, correct=correct, confidence=confidence)
        return partial(edit_joined_lines, find_edits=find_edits) if joins_lines else find_edits

    def _get_punctuation_pipeline(self) -> PunctuationPipeline:
        if not isinstance(self.pipeline, PunctuationPipeline):
            name = self.pipeline.spec.objective_name
            raise UserError(f"This model was trained for {name}, not punctuation.")
        return self.pipeline

    def _read_records(self, inputs: Inputs) -> Iterator[Record]:
        expects_pairs = self.pipeline.spec.rows in ("pair", "dialogue")
        is_pair = isinstance(inputs, tuple) and [type(text) for text in inputs] == [str, str]
        return convert_to_records([inputs] if is_pair else inputs, expects_pairs)


def _read_texts(inputs: Inputs, purpose: str = "punctuation") -> Iterator[str]:
    return (get_single_text(record, purpose) for record in convert_to_records(inputs))
