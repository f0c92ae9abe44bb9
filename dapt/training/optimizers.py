"""AdamW with gradient accumulation and the learning rate schedule, on one process or with DDP."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from dapt.models.device import DTYPES
from dapt.training.distributed import DistributedContext
from dapt.training.loss_scaler import LossScaler
from dapt.training.train_module import TrainModule, get_component

MOMENTS = ("exp_avg", "exp_avg_sq")


def get_lr_multiplier(step: int, total_steps: int, warmup_fraction: float) -> float:
    """Return the factor of linear warmup and decay. It is above 0 for steps 1 to `total_steps`."""
    warmup_steps = max(round(warmup_fraction * total_steps), 1)
    return min(step / warmup_steps, (total_steps + 1 - step) / (total_steps + 1 - warmup_steps))


class OptimizerWrapper:
    """Moves `module` to the device, and updates it. Call `wrapped_module` for forward passes."""

    def __init__(self, module: TrainModule, context: DistributedContext) -> None:
        self.module, self.context = module.to(context.device), context
        self.parameters = dict(module.named_parameters())
        groups: dict[tuple[str, bool], list[str]] = {}
        for name, parameter in self.parameters.items():
            groups.setdefault((get_component(name), parameter.ndim > 1), []).append(name)
        self.optimizer = torch.optim.AdamW(
            [
                {
                    "params": [self.parameters[name] for name in names],
                    "weight_decay": context.options.weight_decay * is_matrix,
                    "component": component,
                    "names": names,
                }
                for (component, is_matrix), names in groups.items()
            ],
            eps=1e-6,
            fused=True,
        )
        self.wrapped_module = self._wrap_module()
        for group in self.optimizer.param_groups:  # Eagerly, so all checkpoints have the same keys.
            for tensor in group["params"]:
                moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
                self.optimizer.state[tensor] = {"step": tensor.new_zeros(()), **moments}

    def accumulate_gradients(self, syncs_gradients: bool) -> AbstractContextManager[None]:
        """Return the context of a forward and backward pass. A step's last one must sync."""
        accelerator = self.context.accelerator
        return nullcontext() if syncs_gradients else accelerator.no_sync(self.wrapped_module)

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradients of `loss`, this process's fraction of the step's loss."""
        # Gradients are averaged over processes, so `world_size` restores their sum. 0 × loss makes
        # the gradients of a non-finite loss NaN, so that one check covers both.
        self._run_backward(loss * (self.context.world_size + 0 * loss.detach()))

    def update_weights(self, learning_rate: float, components: Collection[str]) -> Tensor:
        """Update `components`. Return whether the step was skipped, without synchronizing."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        return self._step_optimizer(components)

    def gather_weights(self) -> dict[str, Tensor]:
        """Return the module's state dict in fp32. Every process must call it."""
        return self.module.state_dict()

    def gather_state(self) -> dict[str, Tensor]:
        """Return the optimizer's state under its stored names. Every process must call it."""
        state = {"loss_scale": self._scaler.scale}
        for name, parameter in self.parameters.items():
            state |= {f"{name}.{k}": value for k, value in self.optimizer.state[parameter].items()}
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `gather_state`, from any precision and any number of processes."""
        for name, tensor in self.gather_state().items():
            if name != "loss_scale" or (self.context.precision == "fp16" and state[name] > 1):
                tensor.copy_(state[name])

    def _wrap_module(self) -> nn.Module:
        self.module.autocast_dtype = DTYPES[self.context.precision]
        self._scaler = LossScaler(self.context.precision == "fp16", self.context.device)
        return self.context.accelerator.prepare_model(self.module)

    def _run_backward(self, loss: Tensor) -> None:
        (loss * self._scaler.scale).backward()

    def _step_optimizer(self, components: Collection[str]) -> Tensor:
        """Other components have no gradients, so AdamW leaves them unchanged."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return self._scaler.step_optimizer(self.optimizer, gradients, self.context.options.clip)


def build_optimizer(module: TrainModule, context: DistributedContext) -> OptimizerWrapper:
    """Return the wrapper for the way in which the processes were launched."""
    if not context.uses_deepspeed:
        return OptimizerWrapper(module, context)
    from dapt.training.deepspeed_optimizer import DeepSpeedOptimizer

    return DeepSpeedOptimizer(module, context)
