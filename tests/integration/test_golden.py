"""Batches, losses, scores and predictions against those in `golden.json`."""

import json

import pytest

from tests.fixtures import extract_archive
from tests.fixtures.write_golden import CASES, GOLDEN_FILE, record_case


def flatten_values(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten_values(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("name", CASES)
def test_run_matches_the_golden_record(name, tmp_path, monkeypatch):
    monkeypatch.chdir(extract_archive(1, tmp_path))
    expected = flatten_values(json.loads(GOLDEN_FILE.read_bytes())[name])
    record = record_case(name)
    if name in ("ner", "crf"):  # The golden records have no scores by entity type.
        del record["evaluation"]["labels"]
    actual = flatten_values(record)
    assert actual.keys() == expected.keys()
    # rtd samples its input, so another CPU's rounding can replace a token.
    loss_tolerance = 5e-3 if name in ("rtd", "generator") else 1e-4
    for path, value in expected.items():
        if isinstance(value, float) and ("loss" in path or "probabilit" in path):
            value = pytest.approx(value, rel=loss_tolerance)
        elif isinstance(value, float):  # Rounding can reorder two nearly equal probabilities.
            value = pytest.approx(value, abs=0.03)
        assert actual[path] == value, path
