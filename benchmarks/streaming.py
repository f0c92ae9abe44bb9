"""Streaming beside whole-text punctuation: python -m benchmarks.streaming MODEL FILE"""

from pathlib import Path

import typer

import dapt
from benchmarks import machine
from benchmarks.inference import compute_f1
from data_tools.readers import read_texts
from data_tools.readers.source import Source

SPEECH_CHARACTERS_PER_SECOND = 5


def main(model: Path, file: Path) -> None:
    """FILE has punctuated text. The stream gets it without marks, one character at a time."""
    predictor, expected = dapt.load(model), " ".join(read_texts(Source(path=file)))
    text, stream = predictor.pipeline.marks.strip_marks(expected), predictor.open_stream()
    functions = {
        "Whole text": predictor.punctuate,
        "Stream": lambda text: "".join(map(stream.push_text, text)) + stream.finish_text(),
    }
    rows = []
    for name, punctuate in functions.items():
        seconds, result = machine.time_call(punctuate, text)
        speed = len(text) / seconds / SPEECH_CHARACTERS_PER_SECOND
        rows.append([name, f"{compute_f1(predictor, (expected,), [result]):.3f}", f"{speed:.0f}×"])
    print(f"{machine.describe_device()}\n")
    machine.print_table(["Mode", "F1", "Speed, against speech"], rows)


if __name__ == "__main__":
    typer.run(main)
