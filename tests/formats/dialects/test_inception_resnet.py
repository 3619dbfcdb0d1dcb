"""Inception-ResNet-v2 against timm, Keras and TensorFlow, and training from slim's checkpoint."""

import functools
import json
import pathlib
import runpy
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy
from helpers.support import changed, command, flat, gap

import jaxres
from jaxres.formats import hub

pytestmark = pytest.mark.xdist_group("inception")
SLIM = "InceptionResnetV2/"
FILES = ["timm", "slim/model.ckpt", "keras/model.weights.h5", "keras/nameless.weights.h5", "keras/legacy.h5"]


def write(oracle, folder, kind):
    oracle("inception_timm.py", folder, kind)
    oracle("inception_tensorflow.py", folder, kind)
    with h5py.File(shutil.copy(folder / "keras/model.weights.h5", folder / FILES[3]), "r+") as file:
        for group in (file, *file["layers"].values()):
            del group["vars"].attrs["name"]
    return folder


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    return write(oracle, tmp_path_factory.mktemp("inception"), "narrow")


@pytest.fixture(scope="module")
def slim(written):
    return jaxres.read_tensors(written / "slim/model.ckpt")


def largest_gap(folder, name, **hints):
    model, gaps = jaxres.load(folder / name, **hints), {}
    with np.load(folder / name.split("/")[0] / "expected.npz") as expected:
        for size in sorted({"even", "odd"} & set(expected)):
            outputs = [key.removeprefix(f"{size}_") for key in expected if key.startswith(f"{size}_")]
            found = model.features(expected[size], outputs)
            gaps |= {f"{size} {key}": gap(found[key], expected[f"{size}_{key}"]) for key in outputs}
    print(name, *(f"{key} {value:.1e}" for key, value in gaps.items()), sep="; ")
    return np.max(list(gaps.values()))


def as_npz(tensors, folder):
    np.savez(folder / "edited.npz", **tensors)
    return folder / "edited.npz"


@pytest.mark.parametrize(
    "name",
    [
        *FILES[:3],
        *(pytest.param(name, marks=pytest.mark.slow) for name in (*FILES[3:], "slim-224/model.ckpt")),
    ],
)
def test_logits_match(written, name):
    assert largest_gap(written, name) < 1e-4


@pytest.mark.parametrize("name", ["keras/whole.h5", "keras/whole.keras"])
def test_whole_keras_models_match(written, name):
    assert largest_gap(written, name, dialect="keras-inception-resnet") < 1e-4


@pytest.mark.slow
def test_a_whole_keras_model_needs_no_dialect(written):
    with np.load(written / "keras/expected.npz") as expected:
        assert gap(jaxres.load(written / "keras/whole.keras")(expected["odd"]), expected["odd_logits"]) < 1e-4


@pytest.mark.slow
def test_full_size_logits_match(oracle, tmp_path):
    write(oracle, tmp_path, "full")
    for name in FILES:
        assert largest_gap(tmp_path, name) < 1e-4
    _, report = jaxres.restore(jaxres.create("inception_resnet_v2", 7), tmp_path / "slim/model.ckpt")
    # 206 convolutions with a norm have 4 tensors each; 40 projections and 2 classifiers have 2.
    assert {status: n for status, n in report.counts.items() if n} == {"loaded": 908, "training state": 1}


def test_the_first_keras_port_is_slims_network(written, slim, tmp_path):
    scopes = {"Block8/": "Block8_10/", "Logits/Logits": "Logits", "Repeat/block35": "Block35"}
    scopes |= {"Repeat_1/block17": "Block17", "Repeat_2/block8": "Block8"}
    ported = {}
    for name in (name for name in slim if name.startswith(SLIM) and "AuxLogits" not in name):
        layer, _, leaf = functools.reduce(lambda s, pair: s.replace(*pair), scopes.items(), name).rpartition(
            "/"
        )
        leaf = {"weights": "kernel", "biases": "bias"}.get(leaf, leaf)
        ported[f"{layer.removeprefix(SLIM).replace('/', '_')}/{leaf}"] = slim[name]
    assert {"Block35_1_Branch_0_Conv2d_1x1_BatchNorm/beta", "Block8_10_Conv2d_1x1/bias"} <= set(ported)

    found, expected = jaxres.load(as_npz(ported, tmp_path)), jaxres.load(written / "slim/model.ckpt")
    assert found.graph == expected.graph.slice({"logits": "logits"})
    assert not changed(found, {k: v for k, v in flat(expected.variables).items() if "/aux/" not in k})


def test_slims_auxiliary_kernel_tells_the_image_size(written):
    assert jaxres.load(written / "slim-224/model.ckpt").preprocessing.size == (224, 224)


def test_slims_first_class_is_the_background(slim, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "imagenet_names", lambda: [f"name{i}" for i in range(1000)])
    heads = {k: np.zeros((*v.shape[:-1], 1001), "f4") for k, v in slim.items() if "Logits/Logits/" in k}
    assert jaxres.load(as_npz(slim | heads, tmp_path)).classes[:2] == ["background", "name0"]


