"""Every predictor's ONNX export gives the torch backend's results, in a process without torch."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dapt
from dapt.artifacts.onnx_export import Transitions
from dapt.inference.backends.onnx_backend import decode_viterbi
from dapt.models.crf import CRF
from data_tools.common.errors import UserError
from tests.factories import CHAT, build_faq, build_punctuated_text, write_objects
from tests.runs import assert_nested_close, run_python, train_model

pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
pytestmark = pytest.mark.xdist_group("exports")
TEXTS = [*CHAT[:25], "".join(CHAT[:30]), "", "好", "张三去了北京房子", "\u200b"]
PAIRS = [[first, second] for first, second in zip(TEXTS, TEXTS[::-1], strict=True)]
DIALOGUES = [
    {"query": text, "replies": ["房子很好", "", *TEXTS[:i]]} for i, text in enumerate(TEXTS)
]
ESSAYS = [build_punctuated_text(random.Random(n), n).replace("。", "，") for n in (1, 3, 40)]
PROMPT = {"name": "prompt", "template": "{b}[MASK][MASK]{a}", "words": {"0": "不同", "1": "相同"}}
MULTI_LABEL = {"name": "classify", "multi_label": True}
CRF_TAGGER = {"name": "ner", "tagger": "bilstm_crf"}
# By name: the model family, the objective, its data, and the method and arguments to compare.
CASES = {
    "pairs": ("nezha", "match", "pairs.csv", "predict", [PAIRS]),
    "dialogues": ("bert", "match", "dialogues.jsonl", "predict", [DIALOGUES]),
    "prompt": ("bert", PROMPT, "pairs.csv", "predict", [PAIRS]),
    "folds": ("bert", {"name": "classify", "pooling": "mean"}, "reviews.csv", "predict", [TEXTS]),
    "scores": ("bert", "regress", "scores.csv", "predict", [PAIRS]),
    "topics": ("bert", MULTI_LABEL, "topics.jsonl", "predict", [TEXTS]),
    "ner": ("ernie", "ner", "names.bio", "predict", [TEXTS]),
    "crf": ("bert", CRF_TAGGER, "names.bio", "predict", [TEXTS]),
    "punctuation": (
        "electra",
        "punctuation",
        "marks.txt",
        "punctuate",
        [TEXTS + ESSAYS, True, 0.5],
    ),
    "embeddings": ("bert", "contrastive", "faq.jsonl", "embed_texts", [TEXTS]),
}
# Only the dependencies of `runtime/pyproject.toml` can be imported.
RUNTIME_PRELUDE = """
import json, sys
for name in "accelerate joblib matplotlib onnx psutil pyarrow safetensors scipy sklearn".split():
    sys.modules[name] = None
sys.modules["rjieba"] = sys.modules["torch"] = sys.modules["transformers"] = None
import dapt, dapt.cli
"""
CALL_SCRIPT = """
calls = json.load(sys.stdin).items()
results = {path: getattr(dapt.load(path), method)(*inputs) for path, (method, inputs) in calls}
print(json.dumps(results, default=lambda array: array.tolist()))
"""


@pytest.fixture(scope="module")
def exports(recipe_factory, models):
    """By case: the model's directory. Its exports `padded` and `packed` are beside it."""
    from dapt.export.onnx_directory import export_onnx

    directories = {}
    for name, (family, objective, source, *_) in CASES.items():
        train = {"steps": 25, "learning_rate": 5e-3, "keep": "last"}
        train |= {"folds": 2} if name == "folds" else {}
        recipe = recipe_factory(objective, source, train=train, model=str(models[family]))
        directories[name] = model = train_model(recipe)
        for layout in ("padded", "packed"):
            export_onnx(str(model), model.with_name(layout), packed=layout == "packed")
    return directories


@pytest.fixture(scope="module")
def onnx_results(exports):
    calls = {
        str(model.with_name(layout)): CASES[name][3:]
        for name, model in exports.items()
        for layout in ("padded", "packed")
    }
    process = run_python("-c", RUNTIME_PRELUDE + CALL_SCRIPT, input=json.dumps(calls))
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def run_without_torch(*arguments, **options):
    return run_python("-c", RUNTIME_PRELUDE + "dapt.cli.main()", *arguments, **options)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("name", CASES)
