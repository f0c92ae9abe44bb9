"""Label normalization, label set validation, and selection of the positive class."""

import re
import unicodedata
from ast import literal_eval
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array

MAX_CLASS_COUNT, MAX_SCORE = 10_000, 1e18
DECIMAL = re.compile(r"([+-]?\d*)\.(\d*?)0*")
LIST_SEPARATOR = re.compile(r"\s*[,，;；|、+/\s]\s*")
PLACEHOLDER = re.compile(
    r"[-–—_?.*/\\]+|#?n/a|#[a-z/0]+[!?]|nan|null|\\n|tbd|labels?|未标注|待标注|待定|标签"
)
# These can be real classes, so they count as placeholders only when they are rare.
RARE_PLACEHOLDERS = {"-1", "na", "none", "unknown", "unk", "无", "未知", "空"}
POSITIVE = re.compile(
    r"1|\+1?|t|true|y|yes|pos|positive|good|match(ed)?|same|similar|relevant|related|duplicate|"
    r"paraphrase|entailment|correct|spam|是|对|真|有|好|好评|正|正[面向例类确]|积极|匹配|相似|相关|"
    r"相同|一致|同义|满意|推荐|喜欢"
)
NEGATIVE = re.compile(
    r"0|-1?|f|false|n|no|neg|negative|bad|none|other|different|mismatch(ed)?|wrong|ham|"
    r"否|错|错误|假|差|差评|坏|负|负[面向例类]|消极|其他|其它"
)
NEGATION = re.compile(r"^(not|non|no|un|ir|in|dis|mis)[-_]?|没有|[不非无未没]")
NEGATED_LABEL = re.compile(r"(not|non?)[-_ ]|[不非无未没](?!错|常)")


def get_label_key(label: str) -> str:
    """Return a key that ignores differences in case, width, whitespace and trailing zeros."""
    key = "".join(unicodedata.normalize("NFKC", label).casefold().split())
    if decimal := DECIMAL.fullmatch(key):
        integer_part, fraction = decimal.groups()
        if key.strip("+-.") and not integer_part.strip("+-"):
            integer_part += "0"
        return f"{integer_part}.{fraction}".removesuffix(".") if integer_part.strip("+-") else key
    return key


