"""The Triton kernels against float64: on a GPU in half precision, else in Triton's interpreter."""

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from dapt.models.attention import build_relative_table
from dapt.models.kernels import triton_layer_norm
from dapt.models.kernels.triton_attention import build_attention_layout, compute_attention
from dapt.models.kernels.triton_layer_norm import add_and_normalize

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if DEVICE == "cuda" else (torch.float32, 1e-5)
HEAD_COUNT = 2


def create_seed(value=1234):
    return torch.tensor([value], device=DEVICE)


def create_leaf_tensor(*shape):
    return torch.randn(*shape, device=DEVICE, dtype=DTYPE, requires_grad=True)


def build_row_ids(lengths, padding=0):
    row_ids = torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))
    return functional.pad(row_ids, (0, padding)).to(DEVICE)


def assert_matches_float64(function, reference, inputs):
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = function(*inputs), reference(*float64_inputs)
    output_gradient = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, float64_inputs, output_gradient.double())
    pairs = zip([actual, *gradients], [expected, *expected_gradients], strict=True)
    for tensor, expected_tensor in pairs:
        assert tensor.dtype == DTYPE
        assert (tensor - expected_tensor).norm() / expected_tensor.norm() < TOLERANCE


def recover_attention_mask(row_ids, dropout_rate, head_size=64, seed=1234):
    """Return the dropout mask, which is the output's sign for zero scores and one-hot values."""
    layout = build_attention_layout(row_ids, 0, head_size, DTYPE)
    token_count, columns = len(row_ids), []
    one_hot = torch.eye(token_count + head_size)[:token_count, None]
    for offset in range(0, token_count, head_size):
        qkv = torch.zeros(token_count, 3, HEAD_COUNT, head_size, device=DEVICE, dtype=DTYPE)
        qkv[:, 2] = one_hot[..., offset : offset + head_size]
        options = create_seed(seed), HEAD_COUNT, 0, dropout_rate
        output = compute_attention(qkv.flatten(1), layout, *options)[0]
        columns.append(output.view(token_count, HEAD_COUNT, head_size).transpose(0, 1) > 0)
    return torch.cat(columns, 2)[..., :token_count].double()


def recover_hidden_mask(token_count, width, dropout_rate, seed=1234):
    ones = torch.ones(token_count, width, device=DEVICE, dtype=DTYPE)
    zeros, options = ones * 0, (create_seed(seed), dropout_rate, 1e-12)
    return (add_and_normalize(ones, zeros, zeros[0], ones[0], zeros[0], *options)[1] > 0).double()


@pytest.mark.parametrize(
    ("head_size", "max_distance", "dropout_rate"),
    [(64, 0, 0.0), (64, 0, 0.1), (64, 64, 0.0), (64, 64, 0.1), (16, 5, 0.0), (128, 0, 0.0)],
)
def test_attention_matches_float64(head_size, max_distance, dropout_rate):
    torch.manual_seed(0)
    row_ids = build_row_ids([5, 1, 150, 23, 64, 1, 1, 30], padding=3)
    layout = build_attention_layout(row_ids, max_distance, head_size, DTYPE)
    indices = torch.arange(len(row_ids), device=DEVICE)
    distances = indices - indices[:, None]
    attention_mask = (row_ids == row_ids[:, None]) & (row_ids > 0) | (distances == 0)
    relative_position_table = build_relative_table(max_distance, head_size, DEVICE).double()
    buckets = distances.clamp(-max_distance, max_distance) + max_distance
    relative_embeddings = relative_position_table[buckets] * (max_distance > 0)
    keep_mask = recover_attention_mask(row_ids, dropout_rate) if dropout_rate else 1

    def compute_reference(qkv):
        query, key, value = qkv.view(len(qkv), 3, HEAD_COUNT, head_size).permute(1, 2, 0, 3)
        relative_scores = torch.einsum("hid,ijd->hij", query, relative_embeddings)
        scores = (query @ key.mT + relative_scores) / head_size**0.5
        probabilities = scores.masked_fill(~attention_mask, -torch.inf).softmax(-1)
        weights = probabilities * keep_mask / (1 - dropout_rate)
        context = weights @ value + torch.einsum("hij,ijd->hid", weights, relative_embeddings)
        return context.transpose(0, 1).flatten(1)

    options = create_seed(), HEAD_COUNT, max_distance, dropout_rate
    assert_matches_float64(
        lambda qkv: compute_attention(qkv, layout, *options)[0],
        compute_reference,
        [create_leaf_tensor(len(row_ids), 3 * HEAD_COUNT * head_size)],
    )


@pytest.mark.parametrize(("width", "dropout_rate"), [(32, 0.0), (768, 0.0), (768, 0.1)])
def test_add_and_normalize_matches_float64(width, dropout_rate, monkeypatch):
    monkeypatch.setattr(triton_layer_norm, "MAX_BACKWARD_PROGRAMS", 3)
    torch.manual_seed(0)
    token_count = 37
    scale = recover_hidden_mask(token_count, width, dropout_rate) / (1 - dropout_rate)

    def compute_reference(update, residual, update_bias, weight, bias):
        summed = residual + (update + update_bias) * scale
        return functional.layer_norm(summed, [width], weight, bias, 1e-12)

    shapes = [(token_count, width)] * 2 + [(width,)] * 3
    assert_matches_float64(
        lambda *inputs: add_and_normalize(*inputs, create_seed(), dropout_rate, 1e-12)[0],
        compute_reference,
        [create_leaf_tensor(*shape) for shape in shapes],
    )


@pytest.mark.parametrize(
    "recover_mask",
    [
        lambda seed: recover_attention_mask(build_row_ids([256]), 0.1, seed=seed),
        lambda seed: recover_hidden_mask(128, 768, 0.1, seed),
    ],
    ids=["attention", "hidden"],
)
def test_dropout_keeps_expected_fraction_without_correlation(recover_mask):
    keep_mask = recover_mask(1234)
    assert abs(keep_mask.mean() - 0.9) < 0.005
    shifted_masks = [keep_mask.roll(1, axis) for axis in range(keep_mask.ndim)]
    for other_mask in [recover_mask(987_654), *shifted_masks]:
        assert abs((keep_mask * other_mask).mean() - keep_mask.mean() * other_mask.mean()) < 0.002
