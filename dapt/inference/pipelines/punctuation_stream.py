"""Punctuation of a text that arrives in parts."""

import numpy as np

from dapt.inference.pipelines.punctuation import PunctuationPipeline
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.punctuation.edits import apply_edits

WINDOW_TOKENS, STRIDE_TOKENS = 126, 32
DEFAULT_LOOK_AHEAD, MAX_LOOK_AHEAD = 16, 64
MAX_PENDING_CHARACTERS = 2048  # For text with few tokens, such as whitespace or one long word.


class PunctuationStream:
    """Returns each part of the text once, with its final marks. Line breaks end no sentence.

    A window runs whenever `STRIDE_TOKENS` tokens have `look_ahead` tokens after them. The buffer is
    examined only at offsets that follow from the text, so the result does not depend on its parts.
    """

    def __init__(self, pipeline: PunctuationPipeline, look_ahead: int = DEFAULT_LOOK_AHEAD) -> None:
        if not 1 <= look_ahead <= MAX_LOOK_AHEAD:
            raise UserError(f"look_ahead is {look_ahead}, and must be from 1 to {MAX_LOOK_AHEAD}.")
        self._pipeline, self._pending_tokens = pipeline, STRIDE_TOKENS + look_ahead
        self._start_text()

    def push_text(self, text: str) -> str:
        """Add `text`, and return what follows the earlier results and is now final."""
        parts, offset = [], 0
        while len(text) - offset >= (missing_count := self._next_check - len(self._buffer)):
            self._buffer += text[offset : offset + missing_count]
            offset += missing_count
            parts.append(self._advance_window())
        self._buffer += text[offset:]
        return "".join(parts)

    def finish_text(self) -> str:
        """Return the rest, which ends a sentence. The stream can then take a new text."""
        rest = self._commit_until(len(self._buffer), ends_text=True)
        self._start_text()
        return rest

    def _start_text(self) -> None:
        # The buffer has context that was returned already, and from `_committed` on pending text.
        self._buffer, self._committed, self._next_check = "", 0, self._pending_tokens

    def _advance_window(self) -> str:
        starts, result = self._find_token_starts(), ""
        pending = starts[starts >= self._committed]
        is_complete = len(pending) >= self._pending_tokens
        if is_complete or len(self._buffer) - self._committed >= MAX_PENDING_CHARACTERS:
            forced_end = len(self._buffer) - MAX_PENDING_CHARACTERS // 2
            end = int(pending[STRIDE_TOKENS]) if is_complete else forced_end
            result = self._commit_until(end, ends_text=False)
            context = starts[starts < end][self._pending_tokens - WINDOW_TOKENS :]
            start = max(int(context.min(initial=end)), end - MAX_PENDING_CHARACTERS)
            self._buffer, self._committed = self._buffer[start:], end - start
            pending = pending[pending >= end]
        self._next_check = len(self._buffer) + max(self._pending_tokens - len(pending), 1)
        return result

    def _find_token_starts(self) -> Array:
        text = self._pipeline.hide_marks(self._buffer)
        return np.asarray(self._pipeline.vocabulary.tokenize_texts([text]).offsets[:, 0])

    def _commit_until(self, end: int, ends_text: bool) -> str:
        ((_, edits),) = self._pipeline.find_edits([self._buffer], ends_sentences=ends_text)
        start = self._committed
        new_edits = (
            e._replace(position=e.position - start) for e in edits if start < e.position <= end
        )
        return apply_edits(self._buffer[start:end], new_edits)
