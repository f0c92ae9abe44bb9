"""Prompt templates, and the verbalizer that maps labels to tokens."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dapt.data.batch import Batch, Targets
from data_tools.common.errors import UserError
from data_tools.tokenization.tokens import Vocabulary

PLACEHOLDER = re.compile(r"\{[ab]\}")
SPECIAL_TOKEN = re.compile(r"(\[(?:CLS|SEP|MASK)\])")


class PromptTemplate(NamedTuple):
    """A tokenized template.

    Attributes:
        template_ids: The tokens before the first text, and after each text.
        verbalizer_ids: (labels, mask positions) The tokens of each label's word.
        swaps_texts: Whether `{b}` precedes `{a}`.
    """

    template_ids: list[list[int]]
    verbalizer_ids: list[list[int]]
    swaps_texts: bool

    @property
    def added_token_count(self) -> int:
        """The tokens that it adds to a row, beyond [CLS] and a [SEP] for each text."""
        return sum(map(len, self.template_ids)) - len(self.template_ids)

    @property
    def flat_verbalizer_ids(self) -> list[int]:
        return [token for word in self.verbalizer_ids for token in word]

    def sum_word_logits(self, logits: Any) -> Any:
        """Map an array or tensor of (masks, `flat_verbalizer_ids`) logits to (rows, labels).

        A word's logit is the sum of its tokens' logits, each at its own [MASK].
        """
        label_count, mask_count = len(self.verbalizer_ids), len(self.verbalizer_ids[0])
        return logits.reshape(-1, mask_count, label_count, mask_count).diagonal(0, 1, 3).sum(-1)

    def apply_to_batch(self, batch: Batch) -> Targets:
        """Rebuild the rows of `batch` in place, and return each row's span of [MASK] tokens."""
        rows, mask_count = batch.rows, len(self.verbalizer_ids[0])
        if self.swaps_texts:
            rows = rows.select_pieces(np.arange(len(rows.start)) ^ 1)
        batch.arrange_rows(rows, self.template_ids)
        starts = np.flatnonzero(batch.ids == batch.vocabulary.mask_id)[::mask_count]
        return Targets(starts, length=np.full(len(starts), mask_count))


def tokenize_template(text: str, words: Sequence[str], vocabulary: Vocabulary) -> PromptTemplate:
    """Tokenize a template and the word of each label. Raise `UserError` for an unusable word."""
    mask_count = text.count("[MASK]")
    verbalizer_ids = [vocabulary.encode_text(word) for word in words]
    for word, ids in zip(words, verbalizer_ids, strict=True):
        if vocabulary.unknown_id in ids:
            raise UserError(f"prompt: '{word}' is not in the vocabulary. Choose another word.")
        if len(ids) != mask_count:
            raise UserError(
                f"prompt: '{word}' has {len(ids)} tokens, but the template has {mask_count} "
                "[MASK]. Give words of one length, and a [MASK] for each token."
            )
        if verbalizer_ids.count(ids) > 1:
            raise UserError(f"prompt: two labels have the word '{word}'. Use distinct words.")

    def encode_part(part: str) -> list[int]:  # [MASK] is special here, and never in a user's text.
        return [vocabulary.ids[part]] if SPECIAL_TOKEN.match(part) else vocabulary.encode_text(part)

    body = text.strip().removeprefix("[CLS]").removesuffix("[SEP]")
    template_ids = [
        [token for part in SPECIAL_TOKEN.split(affix) for token in encode_part(part)]
        for affix in PLACEHOLDER.split(f"[CLS]{body}[SEP]")
    ]
    return PromptTemplate(template_ids, verbalizer_ids, PLACEHOLDER.findall(text)[0] == "{b}")
