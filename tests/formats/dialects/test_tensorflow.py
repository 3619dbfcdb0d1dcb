"""The ResNets of TensorFlow 1 (ry, slim, the official one and dalgu90's) against TensorFlow's logits."""

import pathlib
import random
import runpy

import numpy as np
import pytest
from helpers import tf_files
from helpers.support import changed, command, flat, gap

import jaxres
from jaxres.formats import hub
from jaxres.formats.source import open_source
from jaxres.settings import Hints

pytestmark = pytest.mark.xdist_group("tensorflow")
OWN = ("ry", "ry-caffe", "ry-cifar", "slim-v1", "slim-v2", "dalgu90-resnet18")
OWN += ("splitnet-imagenet22k", "splitnet-imagenet", "splitnet-wrn")
DIALECTS = {
    **{name: name for name in OWN},
    "ry-basic": "ry",
    "splitnet-wrn-1": "splitnet-wrn",
    **{f"official-v{v}-{kind}": "tf-official" for v in (1, 2) for kind in ("bottleneck", "basic", "cifar")},
}
RARE = ("ry-basic", "official-v1-basic", "official-v2-basic", "official-v2-cifar")
FAMILIES = ("ry", "slim-v1", "slim-v2", "official-v1-basic", "official-v2-bottleneck", *OWN[-4:])


@pytest.fixture
def written(oracle, tmp_path_factory):
    return tf_files.written(oracle, tmp_path_factory)


@pytest.fixture
def edited(written, tmp_path):
    """Writes what a function makes of a network's tensors, as an npz."""

    def write(name, change):
        np.savez(tmp_path / "weights.npz", **change(jaxres.read_tensors(written / name)))
        return tmp_path / "weights.npz"

    return write


def without(*parts):
    return lambda tensors: {k: v for k, v in tensors.items() if not any(part in k for part in parts)}


def assert_same_logits(model, expected):
    with np.load(expected) as arrays:
        gaps = [gap(model(arrays[size]), arrays[f"{size}_logits"]) for size in ("even", "odd")]
    print(f"{expected.parent.name}: {gaps[0]:.1e} at the even size, {gaps[1]:.1e} at the odd")
    assert max(gaps) < 1e-4


def assert_network(folder):
    source = open_source(folder, Hints(dialect="ry-caffe" if folder.name == "ry-caffe" else None))
    assert source.dialect == DIALECTS[folder.name]
    assert_same_logits(source.model(), folder / "expected.npz")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in RARE)) for n in DIALECTS])
def test_logits_match_tensorflow(written, name):
    assert_network(written / name)


@pytest.mark.slow
def test_full_size_logits_match_tensorflow(oracle, tmp_path):
    oracle("tf_checkpoints.py", tmp_path, "full")
    assert len(jaxres.read_tensors(tmp_path / "ry")) == 267
    for name in ("ry", "ry-caffe", "slim-v1", "slim-v2"):
        assert_network(tmp_path / name)


def test_the_released_official_resnet_matches_from_pixels_to_logits(written, real_data):
    model = jaxres.load(real_data / "checkpoints/tf-v2")
    assert_same_logits(model, written / "released.npz")
    with np.load(written / "released.npz") as expected:
        assert gap(model.preprocess(list(expected["pixels"])), expected["even"]) < 1e-4


@pytest.mark.parametrize(
    ("name", "dialect", "params", "unused"),
    [
        # torchvision's ResNet-50 and timm's resnetv2_50 without their heads of 2,049,000; slim's v2 has biases.
        ("slim-resnet-v1-50", "slim-v1", 25_557_032 - 2_049_000, "pose/part_pred/block4/weights"),
        (
            "slim-resnet-v2-50",
            "slim-v2",
            25_549_352 - 2_049_000 + 64 + 3_840 + 15_104,
            "3D_module/fc1/weights",
        ),
    ],
)
def test_real_slim_indexes_are_backbones(real_data, capsys, name, dialect, params, unused):
    facts, _ = command(capsys, "inspect", real_data / "checkpoints/tf-index-only" / name)
    assert (facts["dialect"], facts["params"], facts["classes"]) == (dialect, params, [])
    assert unused in facts["unused"]
    assert not any(path.startswith("resnet_v") for path in facts["unused"])


