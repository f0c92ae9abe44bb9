"""Conventional column names."""

import re
import unicodedata

# In order of preference.
TEXT_NAMES = [
    *[
        (f"{stem}1", f"{stem}2")
        for stem in ("query", "sentence", "text", "question", "句子", "问题")
    ],
    ("text_a", "text_b"),
    *[(question, answer) for question in ("query", "question") for answer in ("reply", "answer")],
    *[("问题", answer) for answer in ("回复", "回答", "答案")],
    *[(name,) for name in ("text", "sentence", "content", "review", "question", "query", "text_a")],
    *[(name,) for name in ("文本", "内容", "句子", "评论", "问题", "tokens")],
]
LABEL_NAMES = ["label", "sentiment", "intent", "class", "标签", "类别", "情感", "分类", "意图"]
TAG_NAMES = ["labels", "tags", "ner_tags", "entities"]
KNOWN_NAMES = {*LABEL_NAMES, *(name for names in TEXT_NAMES for name in names), "qid", "rid"}
_CHINESE_WORDS = (
    "文本|内容|句子|评论|问题|标签|类别|情感|分类|意图|留言|评价|正文|标题|摘要|描述|反馈|备注|消息|"
    "回复|回答|答案|提问|问句|问法|语料|原文|弹幕|数据|编号|序号|时间|日期|用户|玩家|客户|客服|名称|姓名|"
    "昵称|来源|渠道|评分|得分|星级|类型|结果|标注|倾向|极性|标准|相似|是否|匹配|原始|商品|游戏|id"
)
_ENGLISH_WORDS = (
    "text|sent|sentence|content|review|question|query|label|class|comment|message|msg|title|body|"
    "feedback|answer|reply|category|type|target|score|rating|id|idx|index|name|user|date|time|"
    "input|data|utterance|description|premise|hypothesis|gold|raw"
)
# Names that consist only of these words, and names that end in one.
COMMON_NAME = re.compile(rf"(?:(?:{_CHINESE_WORDS}|{_ENGLISH_WORDS})s?[_ -]?)+[\dab一二]?")
POSSIBLE_NAME = re.compile(rf"\w{{0,5}}(?:{_CHINESE_WORDS})[\dab一二]?")
IDENTIFIER = re.compile(r"[a-z_#][\w.-]{0,30}|unnamed: \d+", re.ASCII)


def normalize_name(name: object) -> str:
    """Return `name` NFKC-normalized, stripped and lowercased."""
    return unicodedata.normalize("NFKC", str(name)).strip().lower()


def is_known_name(cell: str) -> bool:
    """Return whether `cell` is in `KNOWN_NAMES`, the names that select a column automatically."""
    return len(cell) < 40 and normalize_name(cell) in KNOWN_NAMES


def is_common_name(cell: str) -> bool:
    """Return whether `cell` is a known name, or consists only of typical header words."""
    return len(cell) < 40 and (
        is_known_name(cell) or bool(COMMON_NAME.fullmatch(normalize_name(cell)))
    )


def is_number(cell: str) -> bool:
    """Return whether `cell` is a decimal number, with an optional sign and exponent."""
    return bool(re.fullmatch(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?", cell.strip()))
