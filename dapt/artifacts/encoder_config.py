"""The architecture of a model, from its config file, and the declaration of a head."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from dapt.artifacts import uer
from dapt.artifacts.checkpoint_files import reject_lfs_pointer
from data_tools.common.errors import UserError

CONFIG_FILES = ("config.json", "bert_config.json")


class EncoderConfig(BaseModel):
    """transformers' keys. Unused ones are kept, and written back on export."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_type: Literal["bert", "nezha", "electra", "ernie"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    embedding_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"] = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: PositiveInt = 512
    max_relative_position: PositiveInt = 64
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: PositiveInt = 2
    use_task_id: bool = False
    task_type_vocab_size: PositiveInt = 3
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    @model_validator(mode="before")
    @classmethod
    def _detect_model_type(cls, values: dict[str, Any]) -> dict[str, Any]:
        # Huawei's NEZHA configs have no model_type, and some copies of them say "bert".
        relative = values.get("use_relative_position")
        family = "nezha" if relative else values.get("model_type", "bert")
        width = values.get("embedding_size", 128) if family == "electra" else None
        return values | {"model_type": family, "embedding_size": width or values.get("hidden_size")}

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read a config of transformers, Google's BERT, Huawei's NEZHA or UER-py."""
        path = next(filter(Path.exists, map(directory.joinpath, CONFIG_FILES)), None)
        if path is None:
            raise UserError(
                f"{directory} is not a model: it has no config.json or bert_config.json."
            )
        reject_lfs_pointer(path)
        try:
            values = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from None
        try:
            return cls.model_validate(
                uer.read_config(values, path) if "heads_num" in values else values
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"{path} is not a BERT, NEZHA, ELECTRA or ERNIE config: "
                f"{first['loc'][0]}: {first['msg']}."
            ) from None

    @property
    def has_relative_positions(self) -> bool:
        return self.model_type == "nezha"

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of the layers' matrix products, in a forward and a backward pass."""
        layer = self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)
        return 6 * self.num_hidden_layers * layer

    def apply_overrides(self, layers: int | None = None, dropout: float | None = None) -> Self:
        """Return a config with only the first `layers` layers, and with this `dropout`."""
        if layers and layers > self.num_hidden_layers:
            raise UserError(f"layers is {layers}, but the model has {self.num_hidden_layers}.")
        changes: dict[str, float] = {"num_hidden_layers": layers or self.num_hidden_layers}
        if dropout is not None:
            changes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Head:
    """The declaration of a head. Stored weights are reused if its name, kind and labels match.

    Attributes:
        kind: `classifier`, `pooler`, `vocabulary`, `discriminator` or `bilstm_crf`; or a module
            class that takes an `EncoderConfig` and the label count.
        labels: The name of each output.
    """

    kind: str | Callable[[EncoderConfig, int], Any]
    labels: tuple[str, ...] = ()

    @property
    def kind_name(self) -> str:
        return self.kind if isinstance(self.kind, str) else self.kind.__qualname__
