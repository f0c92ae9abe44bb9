"""Reading stored predictors. `test_stored_formats` has the models of earlier formats."""

import json

import pytest

from dapt.artifacts.predictor_spec import PredictorSpec, Readout, read_predictor_specs
from dapt.metrics.decoders import BoostDecoder
from data_tools.common.errors import UserError
from data_tools.punctuation.marks import MarkSet

MARKS = MarkSet.from_definition({"，": ",、"}, hides_others=False)
SPEC = PredictorSpec(
    pipeline="punctuation",
    readout=Readout(kind="token", head="marks"),
    labels=MARKS.labels,
    marks=MARKS,
    decoder=BoostDecoder(boost=1.5),
)


def write_manifest(directory, entry):
    (directory / "dapt.json").write_text(json.dumps({"format": 2, "predictors": {"main": entry}}))
    return directory


def test_spec_round_trips_through_json(tmp_path):
    assert read_predictor_specs(write_manifest(tmp_path, SPEC.model_dump())) == {"main": SPEC}


def test_format_1_predictor_of_a_plug_in_is_not_loaded(tmp_path):
    entry = {"objective": {"name": "os:system"}, "rows": "pair", "max_length": 48}
    assert read_predictor_specs(write_manifest(tmp_path, entry)) == {}


@pytest.mark.parametrize(
    "entry",
    [{}, None, SPEC.model_dump() | {"pipeline": "os:system"}, SPEC.model_dump() | {"extra": 1}],
)
def test_invalid_predictor_error_names_the_file(entry, tmp_path):
    with pytest.raises(UserError, match=r"dapt\.json has an invalid predictor"):
        read_predictor_specs(write_manifest(tmp_path, entry))
