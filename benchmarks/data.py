"""Benchmarks the data tools at scale and against baselines: python -m benchmarks.data --help"""

import collections
import collections.abc
import json
import logging
import random
import re
import tempfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import typer

from benchmarks.machine import run_dapt, time_call
from benchmarks.workloads import MODEL
from dapt.artifacts.model_directory import build_vocabulary, find_model, load_tokenizer
from data_tools.corpus.cache import load_corpus
from data_tools.corpus.corpus_builder import PreprocessingConfig
from data_tools.mining.new_words import find_new_words
from data_tools.readers import read_records, read_texts
from data_tools.readers.source import Source
from data_tools.tokenization.segmenter import Segmenter

app = typer.Typer(add_completion=False)


def read_chat(data: Path) -> list[str]:
    """Return every query and reply of the real-estate corpus in the directory `data`."""
    parts = (data / "real_estate" / part for part in ("unlabelled", "train", "validation"))
    sources = (Source(queries=f"{p}.query.tsv", replies=f"{p}.reply.tsv") for p in parts)
    return [text for source in sources for text in read_texts(source)]


def generate_spliced_texts(texts: list[str], rng: random.Random) -> Iterator[str]:
    """Yield an infinite stream of mostly distinct lines, each joining halves of two `texts`."""
    while True:
        first, second = rng.choice(texts), rng.choice(texts)
        yield first[: len(first) // 2 + 1] + second[len(second) // 2 :]


def write_spliced_chat(data: Path, path: Path, line_count: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        texts = generate_spliced_texts(read_chat(data), random.Random(0))
        file.writelines(f"{text}\n" for text in islice(texts, line_count))


@app.command()
def dedup(data: Path, lines: int = 1_000_000) -> None:
    """Remove duplicates, and the texts of the validation questions."""
    with tempfile.TemporaryDirectory() as directory:
        write_spliced_chat(data, path := Path(directory, "chat.txt"), lines)
        test = data / "real_estate/validation.query.tsv"
        print(f"{lines:,} lines:", run_dapt("data", "dedup", path, "--against", test))


@app.command()
def corpus(data: Path, lines: int = 10_000_000) -> None:
    """Build a corpus and train one step of one layer, with a cold and then a warm cache."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_spliced_chat(data, directory / "chat.txt", lines)
        recipe = {"model": MODEL, "layers": 1, "cache": "cache"}
        recipe |= {"tasks": {"chat": {"data": "chat.txt", "objectives": "wwm"}}}
        (directory / "recipe.yaml").write_text(json.dumps(recipe))
        for run in ("first", "second"):
            options = [f"output={directory / run}", "train.steps=1", "train.batch_tokens=256"]
            print(
                f"{lines:,} lines, {run} run:",
                run_dapt("train", directory / "recipe.yaml", *options),
            )


@app.command()
def tokenizing(data: Path) -> None:
    """Compare the corpus build with jieba and the tokenizer in a plain loop, on one core."""
    import jieba

    texts, tokenizer = read_chat(data), load_tokenizer(find_model(MODEL, weights=False))
    with tempfile.TemporaryDirectory() as name:
        jieba.dt.tmp_dir = name
        jieba.initialize()
        (path := Path(name, "chat.txt")).write_text("\n".join(texts), "utf-8")
        config = PreprocessingConfig(build_vocabulary(tokenizer).definition)
        dapt_time = time_call(load_corpus, [Source(path=path)], config, Path(name))[0]
    loop_time = time_call(list, ((jieba.lcut(text), tokenizer(text).input_ids) for text in texts))[
        0
    ]
    times = f"dapt {dapt_time:.2f} s, plain loop {loop_time:.2f} s"
    print(f"{len(texts):,} lines: {times}, {loop_time / dapt_time:.1f}×")


@app.command()
def new_words(data: Path) -> None:
    """Compare with nlp-zero (install it manually) and a contest winner's word list."""
    collections.Iterable = collections.abc.Iterable  # nlp-zero uses this removed alias.
    import nlp_zero

    logging.disable(logging.INFO)
    texts, segmenter = read_chat(data), Segmenter()
    reference = set((data / "real_estate/mined_words.txt").read_text("utf-8").split())

    def run_nlp_zero() -> Iterator[str]:
        finder = nlp_zero.Word_Finder(min_proba=1e-5)
        finder.train(texts)
        finder.find(texts)
        yield from (w for w in finder.words if 3 <= len(w) <= 4 and not segmenter.has_word(w))

    joined = "\n".join([*texts, ""])
    boundary = segmenter.find_boundaries(joined)[0]

    def format_fragment_rate(words: Collection[str]) -> str:
        """Format the fraction of `words` that mostly start or end inside a jieba word."""
        occurrences = (re.finditer(re.escape(word), joined) for word in words)
        aligned = (
            [boundary[m.start()] and boundary[m.end()] for m in matches] for matches in occurrences
        )
        return f"{sum(2 * sum(flags) < len(flags) for flags in aligned) / len(words):.1%} fragments"

    print(f"Reference list: {len(reference):,} words, {format_fragment_rate(reference)}")
    finders = {
        "dapt, defaults": lambda: find_new_words(texts, segmenter),
        "dapt, 3 to 4, with phrases": lambda: find_new_words(texts, segmenter, None, 3, 4, True),
        "nlp-zero, 3 to 4 characters": run_nlp_zero,
    }
    for name, find in finders.items():
        seconds, words = min(time_call(list, find()) for _ in range(3))
        words = words[: len(reference)]
        recall = len(reference.intersection(words)) / len(reference)
        print(f"{name}: {seconds:.2f} s; its first {len(words):,} cover {recall:.1%} of the list")
        print(f"  and are {format_fragment_rate(words)}")


@app.command()
def pairs(data: Path, questions: int = 1_000_000) -> None:
    """Mine pairs from questions spliced within the FAQ's clusters."""
    clusters, rng = collections.defaultdict(list), random.Random(0)
    for record in read_records(Source(path=data / "faq/train.jsonl")):
        clusters[record.labels[0]] += record.texts
    streams = [(label, generate_spliced_texts(texts, rng)) for label, texts in clusters.items()]
    with tempfile.TemporaryDirectory() as name:
        with (path := Path(name, "faq.jsonl")).open("w", encoding="utf-8") as file:
            for index in range(questions):
                label, stream = streams[index % len(streams)]
                print(json.dumps({"text": f"{next(stream)}{index}", "label": label}), file=file)
        print(f"{questions:,} questions:", run_dapt("data", "pairs", path))


if __name__ == "__main__":
    app()
