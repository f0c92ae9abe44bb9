import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

import dapt
from tests.factories import ROOT
from tests.runs import train_model


@contextmanager
def start_server(*arguments, log_path, **environment):
    """Runs `dapt serve` on a free loopback port. Yields the process and its URL."""
    command = [sys.executable, "-m", "dapt", "serve", "--port", "0", *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        lines = []
        try:
            for line in process.stderr:
                lines.append(line)
                if match := re.match(r"Serving on (\S+)", line):
                    break
            assert match, lines
            yield process, match[1]
        finally:
            process.terminate()
            log_path.write_text("".join(lines) + process.communicate(timeout=60)[1], "utf-8")


@pytest.fixture(scope="package")
def served_models(recipe_factory, data, tmp_path_factory):
    tasks = {
        "match": ("match", "dialogues.jsonl"),
        "names": ("ner", "names.bio"),
        "marks": ("punctuation", "marks.txt"),
        "faq": ("contrastive", "faq.jsonl"),
    }
    models = {
        name: train_model(recipe_factory(*task, train={"steps": 25}))
        for name, task in tasks.items()
    }
    index = tmp_path_factory.mktemp("served") / "index"
    dapt.build_index(models["faq"], data / "faq.jsonl", index)
    return models | {"faq": index}
