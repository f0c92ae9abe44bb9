import zlib
from copy import copy

import numpy as np
import pytest

import dapt
from tests.runs import train_model


@pytest.fixture(scope="package")
def punctuation_directory(recipe_factory):
    train = {"steps": 120, "batch_tokens": 400, "learning_rate": 8e-3}
    return train_model(recipe_factory("punctuation", "marks.txt", train=train, max_length=24))


@pytest.fixture(scope="package")
def punctuation_model(punctuation_directory):
    return dapt.load(punctuation_directory)


@pytest.fixture(scope="package")
def random_model(punctuation_model):
    """The real pipeline with stubbed outputs: a random label per token, at probability 0.997."""

    def compute_outputs(corpus, rows):
        rng = np.random.default_rng(zlib.crc32(corpus.ids.tobytes()))
        label_ids = rng.choice(4, rows.length.sum(), p=[0.16, 0.28, 0.28, 0.28])
        return np.eye(4)[label_ids] * 0.996 + 0.001

    stub = copy(punctuation_model)
    stub.pipeline = copy(punctuation_model.pipeline)
    stub.pipeline.compute_outputs = compute_outputs
    return stub
