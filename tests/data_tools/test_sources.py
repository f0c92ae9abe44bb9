"""Directories, compressed files, datasets, tables in memory, stdin, weights and deduplication."""

import bz2
import io
import json
import lzma
import random
import sys
from collections import Counter

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dapt
from dapt.data.sampling import RowSampler, Weighting
from data_tools.common.errors import UserError
from data_tools.readers import read_records
from data_tools.readers.datasets import store_stdin
from data_tools.readers.source import Source
from tests.factories import CHAT, write_lines
from tests.runs import assert_same_model, build_task

ROWS = {"text": CHAT[:60], "label": ["好", "差"] * 30}
CSV = "".join(
    f"{a},{b}\n" for a, b in [("text", "label"), *zip(*ROWS.values(), strict=True)]
).encode()


def read_rows(source):
    records = list(read_records(Source.model_validate(source)))
    return {"text": [r.texts[0] for r in records], "label": [r.labels[0] for r in records]}


@pytest.fixture(scope="module")
def dataset():
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["差", "好"])
    )
    return datasets.Dataset.from_dict(ROWS, features)


@pytest.mark.parametrize("suffix", ["bz2", "XZ", "zst"])
@pytest.mark.parametrize("has_suffix", [True, False])
def test_compressed_file_reads_as_plain_one(suffix, has_suffix, tmp_path):
    module = {"bz2": bz2, "XZ": lzma}.get(suffix) or pytest.importorskip("compression.zstd")
    (path := tmp_path / ("rows.csv" + f".{suffix}" * has_suffix)).write_bytes(module.compress(CSV))
    assert read_rows(path) == ROWS
    path.write_bytes(path.read_bytes()[:20] + bytes(99))
    with pytest.raises(UserError, match="cannot be read"):
        read_rows(path)


def test_directory_gives_its_data_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name in (
        "a.txt",
        "b/wiki_00",
        "c.TXT",
        ".hidden.txt",
        "README.txt",
        "notes.md",
        "photo.png",
    ):
        write_lines(tmp_path / name, [f"好{name}"])
    texts = [record.texts[0] for record in read_records(Source(path=tmp_path))]
    assert texts == ["好a.txt", "好b/wiki_00", "好c.TXT"]


def test_datasets_give_their_rows_with_label_names(dataset, tmp_path, monkeypatch):
    import datasets

    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "saved")
    reversed_rows = {name: values[::-1] for name, values in ROWS.items()}
    assert read_rows(dataset) == read_rows(dataset.to_iterable_dataset()) == ROWS
    assert read_rows(dataset.select(range(59, -1, -1))) == reversed_rows
    assert read_rows(pandas.DataFrame(ROWS)) == read_rows({"dataset": tmp_path / "saved"}) == ROWS
    assert read_rows(tmp_path / "saved/train") == ROWS
    assert read_rows({"dataset": tmp_path / "saved", "split": "test"})["text"] == CHAT[1:2]
    with pytest.raises(UserError, match="has several splits"):
        read_rows(tmp_path / "saved")

    saved = datasets.load_from_disk(tmp_path / "saved")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, split: {"owner/name": saved}[name][split]
    )
    assert read_rows({"dataset": "owner/name"}) == ROWS
    with pytest.raises(UserError, match="'owner/other' cannot be loaded"):
        read_rows({"dataset": "owner/other"})


def test_table_and_stdin_train_as_their_file_does(dataset, recipe_factory, tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_bytes(CSV)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV)))
    store_stdin.cache_clear()
    expected, *others = (
        recipe_factory("classify", s) for s in (str(path), dataset, pandas.DataFrame(ROWS), "-")
    )
    scores = dapt.train(expected)
    for recipe in others:
        assert dapt.train(recipe) == dapt.train(recipe) == scores
        assert_same_model(recipe, expected)


@given(
    st.lists(st.sampled_from([0.25, 0.5, 1, 1.5, 3]), min_size=1, max_size=30), st.integers(5, 50)
)
def test_weighted_rows_occur_as_often_as_their_weights(weights, batch_tokens):
    indices = np.arange(len(weights))
    sampler = RowSampler(3 + indices, 0, "task", None, Weighting(np.array(weights), indices))
    total = 4 * sampler.tokens_per_epoch
    ranges = (range(s, min(s + batch_tokens, total)) for s in range(0, total, batch_tokens))
    counts = Counter(np.concatenate(list(map(sampler.sample_rows, ranges))))
    assert [counts[index] for index in indices] == [4 * weight for weight in weights]


def test_source_weight_repeats_its_rows_and_identifies_the_run(recipe_factory, tmp_path):
    paths = [str(write_lines(tmp_path / f"{i}.txt", CHAT[i::2])) for i in range(2)]
    recipe = recipe_factory("mlm", [paths[0], {"path": paths[1], "weight": 3}])
    task = build_task(recipe)
    rows = task.sampler.sample_rows(range(task.sampler.tokens_per_epoch))
    counts = Counter(task.rows.segment[rows].tolist())
    assert {(segment >= len(CHAT[::2]), count) for segment, count in counts.items()} == {
        (False, 1),
        (True, 3),
    }
    dapt.train(recipe)
    with pytest.raises(UserError, match=r"data\.weight was \[1\.0, 3\.0\]"):
        dapt.train(recipe, ["tasks.main.data.1.weight=2"])


def test_dedup_removes_duplicates_across_sources_and_test_text(run_command, tmp_path):
    rng = random.Random(0)
    texts = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(80)) for _ in range(200)]
    copies = [*(f" {t}！" for t in texts[:20]), *(t[:-1] + "好" for t in texts[20:40])]
    distinct = [t[:40] + t[:39:-1] for t in texts[40:60]]
    first = write_lines(tmp_path / "first.txt", [*texts[:100], "", "", *texts[100:]])
    second = write_lines(tmp_path / "second.txt", copies + distinct)
    test = write_lines(tmp_path / "test.csv", ["text,label", f"{texts[-1]},1", f"好{texts[-2]},0"])
    _, output, log = run_command("data", "dedup", first, second, "--against", test)
    assert output.splitlines() == [*texts[:100], "", *texts[100:-2], *distinct]
    assert "20 exact and 20 near duplicates, and 2 that" in log
    assert len(run_command("data", "dedup", first, second, "--threshold", 1)[1].split()) == 240
    assert "is also an input" in run_command("data", "dedup", first, second, "--output", second)[2]


def test_dedup_keeps_the_fields_of_rows(run_command, data, tmp_path):
    for name in ("pairs.csv", "dialogues.jsonl"):
        run_command(
            "data",
            "dedup",
            data / name,
            data / name,
            "--threshold",
            1,
            "--output",
            tmp_path / "out",
        )
        expected = {
            json.dumps([r.texts, r.labels]): None for r in read_records(Source(path=data / name))
        }
        actual = [
            json.dumps([r.texts, r.labels]) for r in read_records(Source(path=tmp_path / "out"))
        ]
        assert actual == list(expected)
