"""Gradients of graph replay and of eager execution: with CUDA graphs on a GPU, else a mock."""

from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models import cuda_graphs
from dapt.models.encoder import Encoder
from dapt.models.kernels import reference
from tests.models.cuda_graph_mock import install_mock

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIDDEN_SIZE = 16
# For each micro-batch of a step: its token count and its number of encoder passes.
MIXED_SHAPES = [(24, 1), (16, 2), (32, 2), (16, 1), (24, 2)]


@pytest.fixture(autouse=True)
def cuda_graph_interface(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "LAYERS_PER_GROUP", 2)
    if DEVICE == "cpu":
        install_mock(monkeypatch)
        monkeypatch.setattr(reference, "apply_dropout", lambda x, rate: functional.dropout(x, rate))


@pytest.fixture
def process_group():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


class Regressor(nn.Module):
    def __init__(self, pool_count=0, dropout_rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 32, "num_attention_heads": 2}
        config = EncoderConfig(vocab_size=50, num_hidden_layers=5, **sizes)
        config = config.apply_overrides(dropout=0)
        self.encoder = Encoder(config.model_copy(update={"hidden_dropout_prob": dropout_rate}))
        self.head, self.unused_head = nn.Linear(HIDDEN_SIZE, 1), nn.Linear(HIDDEN_SIZE, 1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, float(parameter.ndim == 1), 0.3)
        self.to(DEVICE)
        if pool_count:
            self.encoder.enable_cuda_graphs(torch.float32, pool_count)

    def encode_ids(self, ids, perturbation=None):
        indices = torch.arange(ids.shape[1], device=DEVICE)[None]
        output_indices = indices[0, : ids.shape[1] - int(ids[0, 0]) % 3]
        position_ids, row_ids = indices % 8, indices // 8 + 1
        return self.encoder(ids, ids * 0, position_ids, row_ids, output_indices, perturbation)

    def forward(self, ids, pass_count=1, perturbation=None):
        outputs = [self.encode_ids((ids + index) % 50, perturbation) for index in range(pass_count)]
        return sum(self.head(output).square().mean() for output in outputs)


def sample_token_ids(token_count=16):
    return torch.randint(50, (1, token_count), device=DEVICE)


def count_captures(model):
    return [len(pool.passes) for pool in model.encoder.graphs.pools]


def compute_gradients(model, shapes, fgm=False, ddp=False, steps=range(3), learning_rate=1e-3):
    """Train with gradient accumulation, and return the last step's gradients."""
    module = model
    if ddp:
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
        module = DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)

    def run_pass(ids, pass_count, perturbation, is_last):
        with module.no_sync() if ddp and not is_last else nullcontext():
            module(ids, pass_count, perturbation).backward()

    for step in steps:
        optimizer.zero_grad()
        torch.manual_seed(step)
        for index, (token_count, pass_count) in enumerate(shapes, 1):
            ids, perturbation = sample_token_ids(token_count), None
            if fgm:
                probe = torch.zeros(1, token_count, HIDDEN_SIZE, device=DEVICE, requires_grad=True)
                run_pass(ids, pass_count, probe, False)
                perturbation = probe.grad / probe.grad.norm()
            run_pass(ids, pass_count, perturbation, index == len(shapes))
        optimizer.step()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def assert_same_gradients(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shapes", [[(16, 1)], [(16, 2)], [(16, 1)] * 3, MIXED_SHAPES], ids=str)
@pytest.mark.parametrize("fgm", [False, True])
@pytest.mark.parametrize("ddp", [False, True])
def test_replay_matches_eager_gradients(shapes, fgm, ddp, process_group):
    model = Regressor(pool_count=2)
    expected = compute_gradients(Regressor(), shapes, fgm, ddp)
    assert_same_gradients(compute_gradients(model, shapes, fgm, ddp), expected)
    assert sum(map(bool, count_captures(model))) == max(count for _, count in shapes)


def test_gradient_comparison_detects_aliased_graph_buffer(monkeypatch):
    def get_gradient_views(group):
        pairs = zip(group._flat_gradient.split(group._sizes), group.parameters, strict=True)
        return [gradient.view_as(parameter) for gradient, parameter in pairs]

    monkeypatch.setattr(cuda_graphs.LayerGroup, "copy_gradients", get_gradient_views)
    gradients = [compute_gradients(Regressor(count), [(16, 1)] * 2) for count in (1, 0)]
    with pytest.raises(AssertionError):
        assert_same_gradients(*gradients)


@pytest.mark.parametrize("frozen_count", [1, 3])
def test_replay_skips_frozen_layers(frozen_count):
    models = Regressor(pool_count=1), Regressor()
    for model in models:
        model.encoder.embeddings.requires_grad_(False)
        model.encoder.layers[:frozen_count].requires_grad_(False)
    assert_same_gradients(*(compute_gradients(model, [(16, 1)] * 2) for model in models))


def test_replay_recovers_from_overflow():
    model = Regressor(pool_count=1)
    (model(sample_token_ids() * 0) * torch.inf).backward()
    expected = compute_gradients(Regressor(), [(16, 1)] * 3)
    assert_same_gradients(compute_gradients(model, [(16, 1)] * 3), expected)


def test_dropout_masks_depend_on_seed_and_not_on_capture_step():
    uninterrupted, resumed = (
        compute_gradients(Regressor(2, 0.1), MIXED_SHAPES, steps=steps, learning_rate=0)
        for steps in (range(3), [2])
    )
    assert_same_gradients(resumed, uninterrupted)
    model, ids = Regressor(1, 0.1), sample_token_ids()
    model.encoder.embeddings.eval()
    assert model(ids).item() != model(ids).item()


def test_passes_and_shapes_beyond_limits_run_eagerly(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_SHAPES_PER_POOL", 2)
    model = Regressor(pool_count=1)
    expected = compute_gradients(Regressor(), MIXED_SHAPES)
    assert_same_gradients(compute_gradients(model, MIXED_SHAPES), expected)
    assert count_captures(model) == [2]


def test_forward_only_passes_capture_once_and_preserve_outputs():
    model, eager_model = Regressor(pool_count=2), Regressor()
    batches = [sample_token_ids() // 3 * 3 for _ in range(5)]
    outputs = [model.encode_ids(ids).detach() for ids in batches]
    assert count_captures(model) == [1, 0]
    torch.testing.assert_close(outputs, [eager_model.encode_ids(ids) for ids in batches])


def test_second_backward_pass_is_rejected():
    loss = Regressor(pool_count=1)(sample_token_ids())
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


def test_ddp_reduction_overlaps_backward_pass(process_group, monkeypatch):
    events, copy_gradients = [], cuda_graphs.LayerGroup.copy_gradients

    def record_group(group):
        events.append("group")
        return copy_gradients(group)

    def record_reduction(state, bucket):
        events.append("reduction")
        return allreduce_hook(state, bucket)

    monkeypatch.setattr(cuda_graphs.LayerGroup, "copy_gradients", record_group)
    model = Regressor(pool_count=1)
    module = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=0.002)
    module.register_comm_hook(None, record_reduction)
    module(sample_token_ids()).backward()
    events_after_groups = " ".join(events).split("group")[1:]
    assert ["reduction" in text for text in events_after_groups] == [True] * 3
