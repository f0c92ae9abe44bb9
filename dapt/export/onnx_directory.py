"""`dapt export --format onnx`: the graphs, the tokenizer and `task.json`."""

from pathlib import Path
from typing import Any

from dapt.artifacts.model_directory import compute_model_digest, find_model, load_tokenizer
from dapt.artifacts.onnx_export import EXPORT_FORMAT, GRAPH_FILE, TASK_FILE, ExportInfo, Transitions
from dapt.artifacts.predictor_spec import read_predictor_specs
from dapt.export.onnx_graph import PackedGraph, PaddedGraph, write_graph
from dapt.export.onnx_kernels import OnnxRuntimeKernels
from dapt.inference.backends import EnsembleBackend
from dapt.inference.backends.onnx_backend import require_onnx
from dapt.inference.backends.torch_backend import TorchBackend
from dapt.inference.loading import BackendOptions, load_pipeline
from dapt.inference.pipelines.base import Pipeline
from dapt.inference.predictor import Predictor
from dapt.models.saving import write_vocabulary
from data_tools.common.errors import UserError
from data_tools.common.files import create_directory_atomically, write_json
from data_tools.readers.source import Source

DEFAULT_TOLERANCE = 0.005
SCORE_NAMES = ("f1", "macro_f1", "recall_at_1", "spearman")
"""The first that a report has is compared."""


def export_onnx(
    model: str,
    output: Path,
    task: str | None = None,
    int8: bool = False,
    packed: bool = False,
    validation: Source | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> dict[str, Any] | None:
    """Write the new directory `output`, unless it scores over `tolerance` lower on `validation`.

    Returns:
        With `validation`: the name of the score, and its value for the model and for the export.
    """
    require_onnx("onnxscript")
    pipeline = load_pipeline(model, task, BackendOptions(device="cpu"))
    with create_directory_atomically(output) as directory:
        expected = validation and _compute_score(pipeline, validation)
        _write_export(pipeline, find_model(model), task, directory, int8, packed)
        if not (validation and expected):
            return None
        name, model_score = expected
        export_score = _compute_score(load_pipeline(directory), validation)[1]
        if not model_score - export_score <= tolerance:
            raise UserError(
                f"The export has {name} {export_score:.4f} on {validation}, and the model "
                f"{model_score:.4f}. That loss exceeds --tolerance ({tolerance}), so nothing was "
                "written. Export without --int8, or raise --tolerance."
            )
        return {"score": name, "model": model_score, "export": export_score}


def _write_export(
    pipeline: Pipeline, source: Path, task: str | None, directory: Path, int8: bool, packed: bool
) -> None:
    spec, backend = pipeline.spec, pipeline.backend
    backends = backend.members if isinstance(backend, EnsembleBackend) else [backend]
    if not (members := [member for member in backends if isinstance(member, TorchBackend)]):
        raise UserError(f"{source} is an export already. Name the model that it was made from.")
    transitions = None
    if spec.readout.kind == "crf":
        head: Any = members[0].model.heads[str(spec.readout.head)]
        between, start, end = (scores.tolist() for scores in head.crf.get_transition_scores())
        transitions = Transitions(between=between, start=start, end=end)
    # No member is named model.onnx, which another runtime would take for the whole ensemble.
    names = [f"member-{index}.onnx" for index in range(len(members))]
    info = ExportInfo(
        format=EXPORT_FORMAT,
        task=task or next(iter(read_predictor_specs(source)), "main"),
        graphs=names if len(members) > 1 else [GRAPH_FILE],
        packed=packed and not transitions,  # A CRF's LSTM needs one row in each bin.
        source_digest=compute_model_digest(source),
        transitions=transitions,
    )
    for name, member in zip(info.graphs, members, strict=True):
        if packed:
            member.model.encoder.use_kernels(OnnxRuntimeKernels)
        write_graph((PackedGraph if info.packed else PaddedGraph)(member), directory / name, int8)
    tokenizer = load_tokenizer(source)
    tokenizer.save_pretrained(directory)
    write_vocabulary(tokenizer, directory)
    # Other runtimes read the tuned threshold or boost from `objective`.
    objective = spec.objective | spec.decoder.model_dump(exclude={"kind"})
    entries = {"objective": objective, "export": info.model_dump()}
    write_json(directory / TASK_FILE, spec.model_dump(mode="json") | entries)


def _compute_score(pipeline: Pipeline, validation: Source) -> tuple[str, float]:
    report = Predictor(pipeline).evaluate(validation)
    return next((name, report[name]) for name in SCORE_NAMES if name in report)
