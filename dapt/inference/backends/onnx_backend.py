"""The ONNX Runtime backend, on a CPU. It needs no torch."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from dapt.artifacts.onnx_export import PACKED_INPUTS, PADDED_INPUTS, ExportInfo, Transitions
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.packing import PackedBatch
from dapt.data.placement import arrange_in_padded_rows, arrange_in_smallest_shape
from dapt.data.templates import PromptTemplate
from dapt.inference.backends import READOUT, apply_activation
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, get_start_offsets

# Small batches stay in the cache, and have rows of nearly one length.
BATCH_TOKENS_PER_CORE, MAX_BATCH_TOKENS = 192, 4096
FATAL_SEVERITY = 4  # Errors are raised too.


def require_onnx(*modules: str) -> None:
    """Raise `UserError` unless onnxruntime and `modules` are installed."""
    if not all(map(find_spec, ["onnxruntime", *modules])):
        raise UserError(
            "ONNX needs Python 3.14, for which onnxruntime has a build, and the extra: "
            "pip install 'chinese-dapt[onnx]'."
        )


class OnnxBackend:
    """One graph of an export. The graph gives logits, and pooling and decoding follow in NumPy."""

    def __init__(
        self, path: Path, info: ExportInfo, spec: PredictorSpec, template: PromptTemplate | None
    ) -> None:
        require_onnx()
        import onnxruntime

        self.info, self.readout, self.template = info, spec.readout, template
        self.batch_tokens = min(BATCH_TOKENS_PER_CORE * (os.cpu_count() or 1), MAX_BATCH_TOKENS)
        self.arrange_rows = arrange_in_smallest_shape if info.packed else arrange_in_padded_rows
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_SEVERITY
        thread_count = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = int(thread_count) if thread_count.isdecimal() else 0
        options.enable_mem_pattern = False  # It would keep a memory plan for every input shape.
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common type.
            raise UserError(f"{path} is missing or corrupt ({error}). Copy it again.") from None

    def compute_outputs(self, batch: PackedBatch[Array]) -> Array:
        values = self._run_packed(batch) if self.info.packed else self._run_padded(batch)
        return values if self.readout.kind == "crf" else apply_activation(values, self.readout)

    def _run_packed(self, batch: PackedBatch[Array]) -> Array:
        inputs = {name: getattr(batch, name).astype(np.int64) for name in PACKED_INPUTS}
        return self._pool_targets(self.session.run(None, inputs)[0], batch)

    def _run_padded(self, batch: PackedBatch[Array]) -> Array:
        shape, is_token = batch.row_ids.shape, batch.row_ids > 0
        arrays = batch.input_ids, batch.token_type_ids, is_token
        inputs = [array.reshape(shape).astype(np.int64) for array in arrays]
        values = self.session.run(None, dict(zip(PADDED_INPUTS, inputs, strict=True)))[0]
        token_indices = batch.targets[READOUT].token_index
        if values.ndim == 2:  # The graph has pooled each row.
            return values[token_indices // shape[1]]
        if self.info.transitions:
            tags = decode_viterbi(values[:, 1:], is_token.sum(1) - 2, self.info.transitions)
            return tags[token_indices // shape[1], token_indices % shape[1] - 1]
        return self._pool_targets(values.reshape(is_token.size, -1)[batch.output_indices], batch)

    def _pool_targets(self, values: Array, batch: PackedBatch[Array]) -> Array:
        """Map (output tokens, size) to (targets, size). A linear head commutes with the mean."""
        targets = batch.targets[READOUT]
        values = values[targets.state_indices]
        if self.template:
            return self.template.sum_word_logits(values)
        if len(values) == len(targets.length):
            return values
        sums = np.add.reduceat(values, get_start_offsets(targets.length))
        return sums / targets.length[:, None].astype(np.float32)


def decode_viterbi(emissions: Array, lengths: Array, transitions: Transitions) -> Array:
    """Return the (rows, width) most probable tags of (rows, width, tags) `emissions`."""
    between, rows = np.array(transitions.between, np.float32), np.arange(len(emissions))
    scores, backpointers = emissions[:, 0] + np.array(transitions.start, np.float32), []
    for position in range(1, emissions.shape[1]):
        candidates, is_token = scores[:, :, None] + between, (position < lengths)[:, None]
        scores = np.where(is_token, candidates.max(1) + emissions[:, position], scores)
        backpointers.append(np.where(is_token, candidates.argmax(1), np.arange(len(between))))
    path = [(scores + transitions.end).argmax(1)]
    for previous_tags in reversed(backpointers):
        path.append(previous_tags[rows, path[-1]])
    return np.stack(path[::-1], 1)
