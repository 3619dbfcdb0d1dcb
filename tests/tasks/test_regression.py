"""Regression, from labels to exported values."""

import csv
import json
import pathlib

import numpy as np
import onnx
import optax
import pytest
from helpers import support, swatches
from helpers.support import QUICK, changed, command, gap, plain_model, refusal, tiny_model
from onnx.reference import ReferenceEvaluator
from sklearn import metrics

import jaxres

pytestmark = pytest.mark.xdist_group("regression")
PIXELS, KG, TINTS = swatches.swatches()
LONG = {"batch_size": 16, "max_steps": 80, "lr": 0.01, "quiet": True}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return swatches.write(tmp_path_factory.mktemp("swatches"), PIXELS, weight_kg=KG, tint=TINTS)


@pytest.fixture(scope="module")
def run(base, table, tmp_path_factory):
    return jaxres.finetune(base, table, label_column="weight_kg", out=tmp_path_factory.mktemp("run"), **LONG)


def values(model, pixels=PIXELS):
    return np.array([found["value"] for found in jaxres.predict(model, pixels)])


def test_it_learns_numbers_far_from_zero_and_reports_them_in_their_units(run, table):
    assert run.metrics["r2"] > 0.9
    found, scores = values(run.out), jaxres.evaluate(run.out, table, batch_size=7)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(KG, found), rel=1e-3)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(KG, found), rel=1e-3)
    assert scores["r2"] == pytest.approx(metrics.r2_score(KG, found), abs=1e-4)
    batch = run.model.preprocess(PIXELS)
    for output in (run.model(batch), run.model.module.apply(run.model.variables, batch)):
        np.testing.assert_allclose(output[:, 0], found, atol=1e-3)


def test_no_crop_or_flip_changes_the_target_unless_asked(run, base, table):
    recipe = json.loads(pathlib.Path(run.out, "run.json").read_text())["recipe"]
    assert (recipe["flip"], recipe["min_area"], recipe["pad"], recipe["label_smoothing"]) == (False, 1, 0, 0)
    corner = np.zeros((40, 80, 3), "u1")
    corner[:4, :4] = 255
    assert run.model.preprocessing.fit(corner)[0, 0].min() > 100
    asked = jaxres.finetune(base, table, label_column="weight_kg", flip=True, min_area=0.5, **QUICK)
    recipe = json.loads(pathlib.Path(asked.out, "run.json").read_text())["recipe"]
    assert (recipe["flip"], recipe["min_area"]) == (True, 0.5)


def test_the_report_plots_the_fit_and_shows_the_largest_errors(run):
    review = json.loads(pathlib.Path(run.out, "review.json").read_text())["review"]
    (fit,) = review["fits"]
    largest = np.sort(np.abs(np.subtract(fit["true"], fit["predicted"])))[::-1][:12]
    shown = [abs(float(error["true"]) - float(error["predicted"])) for error in review["errors"]]
    assert shown == pytest.approx(largest, abs=0.02)
    page = pathlib.Path(run.out, "report.html").read_text()
    assert all(
        text in page for text in ("Predicted against true", "The largest errors", f"{run.metrics['r2']:.4f}")
    )


def test_the_commands_print_values(run, table, tmp_path, capsys):
    found, _ = command(capsys, "predict", run.out, table.parent / "0.png", "--csv", tmp_path / "a.csv")
    assert found["predictions"][0]["value"] == pytest.approx(KG[0], abs=5)
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert float(row["value"]) == pytest.approx(found["predictions"][0]["value"], abs=0.01)
    assert "--top-k does not work" in refusal(capsys, "predict", run.out, table.parent, "--top-k", 2)
    scores, _ = command(capsys, "evaluate", "--label-column", "weight_kg", run.out, table)
    assert scores["count"] == 64


@pytest.mark.parametrize("name", ["a.onnx", "a.safetensors"])
def test_an_exported_file_gives_the_values(run, tmp_path, name):
    jaxres.export(run.out, tmp_path / name)
    np.testing.assert_allclose(values(tmp_path / name), values(run.model), atol=1e-3)
    if name == "a.onnx":
        batch = run.model.preprocess(PIXELS[:4]).transpose(0, 3, 1, 2)
        (found,) = ReferenceEvaluator(str(tmp_path / name)).run(None, {"image": batch})
        np.testing.assert_allclose(found[:, 0], values(run.model, PIXELS[:4]), atol=1e-2)
        edited = onnx.load(tmp_path / name)
        edited.graph.node[0].name = "renamed by another tool"
        onnx.save(edited, tmp_path / "b.onnx")
        np.testing.assert_allclose(values(tmp_path / "b.onnx"), values(run.model), atol=1e-2)


def test_the_scale_goes_with_the_heads_weights(run):
    restored, _ = jaxres.restore(tiny_model(num_classes=1), run.out)
    np.testing.assert_allclose(values(restored), values(run.model), atol=1e-3)
    assert jaxres.restore(tiny_model(num_classes=1), run.out, skip=["head"])[0].heads == ()
    assert jaxres.predict(jaxres.replace_head(run.model, ["a", "b"]), PIXELS[0])[0]["label"] in "ab"


