"""Changes to a model's token embeddings: a new vocabulary, and added word vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dapt.models.model import Model
from data_tools.common.ragged import Array


def change_vocabulary(model: Model, parts: Sequence[Sequence[int]]) -> None:
    """Make token `i` the mean of the old tokens `parts[i]`, in the embeddings and the MLM head."""
    ids = torch.tensor([token for old_ids in parts for token in old_ids])
    offsets = torch.tensor([0, *map(len, parts[:-1])]).cumsum(0)

    def average_rows(table: Tensor) -> Tensor:
        means = nn.functional.embedding_bag(ids, table.detach().view(len(table), -1), offsets)
        return means.view(-1, *table.shape[1:])

    embeddings = model.encoder.embeddings
    embeddings.words = nn.Embedding.from_pretrained(
        average_rows(embeddings.words.weight), freeze=False
    )
    if head := model.unused_heads.get("vocabulary"):
        by_token = head.tensors.keys() & {"bias", "decoder.weight"}
        head.tensors |= {name: average_rows(head.tensors[name]) for name in by_token}
    model.config.vocab_size = len(parts)


@torch.no_grad()
def add_word_vectors(model: Model, ids: Array, vectors: Array, weight: float) -> None:
    """Add the (len(ids), size) `vectors` to the embeddings of the tokens `ids`.

    They are projected onto the embeddings by least squares, and scaled to `weight` times the norm.
    """
    table, rows = model.encoder.embeddings.words.weight, torch.from_numpy(ids)
    embeddings, centered = table[rows], torch.from_numpy(vectors - vectors.mean(0))
    projected = centered @ (centered.pinverse(1e-5) @ embeddings)
    table[rows] += projected * (weight * embeddings.norm() / projected.norm().clamp(min=1e-12))
