"""transformers.Trainer, in common configurations. It runs on 4.57 too, for NEZHA."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from more_itertools import chunked
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.data import SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.machine import synchronize_device

Example = dict[str, Any]
Batches = list[list[Example]]
PEERS = ("padded", "dynamic", "grouped")
GROUPED_BATCHES = 50  # The Trainer sorts this many batches by length at a time.
WARM_UP_STEPS = 2
MODELS = {
    "wwm": "AutoModelForMaskedLM",
    "match": "AutoModelForSequenceClassification",
    "punctuation": "AutoModelForTokenClassification",
    "ner": "AutoModel",
}


@dataclass
class StockJob:
    model_directory: Path
    """Gives the config and the tokenizer."""
    random_weights: bool
    layer_count: int
    objective: str
    label_count: int
    max_length: int
    examples: list[Example]
    """The rows of `GROUPED_BATCHES` steps."""


class StockTagger(nn.Module):
    """BiLSTM-CRF with pytorch-crf, with dapt's sizes."""

    def __init__(self, encoder: Any, tags: int) -> None:
        from torchcrf import CRF

        super().__init__()
        width = encoder.config.hidden_size
        self.encoder = encoder
        self.lstm = nn.LSTM(width, width // 6, batch_first=True, bidirectional=True)
        self.out, self.crf = nn.Linear(width // 3, tags), CRF(tags, batch_first=True)

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        states = self.encoder(input_ids, attention_mask, token_type_ids)[0]
        packed = rnn.pack_padded_sequence(states, attention_mask.sum(1).cpu(), True, False)
        emissions = self.out(rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0]).float()
        return {"loss": -self.crf(emissions, labels.clamp(min=0), attention_mask > 0, "token_mean")}


class SequentialTrainer(transformers.Trainer):
    def _get_train_sampler(self, *_: Any) -> SequentialSampler:
        return SequentialSampler(self.train_dataset)


class StepTimer(transformers.TrainerCallback):
    """Synchronizes only around the timed steps, so the host can run ahead."""

    def __init__(self, warm_up_steps: int) -> None:
        self.warm_up_steps = warm_up_steps
        self.times: list[float] = []

    def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step in (self.warm_up_steps, state.max_steps):
            synchronize_device()
            self.times.append(time.perf_counter())


class CallAfterStep(transformers.TrainerCallback):
    def __init__(self, step: int, function: Callable[[], None]) -> None:
        self.step, self.function = step, function

    def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == self.step:
            self.function()


def build_model(job: StockJob) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(
        job.model_directory, num_hidden_layers=job.layer_count
    )
    config.num_labels = job.label_count or 2
    factory = getattr(transformers, MODELS[job.objective])
    if job.random_weights:
        model = factory.from_config(config)
    else:
        model = factory.from_pretrained(job.model_directory, config=config)
    return StockTagger(model, job.label_count) if job.objective == "ner" else model


def build_collator(job: StockJob, width: int | None) -> Any:
    tokenizer = transformers.BertTokenizerFast.from_pretrained(job.model_directory)
    factory = {
        "wwm": transformers.DataCollatorForLanguageModeling,
        "match": transformers.DataCollatorWithPadding,
    }.get(job.objective, transformers.DataCollatorForTokenClassification)
    return factory(tokenizer, pad_to_multiple_of=width)


def build_batches(examples: list[Example], grouped: bool) -> Batches:
    """Return `GROUPED_BATCHES` batches; if `grouped`, from the longest rows to the shortest."""
    size = len(examples) // GROUPED_BATCHES
    examples = examples[: size * GROUPED_BATCHES]
    if grouped:
        lengths = [len(example["input_ids"]) for example in examples]
        sampler = LengthGroupedSampler(size, lengths=lengths, generator=torch.manual_seed(0))
        examples = [examples[index] for index in sampler]
    return list(chunked(examples, size))


def time_sampled_batches(job: StockJob, name: str, steps: int, options: dict[str, Any]) -> float:
    """Warm up on the first batches, and time an even sample of all of them."""
    batches = build_batches(job.examples, name == "grouped")
    sample = [batches[int((step + 0.5) * GROUPED_BATCHES / steps)] for step in range(steps)]
    return time_trainer(job, name, batches[:WARM_UP_STEPS], sample, options)


def time_trainer(
    job: StockJob,
    name: str,
    warm_up_batches: Batches,
    timed_batches: Batches,
    options: dict[str, Any],
    *callbacks: transformers.TrainerCallback,
) -> float:
    """Return the real tokens per second over `timed_batches`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    collator = build_collator(job, job.max_length if name == "padded" else None)
    arguments = transformers.TrainingArguments(
        num_train_epochs=1,
        per_device_train_batch_size=1,  # Each item is a whole batch.
        optim="adamw_torch_fused" if name == "grouped" else "adamw_torch",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    timer = StepTimer(len(warm_up_batches))
    trainer = SequentialTrainer(
        build_model(job),
        arguments,
        partial(_collate_batch, collator),
        warm_up_batches + timed_batches,
        callbacks=[*callbacks, timer],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    started, finished = timer.times
    token_count = sum(len(row["input_ids"]) for batch in timed_batches for row in batch)
    return token_count / (finished - started)


def _collate_batch(collator: Callable[[list[Example]], Any], items: Batches) -> Any:
    return collator(items[0])
