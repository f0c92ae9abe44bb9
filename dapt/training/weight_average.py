"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

RAW_WEIGHT_PREFIX = "raw_weights."
"""In `optimizer.safetensors`. The model files of a checkpoint have the average."""


class WeightAverage:
    """An fp32 average on `device`, which starts from the current weights of `module`."""

    def __init__(self, module: nn.Module, max_decay: float, device: torch.device) -> None:
        self.module, self.max_decay = module, max_decay
        self.averages = {n: p.detach().to(device, copy=True) for n, p in module.named_parameters()}
        self.parameters = list(module.parameters())

    def load_raw_weights(self, optimizer_state: Mapping[str, Tensor]) -> None:
        """Replace the module's weights, which were loaded from a checkpoint's model files."""
        self._copy_weights(optimizer_state[RAW_WEIGHT_PREFIX + name] for name in self.averages)

    def update_average(self, step: int) -> None:
        """Add the weights after `step`. The decay starts low, to forget the initial weights."""
        update = get_ema_multi_avg_fn(min(self.max_decay, step / (step + 9)))
        update(list(self.averages.values()), [p.detach().float() for p in self.parameters], None)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Give the module the averaged weights. CUDA graphs need the addresses unchanged."""
        raw_weights = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]
        self._copy_weights(self.averages.values())
        try:
            yield
        finally:
            self._copy_weights(raw_weights)

    def substitute_average(
        self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the averaged state dict, and `optimizer_state` with the raw `weights` added."""
        by_parameter = dict(zip(self.parameters, self.averages.values(), strict=True))
        all_parameters = self.module.named_parameters(remove_duplicate=False)
        averaged = {name: by_parameter[parameter] for name, parameter in all_parameters}
        raw = {RAW_WEIGHT_PREFIX + name: weights[name] for name in self.averages}
        return {**weights, **averaged}, {**optimizer_state, **raw}

    def _copy_weights(self, weights: Iterable[Tensor]) -> None:
        for parameter, tensor in zip(self.parameters, weights, strict=True):
            parameter.data.copy_(tensor)
