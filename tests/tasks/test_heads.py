"""Several heads on one backbone."""

import csv
import pathlib

import numpy as np
import optax
import pytest
from helpers import swatches
from helpers.support import QUICK, changed, command, flat, gap, tiny_model
from onnx.reference import ReferenceEvaluator
from scipy import special
from sklearn import metrics

import jaxres

pytestmark = pytest.mark.xdist_group("heads")
PIXELS, KG, TINTS = swatches.swatches()
TAGS = [["heavy"] * int(kg > KG.mean()) + [tint] for kg, tint in zip(KG, TINTS, strict=True)]
COLUMNS = ["weight kg", "<tint>", "tags"]
LONG = {"batch_size": 16, "max_steps": 80, "lr": 0.01, "quiet": True}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each column lacks a quarter of its labels."""
    full = dict(zip(COLUMNS, (KG, TINTS, [";".join(own) for own in TAGS]), strict=True))
    columns = {
        name: ["" if index // 2 % 4 == place else cell for index, cell in enumerate(cells)]
        for place, (name, cells) in enumerate(full.items())
    }
    return swatches.write(tmp_path_factory.mktemp("swatches"), PIXELS, **columns)


@pytest.fixture(scope="module")
def run(base, table, tmp_path_factory):
    return jaxres.finetune(base, table, label_column=COLUMNS, out=tmp_path_factory.mktemp("run"), **LONG)


def predicted(model, name, key):
    return np.array([found["heads"][name][key] for found in jaxres.predict(model, PIXELS)])


def test_every_head_learns_and_is_scored_on_the_images_that_have_its_label(run, table):
    scores, has_weight = jaxres.evaluate(run.out, table)["heads"], np.arange(64) // 2 % 4 != 0
    assert [scores[name]["count"] for name in COLUMNS] == [48] * 3
    found = predicted(run.out, "weight kg", "value")
    assert scores["weight kg"]["r2"] == pytest.approx(
        metrics.r2_score(KG[has_weight], found[has_weight]), abs=1e-4
    )
    assert metrics.r2_score(KG, found) > 0.85
    assert predicted(run.out, "<tint>", "label").tolist() == TINTS
    assert scores["tags"]["map"] > 0.95
    assert run.metrics["loss"] == min(record["val"]["loss"] for record in run.history)


def test_data_with_one_of_the_columns_scores_that_head(run):
    scores = jaxres.evaluate(run.model, (PIXELS, {"<TINT>": TINTS}))["heads"]
    assert {name: own["top1"] for name, own in scores.items()} == {"<tint>": 1}
    with pytest.raises(jaxres.JaxresError, match="the heads are weight kg, <tint>, tags"):
        jaxres.evaluate(run.model, (PIXELS, TINTS))


def test_the_loss_is_the_sum_of_each_heads_mean_over_its_known_labels_on_all_devices(tiny):
    model = jaxres.replace_head(tiny, {"kg": 1, "tint": ["cold", "warm"]})
    step = jaxres.make_step(model, optax.sgd(1.0), task={"kg": "regression"}, freeze="batch_stats")
    kg, tint = np.array([np.nan] * 5 + [1, 2, 3]), np.array([0, 1, 1, -1, -1, -1, -1, 0])
    output = np.asarray(model(model.preprocess(PIXELS[:8])), float)
    entropies = -special.log_softmax(output[:, 1:], 1)[np.arange(8), tint]
    expected = np.nanmean((output[:, 0] - kg) ** 2) + entropies[tint >= 0].mean()
    assert gap(step(step.init(), PIXELS[:8], {"kg": kg, "tint": tint})[1]["loss"], expected) < 1e-5

    state, _ = step(step.init(), PIXELS[:8], {"kg": np.full(8, np.nan), "tint": tint})
    moved = changed(step.model(state), model)
    assert {key for key in moved if "head" in key} == {"params/head/tint/kernel", "params/head/tint/bias"}
    assert all(np.isfinite(leaf).all() for leaf in flat(step.model(state).variables).values())


def test_one_head_freezes_and_a_new_column_keeps_the_others(run, table):
    data = PIXELS, {"weight kg": KG, "<tint>": TINTS, "odd": np.arange(64) % 2}
    again = jaxres.finetune(run.out, data, freeze=["head/weight_kg"], metric="<tint>/auc", **QUICK).model
    assert not changed(*(jaxres.select(model, "head/weight_kg") for model in (again, run.model)))
    assert predicted(again, "<tint>", "label").tolist() == TINTS
    assert [head.name for head in again.heads] == ["weight kg", "<tint>", "odd"]


def test_a_pruned_model_keeps_its_heads_and_exports_each_by_name(run, table, tmp_path):
    small = jaxres.prune(run.out, table, keep=0.75, out=tmp_path / "small", **LONG | {"lr": 0.003})
    assert small.params < run.model.params
    assert metrics.r2_score(KG, predicted(small, "weight kg", "value")) > 0.85
    batch = small.preprocess(PIXELS[:4])
    for name in ("a.onnx", "a.safetensors"):
        jaxres.export(small, tmp_path / name)
        read = jaxres.load(tmp_path / name)
        assert read.heads == small.heads
        assert gap(read(batch), small(batch)) < 1e-6
    outputs = ReferenceEvaluator(str(tmp_path / "a.onnx")).run(
        COLUMNS, {"image": batch.transpose(0, 3, 1, 2)}
    )
    np.testing.assert_allclose(np.concatenate(outputs, 1), small(batch), atol=1e-2)


def test_the_report_and_the_table_of_predictions_have_every_head(run, table, tmp_path, capsys):
    page = pathlib.Path(run.out, "report.html").read_text()
    assert all(
        text in page for text in ("<bdi>&lt;tint&gt;</bdi>", "Predicted against true", "Confusion matrix")
    )
    assert "<tint>" not in page
    command(
        capsys,
        "predict",
        run.out,
        table.parent / "1.png",
        "--csv",
        tmp_path / "a.csv",
        "--features",
        tmp_path / "f.npy",
    )
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert (float(row["weight kg_value"]), row["<tint>_label"]) == (pytest.approx(KG[1], abs=5), "cold")
    assert np.load(tmp_path / "f.npy").shape == (1, 16)
    assert [head["name"] for head in command(capsys, "inspect", run.out)[0]["heads"]] == COLUMNS


def test_a_run_of_several_heads_resumes_exactly(tiny, table, tmp_path):
    def stop(record):
        if record["step"] == 4:
            raise InterruptedError

    options = QUICK | {"label_column": COLUMNS, "checkpoint_every": 2, "class_weights": "balanced"}
    with pytest.raises(InterruptedError):
        jaxres.finetune(tiny, table, out=tmp_path, callback=stop, **options)
    resumed, whole = (jaxres.finetune(tiny, table, out=out, **options) for out in (tmp_path, None))
    assert not changed(resumed.model, whole.model)
    with pytest.raises(jaxres.JaxresError, match="holds another run"):
        jaxres.finetune(tiny, table, out=tmp_path, **options | {"label_column": COLUMNS[:2]})


def test_a_head_keeps_its_scale_under_another_path(run):
    batch, single = run.model.preprocess(PIXELS[:4]), tiny_model(num_classes=1)
    expected = run.model(batch)[:, :1]
    restored, _ = jaxres.restore(single, run.out, rename={"head/weight_kg": "head"}, strict=False)
    bare, _ = jaxres.restore(single, run.out, skip=["head"])
    for model in (restored, jaxres.graft(bare, run.out, "head/weight_kg", at="head")):
        assert gap(model(batch), expected) < 1e-6
    other = jaxres.replace_head(restored, {"a": 2, "b": 1})
    assert gap(jaxres.graft(other, restored, "head", at="head/b")(batch)[:, 2:], expected) < 1e-6


@pytest.mark.parametrize(
    ("heads", "task", "message"),
    [
        (1, {"age": "regression"}, "cannot be"),
        (2, "segmentation", "cannot be"),
        ({"age": 1, "b": 2}, None, "integer labels"),
    ],
)
def test_a_task_that_does_not_fit_the_head_is_refused(tiny, heads, task, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        step = jaxres.make_step(jaxres.replace_head(tiny, heads), optax.sgd(0.1), task=task)
        step(step.init(), PIXELS[:8], {"age": KG[:8]})