def match_labels(labels: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each label, by its exact spelling or else by its key."""
    index_by_name = {name: index for index, name in enumerate(names)}
    index_by_key = {get_label_key(name): index for name, index in index_by_name.items()}
    return [index_by_name.get(label, index_by_key.get(get_label_key(label))) for label in labels]


def merge_spellings(counts: Mapping[str, int]) -> dict[str, int]:
    """Return the row count of each label, under its most frequent spelling."""
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for label, count in Counter(counts).most_common():
        merged[spellings.setdefault(get_label_key(label), label)] += count
    return dict(merged)


def describe_label_list(labels: object) -> str:
    """Return the error message for a row with several `labels`."""
    return (
        f"the label is a list ({labels!r:.60}). For multi-label classification, use "
        "{name: classify, multi_label: true}, or else keep one label for each row"
    )


def split_label_list(label: str) -> list[str]:
    """Return the labels of `a,b`, `a|b`, `['a', 'b']` or the like."""
    if label.startswith("[") and label.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [name for item in literal_eval(label) if (name := str(item).strip())]
        label = label[1:-1]
    return [name for part in re.split("[,，;；|、]", label) if (name := part.strip())]


def encode_label_lists(lists: Sequence[str], classes: Sequence[str], name: str) -> Array:
    """Return (lists + 1, classes) indicators. The last row is that of a missing label."""
    indicators = np.zeros((len(lists) + 1, len(classes)), np.float32)
    parts = list(map(split_label_list, lists))
    labels = list(dict.fromkeys(label for row in parts for label in row))
    indices = dict(zip(labels, match_labels(labels, classes), strict=True))
    for row, row_labels in enumerate(parts):
        for label in row_labels:
            if (index := indices[label]) is None:
                raise UserError(f"{name} has the label '{label}', which training does not have.")
            indicators[row, index] = 1
    return indicators


def parse_scores(labels: Sequence[str], name: str) -> Array:
    """Return the number that each label is. `name` is that of their file."""

    def parse_score(label: str) -> float:
        with suppress(ValueError):
            if abs(score := float(get_label_key(label))) < MAX_SCORE:
                return score
        raise UserError(
            f"{name} has the label '{label}', which is not a number. Fix those rows, or drop them "
            f"with ignore_labels: ['{label}']."
        )

    return np.array(list(map(parse_score, labels)), np.float32)


def find_label_problem(counts: Mapping[str, int]) -> str | None:
    """Return why these labels are unlikely to be the intended classes, and the remedy."""
    class_count, row_count = len(counts), sum(counts.values())
    remedy = "If they are classes, list them all in 'labels'"
    scores = [label for label in counts if re.fullmatch(r"[+-]?\d+\.\d+", get_label_key(label))]
    if scores and class_count > 2:
        return (
            f"its labels are scores ({', '.join(scores[:3])}), for which the objective is regress. "
            f"{remedy}"
        )
    if class_count > MAX_CLASS_COUNT or (class_count >= 20 and class_count > 0.8 * row_count):
        return (
            f"it has {class_count:,} different labels in {row_count:,} rows, as an id or text "
            f"column would. Set 'label' to the column of classes. {remedy}"
        )
    if label_list := _find_label_list(list(counts)):
        return f"{describe_label_list(label_list)}. {remedy}"
    if placeholder := _find_placeholder(counts):
        return (
            f"the label '{placeholder}' ({counts[placeholder]:,} of {row_count:,} rows) looks like "
            f"a placeholder or a typing error. To drop those rows, set ignore_labels: "
            f"['{placeholder}']. If it is a class, list all classes in 'labels'"
        )
    return None


def _find_label_list(labels: list[str]) -> str | None:
    """Return a label that is a list of classes, or None.

    A name such as `售后/退款` is a list only if its parts also occur alone or reordered.
    """
    part_sets = [frozenset(map(get_label_key, LIST_SEPARATOR.split(label))) for label in labels]
    set_counts = Counter(part_sets)
    for label, parts in zip(labels, part_sets, strict=True):
        single_count = sum(frozenset([part]) in set_counts for part in parts)
        required_count = 1 if re.search("[,，;；|、]", label) else len(parts)
        is_combination = single_count >= required_count or set_counts[parts] > 1
        if re.fullmatch(r"\[.*,.*\]", label) or (len(parts - {""}) > 1 and is_combination):
            return label
    return None


def _find_placeholder(counts: Mapping[str, int]) -> str | None:
    row_count = sum(counts.values())
    keys = {label: get_label_key(label) for label in counts}
    for label, count in counts.items():
        if PLACEHOLDER.fullmatch(keys[label]) and "+" not in keys.values():
            return label
        if (
            keys[label] in RARE_PLACEHOLDERS
            and len(counts) > 2
            and count < 0.2 * row_count / len(counts)
        ):
            return label
    # A single outlier row would turn a binary task into a multi-class task.
    if len(counts) > 2 and sum(count > 1 for count in counts.values()) == 2 and row_count >= 50:
        return min(counts, key=counts.__getitem__)
    return None


def select_positive_label(first: str, second: str) -> str | None:
    """Return the label whose meaning is positive, or None if that is unclear."""
    for label, other in ((first, second), (second, first)):
        if _is_negation(get_label_key(other), get_label_key(label)):
            return label
    first_polarity, second_polarity = _get_polarity(first), _get_polarity(second)
    if first_polarity == second_polarity:
        return None
    return first if first_polarity > second_polarity else second


def _is_negation(label: str, base: str) -> bool:
    """Return whether `label` negates `base`: 不满意 negates 满意, but 不错 does not negate 错."""
    return NEGATION.sub("", label, 1) in (base, base.removeprefix("有")) and (
        label != base and not NEGATIVE.fullmatch(base)
    )


def _get_polarity(label: str) -> int:
    key = get_label_key(label)
    if POSITIVE.fullmatch(key):
        return 1
    return -1 if NEGATIVE.fullmatch(key) or NEGATED_LABEL.match(label.casefold()) else 0
