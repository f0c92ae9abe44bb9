"""End-to-end training on a GPU: the default path compared with the reference path."""

import sys

import pytest
import torch

import dapt
from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.model import Model
from tests.runs import assert_same_model, read_losses, run_python, write_recipe_file
from tests.training.common import ROUND_ROBIN_TASKS, train_until_exception

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU"),
]
DEFAULT_PATH_MESSAGE = "Kernels: Triton, CUDA graphs"
PROMPT = {"name": "prompt", "template": "{a}[MASK]{b}", "words": {"0": "错", "1": "对"}}
OTHER_OBJECTIVES = [
    ("documents.txt", ["mlm", "nsp", "word_order", "segmentation"]),
    ("dialogues.jsonl", "half_swap"),
    ("dialogues.jsonl", "reply_shuffle"),
    ("dialogues.jsonl", {"name": "match", "class_weights": "balanced"}),
    ("pairs.csv", "similarity"),
    ("pairs.csv", PROMPT),
    ("reviews.csv", "classify"),
    ("faq.jsonl", "contrastive"),
    ("scores.csv", "regress"),
    ("marks.txt", ["punctuation", "adversary"]),
    ("names.bio", [{"name": "ner", "tagger": "bilstm_crf"}, "adversary"]),
]


@pytest.fixture
def build_recipe(recipe_factory, triton_models):
    def build_recipe(family="bert", tasks=ROUND_ROBIN_TASKS, dropout=0, **train):
        defaults = {"steps": 24, "log_every": 1, "batch_tokens": 600, "learning_rate": 1e-3}
        train = defaults | {"precision": "auto"} | train
        return recipe_factory(
            tasks=tasks, model=str(triton_models[family]), dropout=dropout, train=train
        )

    return build_recipe


@pytest.fixture
def train_and_read_losses(build_recipe, capfd):
    """Return a function that trains, checks the log for `expected_message` and returns losses."""

    def train_and_read_losses(expected_message, *arguments, **options):
        dapt.train(recipe := build_recipe(*arguments, **options))
        assert expected_message in capfd.readouterr().err
        return read_losses(recipe)

    return train_and_read_losses


@pytest.mark.parametrize("family", ["bert", "nezha"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"fgm": 0.3, "micro_batch_tokens": 200},
        {"compile": True},
        {"compile": "static"},
    ],
    ids=str,
)
def test_default_path_matches_fp32(family, options, train_and_read_losses):
    fp32_options = options | {"precision": "fp32", "compile": False}
    expected = train_and_read_losses("because the precision is fp32", family, **fp32_options)
    message = DEFAULT_PATH_MESSAGE + ", compiled layers" * ("compile" in options)
    actual = train_and_read_losses(message, family, **options)
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("family", ["bert", "nezha"])
@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=str)
def test_reference_path_in_bf16_matches_fp32(family, options, train_and_read_losses):
    expected = train_and_read_losses("Kernels: reference", family, precision="fp32")
    actual = train_and_read_losses("Kernels: reference", family, kernels="reference", **options)
    assert actual == pytest.approx(expected, rel=0.01)


def test_default_path_matches_fp32_for_every_objective(train_and_read_losses, triton_models):
    generator = {"name": "rtd", "generator": str(triton_models["generator"])}
    tasks = {
        f"task{index}": {"data": data, "objectives": objectives}
        for index, (data, objectives) in enumerate([*OTHER_OBJECTIVES, ("chat.txt", generator)])
    }
    expected = train_and_read_losses("Kernels: reference", "electra", tasks, precision="fp32")
    actual = train_and_read_losses(DEFAULT_PATH_MESSAGE, "electra", tasks)
    assert actual == pytest.approx(expected, rel=0.01)


def test_resumed_run_reproduces_dropout_masks(build_recipe):
    uninterrupted, resumed = (build_recipe(dropout=0.1, save_every=10) for _ in range(2))
    dapt.train(uninterrupted)
    train_until_exception(resumed, failing_step=14)
    dapt.train(resumed)
    assert read_losses(resumed) == pytest.approx(read_losses(uninterrupted), rel=1e-4)
    assert_same_model(resumed, uninterrupted, 1e-4)


def test_failed_capture_falls_back_to_reference_path(train_and_read_losses, monkeypatch):
    from dapt.models.kernels import triton_kernels

    original_draw_seed = triton_kernels._draw_seed

    def synchronize_and_draw_seed(*arguments):
        torch.cuda.synchronize()  # This invalidates a capture.
        return original_draw_seed(*arguments)

    expected = train_and_read_losses("Kernels: reference", dropout=0.1, kernels="reference")
    with monkeypatch.context() as patch:
        patch.setattr(triton_kernels, "_draw_seed", synchronize_and_draw_seed)
        actual = train_and_read_losses("start-up check of the Triton path failed", dropout=0.1)
    assert actual == pytest.approx(expected, rel=1e-3)
    actual = train_and_read_losses(DEFAULT_PATH_MESSAGE, dropout=0.1)
    assert actual == pytest.approx(expected, rel=0.05)


def test_distributed_training_matches_single_process(build_recipe, train_and_read_losses):
    options = {"fgm": 0.3, "micro_batch_tokens": 200}
    recipe = build_recipe(**options)
    # NCCL needs a GPU for each process, and gloo does not.
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"
    script = (
        f"import dapt, torch; torch.distributed.init_process_group({backend!r}); "
        f"dapt.train({str(write_recipe_file(recipe))!r})"
    )
    launcher = ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    process = run_python("-m", *launcher, sys.executable, "-c", script)
    assert process.returncode == 0, process.stderr
    assert DEFAULT_PATH_MESSAGE in process.stderr
    assert "on 2 × cuda" in process.stderr
    expected = train_and_read_losses(DEFAULT_PATH_MESSAGE, **options)
    assert read_losses(recipe) == pytest.approx(expected, rel=0.01)


def test_cuda_graphs_share_activation_memory_across_shapes():
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    encoder = Model(EncoderConfig(vocab_size=50, num_hidden_layers=12, **sizes)).encoder.cuda()
    encoder.use_triton_kernels()
    encoder.enable_cuda_graphs(torch.bfloat16, 1)

    def measure_reserved_bytes(token_counts):
        for token_count in token_counts:
            indices = torch.arange(token_count, device="cuda")[None]
            with torch.autocast("cuda", torch.bfloat16):
                inputs = indices % 50, indices * 0, indices % 32, indices // 32 + 1, indices[0]
                encoder(*inputs).float().sum().backward()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    baseline_bytes = measure_reserved_bytes([])
    one_shape_bytes = measure_reserved_bytes([8192]) - baseline_bytes
    token_counts = [8320, 8448, 8576, 8192, 8448, 8064, 7936, 8320, 7808]
    seven_shapes_bytes = measure_reserved_bytes(token_counts) - baseline_bytes
    assert seven_shapes_bytes < 1.4 * one_shape_bytes