def test_the_first_of_timms_1001_classes_is_the_background(written, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "imagenet_names", lambda: [f"name{i}" for i in range(1000)])
    head = {"classif.weight": np.zeros((1001, 96), "f4"), "classif.bias": np.zeros(1001, "f4")}
    safetensors.numpy.save_file(jaxres.read_tensors(written / "timm") | head, tmp_path / "old.safetensors")
    assert jaxres.load(tmp_path / "old.safetensors").classes[:2] == ["background", "name0"]


def test_an_auxiliary_head_for_other_classes_is_listed_as_unused(slim, tmp_path, capsys):
    head = {k: v[..., :2] for k, v in slim.items() if k.startswith(SLIM + "Logits/")}
    facts, _ = command(capsys, "inspect", as_npz(slim | head, tmp_path))
    assert set(facts["unused"]) == {name for name in slim if "/AuxLogits/" in name}


def test_optimiser_slots_are_no_obstacle(slim, tmp_path):
    slots = {f"{k}/{slot}": v for k, v in slim.items() for slot in ("RMSProp_1", "ExponentialMovingAverage")}
    _, report = jaxres.restore(jaxres.load(as_npz(slim, tmp_path)), as_npz(slim | slots, tmp_path))
    assert (report.counts["loaded"], report.counts["training state"]) == (len(slim) - 1, len(slots) + 1)


@pytest.mark.parametrize(
    ("dropped", "outputs"),
    [("AuxLogits/", ["logits"]), ("AuxLogits/Logits/", ["logits"]), ("Logits/", ["features"])],
)
def test_heads_may_be_missing(slim, tmp_path, dropped, outputs):
    kept = {f"{name}:0": value for name, value in slim.items() if not name.startswith(SLIM + dropped)}
    assert list(jaxres.load(as_npz(kept, tmp_path)).graph.outputs) == outputs


@pytest.mark.parametrize("dropped", ["Block8/", "Repeat/block35_1/", "Mixed_7a/Branch_1/", "Conv2d_1a_3x3/"])
def test_a_part_of_the_network_is_refused(slim, tmp_path, dropped):
    kept = {name: value for name, value in slim.items() if not name.startswith(SLIM + dropped)}
    with pytest.raises(jaxres.JaxresError, match="cannot be built"):
        jaxres.load(as_npz(kept, tmp_path))


def test_a_keras_model_with_more_layers_on_top_is_a_backbone(written, tmp_path, capsys):
    tensors = jaxres.read_tensors(written / "keras/model.weights.h5")
    tensors["dense/kernel"] = np.ones((96, 96), "f4")
    facts, _ = command(capsys, "inspect", as_npz(tensors, tmp_path))
    assert facts["classes"] == []
    assert set(facts["unused"]) == {"dense/kernel", "predictions/kernel", "predictions/bias"}


def test_timms_bare_weights_get_timms_preprocessing(written, tmp_path):
    bare = shutil.copy(written / "timm/model.safetensors", tmp_path)
    stated = jaxres.load(written / "timm").preprocessing
    assert jaxres.load(bare).preprocessing == stated.replace(keep_sized=True)


@pytest.mark.parametrize("arguments", [{"act_layer": "silu"}, {"norm_eps": 1e-5}, {"global_pool": "max"}])
def test_timms_other_settings_are_refused_by_name(written, tmp_path, arguments):
    shutil.copy(written / "timm/model.safetensors", tmp_path)
    config = json.loads((written / "timm/config.json").read_text()) | {"model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(jaxres.JaxresError, match=next(iter(arguments))):
        jaxres.load(tmp_path)


@pytest.mark.slow
def test_the_experiment_trains_every_weight_on_two_devices(written, photos, tmp_path, capsys):
    checkpoint = written / "slim-224/model.ckpt"
    slim = jaxres.read_tensors(checkpoint)
    experiment = runpy.run_path(pathlib.Path(__file__).parents[3] / "experiments/inception_resnet.py")
    options = ["--out", tmp_path, "--size", 80, "--batch-size", 4, "--max-steps", 3]
    experiment["main"](list(map(str, [checkpoint, photos, *options])))
    printed = capsys.readouterr().out
    assert f"Restored {len(slim) - 1} of {len(slim) - 1} tensors" in printed
    assert "3 steps on 2 devices" in printed

    start, trained = jaxres.load(checkpoint), jaxres.load(tmp_path)
    assert slim["global_step"].dtype == np.int64
    weights = sorted(value.tobytes() for name, value in slim.items() if name != "global_step")
    assert sorted(np.asarray(value).tobytes() for value in flat(start.variables).values()) == weights
    assert changed(start, trained) == set(flat(start.variables))
    assert list(trained.graph.outputs) == ["logits", "aux_logits"]
