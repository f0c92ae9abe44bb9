"""TensorFlow checkpoints: the command that exports one, and the names in its result."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

KERAS_FILE = "tf_model.h5"
SCOPE_REPLACEMENTS = [
    # Keras only: the layer and model scopes, the tensor index, and a variable inside each table.
    (r"^\w+/tf_\w+/(\w+___)?|:0$", ""),
    (r"(_embeddings)/(weight|embeddings)$", r"\1"),
    (r"layer_(\._)?(\d+)", r"layer.\2"),
    (r"/", "."),
]
# By the last part of a variable's name. Optimizer slots and counters have other names.
PARAMETER_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "output_weights": "weight",
    "output_bias": "bias",
    "word_embeddings": "word_embeddings.weight",
    "position_embeddings": "position_embeddings.weight",
    "token_type_embeddings": "token_type_embeddings.weight",
}


def find_checkpoint(directory: Path) -> Path | None:
    """Return the index file of the newest checkpoint in `directory`, or its Keras file."""
    paths = list(directory.glob("*.index")) or list(directory.glob(KERAS_FILE))
    return max(paths, key=lambda path: (len(path.name), path.name), default=None)


def build_export_commands(checkpoint: Path) -> list[str]:
    """Return the shell commands that copy the variables to `model.safetensors`."""
    checkpoint = checkpoint.absolute()
    if checkpoint.name == KERAS_FILE:
        packages = "h5py"
        code = (
            f"import h5py; file = h5py.File({str(checkpoint)!r}); names = []; "
            "file.visit(names.append); "
            "arrays = {n: file[n][()] for n in names if getattr(file[n], 'shape', ())}"
        )
    else:
        packages = 'tensorflow "numpy<2.6"'  # TensorFlow 2.22 fails to import with NumPy 2.6.
        prefix = str(checkpoint.with_suffix(""))
        code = (
            f"import tensorflow as tf; file = tf.train.load_checkpoint({prefix!r}); "
            "shapes = file.get_variable_to_shape_map(); "
            "arrays = {n: file.get_tensor(n) for n in shapes if shapes[n]}"
        )
    output_path = str(checkpoint.with_name("model.safetensors"))
    code += f"; import safetensors.numpy as st; st.save_file(arrays, {output_path!r})"
    # Double quotes read better, but the shell would expand these characters inside them.
    quoted_code = shlex.quote(code) if re.search(r'["$`\\!]', code) else f'"{code}"'
    return [f"pip install safetensors {packages}", f"python -c {quoted_code}"]


def convert_variables(variables: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Give the variables of BERT or NEZHA the names and the layout of a PyTorch checkpoint."""
    tensors = {}
    for name, variable in variables.items():
        for pattern, replacement in SCOPE_REPLACEMENTS:
            name = re.sub(pattern, replacement, name)
        module, _, leaf = name.rpartition(".")
        if leaf in PARAMETER_NAMES:
            tensor = variable.T.contiguous() if leaf == "kernel" else variable
            tensors[f"{module}.{PARAMETER_NAMES[leaf]}"] = tensor
    return tensors
