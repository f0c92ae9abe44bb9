"""Telling phrases from words, by the parts of speech that jieba gives their components."""

import regex
import rjieba

# Prefixes of jieba's tags: pronouns, particles, modal particles, interjections, conjunctions,
# prepositions, adverbs, and words of location.
FUNCTION_TAGS = ("r", "u", "y", "e", "c", "p", "d", "f")
# A time relative to the speaker starts with one of these. Festivals and seasons occur in names.
RELATIVE_TIME_PREFIXES = tuple("今明昨前后现目当刚最近本上下中晚早去平周过")
# Copulas, auxiliaries, light verbs and degree words, which jieba tags as content words.
FUNCTION_WORDS = {
    *"是有没不能会要想去来到给说做用让好很太也都还就在多几再先才把跟过着下等最挺",
    *("没有", "有没有", "多少", "一个", "一下", "一点", "一些", "需要", "可能", "应该"),
    *("不是", "不能", "不会", "不要", "就是", "还有", "觉得", "知道", "希望", "喜欢", "有点"),
}
# As components, these occur in hardly any name or term.
STOP_WORDS = set("的了吗呢吧啊呀嘛么哦嗯哈您你我他她咱是这那哪啥和")
QUANTITY = regex.compile(r"[\d几两一二三四五六七八九十]+\p{Han}?多?|\p{Han}*\d+\p{Han}*")


def is_phrase(candidate: str) -> bool:
    """Return whether `candidate` is a quantity, a clause, or a phrase with a function word."""
    components = rjieba.tag(candidate, False)
    words, tags = zip(*components, strict=True)
    if QUANTITY.fullmatch(candidate) or STOP_WORDS.intersection(words) or "个" in words[1:]:
        return True
    if len(words) == len(candidate):  # The tags of single characters say little about a name.
        return not FUNCTION_WORDS.isdisjoint((words[0], words[-1]))
    starts_with_verb_or_classifier = len(words[0]) == 1 and tags[0] in ("v", "q")
    is_clause = len(words[0]) > 1 and tags[-1] in ("a", "v")
    return starts_with_verb_or_classifier or is_clause or any(map(_is_function_word, words, tags))


def _is_function_word(word: str, tag: str) -> bool:
    is_relative_time = tag == "t" and word.startswith(RELATIVE_TIME_PREFIXES)
    has_function_tag = tag.startswith(FUNCTION_TAGS) and tag != "eng"
    return word in FUNCTION_WORDS or is_relative_time or has_function_tag
