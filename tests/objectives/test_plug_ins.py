"""The plug-in interface, using only the exports of `dapt.objectives`."""

from dataclasses import dataclass

import numpy as np
import pytest
from pydantic import ValidationError

import dapt
from dapt.config.recipe import load_recipe
from dapt.objectives import (
    OBJECTIVES,
    Head,
    LossOutput,
    Masking,
    Metric,
    Objective,
    PredictorSpec,
    Readout,
    Targets,
    Traits,
    UserError,
)
from tests.runs import assert_same_model, read_losses, train_model


class RowLength(Objective):
    """A regression whose `judge` returns the loss in one of several forms."""

    form: str = "output"

    def heads(self):
        return {"length": Head("classifier", ("length",))}

    def prepare(self, batch, rng):
        return Targets(batch.row_start, batch.row_length / 10, batch.row_length)

    def judge(self, forward):
        labels = forward.targets(self.name).label
        outputs = forward.head("length", forward.pooled(self.name))[:, 0]
        errors = (outputs - labels).square()
        output = LossOutput(errors.sum(), labels, outputs)
        return {"output": output, "sum": errors.sum(), "per_target": errors}.get(self.form)

    def build_metric(self):
        return MaxError(primary_score="negative_max_error")


@dataclass(frozen=True)
class MaxError(Metric):
    def compute_scores(self, labels, outputs):
        return {"negative_max_error": -float(np.abs(labels - outputs).max())}


class Sentiment(Objective):
    """A classifier that a saved model can run without this class."""

    traits = Traits(layouts=("single",), needs_labels=True, fine_tunes=True)

    def get_preprocessing_options(self):
        return {"labelled": True}

    def align_corpus(self, corpus):
        return corpus.reindex_labels(["差", "好"])

    def heads(self):
        return {"sentiment": Head("classifier", ("差", "好"))}

    def prepare(self, batch, rng):
        return Targets(batch.row_start, batch.rows.get_labels(batch.corpus), batch.row_length)

    def judge(self, forward):
        logits = forward.head("sentiment", forward.pooled(self.name))
        return forward.classify(logits, forward.targets(self.name).label)

    def build_predictor_spec(self):
        readout = Readout(kind="mean", head="sentiment")
        return PredictorSpec(pipeline="classification", readout=readout, labels=["差", "好"])


class NegatedMatch(OBJECTIVES["match"]):
    """Its inherited spec would predict the opposite of what it learns."""

    def judge(self, forward):
        logits = -forward.head(self.head, forward.head("pooler", forward.states(self.name)))
        return forward.classify(logits, forward.targets(self.name).label)


class NeedsFeature(Masking):
    traits = Traits(requires=("attention_maps",))


@pytest.mark.parametrize("form", ["sum", "per_target"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_judge_returning_tensor_trains_like_loss_output(form, precision, recipe_factory):
    name, train = f"{__name__}:RowLength", {"precision": precision, "micro_batch_tokens": 100}
    reference_recipe = recipe_factory({"name": name, "form": "output"}, train=train)
    recipe = recipe_factory({"name": name, "form": form}, train=train)
    expected_scores = dapt.train(reference_recipe)["main"][name]
    scores = dapt.train(recipe)["main"][name]
    assert list(expected_scores) == ["loss", "negative_max_error"]
    assert scores == {"loss": expected_scores["loss"]}
    assert read_losses(recipe) == read_losses(reference_recipe)
    assert_same_model(recipe, reference_recipe)


def test_judge_returning_other_type_raises_user_error(recipe_factory):
    with pytest.raises(UserError, match="RowLength: judge returned NoneType"):
        dapt.train(recipe_factory({"name": f"{__name__}:RowLength", "form": "none"}))


def test_plug_in_with_a_spec_predicts_without_its_code(recipe_factory, data, monkeypatch):
    name = f"{__name__}:Sentiment"
    recipe = recipe_factory(name, "reviews.csv", {"validation": "reviews.csv"}, {"steps": 60})
    accuracy = dapt.train(recipe)["main"][name]["accuracy"]
    monkeypatch.delattr(f"{__name__}.Sentiment")
    assert dapt.load(recipe["output"]).evaluate(data / "reviews.csv")["accuracy"] == accuracy > 0.9


def test_plug_in_does_not_predict_with_an_inherited_spec(recipe_factory):
    name = f"{__name__}:NegatedMatch"
    with pytest.raises(UserError, match="plug-in must also define build_predictor_spec"):
        dapt.load(train_model(recipe_factory(name, "pairs.csv")))
    with pytest.raises(UserError, match=r"train\.folds: the plug-in of 'main' has no"):
        dapt.train(recipe_factory(name, "pairs.csv", train={"folds": 2}))


def test_required_feature_without_a_provider_is_rejected(recipe_factory):
    with pytest.raises(UserError, match="requires 'attention_maps', which no objective provides"):
        load_recipe(recipe_factory(f"{__name__}:NeedsFeature"))


def test_objectives_are_immutable_and_training_leaves_the_recipe_unchanged(recipe_factory):
    from dapt.workflows.training import run_recipe

    recipe = load_recipe(
        recipe_factory({"name": "match", "class_weights": "balanced"}, "pairs.csv")
    )
    original_recipe = recipe.model_copy(deep=True)
    assert run_recipe(recipe)["main"]["match"]["threshold"] != 0.5
    assert recipe == original_recipe
    with pytest.raises(ValidationError, match="frozen"):
        recipe.tasks["main"].objectives[0].weight = 2
