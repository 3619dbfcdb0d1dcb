"""New heads, backbones, stems, folding, and diff."""

import numpy as np
import pytest
from helpers.support import changed, command, flat, gap, images, tiny_model

import jaxres
from jaxres import layers
from jaxres.surgery import trees


def test_a_new_head_keeps_shared_classes_and_everything_below(tiny):
    old = tiny.replace(classes=["cat", "dog", "tench, Tinca tinca", "Sea lion"])
    new = jaxres.replace_head(old, ["sea_lion", "bee", "tench", "cat", "ant"])
    assert gap(np.asarray(new(images()))[:, [0, 2, 3]], np.asarray(old(images()))[:, [3, 2, 0]]) < 1e-6
    assert changed(old, new) == {"params/head/kernel", "params/head/bias"}
    assert (old.num_classes, new.num_classes, jaxres.replace_head(old, 7).classes) == (4, 5, None)


@pytest.mark.parametrize("classes", ["cat", [], 0, ["a", "a"], 2.5])
def test_bad_classes_are_refused(tiny, classes):
    with pytest.raises(jaxres.JaxresError, match="class"):
        jaxres.replace_head(tiny, classes)


@pytest.mark.parametrize("path", ["stem", "stage1", "stage2/block0/conv1", "pool"])
def test_a_cut_model_gives_those_features_and_takes_a_head(tiny, tmp_path, path):
    jaxres.save(jaxres.cut(tiny, path), tmp_path)
    backbone = jaxres.load(tmp_path)
    assert gap(backbone(images()), tiny.features(images(), path)[path]) < 1e-6
    assert backbone.params < tiny.params
    assert jaxres.replace_head(backbone, 2)(images()).shape == (4, 2)


def test_a_grey_stem_sees_grey_as_the_colour_stem_did(tiny):
    model = tiny.replace(preprocessing=tiny.preprocessing.replace(mean=(120,) * 3, std=(60,) * 3))
    grey, pixels = (
        jaxres.adapt_stem(model, 1),
        [np.random.default_rng(0).integers(0, 256, (20, 24, 1), "u1").repeat(3, 2)],
    )
    assert gap(grey(grey.preprocess(pixels)), model(model.preprocess(pixels))) < 1e-5


@pytest.mark.parametrize("channels", [4, 13])
def test_more_channels_change_nothing_until_they_are_trained(tiny, channels):
    wide, pixels = (
        jaxres.adapt_stem(tiny, channels),
        np.random.default_rng(0).integers(0, 256, (20, 24, channels), "u1"),
    )
    assert gap(wide(wide.preprocess([pixels])), tiny(tiny.preprocess([pixels[..., :3]]))) < 1e-5


@pytest.mark.parametrize(
    ("options", "left"), [({}, 0), ({"standardize_weights": 1e-5}, 0), ({"preact": True}, 3)]
)
def test_folding_keeps_the_function(options, left):
    model = tiny_model(**options)
    folded = jaxres.fold_batch_norm(model)
    assert gap(folded(images()), model(images())) < 1e-5
    assert sum(isinstance(node.layer, layers.BatchNorm) for node in folded.graph.nodes) == left


def test_diff_says_what_changed_and_by_how_much(tiny, base, tmp_path, capsys):
    kernel = flat(tiny.variables)["params/stem/conv/kernel"]
    moved = tiny.replace(variables=trees.update(tiny.variables, {"params/stem/conv/kernel": 1.25 * kernel}))
    jaxres.save(jaxres.replace_head(moved, 2), tmp_path)
    found, _ = command(capsys, "diff", base, tmp_path)
    expected = {"relative": 0.25, "largest": 0.25 * float(abs(kernel).max())}
    assert found["moved"] == {"stem/conv/kernel": pytest.approx(expected)}
    assert found["reshaped"] == {"head/bias": [[4], [2]], "head/kernel": [[16, 4], [16, 2]]}
    assert jaxres.diff(jaxres.cut(tiny, "pool"), tiny).added == ["head/bias", "head/kernel"]
    assert jaxres.diff(tiny, jaxres.cut(tiny, "pool")).removed == ["head/bias", "head/kernel"]
    assert jaxres.diff(tiny, jaxres.rename(tiny, {"head/bias": "fc/b"})).renamed == {"head/bias": "fc/b"}
    assert "identical" in str(jaxres.diff(tiny, base))


def test_a_fourth_band_comes_off_again(tiny):
    back = jaxres.adapt_stem(jaxres.adapt_stem(tiny, 4), 3)
    assert (changed(back, tiny), back.preprocessing) == (set(), tiny.preprocessing)


def test_surgery_on_a_name_says_to_load_it():
    with pytest.raises(jaxres.JaxresError, match=r"with jaxres\.load"):
        jaxres.replace_head("timm/resnet18.a1_in1k", 2)


def test_logits_that_are_not_finite_are_no_prediction(tiny):
    broken = tiny.replace(
        variables=trees.update(tiny.variables, {"params/head/bias": np.full(4, np.nan, "f4")})
    )
    with pytest.raises(jaxres.JaxresError, match="not finite"):
        jaxres.predict(broken, np.zeros((16, 16, 3), "u1"))


def test_diff_names_wiring_that_equal_tensors_hide():
    first, second = (tiny_model(name="resnet50", stride=stride) for stride in ("v1", "v1.5"))
    found = jaxres.diff(first, second)
    assert not found.moved
    assert "stride at stage2/block0/conv1" in found.other[0]
