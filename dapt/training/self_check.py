"""The start-up comparison of the Triton path's loss and gradients with the reference path's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dapt.data.packing import PackedBatch
from dapt.data.placement import arrange_in_stream
from dapt.models.device import copy_to_device
from dapt.training.dataloader import DataLoader
from dapt.training.tasks import Task
from dapt.training.train_module import TrainModule

# The reference path's attention is quadratic in the width of a flat stream.
CHECK_TOKENS = 1024
# In bf16, rounding alone gives bert-base-chinese errors of up to 0.2% and 7%.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.25
# A gradient that nearly cancels is mostly rounding error, so its norm counts as at least this
# fraction of the largest parameter's.
MIN_GRADIENT_FRACTION = 0.05
LOSS_SCALE = 256.0  # Keeps fp16 gradients in range.


class Errors(NamedTuple):
    """Relative errors, the largest over tasks and parameters. NaN is outside every tolerance."""

    loss: float
    gradient: float

    @property
    def are_within_tolerance(self) -> bool:
        return self.loss <= LOSS_TOLERANCE and self.gradient <= GRADIENT_TOLERANCE

    def __str__(self) -> str:
        return f"loss error {self.loss:.2%}, gradient error {self.gradient:.2%}"


class _Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]


def check_against_reference(
    module: TrainModule, dataloader: DataLoader, enable_triton_path: Callable[[], None]
) -> Errors:
    """Run one micro-batch of each task without dropout, before and after `enable_triton_path`.

    Then run the first real micro-batch with dropout, so that a capture fails now if it will.
    No weight or `grad` changes, and there is no communication between processes.
    """
    tasks = list(dataloader.config.tasks.values())
    batches = [_build_batch(module, task) for task in tasks]
    reference_outputs: list[Tensor] = []

    def record_output(output: Tensor) -> None:
        reference_outputs.append(output.detach())

    def substitute_output(output: Tensor) -> Tensor:
        # Heads sample and take maxima, which would amplify rounding differences. So they get the
        # reference path's values, and backpropagate through the Triton path.
        return reference_outputs.pop(0) + (output - output.detach())

    try:
        _disable_dropout(module)
        with _hook_encoders(module, record_output):
            expected = [_run_pass(module, *pair) for pair in zip(tasks, batches, strict=True)]
        enable_triton_path()
        errors = []
        for task, batch, reference in zip(tasks, batches, expected, strict=True):
            with _hook_encoders(module, substitute_output):
                gradients = _run_pass(module, task, batch).gradients
            loss = _run_pass(module, task, batch).loss
            errors.append(_compute_errors(_Result(loss, gradients), reference))
        for encoder in module.encoders:
            encoder.train()
        name, packed, _ = dataloader.load_step(1).micro_batches[0]
        _run_pass(module, dataloader.config.tasks[name], copy_to_device(packed, module.device))
    finally:
        module.train()
    return Errors(*torch.stack(errors).amax(0).tolist())


def _build_batch(module: TrainModule, task: Task) -> PackedBatch[Tensor]:
    prepared = task.sample_batch(1, range(CHECK_TOKENS))
    (packed,) = prepared.pack_micro_batches(1, arrange_rows=arrange_in_stream)
    return copy_to_device(packed, module.device)


def _disable_dropout(module: TrainModule) -> None:
    module.eval()
    for child in module.modules():
        if isinstance(child, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
            child.train()


@contextmanager
def _hook_encoders(module: TrainModule, hook: Callable[[Tensor], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for encoder in module.encoders:
            stack.enter_context(encoder.register_forward_hook(lambda _, __, output: hook(output)))
        yield


def _run_pass(module: TrainModule, task: Task, batch: PackedBatch[Tensor]) -> _Result:
    torch.manual_seed(0)
    shared_pass = [o.name for o in task.processor.objectives if not o.traits.encoder_passes]
    scales = {name: 1 / max(len(targets.index), 1) for name, targets in batch.targets.items()}
    total_loss, outputs = module(task.name, batch, scales)
    parameters = [p for encoder in module.encoders for p in encoder.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(LOSS_SCALE * total_loss, parameters, materialize_grads=True)
    # An objective with its own pass samples its input, so its loss differs between the paths.
    losses = [outputs[name].loss * scales[name] for name in shared_pass]
    return _Result(sum(losses, total_loss.new_zeros(())), list(gradients))


def _compute_errors(actual: _Result, expected: _Result) -> Tensor:
    loss_error = (actual.loss - expected.loss).abs() / expected.loss.abs().clamp(min=1)
    pairs = zip(actual.gradients, expected.gradients, strict=True)
    differences = torch.stack([(gradient - reference).norm() for gradient, reference in pairs])
    norms = torch.stack([gradient.norm() for gradient in expected.gradients])
    gradient_errors = differences / norms.clamp(min=MIN_GRADIENT_FRACTION * norms.max() + 1e-12)
    return torch.stack([loss_error, gradient_errors.max()])
