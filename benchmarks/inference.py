"""`dapt predict` or `punctuate` beside other runtimes: python -m benchmarks.inference MODEL FILE

MODEL is a classifier with two labels, and FILE has labelled texts or pairs. Or MODEL punctuates,
and FILE has punctuated lines.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import transformers
import typer
from sklearn.metrics import f1_score

import dapt
from benchmarks import machine, predictors
from benchmarks.machine import time_call
from dapt.inference.pipelines.punctuation_evaluation import align_marks
from dapt.inference.predictor import Predictor
from dapt.metrics.scores import compute_mark_scores
from data_tools.readers import read_records
from data_tools.readers.source import Source

EXPORT_FLAGS = {"packed": ["--packed"], "packed-int8": ["--packed", "--int8"], "int8": ["--int8"]}
SET_UPS = "torch,packed-int8,pipeline,int8"


def read_examples(model: Predictor, file: Path) -> list[tuple[Any, str]]:
    """Return each input with its label."""
    records = list(read_records(Source(path=file)))
    if not predictors.is_punctuation_model(model):
        return [(tuple(r.texts) if r.texts[1:] else r.texts[0], r.labels[-1]) for r in records]
    lines = (text for record in records for text in record.texts)
    marks = model.pipeline.marks
    return [(stripped, line) for line in lines if (stripped := marks.strip_marks(line))]


def compute_f1(model: Predictor, labels: tuple[str, ...], predictions: list[str]) -> float:
    if not predictors.is_punctuation_model(model):
        return f1_score(labels, predictions, pos_label=model.pipeline.spec.labels[1])
    marks = model.pipeline.marks
    aligned = align_marks(zip(labels, predictions, strict=True), marks)
    return compute_mark_scores(*aligned, marks.marks)["f1"]


def run_command(
    model: Predictor, model_directory: Path, inputs: list[Any], directory: Path
) -> tuple[float, list[str]]:
    """Return the seconds from the start of the process to its end, and the predictions."""
    punctuates = predictors.is_punctuation_model(model)
    rows = ({"text": x} if isinstance(x, str) else {"text_a": x[0], "text_b": x[1]} for x in inputs)
    (path := directory / "inputs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command, output = "punctuate" if punctuates else "predict", directory / "output"
    # Not `run_dapt`, whose memory sampling would take a core from the model's threads.
    arguments = [sys.executable, "-m", "dapt", command, model_directory, path, "--output", output]
    seconds, _ = time_call(subprocess.check_call, arguments)
    lines = output.read_text("utf-8").split("\n")[:-1]
    return seconds, lines if punctuates else [json.loads(line)["label"] for line in lines]


def main(
    model: str,
    file: Path,
    count: Annotated[int | None, typer.Option(help="Repeat or cut FILE to so many inputs.")] = None,
    set_ups: Annotated[str, typer.Option(help="Comma-separated. Also: packed.")] = SET_UPS,
) -> None:
    """dapt runs as a command, and its throughput omits the start-up. The peers run in-process."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded = dapt.load(model)
    examples = read_examples(loaded, file)
    inputs, labels = zip(*islice(cycle(examples), count or len(examples)), strict=True)

    def measure_rows(directory: Path) -> Iterator[list[str]]:
        for name in set_ups.split(","):
            path, start_up = Path(model), ""
            if flags := EXPORT_FLAGS.get(name):
                machine.run_dapt("export", model, path := directory / name, "--format=onnx", *flags)
            if name in predictors.PEERS:
                predict = predictors.PEERS[name](loaded, path)
                predict(list(inputs[:64]))
                seconds, predictions = time_call(predict, list(inputs))
            else:
                first = min(run_command(loaded, path, [inputs[0]], directory)[0] for _ in range(2))
                seconds, predictions = run_command(loaded, path, list(inputs), directory)
                seconds, start_up = seconds - first, f"{first:.2f}"
            score = compute_f1(loaded, labels, predictions)
            yield [name, f"{len(inputs) / seconds:.1f}", start_up, f"{score:.4f}"]

    print(f"{machine.describe_device()}; {len(inputs):,} inputs\n")
    with tempfile.TemporaryDirectory() as directory:
        headings = ["Runtime", "Inputs/s", "Start to first result, s", "F1"]
        machine.print_table(headings, measure_rows(Path(directory)))


if __name__ == "__main__":
    typer.run(main)
