"""Record filters: deduplication, label filtering, and redaction of contact details."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import compress

from xxhash import xxh3_64_intdigest

from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key
from data_tools.common.records import Record, RecordType, clean_label

_MOBILE = r"(?:\+?86[- ]?)?[1１][3-9３-９]\d[- ]?\d{4}[- ]?\d{4}"
_LANDLINE = r"(?:[(（][0０]\d{2,3}[)）]|[0０]\d{2,3})[- ]?\d{3,4}[- ]?\d{4}"
_HOTLINE = r"[48]00[- ]?\d{3}[- ]?\d{4}"
_MAILBOX = r"[A-Za-z0-9._%+-]"
CONTACT = re.compile(
    rf"(?P<EMAIL>(?<!{_MAILBOX}){_MAILBOX}++[@＠][A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++)"
    rf"|(?P<PHONE>(?<!\d)(?:{_MOBILE}|{_LANDLINE}|{_HOTLINE})(?!\d))"
)


def redact_record(record: Record) -> Record:
    """Replace phone numbers with PHONE and email addresses with EMAIL, in place.

    Return `record`.
    """
    if record.references and CONTACT.search(record.texts[0]):
        raise UserError(
            f"{record.location}: 'redact' would shift the reference positions. "
            "Use a 'dictionary' instead of references."
        )
    if record.tags:
        for match in reversed(list(CONTACT.finditer(record.texts[0]))):
            record.tags[match.start() : match.end()] = ["O"] * len(str(match.lastgroup))
    if record.word_starts and CONTACT.search(record.texts[0]):
        record.word_starts = None  # The offsets would shift, so the segmenter is used instead.
    record.texts = list(map(_replace_contacts, record.texts))
    record.punctuated_text = record.punctuated_text and _replace_contacts(record.punctuated_text)
    return record


def _replace_contacts(text: str) -> str:
    return CONTACT.sub(lambda match: str(match.lastgroup), text)


def select_labelled_rows(
    record: Record, ignored_keys: Collection[str], accepts_lists: bool = False
) -> Record | None:
    """Return `record` without the rows whose label key is in `ignored_keys`.

    Return None for an empty record, and for a text or pair whose label is ignored. With
    `accepts_lists`, a list of labels becomes one string for `split_label_list`.
    """
    if accepts_lists and record.label_list is not None:
        text = repr([clean_label(label) or "" for label in record.label_list])
        record = replace(record, labels=[text] * len(record.texts), label_error=None)
    if record.label_error:
        raise UserError(f"{record.location}: {record.label_error}.")
    labels = record.labels or [None] * len(record.texts)
    if not any(labels) and not any(map(str.strip, record.texts)) and not record.tags:
        return None
    if not ignored_keys:
        return record
    is_kept = [get_label_key(label or "") not in ignored_keys for label in labels]
    if record.kind != RecordType.DIALOGUE:
        return record if is_kept[-1] else None
    is_kept[0] = True
    return replace(
        record,
        texts=list(compress(record.texts, is_kept)),
        labels=list(compress(labels, is_kept)),
        keys=record.keys and list(compress(record.keys, is_kept[1:])),
        reply_rows=list(compress(record.rows, is_kept[1:])),
    )


def drop_duplicates(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the first occurrence of each record. Duplicates have equal texts, labels and tags."""
    seen: set[int] = set()
    can_continue = True
    for record in records:
        texts = [text.strip() for text in record.texts]
        key = xxh3_64_intdigest(repr((texts, record.labels, record.tags)).encode())
        record.continues &= can_continue
        if key in seen and any(texts):
            # If the dropped line started a document, the next line starts it instead.
            can_continue = record.continues
        else:
            seen.add(key)
            can_continue = True
            yield record
