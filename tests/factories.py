"""Tiny checkpoints, and synthetic data that they can learn in a few steps."""

import json
import random
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import dapt

ROOT = Path(__file__).parents[1]
CHAT = (Path(dapt.__file__).with_name("starters") / "chat.txt").read_text("utf-8").split()
NOUNS = ["房子", "车位", "阳台", "厨房", "电梯", "学校"]
POSITIVE_WORDS, NEGATIVE_WORDS = ["很好", "不错", "满意"], ["太差", "难看", "失望"]
PERSON_NAMES, LOCATION_NAMES = ["张三", "李四", "王小明"], ["北京", "上海", "石家庄"]
OTHER_CHARACTERS = (
    "我喜欢你兴高采烈表情怎么购买需要一张国庆投票券"
    "怎样还有吗稍等在去了因为所以对错意思相不同直间接回答问题，。？！、；："
)
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 160,
}


def list_tokens():
    words = [*NOUNS, *POSITIVE_WORDS, *NEGATIVE_WORDS, *PERSON_NAMES, *LOCATION_NAMES]
    text = "".join([*CHAT, *words, OTHER_CHARACTERS])
    alphanumerics = string.ascii_lowercase + string.digits
    return [
        *("[PAD]", "[unused1]", "[unused2]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *sorted({*text.lower(), *alphanumerics, *string.punctuation}),
        *(f"##{character}" for character in alphanumerics),
        *("vip", "phone", "##phone"),
    ]


def write_models(directory, head_size=8):
    sizes = SIZES | {"vocab_size": len(list_tokens())}
    sizes["num_attention_heads"] = sizes["hidden_size"] // head_size
    generator_sizes = {"hidden_size": head_size, "num_attention_heads": 1, "embedding_size": 16}
    ernie_config = transformers.ErnieConfig(**sizes, use_task_id=True, hidden_act="relu")
    electra_config = transformers.ElectraConfig(**sizes, embedding_size=16)
    generator_config = transformers.ElectraConfig(**sizes | generator_sizes)
    torch.manual_seed(0)
    models = {
        "bert": transformers.BertForPreTraining(transformers.BertConfig(**sizes)),
        "ernie": transformers.ErnieForMaskedLM(ernie_config),
        "electra": transformers.ElectraForPreTraining(electra_config),
        "generator": transformers.ElectraForMaskedLM(generator_config),
    }
    for name, model in models.items():
        for parameter in model.parameters():  # Zero biases would hide a wrong weight mapping.
            parameter.data += 0.03 * torch.randn_like(parameter)
        model.save_pretrained(directory / name)
    _write_nezha(directory / "bert", directory / "nezha")
    model_directories = {name: directory / name for name in [*models, "nezha"]}
    for model_directory in model_directories.values():
        (model_directory / "vocab.txt").write_text("\n".join(list_tokens()) + "\n", "utf-8")
        # Matches bert-base-chinese, although its vocabulary has no uppercase tokens.
        (model_directory / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    return model_directories


def _write_nezha(bert_directory, directory):
    directory.mkdir()
    tensors = load_file(bert_directory / "model.safetensors")
    nezha_tensors = {
        name.replace("bert.", "nezha."): tensor
        for name, tensor in tensors.items()
        if "position" not in name
    }
    save_file(nezha_tensors, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((bert_directory / "config.json").read_text())
    config |= {"model_type": "nezha", "max_relative_position": 64, "embedding_size": 128}
    (directory / "config.json").write_text(json.dumps(config))


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def write_objects(path, objects):
    return write_lines(path, (json.dumps(record, ensure_ascii=False) for record in objects))


def build_punctuated_text(rng, count):
    """Returns `count` sentences, in which the preceding word determines each punctuation mark."""
    templates = ["因为{}很好，所以{}不错。", "{}和{}还有吗？"]
    sentences = (rng.choice(templates).format(*rng.sample(NOUNS, 2)) for _ in range(count))
    return "".join(sentences)


def build_faq(rng, count):
    """Returns `count` different questions for each noun, which is their intent."""
    suffixes = [f"{word}{tail}" for word in POSITIVE_WORDS + NEGATIVE_WORDS for tail in "吗？。！"]
    return [
        {"question": noun + suffix, "intent": noun, "answer": f"{noun}还有"}
        for noun in NOUNS
        for suffix in rng.sample(suffixes, count)
    ]


def write_data(directory):
    rng = random.Random(0)
    write_lines(directory / "chat.txt", CHAT)
    document_lines = (text + "\n" * (index % 5 == 4) for index, text in enumerate(CHAT))
    write_lines(directory / "documents.txt", document_lines)
    write_lines(directory / "things.txt", NOUNS)
    write_lines(directory / "marks.txt", (build_punctuated_text(rng, 3) for _ in range(150)))

    def sample_reply():
        label = rng.randrange(2)
        return rng.choice(NOUNS) + rng.choice([NEGATIVE_WORDS, POSITIVE_WORDS][label]), label

    dialogues = [(query, [sample_reply() for _ in range(rng.randint(2, 4))]) for query in CHAT]
    records = []
    for query, replies in dialogues:
        texts, labels = zip(*replies, strict=True)
        records.append({"query": query, "replies": texts, "labels": labels})
    write_objects(directory / "dialogues.jsonl", records)
    pairs = (f"{query},{text},{label}" for query, replies in dialogues for text, label in replies)
    write_lines(directory / "pairs.csv", ["query1,query2,label", *pairs])
    reviews = (f"{text}{query},{'差好'[label]}" for query, [(text, label), *_] in dialogues)
    write_lines(directory / "reviews.csv", ["text,label", *reviews])

    def format_bio_lines(text, entity_type=None):
        if entity_type is None:
            return [f"{character} O" for character in text]
        return [f"{character} {'BI'[i > 0]}-{entity_type}" for i, character in enumerate(text)]

    lines = []
    for _ in range(200):
        lines += format_bio_lines(rng.choice(PERSON_NAMES), "PER")
        lines += format_bio_lines(rng.choice(["在", "去了"]))
        lines += format_bio_lines(rng.choice(LOCATION_NAMES), "LOC")
        lines += [*format_bio_lines(rng.choice(NOUNS)), ""]
    write_lines(directory / "names.bio", lines)
    write_objects(directory / "faq.jsonl", build_faq(rng, 16))
    scores = (f"{q},{t},{900 + 200 * y + rng.randrange(20)}" for q, rs in dialogues for t, y in rs)
    write_lines(directory / "scores.csv", ["query1,query2,label", *scores])
    topics = (rng.sample(NOUNS, rng.randint(1, 4)) for _ in range(200))
    rows = ({"text": "".join(t), "labels": [n for n in t if n in NOUNS[:3]]} for t in topics)
    write_objects(directory / "topics.jsonl", rows)
    return directory
