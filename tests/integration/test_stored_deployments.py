"""ONNX exports and indexes in each stored format."""

import json

import pytest

import dapt
from tests.fixtures import extract_archive
from tests.fixtures.write_deployment_files import FAQ, QUERIES
from tests.runs import assert_nested_close

EXPORTS = ["onnx-1/pairs", "onnx-1/dialogues", "onnx-1/punctuation", "onnx-2/crf", "onnx-2/folds"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return extract_archive("deployment", extract_archive(1, tmp_path_factory.mktemp("stored")))


@pytest.mark.parametrize("path", EXPORTS)
def test_export_gives_the_results_of_its_model(path, directory):
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    name = path.partition("/")[2]
    inputs = json.loads((directory / "predictions.json").read_bytes())[name]["inputs"]
    method = "punctuate" if name == "punctuation" else "predict"
    actual, expected = (
        getattr(dapt.load(directory / model), method)(inputs)
        for model in (path, f"finished/{name}")
    )
    assert_nested_close(actual, expected, 1e-5)


def test_index_searches_the_same_and_can_be_updated(directory):
    index, expected = directory / "index-1", json.loads((directory / "index-1.json").read_bytes())
    assert_nested_close(dapt.load(index).search_intents(QUERIES), expected, 1e-3)
    assert dapt.build_index(index, FAQ[:31], index, update=True)["embedded"] == 1
