"""Every reader and command returns one result per row, in input order, across block boundaries."""

import csv
import json
from pathlib import Path

import openpyxl
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dapt
from data_tools.common.errors import UserError
from tests.factories import CHAT, write_lines, write_objects
from tests.runs import train_model

TEXTS = ["房子很好", "车位太差", "张三在北京" * 12, "", "还有吗"]


def write_delimited(path, texts, with_ids=False):
    rows = [["text"], *([text] for text in texts)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
        writer.writerows([index or "id"] * with_ids + row for index, row in enumerate(rows))


def write_workbook(path, texts):
    workbook = openpyxl.Workbook()
    for text in ["text", *texts]:
        workbook.active.append([text or None])
    workbook.save(path)


def write_tags(path, texts):
    write_lines(path, ("".join(f"{character} O\n" for character in text or " ") for text in texts))


def write_json(path, texts):
    path.write_text(json.dumps([{"text": text} for text in texts]))


def write_xml(path, texts):
    write_lines(path, ["<doc>", *(f"<seg>{text}</seg>" for text in texts), "</doc>"])


WRITERS = {
    "a.txt": write_lines,
    "a.csv": write_delimited,
    "a.tsv": write_delimited,
    "table.txt": lambda path, texts: write_delimited(path, texts, with_ids=True),
    "fast.txt": lambda path, texts: write_lines(path, (f"__label__1 {text}" for text in texts)),
    "a.jsonl": lambda path, texts: write_objects(path, ({"text": text} for text in texts)),
    "a.json": write_json,
    "a.xlsx": write_workbook,
    "a.parquet": lambda path, texts: pandas.DataFrame({"text": texts}).to_parquet(path),
    "a.xml": write_xml,
    "a.bio": write_tags,
}


@pytest.fixture(scope="module")
def model_directories(recipe_factory):
    tasks = {"classify": "reviews.csv", "ner": "names.bio", "punctuation": "marks.txt"}
    tasks |= {"match": "dialogues.jsonl"}
    return {name: train_model(recipe_factory(name, source)) for name, source in tasks.items()}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("data_tools.common.records.BLOCK_CHARACTERS", 25)


property_settings = settings(
    max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.mark.parametrize("name", WRITERS)
@property_settings
@given(inner_texts=st.lists(st.sampled_from(TEXTS), min_size=5, max_size=20))
def test_commands_return_result_per_row(
    name, inner_texts, model_directories, run_command, tmp_path
):
    texts = [TEXTS[0], "", *inner_texts, TEXTS[1]]
    WRITERS[name](path := tmp_path / name, texts)

    def read_output_lines(*arguments):
        status, stdout, stderr = run_command(*arguments, path)
        assert status == 0, stderr
        lines = stdout.split("\n")[:-1]
        assert len(lines) == len(texts)
        return lines

    for task, key in (("classify", "probabilities"), ("ner", "entities")):
        model = dapt.load(model_directories[task])
        single_row_results = {text: model.predict([text])[0][key] for text in set(texts)}
        lines = read_output_lines("predict", model_directories[task])
        for row, result in enumerate(map(json.loads, lines)):
            expected = single_row_results[texts[row]]
            assert result["row"] == row
            assert result[key] == (expected if task == "ner" else pytest.approx(expected, abs=1e-5))
            assert task == "ner" or (result["label"] is None) == (not texts[row])
    for arguments in (["punctuate", model_directories["punctuation"]], ["data", "corrupt"]):
        assert [
            "".join(filter(str.isalpha, line)) for line in read_output_lines(*arguments)
        ] == texts
    entries = read_output_lines("data", "ref", "--with-text", "--model", model_directories["ner"])
    assert [json.loads(entry)["text"].strip() for entry in entries] == texts


@property_settings
@given(replies=st.lists(st.tuples(st.integers(0, 5), st.sampled_from(TEXTS)), min_size=9))
def test_predict_returns_one_result_per_reply(replies, model_directories, run_command, tmp_path):
    queries = write_lines(tmp_path / "a.query.tsv", (f"{qid}\t{CHAT[qid]}" for qid in range(6)))
    lines = (f"{qid}\t{rid}\t{text}" for rid, (qid, text) in enumerate([(0, "好"), *replies]))
    write_lines(tmp_path / "a.reply.tsv", lines)
    stdout = run_command("predict", model_directories["match"], queries)[1]
    results = [json.loads(line) for line in stdout.splitlines()]
    actual = [
        (result["row"], result["rid"], int(result["qid"]), result["label"] is None)
        for result in results[1:]
    ]
    expected = [(row, str(row), qid, not text) for row, (qid, text) in enumerate(replies, 1)]
    assert actual == expected


def test_dropped_row_raises_runtime_error(model_directories, monkeypatch):
    model = dapt.load(model_directories["classify"])
    build_rows = model.pipeline.build_rows

    def build_first_row(corpus):
        return build_rows(corpus).select_rows([0])

    monkeypatch.setattr(model.pipeline, "build_rows", build_first_row)
    with pytest.raises(RuntimeError, match="rows differ from the input's"):
        model.predict(TEXTS[:2])


def test_predict_returns_one_result_per_data_frame_row(model_directories):
    model = dapt.load(model_directories["classify"])
    frame = pandas.DataFrame({"id": 7, "text": TEXTS})
    frame.loc[3, "text"] = None
    assert model.predict(frame) == model.predict(frame.text) == model.predict(TEXTS)


def test_predict_rejects_file_name_as_text(model_directories, tmp_path):
    model = dapt.load(model_directories["classify"])
    with pytest.raises(UserError, match=r"Pass Path\('new.jsonl'\)"):
        model.predict("new.jsonl")
    assert len(model.predict(["new.jsonl"]) + model.predict("请打开说明.txt")) == 2


def test_tsv_output_escapes_newlines_and_formulas(recipe_factory, run_command, tmp_path):
    labels = ["=1+1", "售后\n退款"]
    rows = ({"text": f"{'好差'[i % 2] * 5}{i}", "label": labels[i % 2]} for i in range(60))
    path = write_objects(tmp_path / "a.jsonl", rows)
    model = train_model(recipe_factory("classify", str(path), train={"steps": 30, "keep": "last"}))
    lines = run_command("predict", model, path, "--format", "tsv")[1].splitlines()
    assert lines == [f"{row}\t" + ["'=1+1", r"售后\n退款"][row % 2] for row in range(60)]


def test_default_max_length_fits_data_but_does_not_limit_prediction(
    recipe_factory, tmp_path, capfd
):
    rows = ({"text": "好" * index + "吗", "label": index % 2} for index in range(140))
    recipe = recipe_factory(
        "classify", str(write_objects(tmp_path / "a.jsonl", rows)), max_length=None
    )
    model = dapt.load(train_model(recipe))
    assert "truncated" not in capfd.readouterr().err
    run_record = json.loads(Path(recipe["output"], "run.json").read_text())
    assert run_record["settings"]["max_length"] == 142
    results = model.predict(["好" * 158, "好" * 159])
    assert [result["truncated"] for result in results] == [False, True]


def test_truncation_keeps_head_and_tail_and_is_counted(recipe_factory, tmp_path, capfd):
    head, tail = "房" * 23, "差" * 23
    rows = [{"text": head + "好" * index + tail, "label": index % 2} for index in range(20)]
    source = str(write_objects(tmp_path / "a.jsonl", rows))
    model = dapt.load(train_model(recipe_factory("classify", source)))
    assert "19 texts are truncated to 48 tokens" in capfd.readouterr().err
    complete, truncated, *_ = model.predict(rows)
    assert (complete["truncated"], truncated["truncated"]) == (False, True)
    assert truncated["probabilities"] == pytest.approx(complete["probabilities"], abs=1e-7)
    assert model.evaluate(rows)["truncated"] == 19
