"""The contracts of private torch APIs. Those of DeepSpeed are in `test_distributed`."""

import pytest
import torch

from dapt.models.device import has_bf16
from dapt.training.loss_scaler import INITIAL_LOSS_SCALE, LossScaler, compute_total_norm


def build_optimizer(gradient):
    parameter = torch.nn.Parameter(torch.ones(3))
    parameter.grad = gradient
    return parameter, torch.optim.AdamW([parameter], 0.1, eps=1.0, fused=True)


@pytest.mark.parametrize("max_norm", [1.0, 100.0])
def test_fused_update_unscales_and_clips(max_norm):
    gradient, scaler = torch.tensor([3.0, -4.0, 0.0]), LossScaler(True, torch.device("cpu"))
    actual, optimizer = build_optimizer(gradient * INITIAL_LOSS_SCALE)
    assert not scaler.step_optimizer(optimizer, [actual.grad], max_norm)
    expected, optimizer = build_optimizer(gradient)
    torch.nn.utils.clip_grad_norm_(expected, max_norm)
    optimizer.step()
    torch.testing.assert_close(actual, expected)
    assert scaler.scale > INITIAL_LOSS_SCALE


def test_fused_update_skips_overflow_and_halves_loss_scale():
    scaler = LossScaler(True, torch.device("cpu"))
    parameter, optimizer = build_optimizer(torch.tensor([1.0, torch.inf, 0.0]))
    assert scaler.step_optimizer(optimizer, [parameter.grad], 1.0)
    assert parameter.tolist() == [1, 1, 1]
    assert optimizer.state[parameter]["step"] == 0
    assert scaler.scale == INITIAL_LOSS_SCALE / 2


def test_foreach_operators_match_loops():
    tensors = [torch.tensor([[3.0], [4.0]]), torch.tensor([12.0])]
    assert torch.stack(torch._foreach_norm(tensors)).norm() == compute_total_norm(tensors) == 13
    copies = [torch.zeros_like(tensor, dtype=torch.bfloat16) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    torch.testing.assert_close(copies, tensors, check_dtype=False)


def test_compiler_settings_and_capability_queries_exist():
    from torch._dynamo import config as compiler_settings
    from torch.fx.experimental import _config as shape_settings

    assert isinstance(compiler_settings.recompile_limit, int)
    assert isinstance(shape_settings.use_duck_shape, bool)
    assert isinstance(has_bf16(torch.device("cpu")), bool)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch has no CUDA support")
@pytest.mark.parametrize("name", ["_cuda_clearCublasWorkspaces", "_cuda_endAllocateToPool"])
def test_capture_functions_exist(name):
    assert callable(getattr(torch._C, name))
