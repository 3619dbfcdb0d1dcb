"""Training, scoring, predicting and pruning with masks."""

import numpy as np
import pytest
from helpers import networks, scenes
from helpers.support import changed, command, flat, gap, refusal
from PIL import Image
from scipy import special
from sklearn import metrics

import jaxres
from jaxres.layers import options as layer_options
from jaxres.tasks.segmentation import Segmentation
from jaxres.training.parallel import Parallel

pytestmark = pytest.mark.xdist_group("segmentation")
SHORT = {"batch_size": 4, "quiet": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("scenes"), sizes=((40, 56), (48, 50), (64, 70)))


@pytest.fixture(scope="module")
def run(base, data, tmp_path_factory):
    return jaxres.finetune(
        base, data, model="icnet", max_steps=30, out=tmp_path_factory.mktemp("run"), **SHORT
    )


def test_it_learns_and_its_page_shows_masks(run):
    assert run.metrics["miou"] > 0.7
    assert (run.model.classes, run.model.preprocessing.size) == (scenes.NAMES, (33, 65))
    with open(f"{run.out}/report.html") as page:
        assert page.read().count('alt="The predicted mask"') == 3


def test_the_scores_are_scikit_learns_on_the_written_masks_at_their_own_sizes(run, data, tmp_path, capsys):
    found, _ = command(capsys, "predict", run.out, data / "val/images", "--out", tmp_path)
    true, predicted = [], []
    for i, one in enumerate(found["predictions"]):
        true.append(np.asarray(Image.open(data / f"val/masks/{i}.png")))
        predicted.append(np.asarray(Image.open(one["mask"])))
        assert predicted[-1].shape == true[-1].shape == jaxres.read_image(one["overlay"]).shape[:2]
    true, predicted = (np.concatenate([mask.ravel() for mask in own]) for own in (true, predicted))
    expected = metrics.jaccard_score(true[true != 255], predicted[true != 255], average=None)
    for size in (2, 32):
        scores, _ = command(capsys, "evaluate", run.out, data, "--batch-size", size)
        assert (scores["count"], scores["miou"]) == (3, pytest.approx(expected.mean(), abs=1e-3))
        assert list(scores["iou"].values()) == pytest.approx(expected, abs=1e-3)
    assert "--overwrite" in refusal(capsys, "predict", run.out, data / "val/images", "--out", tmp_path)
    assert jaxres.predict(run.model, scenes.scene(0)[0])[0]["mask"].shape == (40, 56)


def test_classes_are_matched_by_name(run, tmp_path):
    image, mask = scenes.scene(100)
    scenes.put(tmp_path / "a/images/0.png", image)
    scenes.put(tmp_path / "a/masks/0.png", np.where(mask == 255, mask, 2 - mask))
    (tmp_path / "a/classes.txt").write_text("Blue\nGreen\nRed")
    unnamed = scenes.write(tmp_path / "b", [("val", 1)], named=False)
    assert jaxres.evaluate(run.model, tmp_path / "a") == jaxres.evaluate(run.model, unnamed)


def test_the_loss_is_the_mean_over_the_known_pixels_of_all_devices_with_each_heads_weight():
    rng = np.random.default_rng(0)
    sides = {"logits": 9, "aux_logits": 3, "aux_logits_1": 5}
    outputs = {name: rng.standard_normal((2, 1, side, side, 3), "f4") for name, side in sides.items()}
    labels = rng.integers(0, 3, (2, 1, 9, 9)).astype("u1")
    labels[0, 0, :7] = 255

    def expected(name, step):
        own = labels[..., ::step, ::step]
        return -np.take_along_axis(
            special.log_softmax(outputs[name], -1)[own < 3], own[own < 3][:, None], 1
        ).mean()

    task = Segmentation(aux_weights=(0.2, 0.7))
    parallel = Parallel()

    def loss(outputs, labels):
        with layer_options.using(layer_options.Options(axis=parallel.axis)):
            found = task.loss(outputs, {"label": labels})
        return parallel.mean(found["loss"] + found["extra_loss"])

    found = parallel.map(loss)(outputs, labels)
    wanted = expected("logits", 1) + 0.2 * expected("aux_logits", 4) + 0.7 * expected("aux_logits_1", 2)
    assert float(np.asarray(found)[0]) == pytest.approx(wanted, rel=1e-5)


def test_pruning_retrains_the_auxiliary_heads_and_the_result_exports(run, data, tmp_path, oracle):
    options = {"keep": 0.5, "criterion": "l1", "refit": False}
    small = jaxres.prune(run.out, data, max_steps=2, report=False, **options, **SHORT)
    cut = jaxres.prune(run.out, **options)
    assert {"params/aux_head/kernel", "params/aux_head_1/kernel"} <= changed(small, cut)
    jaxres.export(small, tmp_path / "a.onnx")
    np.save(tmp_path / "a.in.npy", networks.batch(small).transpose(0, 3, 1, 2))
    oracle("onnx_runtime.py", tmp_path)
    assert gap(np.load(tmp_path / "a.out.npy").transpose(0, 2, 3, 1), small(networks.batch(small))) < 1e-5


def test_icnet_starts_from_a_pspnet_runs_backbone(base, data):
    options = SHORT | {"max_steps": 1, "report": False}
    first = jaxres.finetune(base, data, model="pspnet", **options)
    second = jaxres.finetune(first.out, data, model="icnet", freeze=["stem", "stage*"], **options).model
    assert not changed(*(jaxres.select(model, ["stem", "stage*"]) for model in (first.model, second)))
    assert "params/fusion1/fine/conv/kernel" in flat(second.variables)


def test_data_and_networks_of_different_kinds_are_refused(run, base, data, photos, tmp_path, capsys):
    out = ["--out", tmp_path / "out"]
    assert "needs masks" in refusal(capsys, "finetune", photos, "--from", base, "--model", "icnet", *out)
    assert "a class for each pixel" in refusal(capsys, "evaluate", run.out, photos)
    assert "a class for each pixel" in refusal(capsys, "evaluate", base, data)
    assert "does not work with a class for each pixel" in refusal(
        capsys, "finetune", data, "--from", base, "--mixup", 1, *out
    )
