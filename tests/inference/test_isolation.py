"""Inference imports no training code and changes no global setting; pipelines need no torch."""

import json

import pytest

from tests.runs import run_python, train_model

NUMPY_BACKEND_SCRIPT = """
import json, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from pathlib import Path
import numpy as np
from dapt.artifacts.model_directory import read_saved_vocabulary
from dapt.artifacts.predictor_spec import read_predictor_specs
from dapt.data.placement import arrange_in_tight_bins
from dapt.inference.loading import PIPELINES
from dapt.inference.predictor import Predictor

class RowLengthBackend:
    batch_tokens, arrange_rows = 8, staticmethod(arrange_in_tight_bins)

    def compute_outputs(self, batch):
        fractions = np.bincount(batch.row_ids.ravel())[1:] / 100
        fractions = fractions[batch.row_ids.ravel()[batch.targets["readout"].token_index] - 1]
        return np.stack([1 - fractions, fractions], 1)

directory = Path(sys.argv[1])
spec = read_predictor_specs(directory)["main"]
pipeline = PIPELINES[spec.pipeline](spec, read_saved_vocabulary(directory), RowLengthBackend())
results = Predictor(pipeline).predict(["好" * length for length in (3, 9, 1, 5)])
print(json.dumps([result["probabilities"][spec.labels[1]] for result in results]))
"""
TORCH_BACKEND_SCRIPT = """
import json, logging, os, signal, sys
import torch
import dapt

def get_settings():
    torch_settings = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()
    logging_settings = logging.root.manager.disable, list(logging.getLogger("dapt").handlers)
    return dict(os.environ), signal.getsignal(signal.SIGINT), torch_settings, logging_settings

symbols = []
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and symbols.append(arguments[1]))
settings, random_state = get_settings(), torch.get_rng_state()
dapt.load(sys.argv[1]).predict(["你好"])
assert get_settings() == settings
assert torch.equal(torch.get_rng_state(), random_state)
assert "mallopt" not in symbols
print(json.dumps(sorted({name.split(".")[1] for name in sys.modules if name.startswith("dapt.")})))
"""


@pytest.fixture(scope="module")
def model_directory(recipe_factory):
    return train_model(recipe_factory("classify", "reviews.csv", train={"steps": 0}))


def run_script(script, model_directory):
    process = run_python("-c", script, model_directory)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_pipeline_runs_over_a_numpy_backend_without_torch(model_directory):
    assert run_script(NUMPY_BACKEND_SCRIPT, model_directory) == [0.05, 0.11, 0.03, 0.07]


def test_load_changes_no_process_setting_and_imports_no_training_code(model_directory):
    imported_packages = run_script(TORCH_BACKEND_SCRIPT, model_directory)
    assert imported_packages == ["artifacts", "data", "inference", "metrics", "models"]
