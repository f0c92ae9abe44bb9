"""An encoder with named heads."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dapt.artifacts.encoder_config import EncoderConfig, Head
from dapt.models.encoder import Encoder
from dapt.models.heads import HEAD_CLASSES
from data_tools.common.errors import UserError


@dataclass
class StoredHead:
    """A head as a model directory holds it."""

    kind: str
    labels: tuple[str, ...]
    tensors: dict[str, Tensor]


class Model(nn.Module):
    """An encoder and its heads. Parameter paths are stored in checkpoints.

    Attributes:
        head_specs: What `add_heads` built, by name.
        reused_heads: The names of those that started from stored weights.
        unused_heads: Stored heads that no objective uses. They are saved again unchanged.
    """

    def __init__(self, config: EncoderConfig, weights: Mapping[str, Tensor] | None = None) -> None:
        """`weights` is the encoder's state dict. The default is random initialization."""
        super().__init__()
        self.config = config
        with torch.device("meta" if weights else "cpu"):
            self.encoder = Encoder(config)
        if weights:
            self.encoder.load_state_dict(weights, assign=True)
        else:
            self.encoder.apply(self._initialize_weights)
        self.heads = nn.ModuleDict()
        self.head_specs: dict[str, Head] = {}
        self.reused_heads: set[str] = set()
        self.unused_heads: dict[str, StoredHead] = {}

    def add_heads(self, specs: Mapping[str, Head]) -> list[str]:
        """Build heads, from stored weights where those match. Return the names of the others."""
        for name, spec in specs.items():
            if hasattr(nn.ModuleDict(), name):
                raise UserError(f"head: PyTorch reserves the name '{name}'. Choose another.")
            head_class = HEAD_CLASSES[spec.kind] if isinstance(spec.kind, str) else spec.kind
            head = head_class(self.config, len(spec.labels)).apply(self._initialize_weights)
            self.heads[name], self.head_specs[name] = head, spec
            stored = self.unused_heads.pop(name, None)
            if (
                stored is not None
                and (stored.kind, stored.labels) == (spec.kind_name, spec.labels)
                and get_shapes(stored.tensors) == get_shapes(head.state_dict())
            ):
                head.load_state_dict(stored.tensors)
                self.reused_heads.add(name)
        return [name for name in specs if name not in self.reused_heads]

    def compute_vocabulary_logits(self, states: Tensor, ids: list[int] | None = None) -> Tensor:
        """Return the MLM head's (tokens, vocabulary size) logits, or only the columns `ids`."""
        return self.heads["vocabulary"](states, self.encoder.embeddings.words.weight, ids)

    def _initialize_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


def get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor, by name."""
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
