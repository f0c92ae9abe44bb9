"""`out_of_fold.jsonl`: each training row, with the prediction of the fold that held it out."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.inference.pipelines.classification import format_prediction, list_input_rows
from dapt.training.tasks import Task
from data_tools.common.files import write_atomically
from data_tools.common.ragged import Array
from data_tools.corpus.corpus_builder import CorpusBuilder

OUT_OF_FOLD_FILE = "out_of_fold.jsonl"


def write_out_of_fold(
    directory: Path, task: Task, spec: PredictorSpec, segments: Array, folds: Array, outputs: Array
) -> None:
    """Write a line for each of the corpus `segments`, in input order, with its fold and outputs."""
    indices = {segment: index for index, segment in enumerate(segments.tolist())}
    predictions = spec.decoder.decode_scores(outputs)

    def iterate_results() -> Iterator[dict[str, Any]]:
        first_segment = 0
        for record in CorpusBuilder(task.preprocessing).read_sources(task.sources):
            for row in list_input_rows([record]):
                if (index := indices.get(segment := first_segment + row.text_index)) is not None:
                    gold = spec.labels[task.training.label[segment]]
                    result = {"file": record.path.name, "row": row.row, **row.ids}
                    result |= {"texts": row.texts, "gold": gold, "fold": int(folds[index])}
                    yield result | format_prediction(
                        spec, predictions[index], outputs[index].tolist()
                    )
            first_segment += len(record.texts)

    with write_atomically(directory / OUT_OF_FOLD_FILE) as path, path.open("wb") as file:
        for result in iterate_results():
            file.write(f"{json.dumps(result, ensure_ascii=False)}\n".encode())
