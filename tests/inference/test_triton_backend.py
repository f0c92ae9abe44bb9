"""The torch backend on the Triton kernels: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

import dapt
from dapt.data.placement import arrange_in_stream
from dapt.models.kernels import support
from tests.factories import CHAT
from tests.runs import assert_nested_close, train_model

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
PAIRS = [(CHAT[0], "房子很好"), ("".join(CHAT[:4]), "车位太差"), ("好", "好")]


@pytest.mark.parametrize("is_broken", [False, True])
def test_flat_stream_matches_reference_path_or_is_not_used(
    is_broken, recipe_factory, triton_models, monkeypatch
):
    from dapt.models.kernels.triton_kernels import TritonKernels

    recipe = recipe_factory("match", "pairs.csv", model=str(triton_models["bert"]))
    expected = dapt.load(directory := train_model(recipe), device="cpu").predict(PAIRS)
    if not torch.cuda.is_available():
        monkeypatch.setattr(support, "_find_device_obstacle", lambda device, dtype: None)
    if is_broken:
        monkeypatch.setattr(TritonKernels, "compute_attention", lambda _, qkv, __: 99 * qkv[:, :32])
    model = dapt.load(directory)
    assert (model.pipeline.backend.arrange_rows is arrange_in_stream) != is_broken
    actual = model.predict(PAIRS)
    probabilities = ([result["probabilities"] for result in side] for side in (actual, expected))
    assert_nested_close(*probabilities, 0.02 if torch.cuda.is_available() else 1e-5)