@pytest.mark.parametrize(("name", "count"), [("tf-index-only/not-a-resnet", 264), ("tf-v1/2_12.ckpt", 108)])
def test_other_real_networks_list_their_tensors(real_data, capsys, name, count):
    facts, _ = command(capsys, "inspect", real_data / "checkpoints" / name)
    assert len(facts["entries"]) == count
    assert "no ResNet that jaxres knows" in facts["problem"]


PIXEL = np.array([10, 100, 200])
HE_BGR = PIXEL[::-1] - [103.062623801, 115.902882574, 123.151630838]
VGG = PIXEL - [123.68, 116.78, 103.94]
STANDARD = (PIXEL - PIXEL.mean()) / PIXEL.std()


@pytest.mark.parametrize(
    ("name", "size", "pixel"),
    [
        ("ry", 224, HE_BGR),
        ("ry-cifar", 32, STANDARD),
        ("slim-v1", 224, VGG),
        ("slim-v2", 299, PIXEL / 255 * 2 - 1),
        ("official-v1-bottleneck", 224, VGG),
        ("official-v2-cifar", 32, STANDARD),
        ("dalgu90-resnet18", 224, (PIXEL / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("splitnet-imagenet22k", 224, HE_BGR),
        ("splitnet-imagenet", 224, HE_BGR[::-1]),
    ],
)
def test_the_input_follows_the_dialect_and_is_announced(written, capsys, name, size, pixel):
    batch = jaxres.load(written / name).preprocess([np.full((40, 50, 3), PIXEL, "u1")])
    np.testing.assert_allclose(batch, np.broadcast_to(pixel, (1, size, size, 3)), atol=1e-3)
    assert f"Assuming that the input is {size}x{size}" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "text"), [("ry", "'ry-caffe'"), ("splitnet-wrn", "each by itself")])
def test_what_may_differ_from_the_source_is_shown(written, capsys, name, text):
    facts, _ = command(capsys, "inspect", written / name)
    assert any(text in assumption["text"] for assumption in facts["assumptions"])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_network_is_found_under_a_prefix_among_training_state(written, edited, capsys, name):
    def train(tensors):
        slots = {f"{k}/{slot}": v + 1 for k, v in tensors.items() for slot in ("Momentum", "Adam_1")}
        named = {f"tower/encoder/{k}:0": v for k, v in (tensors | slots).items()}
        return named | {"global_step:0": np.int64(2**40), "decoder/weights:0": np.ones(3, "f4")}

    path = edited(name, train)
    facts, _ = command(capsys, "inspect", path)
    assert [k for k in facts["unused"] if "mean_rgb" not in k] == ["decoder/weights:0"]
    model, plain = jaxres.load(path), jaxres.load(written / name)
    assert model.graph == plain.graph
    assert not changed(model, plain)


def test_one_of_two_networks_is_chosen_and_said(written, edited, capsys):
    def twice(tensors):
        return {
            f"{net}/{k}": v + i for i, net in enumerate(("student", "teacher")) for k, v in tensors.items()
        }

    path, plain = edited("ry", twice), jaxres.load(written / "ry")
    assert not changed(jaxres.load(path), plain)
    assert "not 'teacher/' (override: --prefix)" in capsys.readouterr().err
    assert changed(jaxres.load(path, prefix="teacher"), plain) == set(flat(plain.variables))


@pytest.mark.parametrize("name", FAMILIES)
def test_without_its_head_a_network_is_a_backbone(written, edited, name):
    model = jaxres.load(edited(name, without("fc/", "logits/", "dense/")))
    whole = flat(jaxres.load(written / name).variables)
    assert list(model.graph.outputs) == ["features"]
    assert whole.keys() - flat(model.variables).keys() == {"params/head/kernel", "params/head/bias"}


def test_a_hidden_dense_layer_is_kept_before_the_head(edited):
    more = {"resnet_model/dense_1/kernel": np.ones((7, 2), "f4")}
    model = jaxres.load(edited("official-v2-basic", lambda tensors: tensors | more))
    assert (model.num_classes, model.variables["params"]["neck"]["dense1"]["bias"].shape) == (2, (7,))


