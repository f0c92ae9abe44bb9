"""Other runtimes for a model. Each gives a label for every input, or punctuates every line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from more_itertools import chunked

from dapt.inference.predictor import Predictor
from data_tools.punctuation.edits import Edit, apply_edits

PredictFunction = Callable[[list[Any]], list[str]]
BATCH_SIZE = 32


def is_punctuation_model(model: Predictor) -> bool:
    return model.pipeline.spec.pipeline == "punctuation"


def build_transformers_pipeline(model: Predictor, model_directory: Path) -> PredictFunction:
    options, path = {"batch_size": BATCH_SIZE}, str(model_directory)
    if not is_punctuation_model(model):
        classify = transformers.pipeline("text-classification", path, **options)
        truncation = {"truncation": True, "max_length": model.pipeline.spec.max_length}

        def predict(inputs: list[Any]) -> list[str]:
            rows = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in inputs]
            return [item["label"] for item in classify(rows, **truncation)]

        return predict

    spec = model.pipeline.spec
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(
        path, id2label=dict(enumerate(["O", *spec.labels[1:]]))
    )
    head = model.pipeline.backend.model.heads[spec.readout.head]
    tagger.classifier.load_state_dict(head.out.state_dict())
    tag = transformers.pipeline("token-classification", tagger, tokenizer=path, **options)
    return lambda lines: [
        apply_edits(line, (Edit(item["end"], "", item["entity"]) for item in entities))
        for line, entities in zip(lines, tag(lines), strict=True)
    ]


def build_onnx_session(model: Predictor, export: Path) -> PredictFunction:
    """Run a padded graph on length-sorted batches, and predict the argmax."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(export / "model.onnx", options)
    labels, max_length = model.pipeline.spec.labels, model.pipeline.spec.max_length
    tokenizer = transformers.BertTokenizer.from_pretrained(export, model_max_length=max_length)

    def predict_batch(inputs: list[Any]) -> Iterator[str]:
        encoded = tokenizer(inputs, padding=True, truncation=True, return_tensors="np")
        predictions = session.run(None, dict(encoded))[0].argmax(-1).tolist()
        if not is_punctuation_model(model):
            yield from (labels[index] for index in predictions)
            return
        for line, encoding, row in zip(inputs, encoded.encodings, predictions, strict=True):
            pairs = zip(encoding.offsets, row, strict=True)
            yield apply_edits(line, (Edit(b, "", labels[n]) for (_, b), n in pairs if b and n))

    def predict(inputs: list[Any]) -> list[str]:
        order = sorted(range(len(inputs)), key=lambda index: len("".join(inputs[index])))
        batches = chunked((inputs[index] for index in order), BATCH_SIZE)
        results = (item for batch in batches for item in predict_batch(batch))
        return [item for _, item in sorted(zip(order, results, strict=True))]

    return predict


PEERS = {"pipeline": build_transformers_pipeline, "int8": build_onnx_session}