def test_export_without_torch_matches_torch_backend(name, layout, exports, onnx_results):
    method, arguments = CASES[name][3:]
    expected = getattr(dapt.load(exports[name]), method)(*arguments)
    expected = expected.tolist() if isinstance(expected, np.ndarray) else expected
    assert_nested_close(onnx_results[str(exports[name].with_name(layout))], expected, 1e-5)
    if name in ("ner", "crf"):
        assert expected[-2]["entities"]
    assert expected != arguments[0]


def test_commands_run_without_torch(exports, data, tmp_path):
    index, encoder = tmp_path / "index", exports["embeddings"].with_name("packed")
    dapt.build_index(exports["embeddings"], data / "faq.jsonl", index)
    queries = write_objects(tmp_path / "queries.jsonl", build_faq(random.Random(5), 2))
    process = run_without_torch("search", index, queries, "--model", encoder, "--top-k", 1)
    actual = [json.loads(line)["intent"] for line in process.stdout.splitlines()]
    assert actual == [result["intent"] for result in dapt.load(index).search_intents(queries)]
    assert any(actual)

    process = run_without_torch(
        "evaluate", exports["pairs"].with_name("packed"), data / "pairs.csv"
    )
    expected = dapt.load(exports["pairs"]).evaluate(data / "pairs.csv")
    assert_nested_close(json.loads(process.stdout), expected, 1e-3)
    process = run_without_torch("search", index, queries)
    assert "needs torch" in process.stderr and "Traceback" not in process.stderr


def test_index_rejects_export_of_another_model(exports, recipe_factory, data, tmp_path):
    other = train_model(recipe_factory("contrastive", "faq.jsonl"))
    dapt.build_index(other, data / "faq.jsonl", tmp_path / "index")
    with pytest.raises(UserError, match="nor an export of it"):
        dapt.load(tmp_path / "index", encoder=exports["embeddings"].with_name("packed"))


def test_int8_export_is_scored_and_refused_above_tolerance(
    exports, run_command, data, tmp_path, monkeypatch
):
    model, validation = exports["dialogues"], data / "dialogues.jsonl"
    options = "--format", "onnx", "--packed", "--int8", "--validation", validation
    status, output, log = run_command("export", model, tmp_path / "a", *options, "--tolerance", 0.1)
    assert status == 0, log
    scores = [dapt.load(path).evaluate(validation)["f1"] for path in (model, tmp_path / "a")]
    assert json.loads(output) == {"score": "f1", "model": scores[0], "export": scores[1]}
    sizes = [
        (path / "model.onnx").stat().st_size for path in (tmp_path / "a", model.with_name("packed"))
    ]
    assert sizes[0] < 0.6 * sizes[1]

    monkeypatch.setattr(
        "dapt.inference.backends.onnx_backend.OnnxBackend.compute_outputs",
        lambda _, batch: np.tile([1.0, 0.0], (len(batch.targets["readout"].index), 1)),
    )
    status, _, log = run_command("export", model, tmp_path / "b", *options)
    assert (status, "exceeds --tolerance (0.005)" in log) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("name", ["model.onnx", "task.json", "tokenizer.json"])
def test_corrupt_export_is_reported(name, exports, tmp_path):
    for path in exports["ner"].with_name("packed").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes()[: 99 if path.name == name else None])
    with pytest.raises(UserError, match=f"{name} is .*Copy it again"):
        dapt.load(tmp_path)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 99))
def test_viterbi_in_numpy_matches_crf(lengths, seed):
    generator, crf = torch.Generator().manual_seed(seed), CRF(4)
    for parameter in crf.parameters():
        parameter.data.normal_(std=0.1, generator=generator)
    emissions = torch.randn(len(lengths), 9, 4, generator=generator)
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    between, start, end = (scores.tolist() for scores in crf.get_transition_scores())
    transitions = Transitions(between=between, start=start, end=end)
    actual = decode_viterbi(emissions.numpy(), np.array(lengths), transitions)
    assert actual[mask].tolist() == crf.decode_viterbi(emissions, mask)[mask].tolist()
