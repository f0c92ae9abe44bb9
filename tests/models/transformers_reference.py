"""Conversions for comparisons with transformers, which has padded rows and unfused weights."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from dapt.artifacts import weight_mapping


def pad_rows(batch, values, padding_value=0):
    """Convert `values`, one for each token of `batch`, to a (rows, maximum length) tensor."""
    rows = np.split(np.asarray(values, np.int64), batch.row_start[1:])
    return pad_sequence([torch.from_numpy(row) for row in rows], True, padding_value)


def build_transformers_inputs(batch):
    return {
        "input_ids": pad_rows(batch, batch.ids),
        "token_type_ids": pad_rows(batch, batch.type_ids),
        "attention_mask": pad_rows(batch, np.ones(len(batch))),
    }


def concatenate_encoder_tensors(tensors, parameter_name, prefix=""):
    """Concatenate the `tensors` of transformers that correspond to one `Encoder` parameter."""
    names = weight_mapping.get_encoder_names(parameter_name)
    return torch.cat([tensors[prefix + name] for name in names])


def convert_to_legacy_names(tensors):
    """Return `tensors` with the LayerNorm parameter names of early transformers releases."""
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
