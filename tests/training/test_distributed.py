"""Training on two CPU processes, with DDP and with DeepSpeed, compared with a single process."""

import os
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import dapt
from data_tools.common.errors import UserError
from tests.factories import ROOT
from tests.runs import (
    assert_same_model,
    build_task,
    read_log_entries,
    read_losses,
    read_weights,
    run_python,
    train_model,
    write_recipe_file,
)
from tests.training.common import ROUND_ROBIN_TASKS, train_with_fault

TOLERANCE = 5e-5
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="requires DeepSpeed")
# One xdist worker runs all these tests: a launch uses two cores, and DeepSpeed compiles once.
pytestmark = pytest.mark.xdist_group("processes")


def run_accelerate_launch(*arguments, zero_stage=None):
    """Run `accelerate launch` with a file from `recipes/launch`, limited to two processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch_file = ROOT / "recipes/launch" / ("deepspeed.yaml" if zero_stage else "multi_gpu.yaml")
    options = ["--config_file", launch_file, "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    options += ["--main_process_port", port, *(["--zero_stage", zero_stage] if zero_stage else [])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    return run_python("-m", "accelerate.commands.launch", *options, *arguments, env=environment)


def train_distributed(recipes, fault_arguments=("none", 0, 0), zero_stage=None):
    recipe_paths = map(write_recipe_file, recipes)
    arguments = "-m", "tests.fault_injection", *fault_arguments, *recipe_paths
    return run_accelerate_launch(*arguments, zero_stage=zero_stage)


@pytest.fixture(scope="module")
def build_cases(recipe_factory, models):
    """Return a function that builds the recipes by case name, with new output directories."""
    train = {"steps": 7, "log_every": 1, "save_every": 2, "keep_checkpoints": 9, "clip": 0.5}
    nan_objective = {"name": "tests.fault_injection:NanLossMasking", "nan_passes": [3]}
    rtd = {"name": "rtd", "generator": str(models["generator"])}
    generator_tasks = ROUND_ROBIN_TASKS | {"rtd": {"data": "chat.txt", "objectives": rtd}}
    distill = {"name": "distill", "teacher": str(train_model(recipe_factory("match", "pairs.csv")))}
    return lambda: {
        "single task": recipe_factory(train=train, dropout=0),
        "round robin": recipe_factory(tasks=ROUND_ROBIN_TASKS, train=train, dropout=0),
        "task group, accumulation and FGM": recipe_factory(
            tasks=ROUND_ROBIN_TASKS,
            schedule=[["wwm", "sop"], "rtd"],
            train=train | {"micro_batch_tokens": 48, "fgm": 0.3},
            dropout=0,
        ),
        "separate generator": recipe_factory(
            tasks=generator_tasks, model=str(models["electra"]), train=train, dropout=0
        ),
        "distillation and EMA": recipe_factory(
            distill, "pairs.csv", train=train | {"ema_decay": 0.5}, dropout=0
        ),
        "in-batch negatives": recipe_factory(
            tasks={"faq": {"data": "faq.jsonl", "objectives": "contrastive"}} | ROUND_ROBIN_TASKS,
            schedule=["faq", ["faq", "wwm"], "sop", "rtd"],
            train=train | {"micro_batch_tokens": 64, "learning_rate": 1e-3},
            dropout=0,
        ),
        "NaN on one process": recipe_factory(nan_objective, train=train, dropout=0),
        "fewer rows than processes": recipe_factory(train=train | {"batch_tokens": 48}, dropout=0),
    }


@pytest.fixture(scope="module")
def single_process_recipes(build_cases):
    """Return the recipes by case name, after training each on a single process."""
    recipes_by_case = build_cases()
    for recipe in recipes_by_case.values():
        dapt.train(recipe)
    return recipes_by_case


def assert_same_training(recipe, expected):
    assert_same_model(recipe, expected, TOLERANCE)
    torch.testing.assert_close(
        read_losses(recipe), read_losses(expected), rtol=1e-4, atol=0, equal_nan=True
    )
    scores = read_log_entries(recipe)[-1]["validation"]
    expected_scores = read_log_entries(expected)[-1]["validation"]
    torch.testing.assert_close(scores, expected_scores, rtol=1e-4, atol=1e-5)


def assert_inactive_head_unchanged(recipe):
    """The round-robin schedule does not train the sop head in steps 3 and 4."""
    checkpoints = Path(recipe["output"], "checkpoints")
    name = "dapt_heads.safetensors:sop.out.weight"
    assert torch.equal(*(read_weights(checkpoints / step)[name] for step in ("step-2", "step-4")))


@pytest.mark.parametrize(
    "zero_stage", [None, *(pytest.param(stage, marks=needs_deepspeed) for stage in (1, 2))]
)
def test_distributed_training_matches_single_process_and_resumes_across_world_sizes(
    zero_stage, build_cases, single_process_recipes
):
    distributed_recipes = build_cases()
    started_single, finished_single = build_cases()["round robin"], build_cases()["round robin"]
    terminated = train_with_fault(started_single, "terminate", 4)
    assert "Saved step 4" in terminated.stderr

    # 7 steps of each case, the last 3 of `started_single`, and the first 5 of `finished_single`.
    fault_call_number = 7 * len(distributed_recipes) + 3 + 5
    launched_recipes = [*distributed_recipes.values(), started_single, finished_single]
    process = train_distributed(launched_recipes, ("terminate", fault_call_number, 1), zero_stage)
    assert process.stderr.count("on 2 × cpu") == len(launched_recipes), process.stderr
    assert process.stderr.count("Step 3 was skipped") == process.stderr.count("Saved step 5") == 1
    assert "Resuming after step 4" in process.stderr
    dapt.train(finished_single)

    for name, recipe in distributed_recipes.items():
        assert_same_training(recipe, single_process_recipes[name])
    assert_same_training(started_single, single_process_recipes["round robin"])
    assert_same_training(finished_single, single_process_recipes["round robin"])
    assert_inactive_head_unchanged(distributed_recipes["round robin"])


def test_distributed_training_exits_when_one_rank_is_killed(recipe_factory):
    recipe = recipe_factory(train={"steps": 10**6, "save_every": 2})
    process = train_distributed([recipe], ("kill", 4, 1))
    assert process.returncode
    assert Path(recipe["output"], "checkpoints/step-2").exists()


@needs_deepspeed
@pytest.mark.parametrize("zero_stage", [1, 2])
def test_zero_in_bf16_matches_fp32_and_accumulates_in_fp32(
    zero_stage, build_cases, single_process_recipes, recipe_factory
):
    names = ["round robin", "task group, accumulation and FGM", "NaN on one process"]
    distributed_recipes = {name: build_cases()[name] for name in names}
    train = {"steps": 1, "batch_tokens": 576, "micro_batch_tokens": 48, "clip": 1e6}
    accumulation_recipe = recipe_factory(
        "tests.fault_injection:CancellingGradientMasking", train=train
    )
    resumed = build_cases()["round robin"]
    train_with_fault(resumed, "terminate", 4)
    launched_recipes = [*distributed_recipes.values(), resumed, accumulation_recipe]
    for recipe in launched_recipes:
        recipe["train"] = recipe["train"] | {"precision": "bf16"}
    process = train_distributed(launched_recipes, zero_stage=zero_stage)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("in bf16 on 2 × cpu") == len(launched_recipes)
    assert process.stderr.count("Step 3 was skipped") == 1
    for name, recipe in [*distributed_recipes.items(), ("round robin", resumed)]:
        expected_losses = read_losses(single_process_recipes[name])
        assert read_losses(recipe) == pytest.approx(expected_losses, abs=0.05, nan_ok=True)
    weights = read_weights(Path(distributed_recipes["round robin"]["output"], "model")).values()
    assert not any(torch.equal(tensor, tensor.bfloat16().float()) for tensor in weights)
    assert_inactive_head_unchanged(distributed_recipes["round robin"])

    checkpoint = read_weights(Path(accumulation_recipe["output"], "checkpoints/step-1"))
    first_moment = checkpoint["optimizer.safetensors:model.heads.probe.out.bias.exp_avg"]
    prepared = build_task(accumulation_recipe).sample_batch(1, range(576))
    target_count = len(prepared.targets.popitem()[1].start)
    assert first_moment.item() == pytest.approx(0.1 * 2 * 4 / target_count, rel=0.02)


@needs_deepspeed
def test_zero_stage_3_is_rejected_by_name(recipe_factory):
    process = run_accelerate_launch(
        "dapt/run.py", write_recipe_file(recipe_factory()), zero_stage=3
    )
    assert process.returncode
    assert process.stderr.count("(ZeRO 3) is not supported") == 1


@pytest.mark.parametrize(("flag", "name"), [("fsdp", "FSDP"), ("megatron_lm", "Megatron-LM")])
def test_sharded_launch_is_rejected_by_name(flag, name, recipe_factory, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{flag.upper()}", "true")
    with pytest.raises(UserError, match=f"{name} is not supported"):
        dapt.train(recipe_factory())


FAILED_CHECK_ON_RANK_1 = """
import atexit, os, sys, torch
atexit.register(lambda: print("initialized at exit:", torch.distributed.is_initialized()))
import dapt
from dapt.models.kernels import support
from dapt.training import self_check
support._find_device_obstacle = lambda device, dtype: None
self_check.CHECK_TOKENS = 64
if os.environ["RANK"] == "1":
    self_check.GRADIENT_TOLERANCE = -1
dapt.train(sys.argv[1])
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU disables Triton's interpreter")
def test_failed_self_check_on_one_rank_selects_reference_path_on_all_ranks(
    recipe_factory, triton_models, tmp_path
):
    (script := tmp_path / "train.py").write_text(FAILED_CHECK_ON_RANK_1)
    recipe = recipe_factory(model=str(triton_models["bert"]))
    process = run_accelerate_launch(script, write_recipe_file(recipe))
    assert process.returncode == 0, process.stderr
    assert "Kernels: reference, because on rank 1 the Triton path disagrees" in process.stderr
    assert "Kernels: Triton" not in process.stderr
    assert process.stdout.count("False") == process.stdout.count("initialized at exit:") == 2


def test_world_size_without_process_group_is_rejected(recipe_factory):
    environment = os.environ | {"WORLD_SIZE": "2", "RANK": "0"}
    process = run_python("dapt/run.py", write_recipe_file(recipe_factory()), env=environment)
    assert process.returncode == 1
    assert "not connected" in process.stderr
    assert "Traceback" not in process.stderr
