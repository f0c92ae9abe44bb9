"""Values of every target of a batch, for a loss that couples the targets of different shards."""

from collections.abc import Callable, Sequence

from torch import Tensor

from dapt.data.packing import PackedTargets


class GlobalValues:
    """Collects the values that each micro-batch computes for its own targets.

    Each micro-batch then computes the complete loss, in which only its own values are
    differentiable. The sum of these gradients is the gradient of an undivided batch.

    Attributes:
        hidden_states: In validation, by `id` of the micro-batch, so that the encoder runs once.
    """

    def __init__(self) -> None:
        self.hidden_states: dict[int, Tensor] = {}
        self._buffers: dict[str, list[Tensor]] = {}
        self._all_reduce: Callable[[Tensor], None] | None = None

    def reduce_on_next_gather(self, all_reduce: Callable[[Tensor], None]) -> None:
        """Declare that the next micro-batch is the last whose values this process lacks."""
        self._all_reduce = all_reduce

    def gather_values(
        self, objective: str, targets: PackedTargets[Tensor], values: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return each of the (targets, ...) `values` as (all targets, ...), with 0 if unknown."""
        if objective not in self._buffers:
            count = targets.total_count
            self._buffers[objective] = [v.new_zeros(count, *v.shape[1:]) for v in values]
        pairs = list(zip(self._buffers[objective], values, strict=True))
        for buffer, value in pairs:
            buffer.index_copy_(0, targets.index, value.detach())
            if self._all_reduce:
                self._all_reduce(buffer)
        self._all_reduce = None
        return [buffer.index_copy(0, targets.index, value) for buffer, value in pairs]
