"""The entries of an FAQ, and labelled queries, from records."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key, match_labels, merge_spellings
from data_tools.common.ragged import Array
from data_tools.common.records import Record, RecordType
from data_tools.readers.cleaning import select_labelled_rows
from data_tools.readers.column_names import normalize_name

log = logging.getLogger(__name__)
ANSWER_NAMES = ("answer", "reply", "答案", "回答", "回复")
NO_INTENT = -1


@dataclass(frozen=True)
class Faq:
    """The contents of `entries.json`, whose keys are these fields.

    Attributes:
        intents: The name of each intent.
        questions, intent_ids, answers: One item for each entry. An answer may be None.
    """

    intents: list[str]
    questions: list[str]
    intent_ids: list[int]
    answers: list[str | None]

    @cached_property
    def intent_array(self) -> Array:
        return np.array(self.intent_ids)

    @cached_property
    def intent_sizes(self) -> Array:
        return np.bincount(self.intent_array)

    @cached_property
    def intent_answers(self) -> dict[int, str]:
        """The first answer of each intent, for its entries that have none."""
        pairs = zip(self.intent_ids[::-1], self.answers[::-1], strict=True)
        return {intent: answer for intent, answer in pairs if answer}

    def find_intent_ids(self, records: Iterable[Record]) -> Array:
        """Return the intent of each query. It is `NO_INTENT` if the FAQ does not have its label."""
        indices = match_labels([get_intent(record) or "" for record in records], self.intents)
        return np.array([NO_INTENT if index is None else index for index in indices], np.int64)


def build_faq(records: Iterable[Record], name: str) -> Faq:
    """Without any intent, the entries with one answer share an intent: their first question."""
    rows = select_rows(records)
    if not rows:
        raise UserError(f"{name} has no FAQ entries. It needs rows of question and intent.")
    for record in rows:
        if not record.texts[0].strip():
            raise UserError(f"{record.location}: the question is empty. Add it, or drop the row.")
    questions, answers = [row.texts[0].strip() for row in rows], list(map(_get_answer, rows))
    if all(row.texts == [answer] for row, answer in zip(rows, answers, strict=True)):
        raise UserError(f"{name} has answers, but no column of questions. Name it with --text.")
    labels = list(map(get_intent, rows))
    if not any(labels):
        first_questions: dict[str, str] = {}
        pairs = zip(questions, answers, strict=True)
        labels = [first_questions.setdefault(answer or text, text) for text, answer in pairs]
    elif None in labels:
        raise UserError(
            f"{rows[labels.index(None)].location}: no intent, and other rows have one. Add it, or "
            "drop the row."
        )
    counts = Counter(map(str, labels))
    intents = list(merge_spellings(counts))
    indices = {get_label_key(intent): index for index, intent in enumerate(intents)}
    intent_ids = {label: indices[get_label_key(label)] for label in counts}
    faq = Faq(intents, questions, [intent_ids[str(label)] for label in labels], answers)
    _warn_of_conflicts(faq)
    return faq


def select_rows(records: Iterable[Record]) -> list[Record]:
    """Return the records that are not empty. The first text of each is its question."""
    rows = list(filter(None, (select_labelled_rows(record, ()) for record in records)))
    for record in rows:
        if record.kind == RecordType.DIALOGUE:
            raise UserError(f"{record.location}: expected a question, but found a dialogue.")
    return rows


def get_intent(record: Record) -> str | None:
    return record.labels[-1] if record.labels else None


def normalize_question(text: str) -> str:
    """Return a key that ignores letter case, character width and whitespace."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _get_answer(record: Record) -> str | None:
    if record.kind == RecordType.PAIR:
        return record.texts[1] if record.texts[1].strip() else None
    fields = {normalize_name(name): value for name, value in record.get_input_fields(0).items()}
    answer = next((fields[name] for name in ANSWER_NAMES if name in fields), None)
    return None if answer is None or not str(answer).strip() else str(answer)


def _warn_of_conflicts(faq: Faq) -> None:
    first_intents, conflicts = dict[str, int](), dict[str, str]()
    for question, intent in zip(faq.questions, faq.intent_ids, strict=True):
        if first_intents.setdefault(key := normalize_question(question), intent) != intent:
            conflicts.setdefault(key, question)
    if conflicts:
        log.warning(
            "%d questions are under several intents, such as '%s'. Their neighbors decide.",
            len(conflicts),
            next(iter(conflicts.values())),
        )
