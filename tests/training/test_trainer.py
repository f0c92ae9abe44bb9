"""The training loop on a single process."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dapt
from dapt.models.loading import load_model
from dapt.training.optimizers import get_lr_multiplier
from data_tools.common.errors import UserError
from tests.models.transformers_reference import (
    build_transformers_inputs,
    concatenate_encoder_tensors,
    pad_rows,
)
from tests.runs import (
    assert_same_model,
    build_task,
    read_log_entries,
    read_losses,
    read_weights,
    train_model,
)


def select_log_entries(recipe, key):
    return [entry for entry in read_log_entries(recipe) if key in entry]


def build_nan_objective(nan_passes):
    return {"name": "tests.fault_injection:NanLossMasking", "nan_passes": list(nan_passes)}


def assert_finite_weights(model_directory):
    assert all(tensor.isfinite().all() for tensor in read_weights(model_directory).values())


def test_training_lowers_validation_loss_and_writes_logs(recipe_factory):
    recipe = recipe_factory(
        task={"validation": "chat.txt"}, train={"steps": 30, "evaluate_every": 20}
    )
    scores = dapt.train(recipe)
    validations = select_log_entries(recipe, "validation")
    assert [entry["step"] for entry in validations] == [0, 20, 30]
    assert scores["main"]["wwm"]["loss"] < validations[0]["validation"]["main"]["wwm"]["loss"] - 0.5
    assert json.loads(Path(recipe["output"], "result.json").read_text()) == scores

    step_entries = select_log_entries(recipe, "loss")
    steps_and_tasks = [(entry["step"], entry["task"]) for entry in step_entries]
    assert steps_and_tasks == [(10, "main"), (20, "main"), (30, "main")]
    assert step_entries[-1]["tokens"] == pytest.approx(30 * 256, abs=48)
    assert 0 < step_entries[0]["seconds"] < step_entries[-1]["seconds"]
    events = EventAccumulator(recipe["output"]).Reload().Scalars("train/main.wwm.loss")
    assert [event.value for event in events] == pytest.approx(read_losses(recipe))


def test_validation_masks_are_fixed(recipe_factory):
    recipe = recipe_factory(train={"learning_rate": 1e-30, "evaluate_every": 3})
    dapt.train(recipe)
    entries = select_log_entries(recipe, "validation")
    first_scores, *later_scores = (entry["validation"] for entry in entries)
    assert later_scores == [first_scores, first_scores]


def test_weight_updates_match_transformers_training_loop(recipe_factory, models):
    recipe = recipe_factory(dropout=0, train={"clip": 0.5, "weight_decay": 0.2, "warmup": 0.5})
    encoder, task = load_model(train_model(recipe)).encoder, build_task(recipe)
    reference = transformers.BertForMaskedLM.from_pretrained(models["bert"]).eval()
    parameters = list(reference.parameters())
    parameter_groups = [
        {"params": [tensor for tensor in parameters if tensor.ndim > 1], "weight_decay": 0.2},
        {"params": [tensor for tensor in parameters if tensor.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, eps=1e-6)
    for step, lr_multiplier in enumerate([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4], 1):
        prepared = task.sample_batch(step, range(256 * (step - 1), 256 * step))
        batch, targets = prepared.batch, prepared.targets["wwm"]
        labels = batch.ids * 0 - 100
        labels[targets.start] = targets.label
        inputs = build_transformers_inputs(batch)
        reference(**inputs, labels=pad_rows(batch, labels, -100)).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * lr_multiplier
        optimizer.step()
        optimizer.zero_grad()
    reference_weights = reference.bert.state_dict()
    for name, tensor in encoder.state_dict().items():
        expected = concatenate_encoder_tensors(reference_weights, name)
        torch.testing.assert_close(tensor, expected, rtol=0, atol=1e-5)


def test_lr_multiplier_is_one_at_boundary_steps():
    assert get_lr_multiplier(1, total_steps=1, warmup_fraction=0.1) == 1
    assert get_lr_multiplier(1, total_steps=5, warmup_fraction=0) == 1
    assert get_lr_multiplier(5, total_steps=5, warmup_fraction=1) == 1


@pytest.mark.parametrize("fgm", [0, 0.5])
def test_gradient_accumulation_matches_single_batch(fgm, recipe_factory):
    single_batch, accumulated = (
        recipe_factory(["rtd", "sop"], dropout=0, train={"micro_batch_tokens": tokens, "fgm": fgm})
        for tokens in (256, 50)
    )
    dapt.train(single_batch), dapt.train(accumulated)
    assert_same_model(single_batch, accumulated, 2e-5)
    assert read_losses(single_batch) == pytest.approx(read_losses(accumulated), rel=1e-5)


def test_gradient_checkpointing_gives_identical_weights(recipe_factory):
    expected = recipe_factory("rtd", train={"gradient_checkpointing": False})
    actual = recipe_factory("rtd", train={"gradient_checkpointing": True})
    dapt.train(expected), dapt.train(actual)
    assert_same_model(expected, actual)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_matches_fp32(precision, recipe_factory):
    fp32_recipe = recipe_factory(train={"precision": "fp32", "log_every": 1})
    half_recipe = recipe_factory(train={"precision": precision, "log_every": 1})
    dapt.train(fp32_recipe), dapt.train(half_recipe)
    assert read_losses(half_recipe) != read_losses(fp32_recipe)
    assert read_losses(half_recipe) == pytest.approx(read_losses(fp32_recipe), abs=0.02)


def test_round_robin_schedule_leaves_inactive_head_unchanged(recipe_factory):
    tasks = {name: {"data": "chat.txt", "objectives": name} for name in ("sop", "wwm", "rtd")}
    train = {"steps": 4, "log_every": 1, "save_every": 1, "keep_checkpoints": 4}
    recipe = recipe_factory(tasks=tasks, schedule=["sop", "wwm", ["wwm", "rtd"]], train=train)
    dapt.train(recipe)
    task_groups = [entry["task"] for entry in select_log_entries(recipe, "task")]
    assert task_groups == ["sop", "wwm", "wwm+rtd", "sop"]
    checkpoints = [Path(recipe["output"], f"checkpoints/step-{step}") for step in (1, 2, 3, 4)]
    name = "dapt_heads.safetensors:sop.out.weight"
    first_weight, *later_weights = (read_weights(checkpoint)[name] for checkpoint in checkpoints)
    assert [torch.equal(first_weight, weight) for weight in later_weights] == [True, True, False]


def test_batch_without_masked_tokens_keeps_weights_finite(recipe_factory, tmp_path):
    (tmp_path / "a.txt").write_text("好\n")
    source = str(tmp_path / "a.txt")
    train = {"batch_tokens": 8, "log_every": 1, "steps": 10}
    recipe = recipe_factory("rtd", source, {"validation": source}, train, max_length=8)
    assert_finite_weights(train_model(recipe))
    entries = select_log_entries(recipe, "scores")
    assert any("wwm" not in entry["scores"]["main"] for entry in entries)


def test_out_of_memory_error_names_micro_batch_tokens(recipe_factory):
    with pytest.raises(UserError, match=r"Lower train\.micro_batch_tokens"):
        dapt.train(recipe_factory("tests.fault_injection:OutOfMemoryMasking"))


def test_non_finite_step_is_skipped(recipe_factory, capfd):
    objective = build_nan_objective([3])
    recipe = recipe_factory(
        objective, train={"save_every": 1, "keep_checkpoints": 9, "log_every": 1}
    )
    assert_finite_weights(train_model(recipe))
    assert "Step 3 was skipped" in capfd.readouterr().err
    assert [step for step, loss in enumerate(read_losses(recipe), 1) if math.isnan(loss)] == [3]
    assert not Path(recipe["output"], "checkpoints/step-3").exists()


def test_repeated_non_finite_steps_abort_run_and_preserve_last_checkpoint(recipe_factory):
    objective = build_nan_objective(range(3, 40))
    recipe = recipe_factory(objective, train={"steps": 40, "save_every": 1, "keep_checkpoints": 1})
    with pytest.raises(UserError, match=r"not finite.*Lower train\.learning_rate"):
        dapt.train(recipe)
    assert [path.name for path in Path(recipe["output"], "checkpoints").iterdir()] == ["step-2"]
