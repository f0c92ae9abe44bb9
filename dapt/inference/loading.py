"""From a model directory to its `Pipeline` and `Backend`. It runs no code from the directory."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dapt.artifacts.model_directory import (
    build_vocabulary,
    compute_source_digest,
    find_model,
    load_tokenizer,
    read_manifest,
    read_saved_vocabulary,
)
from dapt.artifacts.onnx_export import is_export, read_export
from dapt.artifacts.predictor_spec import (
    PredictorSpec,
    merge_predictor_specs,
    read_predictor_spec,
    read_predictor_specs,
)
from dapt.artifacts.sentence_transformers import MODULES_FILE, read_embedding_spec
from dapt.data.templates import PromptTemplate, tokenize_template
from dapt.inference.backends import Backend, EnsembleBackend
from dapt.inference.backends.onnx_backend import OnnxBackend
from dapt.inference.pipelines.base import Pipeline
from dapt.inference.pipelines.classification import ClassificationPipeline
from dapt.inference.pipelines.embedding import EmbeddingPipeline
from dapt.inference.pipelines.multi_label import MultiLabelPipeline
from dapt.inference.pipelines.ner import EntityPipeline
from dapt.inference.pipelines.punctuation import PunctuationPipeline
from dapt.inference.pipelines.regression import RegressionPipeline
from dapt.inference.pipelines.retrieval import RetrievalPipeline
from dapt.inference.retrieval.storage import (
    ENCODER_DIRECTORY,
    IndexSettings,
    build_corruption_error,
    is_index,
    read_index,
)
from data_tools.common.errors import UserError
from data_tools.tokenization.tokens import Vocabulary

log = logging.getLogger(__name__)
PIPELINES: dict[str, type[Pipeline]] = {
    "classification": ClassificationPipeline,
    "embedding": EmbeddingPipeline,
    "multi_label": MultiLabelPipeline,
    "regression": RegressionPipeline,
    "ner": EntityPipeline,
    "punctuation": PunctuationPipeline,
}


@dataclass(frozen=True)
class BackendOptions:
    """How a model runs. The fields are those of `dapt.load`."""

    precision: str | None = None
    device: str | None = None
    batch_tokens: int | None = None


DEFAULT_OPTIONS = BackendOptions()


def load_pipeline(
    model: str | Path,
    task: str | None = None,
    options: BackendOptions = DEFAULT_OPTIONS,
    ensemble: Sequence[str | Path] = (),
) -> Pipeline:
    """Return the pipeline of one task, which averages its outputs with those of `ensemble`."""
    pipelines = {str(name): _load_member(name, task, options) for name in (model, *ensemble)}
    first, *others = pipelines.values()
    if not others:
        return first
    for name, member in pipelines.items():
        if member.spec.readout.kind == "crf":
            raise UserError(f"{name} has a CRF, which gives no probabilities to average.")
        if json.loads(member.vocabulary.definition) != json.loads(first.vocabulary.definition):
            raise UserError(f"{name} and {model} have different tokenizers. An ensemble needs one.")
    first.spec = merge_predictor_specs({name: member.spec for name, member in pipelines.items()})
    first.ensemble = others
    return first


def load_encoder(
    model: str | Path, options: BackendOptions = DEFAULT_OPTIONS, spec: PredictorSpec | None = None
) -> EmbeddingPipeline:
    """Return the embeddings of a bi-encoder, or of any other model by mean pooling."""
    directory = Path(model, ENCODER_DIRECTORY) if is_index(model) else find_model(model)
    specs = read_predictor_specs(directory).values()
    spec = spec or next((spec for spec in specs if spec.pipeline == "embedding"), None)
    if spec is None and is_export(directory):
        raise UserError(f"{model} is the export of a model that gives no embeddings.")
    if spec is None:
        spec = read_embedding_spec(directory)
        if not (directory / MODULES_FILE).exists():
            log.warning("%s is not a bi-encoder. Train it with contrastive to search well.", model)
    backend = _load_backend(directory, spec, None, options)
    return EmbeddingPipeline(spec, _read_vocabulary(directory), backend)


def load_index(
    directory: Path,
    options: BackendOptions,
    encoder: str | Path | None,
    reranker: str | Path | None,
) -> RetrievalPipeline:
    """Return the pipeline of an index. The arguments are those of `dapt.load`."""
    index, classifier = read_index(directory), None
    if reranker:
        classifier = load_pipeline(reranker, None, options)
        if classifier.spec.rows not in ("pair", "dialogue") or not classifier.spec.positive:
            raise UserError(
                f"The reranker {reranker} predicts {classifier.spec.output_description}. It must "
                "be a match or similarity model with two labels, of which one is positive."
            )
    encoder_pipeline = load_index_encoder(directory, index.settings, encoder, options)
    return RetrievalPipeline(encoder_pipeline, index, classifier)


def load_index_encoder(
    directory: Path, settings: IndexSettings, substitute: str | Path | None, options: BackendOptions
) -> EmbeddingPipeline:
    """Return the encoder of an index, or `substitute` if that is the same model or its export."""
    model = find_model(substitute) if substitute else directory / ENCODER_DIRECTORY
    if compute_source_digest(model) == settings.encoder_fingerprint:
        return load_encoder(model, options, None if is_export(model) else settings.spec)
    if not substitute:
        raise build_corruption_error(model)
    raise UserError(
        f"{substitute} is not the encoder of {directory}, nor an export of it. Export "
        f"{directory / ENCODER_DIRECTORY}, or build an index with {substitute}."
    )


def _load_member(model: str | Path, task: str | None, options: BackendOptions) -> Pipeline:
    directory = find_model(model)
    if (directory / MODULES_FILE).exists() and not read_predictor_specs(directory):
        return load_encoder(directory, options)
    spec, vocabulary = read_predictor_spec(model, task), _read_vocabulary(directory)
    template = None
    if spec.template:
        template = tokenize_template(spec.template, spec.verbalizer, vocabulary)
    backend = _load_backend(directory, spec, template, options)
    return PIPELINES[spec.pipeline](spec, vocabulary, backend, template)


def _read_vocabulary(directory: Path) -> Vocabulary:
    if read_manifest(directory) or is_export(directory):
        return read_saved_vocabulary(directory)
    return build_vocabulary(load_tokenizer(directory))


def _load_backend(
    directory: Path, spec: PredictorSpec, template: PromptTemplate | None, options: BackendOptions
) -> Backend:
    members: Sequence[Backend]
    if is_export(directory):
        if options.precision in ("bf16", "fp16") or options.device not in (None, "cpu"):
            raise UserError(
                f"{directory} is an ONNX export: it runs on a CPU, at its own precision."
            )
        info = read_export(directory)[0]
        members = [OnnxBackend(directory / name, info, spec, template) for name in info.graphs]
    else:
        from dapt.inference.backends.torch_backend import TorchBackend

        # The embeddings of an ensemble's members are in different spaces.
        names = read_manifest(directory).get("members", []) if spec.readout.head else []
        members = [
            TorchBackend(directory / name, spec, template, options.precision, options.device)
            for name in [".", *names]
        ]
    backend: Backend = members[0] if len(members) == 1 else EnsembleBackend(members)
    backend.batch_tokens = options.batch_tokens or backend.batch_tokens
    return backend