@pytest.mark.parametrize("name", ["slim-v2", "official-v1-basic"])
def test_a_head_of_1001_starts_with_the_background(edited, monkeypatch, name):
    def widen(tensors):
        heads = {k: v for k, v in tensors.items() if "logits/" in k or "dense/" in k}
        return tensors | {k: np.zeros((*v.shape[:-1], 1001), "f4") for k, v in heads.items()}

    monkeypatch.setattr(hub, "imagenet_names", lambda: [f"name{i}" for i in range(1000)])
    assert jaxres.load(edited(name, widen)).classes[:2] == ["background", "name0"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *((name, without("moving_", "/mu", "/sigma"), "it lacks") for name in FAMILIES),
        ("ry", without("scale3/block1/"), "no place for"),
        ("dalgu90-resnet18", without("shortcut"), "it lacks"),
        ("official-v2-basic", without("conv2d_7/"), "some other network"),
        ("official-v2-basic", without("batch_normalization_7/"), "some other network"),
        (
            "slim-v1",
            lambda t: t | {"resnet_v1_50/block1/unit_1/bottleneck_v1/se/weights": np.ones(1)},
            "se/weights",
        ),
        (
            "splitnet-imagenet",
            lambda t: {k.replace("res3b/", "res3b/split_1/"): t[k] for k in t},
            "after its split",
        ),
        (
            "splitnet-wrn",
            lambda t: {k.replace("2_1/conv_1/", "2_1/conv_1/split1/"): t[k] for k in t},
            "after its split",
        ),
    ],
)
def test_another_network_with_these_names_is_refused(edited, name, change, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.load(edited(name, change))


def test_a_chain_of_numbered_layers_is_not_the_official_resnet(tmp_path):
    tensors = {}
    for i, size in enumerate((3, 1, 3, 3, 3, 3)):
        number = f"_{i}" if i else ""
        tensors[f"conv2d{number}/kernel"] = np.ones((size, size, 3, 3), "f4")
        for leaf in ("beta", "gamma", "moving_mean", "moving_variance"):
            tensors[f"batch_normalization{number}/{leaf}"] = np.ones(3, "f4")
    np.savez(tmp_path / "chain.npz", **tensors)
    with pytest.raises(jaxres.JaxresError, match="some other network"):
        jaxres.load(tmp_path / "chain.npz")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tensor_of_an_impossible_shape_is_refused(written, tmp_path, name):
    tensors, rng = (
        without("global_step", "mean_rgb", "Average")(jaxres.read_tensors(written / name)),
        random.Random(0),
    )
    kernels = sorted((k for k, v in tensors.items() if v.ndim > 1), key=lambda k: tensors[k].shape[-2:])
    heads = [k for k in kernels if tensors[k].shape[-1] == 7]
    for key, shape in [
        (kernels[0], ()),
        (heads[0], ()),
        (rng.choice(kernels), ()),
        (kernels[0], (7, 7, 0, 4)),
    ]:
        np.savez(tmp_path / "weights.npz", **tensors | {key: np.ones(shape, "f4")})
        with pytest.raises(jaxres.JaxresError):
            jaxres.load(tmp_path / "weights.npz")


def test_rys_meta_file_names_its_checkpoint(written):
    folder = written / "ry"
    assert not changed(jaxres.load(folder / "ResNet-L50.meta"), jaxres.load(folder / "ResNet-L50.ckpt"))


def test_slims_weights_restore_into_our_resnet(written):
    target = jaxres.create("resnet50", 7, depths=(2, 2), widths=(16, 32))
    model, _ = jaxres.restore(target, written / "slim-v1")
    assert not changed(model, jaxres.load(written / "slim-v1"))


def test_the_experiment_gives_rys_checkpoint_a_new_head_and_trains_all_layers(
    written, photos, tmp_path, capsys
):
    checkpoint = written / "ry/ResNet-L50.ckpt"
    experiment = runpy.run_path(pathlib.Path(__file__).parents[3] / "experiments/ry_new_head.py")
    options = ["--out", tmp_path, "--size", 32, "--batch-size", 4, "--max-steps", 3]
    experiment["main"](list(map(str, [checkpoint, photos, *options])))
    assert "head: 7 classes before, 3 now\n" in capsys.readouterr().out

    start, trained = jaxres.load(checkpoint), jaxres.load(tmp_path)
    assert trained.classes == ["blue", "green", "red"]
    assert changed(start, trained) == set(flat(start.variables))


def test_finetune_takes_rys_checkpoint_as_it_is(written, photos, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(written / "ry")
    quick = ["--size", 32, "--batch-size", 4, "--max-steps", 3]
    result, said = command(capsys, "finetune", photos, "--from", "ResNet-L50.ckpt", "--out", tmp_path, *quick)
    assert (result["count"], jaxres.load(tmp_path).preprocessing.channels) == (12, "bgr")
    assert "ry-caffe" in said
