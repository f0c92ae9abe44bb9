"""One encoder for BERT, ERNIE, ELECTRA and NEZHA, on packed rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.cuda_graphs import LayerGraphs
from dapt.models.dropout import apply_dropout
from dapt.models.kernels import Kernels
from dapt.models.kernels.reference import ReferenceKernels
from dapt.models.unpadding import Unpadding

RECOMPILE_LIMIT = 256  # Far above the shape count of any run, since exceeding it is an error.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
IN_PLACE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "gelu_pytorch_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "relu": torch.relu_,
}


def _allocate_embedding(rows: int, width: int) -> nn.Embedding:
    """Left uninitialized: sampling on the meta device would import torch's compiler."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


class Embeddings(nn.Module):
    """Token, type and position embeddings. The result is (tokens, hidden size)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_size
        self.words = _allocate_embedding(config.vocab_size, width)
        self.types = _allocate_embedding(config.type_vocab_size, width)
        self.positions = (
            None
            if config.has_relative_positions
            else _allocate_embedding(config.max_position_embeddings, width)
        )
        self.tasks = (
            _allocate_embedding(config.task_type_vocab_size, width) if config.use_task_id else None
        )
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        hidden = config.hidden_size
        self.projection = nn.Identity() if width == hidden else nn.Linear(width, hidden)

    def forward(
        self, ids: Tensor, type_ids: Tensor, positions: Tensor, perturbation: Tensor | None
    ) -> Tensor:
        states = self.words(ids) + self.types(type_ids.clamp(max=self.config.type_vocab_size - 1))
        if self.positions is not None:
            states = states + self.positions(positions)
        if self.tasks is not None:
            states = states + self.tasks.weight[0]
        if perturbation is not None:
            states = states + perturbation.to(states.dtype)
        states = self.norm(states)
        if torch.is_autocast_enabled(states.device.type):
            # From here on the residual stream is half as wide, and no layer has to cast it.
            states = states.to(torch.get_autocast_dtype(states.device.type))
        states = apply_dropout(states, self.config.hidden_dropout_prob * self.training)
        return self.projection(states).flatten(0, -2)


class Layer(nn.Module):
    """A post-LayerNorm transformer layer."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dropout = config.hidden_dropout_prob
        self.attention_dropout = config.attention_probs_dropout_prob
        self.activation_name = config.hidden_act
        width = config.hidden_size
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, states: Tensor, kernels: Kernels, output_indices: Tensor | None) -> Tensor:
        """Transform (tokens, hidden size) states. After attention, only `output_indices` run."""
        attention_rate, rate = (self.attention_dropout, self.dropout) if self.training else (0, 0)
        context = kernels.compute_attention(self.qkv(states), attention_rate)
        if output_indices is not None:
            states = states.index_select(0, output_indices)
            context = context.index_select(0, output_indices)
        states = kernels.project_and_normalize(
            context, states, self.attention_out, self.attention_norm, rate
        )
        intermediate = self.up(states)
        # On a CPU, the page faults of a second tensor this large take a tenth of inference.
        activations = ACTIVATIONS if intermediate.requires_grad else IN_PLACE_ACTIVATIONS
        intermediate = activations[self.activation_name](intermediate)
        return kernels.project_and_normalize(intermediate, states, self.down, self.norm, rate)


class Encoder(nn.Module):
    """Embeddings and layers. It runs on the reference path until `use_triton_kernels`."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.gradient_checkpointing = False
        self.use_reference_kernels()

    def use_reference_kernels(self) -> None:
        """Run the layers with PyTorch operators, and without CUDA graphs."""
        self.graphs: LayerGraphs | None = None
        self._build_kernels: Callable[..., Kernels] = partial(ReferenceKernels, self.config)
        self._can_unpad = True

    def use_triton_kernels(self) -> None:
        """Run the layers with fused Triton kernels."""
        from dapt.models.kernels.triton_kernels import TritonKernels

        self.use_kernels(TritonKernels)

    def use_kernels(self, kernels: Callable[..., Kernels]) -> None:
        """Run the layers with `kernels(config, row_ids, dtype)`, on every token of the bins."""
        self._build_kernels = partial(kernels, self.config)
        self._can_unpad = False

    def enable_cuda_graphs(self, dtype: torch.dtype, pass_count: int) -> None:
        """Replay the layers as graphs in up to `pass_count` passes of each micro-batch."""
        self.graphs = LayerGraphs(list(self.layers), self._build_kernels, dtype, pass_count)

    def compile_layers(self, static: bool) -> None:
        """One compiled graph serves all layers and, unless shapes are `static`, all batches."""
        from torch._dynamo import config as compiler_settings
        from torch.fx.experimental import _config as shape_settings

        # Sizes that happen to be equal in the first batch must not be assumed equal in all.
        shape_settings.use_duck_shape = False
        compiler_settings.recompile_limit = RECOMPILE_LIMIT
        self._can_unpad = False
        layers = self.graphs.replica_layers if self.graphs else self.layers
        for layer in layers:
            # The last layer runs only at targets, whose count varies.
            layer.compile(dynamic=not static or layer is layers[-1], fullgraph=True)

    def forward(
        self,
        ids: Tensor,
        type_ids: Tensor,
        positions: Tensor,
        row_ids: Tensor,
        output_indices: Tensor | None = None,
        embedding_perturbation: Tensor | None = None,
    ) -> Tensor:
        """Return the (tokens, hidden size) final hidden states, or those at `output_indices`.

        Args:
            ids, type_ids, positions: (tokens,), or the shape of `row_ids`.
            row_ids: (bins, width). A token attends to the tokens of its bin that have its row id.
            output_indices: Indices of the flattened tokens.
            embedding_perturbation: Added to the embeddings, before their LayerNorm.
        """
        states = self.embeddings(ids, type_ids, positions, embedding_perturbation)
        if self.graphs and output_indices is not None and torch.is_grad_enabled():
            output = self.graphs.replay_layers(states, row_ids, output_indices, self.training)
            if output is not None:
                return output
        can_unpad = self._can_unpad and states.device.type == "cpu"
        unpadding = can_unpad and output_indices is not None and Unpadding.from_row_ids(row_ids)
        if unpadding:
            states = unpadding.remove_padding(states)
            output_indices = unpadding.unpadded_indices[output_indices]
            kernels = self._build_kernels(row_ids, states.dtype, unpadding)
        else:
            kernels = self._build_kernels(row_ids, states.dtype)
        for layer in self.layers:
            inputs = states, kernels, output_indices if layer is self.layers[-1] else None
            if self.gradient_checkpointing and self.training:
                states = checkpoint(layer, *inputs, use_reentrant=False)
            else:
                states = layer(*inputs)
        return states
