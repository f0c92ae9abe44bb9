"""`dapt data …`: data preparation commands."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.bar import Bar
from rich.table import Table

from dapt.cli.deduplication import dedup
from dapt.cli.results import format_json, write_lines
from dapt.cli.sources import Output, add_source_options
from dapt.console import console
from data_tools.common.progress import ProgressLogger

if TYPE_CHECKING:
    from data_tools.common.records import Record
    from data_tools.readers.source import Source
    from data_tools.tokenization.tokens import Vocabulary

app = typer.Typer(help="Tools for corpora, dictionaries and vocabularies.", no_args_is_help=True)
app.command(epilog="Example: dapt data dedup chat.txt forum/ --against test.csv")(dedup)
DEFAULT_MODEL = "google-bert/bert-base-chinese"
Tokenizer = Annotated[str, typer.Option(help="The model whose tokenizer is used.")]
Dictionaries = Annotated[list[Path] | None, typer.Option(help="A jieba user dictionary.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


def _read_records(source: "Source") -> Iterator["Record"]:
    from data_tools.readers import read_records

    return ProgressLogger("records read").track_items(read_records(source))


def _read_texts(source: "Source") -> Iterator[str]:
    return (text for record in _read_records(source) for text in record.texts)


def _load_vocabulary(model: str) -> "Vocabulary":
    from dapt.artifacts.model_directory import build_vocabulary, find_model, load_tokenizer

    return build_vocabulary(load_tokenizer(find_model(model, weights=False)))


@app.command(epilog="Example: dapt data stats chat.txt")
@add_source_options(omit=("label",))
def stats(
    source: "Source",
    model: Tokenizer = DEFAULT_MODEL,
    output: Output = None,
) -> None:
    """Report lengths, duplicates and unknown tokens: JSON on stdout, a histogram on stderr."""
    from data_tools.corpus.statistics import describe_corpus

    records = _read_records(source)
    report = describe_corpus(records, _load_vocabulary(model))
    table, max_count = Table("tokens", "rows", "", box=None), max(report["histogram"].values())
    for name, count in report["histogram"].items():
        table.add_row(name, f"{count:,}", Bar(max_count, 0, count, width=40))
    console.print(table)
    write_lines([format_json(report)], output)


@app.command(epilog="Example: dapt data new-words chat.txt --top 2000 --output words.txt")
@add_source_options(omit=("label",))
def new_words(
    source: "Source",
    top: Annotated[int | None, typer.Option(min=1, help="The maximum number of words.")] = None,
    min_count: Annotated[
        int | None,
        typer.Option(min=2, help="Minimum count. Default: 1 per million characters, at least 5."),
    ] = None,
    min_length: Annotated[int, typer.Option(min=2, max=32, help="In characters.")] = 2,
    max_length: Annotated[
        int, typer.Option(min=2, max=32, help="Maximum characters per word.")
    ] = 8,
    keep_phrases: Annotated[
        bool, typer.Option("--keep-phrases", help="List frequent phrases and fragments too.")
    ] = False,
    dictionary: Dictionaries = None,
    output: Output = None,
) -> None:
    """Find words that jieba would split, and write them ranked, as a user dictionary."""
    from data_tools.mining.new_words import find_new_words
    from data_tools.tokenization.segmenter import Segmenter

    texts = _read_texts(source)
    words = find_new_words(
        texts, Segmenter(dictionary or ()), min_count, min_length, max_length, keep_phrases
    )
    if not write_lines(islice(words, top), output):
        console.print("No new word is frequent enough. Add more text, or lower --min-count.")


@app.command(epilog="Example: dapt data ref chat.txt --dictionary words.txt > chat.ref")
@add_source_options(omit=("label", "replies"))
def ref(
    source: "Source",
    dictionary: Dictionaries = None,
    with_text: Annotated[
        bool, typer.Option("--with-text", help="Write objects with text and chinese_ref.")
    ] = False,
    model: Tokenizer = DEFAULT_MODEL,
    output: Output = None,
) -> None:
    """Write reference positions for whole-word masking: one JSON list per line."""
    from data_tools.tokenization.references import make_references
    from data_tools.tokenization.segmenter import Segmenter

    records = _read_records(source)
    vocabulary = _load_vocabulary(model)
    segmenter = Segmenter(dictionary or (), ignores_case=vocabulary.ignores_case)

    def format_entry(text: str, positions: list[int]) -> str:
        if with_text:
            return format_json({"text": text, "chinese_ref": positions})
        # run_mlm_wwm.py skips blank lines in both the text and the reference file.
        return format_json(positions) if text.strip() else ""

    write_lines(starmap(format_entry, make_references(records, vocabulary, segmenter)), output)


@app.command(epilog="Example: dapt data vocab chat.txt --mode mixed --output models/mixed")
@add_source_options(omit=("label",))
def vocab(
    source: "Source",
    output: Annotated[Path, typer.Option(help="The output model directory.")],
    model: Annotated[str, typer.Option(help="The base model.")] = DEFAULT_MODEL,
    mode: Annotated[
        Literal["characters", "mixed", "words", "trim"],
        typer.Option(
            help="characters adds unknown characters; mixed also adds words; words is mixed "
            "without rare tokens; trim only drops unused tokens."
        ),
    ] = "characters",
    min_count: Annotated[int, typer.Option(min=1, help="Minimum count of a new token.")] = 5,
    dictionary: Dictionaries = None,
) -> None:
    """Write a copy of a model with its vocabulary adapted to the text."""
    from dapt.export.vocabulary import adapt_vocabulary
    from data_tools.tokenization.segmenter import Segmenter

    read_records, segmenter = partial(_read_records, source), Segmenter(dictionary or ())
    adapt_vocabulary(model, read_records, segmenter, mode, min_count, output)


@app.command(epilog="Example: dapt data pairs faq.csv --label intent --output pairs.jsonl")
@add_source_options(omit=("replies",))
def pairs(
    source: "Source",
    positives: Annotated[int, typer.Option(min=1, max=100, help="Positives per question.")] = 1,
    negatives: Annotated[int, typer.Option(min=1, max=100, help="Negatives per question.")] = 1,
    model: Annotated[
        str | None, typer.Option(help="Compare by this model's embeddings, not by n-grams.")
    ] = None,
    groups: Annotated[
        int, typer.Option(min=1, help="The maximum number of groups. No text is in two groups.")
    ] = 10,
    seed: Seed = 0,
    output: Output = None,
) -> None:
    """Mine labelled pairs with hard negatives from FAQ clusters, as JSON lines."""
    from data_tools.mining.nearest_neighbors import compute_character_ngrams
    from data_tools.mining.pairs import mine_pairs

    records = _read_records(source)
    if model:
        from dapt.inference.loading import load_encoder
    vectorize = load_encoder(model).embed_texts if model else compute_character_ngrams
    mined_pairs = mine_pairs(records, positives, negatives, vectorize, seed, groups)
    keys = "text_a", "text_b", "label", "group"
    write_lines((format_json(dict(zip(keys, pair, strict=True))) for pair in mined_pairs), output)


@app.command(epilog="Example: dapt data corrupt essays.txt --how commas")
@add_source_options(omit=("label", "replies"))
def corrupt(
    source: "Source",
    how: Annotated[
        Literal["commas", "random"],
        typer.Option(help="commas makes every mark a comma; random moves, drops or swaps some."),
    ] = "random",
    rate: Annotated[
        float, typer.Option(min=0, max=1, help="The fraction of marks that random corrupts.")
    ] = 0.15,
    marks: Annotated[
        Literal["basic", "seven", "english"], typer.Option(help="The set of punctuation marks.")
    ] = "seven",
    seed: Seed = 0,
    output: Output = None,
) -> None:
    """Corrupt the punctuation of clean text, writing one line per input line."""
    import numpy as np

    from data_tools.common.records import get_single_text
    from data_tools.punctuation import edits
    from data_tools.punctuation.marks import MarkSet

    texts = (get_single_text(record, "corrupt") for record in _read_records(source))
    lines = (text.replace("\n", " ") for text in texts)
    mark_set, rng = MarkSet.from_definition(marks), np.random.default_rng(seed)
    write_lines((edits.corrupt_marks(line, mark_set, how, rng, rate) for line in lines), output)
