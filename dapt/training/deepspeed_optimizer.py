"""Updates through DeepSpeed's ZeRO 1 and 2."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed import utils as deepspeed_utils
from torch import Tensor, nn

from dapt.training.distributed import DistributedContext
from dapt.training.loss_scaler import INITIAL_LOSS_SCALE
from dapt.training.optimizers import MOMENTS, OptimizerWrapper
from dapt.training.train_module import TrainModule
from data_tools.common.errors import UserError


class DeepSpeedOptimizer(OptimizerWrapper):
    """The only user of DeepSpeed. Its checkpoints are those of `OptimizerWrapper`."""

    def __init__(self, module: TrainModule, context: DistributedContext) -> None:
        fp32_weights = {name: parameter.data for name, parameter in module.named_parameters()}
        super().__init__(module, context)
        self._zero_optimizer._lazy_init_hp_params_optimizer_state()
        if context.precision != "fp32":  # DeepSpeed copied its master weights from rounded ones.
            for name, parameter in self.parameters.items():
                deepspeed_utils.safe_set_full_fp32_param(
                    parameter, fp32_weights[name].to(context.device)
                )
        self._components: Collection[str] = ()
        self.optimizer.register_step_pre_hook(self._drop_unused_gradients)

    def _wrap_module(self) -> nn.Module:
        accelerator = self.context.accelerator
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        zero = config.get("zero_optimization", {})
        offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
        if zero.get("stage") not in (1, 2) or offloads or {"optimizer", "scheduler"} & set(config):
            raise UserError(
                f"This DeepSpeed configuration (ZeRO {zero.get('stage', 0)}) is not supported. Use "
                "ZeRO 1 or 2, with no offloading and no optimizer or scheduler of its own. ZeRO 3 "
                "would apply an unused head's previous gradient again."
            )
        # The recipe sets batch size, accumulation and clipping.
        config.pop("train_batch_size", None)
        config |= {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.context.options.clip,
        }
        # The default is the model's dtype, in which small contributions round away.
        config.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
        if self.context.precision == "bf16":
            config["bf16"]["check_grad_overflow"] = True
        if self.context.precision == "fp16":
            power = int(INITIAL_LOSS_SCALE).bit_length() - 1
            config["fp16"] |= {"initial_scale_power": power, "hysteresis": 1, "auto_cast": False}
        self._engine = accelerator.prepare(self.module, self.optimizer)[0]
        self._zero_optimizer = self._engine.optimizer
        return self._engine

    def accumulate_gradients(self, syncs_gradients: bool) -> AbstractContextManager[None]:
        self._engine.set_gradient_accumulation_boundary(syncs_gradients)
        return nullcontext()

    def _run_backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def _step_optimizer(self, components: Collection[str]) -> Tensor:
        self._components = components
        self._engine.step()
        return torch.tensor(bool(self._zero_optimizer.overflow))

    def _drop_unused_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """ZeRO gives an unused head zero gradients, so decay and momentum would change it."""
        for group in optimizer.param_groups:
            if group["component"] not in self._components:
                group["params"][0].grad = None

    def gather_weights(self) -> dict[str, Tensor]:
        fp32_weights = {
            p: deepspeed_utils.safe_get_full_fp32_param(p).cpu() for p in self.parameters.values()
        }
        all_parameters = self.module.named_parameters(remove_duplicate=False)
        return self.module.state_dict() | {
            name: fp32_weights[parameter] for name, parameter in all_parameters
        }

    def gather_state(self) -> dict[str, Tensor]:
        # In bf16, ZeRO 1 uses an optimizer class that has no loss scale.
        loss_scale = self._zero_optimizer.loss_scale if self.context.precision == "fp16" else 1
        state = {"loss_scale": torch.tensor(float(loss_scale))}
        for group in self.optimizer.param_groups:
            for name in group["names"]:
                state[f"{name}.step"] = self.optimizer.state[group["params"][0]]["step"].clone()
                for moment in MOMENTS:
                    full_tensor = deepspeed_utils.safe_get_full_optimizer_state(
                        self.parameters[name], moment
                    )
                    state[f"{name}.{moment}"] = full_tensor.cpu()
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        if self.context.precision == "fp16" and state["loss_scale"] > 1:
            self._zero_optimizer.loss_scale = float(state["loss_scale"])
        for group in self.optimizer.param_groups:
            for name in group["names"]:
                self.optimizer.state[group["params"][0]]["step"].copy_(state[f"{name}.step"])
                for moment in MOMENTS:
                    full_tensor = state[f"{name}.{moment}"].to(self.context.device)
                    deepspeed_utils.safe_set_full_optimizer_state(
                        self.parameters[name], full_tensor, moment
                    )
