"""The bi-encoder beside sentence-transformers, and search: python -m benchmarks.retrieval --help"""

import logging
import tempfile
from collections import defaultdict
from itertools import batched
from pathlib import Path
from statistics import median

import numpy as np
import typer

import dapt
from benchmarks import machine, side_by_side
from benchmarks.machine import time_call
from benchmarks.stock import WARM_UP_STEPS, StepTimer
from benchmarks.workloads import Steps, build_recipe
from dapt.cli.results import format_json, write_lines
from dapt.inference.retrieval.neighbors import VectorSearch, build_inverted_file
from dapt.inference.retrieval.voting import NEIGHBOR_COUNT
from dapt.process_settings import reuse_freed_memory
from data_tools.readers import read_records, read_texts
from data_tools.readers.source import Source

app = typer.Typer()


def time_sentence_transformer_trainer(
    model: Path, pairs: list[tuple[str, str]], batch_size: int, steps: int, bf16: bool
) -> float:
    """Return the pairs per second."""
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    logging.disable(logging.WARNING)
    encoder, timer = library.SentenceTransformer(str(model)), StepTimer(WARM_UP_STEPS)
    arguments = library.SentenceTransformerTrainingArguments(
        output_dir=str(model.with_name("peer")),
        per_device_train_batch_size=batch_size,
        max_steps=WARM_UP_STEPS + steps,
        optim="adamw_torch_fused",
        bf16=bf16,
        use_cpu=machine.DEVICE == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list([{"anchor": first, "positive": second} for first, second in pairs])
    loss = MultipleNegativesRankingLoss(encoder)
    library.SentenceTransformerTrainer(
        encoder, arguments, dataset, loss=loss, callbacks=[timer]
    ).train()
    return steps * batch_size / (timer.times[1] - timer.times[0])


@app.command()
def training(data: Path, layers: int | None = None, steps: Steps = 20) -> None:
    """Pairs of questions with one intent, and the multiple-negatives ranking loss."""
    questions = defaultdict(list)
    for record in read_records(Source(path=data / "faq/train.jsonl")):
        questions[record.labels[0]].append(record.texts[0])
    pairs = [pair for texts in questions.values() for pair in batched(texts, 2) if len(pair) == 2]
    with tempfile.TemporaryDirectory() as directory:
        path, validation = Path(directory, "pairs.jsonl"), Path(directory, "validation.jsonl")
        for file, rows in ((path, pairs), (validation, pairs[:4])):
            write_lines((format_json({"text_a": a, "text_b": b}) for a, b in rows), file)
        tasks = {"main": {"data": path, "validation": validation, "objectives": "contrastive"}}
        recipe = build_recipe(data, directory, tasks, {"precision": "auto"}, layers=layers)
        dapt.train(initial := recipe.replace_options({"steps": 0}, output=Path(directory, "start")))
        config = side_by_side.build_run_config(recipe)
        tokens_per_pair = config.first_task.sampler.tokens_per_epoch / len(pairs)
        (speed, _), _ = machine.call_in_subprocess(side_by_side.time_dapt, recipe, steps)
        batch_size = round(config.schedule.batch_tokens / tokens_per_pair)
        arguments = initial.output / "model", pairs, batch_size, steps
        peer_speed, _ = machine.call_in_subprocess(
            time_sentence_transformer_trainer, *arguments, recipe.train.precision == "bf16"
        )
    print(f"{machine.describe_device()}; {recipe.train.precision}, {batch_size} pairs a step")
    print(f"Pairs/s: dapt {speed / tokens_per_pair:.1f}, sentence-transformers {peer_speed:.1f}")


@app.command()
def embedding(model: Path, file: Path, export: Path | None = None) -> None:
    """MODEL is the `model/` of a contrastive run."""
    from sentence_transformers import SentenceTransformer

    reuse_freed_memory()  # As `dapt embed` does.
    texts = list(read_texts(Source(path=file)))
    functions = {"dapt": dapt.load(model).embed_texts}
    functions |= {"dapt, export": dapt.load(export).embed_texts} if export else {}
    functions["SentenceTransformer.encode"] = SentenceTransformer(str(model)).encode
    for name, embed in functions.items():
        embed(texts[:64])
        print(f"{name}: {len(texts) / time_call(embed, texts)[0]:.1f} texts/s")


@app.command()
def search(index: Path, file: Path, count: int = 1_000_000) -> None:
    """Each vector is a random mix of three of the index's, since encoding so many takes hours."""
    predictor, rng = dapt.load(index), np.random.default_rng(0)
    seeds = predictor.pipeline.search.embeddings
    embeddings = np.empty((count, seeds.shape[1]), np.float32)
    for block in np.array_split(embeddings, count // 5000 + 1):
        weights = rng.dirichlet([4, 1, 1], len(block)).astype(np.float32)[:, None]
        mixed = (weights @ seeds[rng.integers(len(seeds), size=(len(block), 3))])[:, 0]
        block[:] = mixed / np.linalg.norm(mixed, axis=1, keepdims=True)
    seconds, inverted_file = time_call(build_inverted_file, embeddings)
    vector_search = VectorSearch(embeddings, inverted_file)
    texts = list(read_texts(Source(path=file)))[:300]
    encoding = median(time_call(predictor.embed_texts, [text])[0] for text in texts)
    queries = predictor.embed_texts(texts)
    timings = [time_call(vector_search.find_neighbors, q[None], NEIGHBOR_COUNT) for q in queries]
    exact = VectorSearch(embeddings).find_neighbors(queries, 10).indices
    pairs = zip(exact, timings, strict=True)
    recall = np.mean([np.isin(row, found.indices[0, :10]) for row, (_, found) in pairs])
    print(f"{count:,} vectors, clustered in {seconds:.0f} s. Recall@10 {recall:.3f}.")
    print(
        f"Search {1000 * median(t for t, _ in timings):.1f} ms, encoding {1000 * encoding:.1f} ms"
    )


if __name__ == "__main__":
    app()
