"""Heads on top of the encoder. Each takes (config, label count). Attribute names are stored."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.crf import BiLSTMCRF
from dapt.models.dropout import apply_dropout
from dapt.models.encoder import ACTIVATIONS


class VocabularyHead(nn.Module):
    """The MLM head. Its decoder is tied to the word embeddings unless the config says not."""

    def __init__(self, config: EncoderConfig, _label_count: int) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.embedding_size)
        self.activation = ACTIVATIONS[
            "gelu" if config.model_type == "electra" else config.hidden_act
        ]
        self.norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.decoder = None
        if not config.tie_word_embeddings:
            self.decoder = nn.Linear(config.embedding_size, config.vocab_size, bias=False)

    def forward(self, states: Tensor, embeddings: Tensor, ids: list[int] | None = None) -> Tensor:
        """Return (tokens, vocabulary size) logits, or only the columns `ids`."""
        weight = embeddings if self.decoder is None else self.decoder.weight
        bias: Tensor = self.bias
        if ids is not None:  # Indexing a GPU tensor with a list would block the host.
            indices = torch.tensor(ids).to(weight.device, non_blocking=True)
            weight, bias = weight[indices], bias[indices]
        return functional.linear(self.norm(self.activation(self.dense(states))), weight, bias)


class Discriminator(nn.Module):
    """ELECTRA's head: the logit that a token was replaced."""

    def __init__(self, config: EncoderConfig, _label_count: int) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.out = nn.Linear(config.hidden_size, 1)

    def forward(self, states: Tensor) -> Tensor:
        return self.out(self.activation(self.dense(states)))


class Pooler(nn.Module):
    """The layer that transformers puts between [CLS] and a classifier."""

    def __init__(self, config: EncoderConfig, _label_count: int) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = ACTIVATIONS["gelu"] if config.model_type == "electra" else torch.tanh

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states))


class Classifier(nn.Module):
    """Dropout and a linear layer, from (..., hidden size) to (..., labels)."""

    def __init__(self, config: EncoderConfig, label_count: int) -> None:
        super().__init__()
        self.dropout = config.hidden_dropout_prob
        self.out = nn.Linear(config.hidden_size, label_count)

    def forward(self, states: Tensor) -> Tensor:
        return self.out(apply_dropout(states, self.dropout * self.training))


HEAD_CLASSES: dict[str, Callable[[EncoderConfig, int], nn.Module]] = {
    "vocabulary": VocabularyHead,
    "discriminator": Discriminator,
    "pooler": Pooler,
    "classifier": Classifier,
    "bilstm_crf": BiLSTMCRF,
}