def test_training_on_keeps_a_head_for_the_same_numbers_and_no_other(run, table):
    options = QUICK | {"max_steps": 1, "freeze": ["head"]}
    again = jaxres.finetune(run.out, table, label_column="weight_kg", **options).model
    assert again.heads == run.model.heads
    assert not changed(jaxres.select(again, "head"), jaxres.select(run.model, "head"))
    grams = jaxres.finetune(run.out, (PIXELS, {"weight_kg": 1000 * KG + 0.5}), **options).model
    assert grams.heads[0].mean == pytest.approx([1000 * KG.mean()], rel=0.01)
    classifier = jaxres.finetune(run.out, table, label_column="tint", **options).model
    assert (classifier.heads, classifier.classes) == ((), ["cold", "warm"])


def test_a_pruned_model_still_gives_the_values(run, table):
    small = jaxres.prune(run.out, table, keep=0.75, report=False, **LONG | {"lr": 0.003})
    assert small.params < run.model.params
    assert metrics.r2_score(KG, values(small)) > 0.9


def test_several_numbers_have_their_own_scores_and_may_be_missing(tiny):
    points = np.stack([KG, -KG / 500], 1)
    partial = np.where(np.arange(64)[:, None] % 4 == [9, 0], np.nan, points)
    run = jaxres.finetune(tiny, (PIXELS, partial), report=False, **LONG)
    found, scores = values(run.model), jaxres.evaluate(run.model, (PIXELS, points))
    expected = metrics.r2_score(points, found, multioutput="raw_values")
    assert expected.min() > 0.9
    assert [scores["heads"][name]["r2"] for name in "01"] == pytest.approx(expected, abs=1e-3)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(points, found), rel=1e-3)
    assert jaxres.evaluate(run.model, (PIXELS, partial))["heads"]["1"]["count"] == 48


def test_the_lowest_error_can_choose_the_best_model(tiny):
    run = jaxres.finetune(
        tiny, (PIXELS, KG), metric="mae", validate_every=2, **QUICK | {"max_steps": 12, "lr": 0.1}
    )
    assert run.metrics["mae"] == min(record["val"]["mae"] for record in run.history)


def test_a_users_module_batches_and_training_from_scratch_are_standardised_too():
    batches = [(PIXELS[i : i + 16], KG[i : i + 16]) for i in range(0, 64, 16)]
    run = jaxres.train(
        batches, plain_model(classes=1), val=(PIXELS, KG), optimizer="adam", report=False, **LONG
    )
    assert metrics.r2_score(KG, values(run.model)) > 0.8


def test_the_step_minimises_the_mean_squared_error(run):
    for model, options in ((run.model, {}), (tiny_model(num_classes=1), {"task": "regression"})):
        step = jaxres.make_step(model, optax.sgd(0), freeze="batch_stats", **options)
        state, found = step(step.init(), PIXELS[:8], KG[:8])
        errors = np.asarray(model(model.preprocess(PIXELS[:8])))[:, 0] - KG[:8]
        assert (
            gap(found["loss"], np.mean(errors**2) / (model.heads[0].std[0] ** 2 if model.heads else 1)) < 1e-3
        )
        assert step.model(state).heads[0].kind == "regression"


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.full(64, 2.5), {}, "do not differ in their label"),
        (np.where(np.arange(64) == 3, np.nan, KG), {}, "no number for image 3"),
        (KG, {"mixup": 0.2}, "--mixup does not work with numbers"),
        (KG, {"metric": "top1"}, "This task has r2, mae, rmse, loss"),
        (KG.astype(int), {}, "could be quantities or classes. Pass --task regression"),
        (TINTS, {"task": "regression"}, "are not numbers"),
        (KG, {"task": "regresion"}, "use one of classification"),
    ],
)
def test_mistakes_are_named(tiny, labels, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.finetune(tiny, (PIXELS, labels), **QUICK | options)


def test_a_users_loss_passes_over_missing_numbers(tiny):
    labels = np.stack([KG, np.where(np.arange(64) % 2, np.nan, KG)], 1)
    assert np.isfinite(
        jaxres.finetune(tiny, (PIXELS, labels), loss=optax.huber_loss, **QUICK).metrics["loss"]
    )


def test_a_users_task_gets_the_values_in_their_units_and_no_flips(run):
    class Absolute(jaxres.Task):
        def loss(self, outputs, batch):
            return {"loss": abs(outputs["logits"] - batch["label"]).mean()}

    expected = metrics.mean_absolute_error(KG, values(run.model))
    assert jaxres.evaluate(run.model, (PIXELS, KG), task=Absolute())["loss"] == pytest.approx(
        expected, abs=1e-3
    )
    trained = jaxres.finetune(run.model, (PIXELS, KG), task=Absolute(), **QUICK)
    assert not json.loads(pathlib.Path(trained.out, "run.json").read_text())["recipe"]["flip"]


def test_the_default_rate_is_three_times_a_classifiers_and_the_heads_is_the_same(tiny):
    classes, numbers = (support.recipe(tiny, facts={"is_geometric": own}) for own in (False, True))
    assert numbers.lr == pytest.approx(3 * classes.lr, rel=0.05)
    assert numbers.lr * numbers.new_head_factor == pytest.approx(5e-3)
