"""Files that PyTorch's two exporters and tf2onnx wrote, against the logits of PyTorch and Keras."""

import numpy as np
import pytest
from helpers.support import QUICK, changed, flat, gap

import jaxres

pytestmark = pytest.mark.xdist_group("onnx_exporters")
QUICK_CASES = ["cifar:kept:13", "gated:free:17", "assorted:script:11"]
# Importing torchvision, or the dynamo exporter, takes longer than all the quick cases.
SLOW_CASES = [
    "resnet:kept:7",
    "gated:dynamo:21",
    "cifar:script:10",
    "cifar:dynamo:18",
    "gated:script:11",
    "gated:dynamo_kept:18",
    "assorted:free:20",
    "assorted:dynamo:18",
    "assorted:dynamo_kept:20",
    "resnet50.a1_in1k:script:17",
    "resnet50.a1_in1k:dynamo_kept:18",
    "resnetv2_50x1_bit:script:17",
    "seresnext26d_32x4d:dynamo:18",
]


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    oracle("onnx_from_torch.py", folder, *QUICK_CASES)
    return folder


@pytest.fixture(scope="module")
def written_slowly(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("more")
    oracle("onnx_from_torch.py", folder, *SLOW_CASES)
    oracle("onnx_from_keras.py", folder, "small:15", "ResNet50V2:13")
    return folder


def assert_same_logits(model, folder):
    with np.load(folder / "expected.npz") as expected:
        gaps = [gap(model(expected[size]), expected[f"{size}_logits"]) for size in ("even", "odd")]
    print(folder.name, *gaps)
    assert max(gaps) < 1e-4


@pytest.mark.parametrize("case", QUICK_CASES)
def test_logits_match(written, case):
    folder = written / case.replace(":", "-")
    assert_same_logits(jaxres.load(folder / "model.onnx"), folder)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*SLOW_CASES, "small:15", "ResNet50V2:13"])
def test_logits_match_in_more_styles_and_at_full_size(written_slowly, case):
    folder = written_slowly / case.replace(":", "-")
    model = jaxres.load(folder / "model.onnx")
    assert_same_logits(model, folder)
    assert ("stage2/block0/conv1" in model.graph.by_name) != case.startswith("assorted")


@pytest.mark.slow
def test_kept_batch_norm_gives_the_variables_of_the_state_dict(written_slowly):
    folder = written_slowly / "resnet-kept-7"
    assert not changed(jaxres.load(folder / "model.onnx"), jaxres.load(folder / "weights.safetensors"))


def test_kept_batch_norm_restores_into_a_created_network(written):
    folder = written / "cifar-kept-13"
    target = jaxres.create("resnet20", 5, depths=(1, 1), widths=(8, 16), stem=(8,), shortcut="pad")
    assert_same_logits(jaxres.restore(target, folder / "model.onnx")[0], folder)


@pytest.mark.slow
def test_resnet50_restores_into_a_created_one(written_slowly):
    folder = written_slowly / "resnet50.a1_in1k-dynamo_kept-18"
    assert_same_logits(jaxres.restore(jaxres.create("resnet50"), folder / "model.onnx")[0], folder)


def test_gates_and_group_norms_get_our_paths(written):
    keys = flat(jaxres.load(written / "gated-free-17/model.onnx").variables)
    parts = ("se/reduce/kernel", "se/expand/bias", "norm2/scale", "shortcut/norm/bias")
    assert {f"params/stage2/block0/{part}" for part in parts} <= keys.keys()


def test_a_stage_can_be_frozen(written, photos, tmp_path):
    path = written / "cifar-kept-13/model.onnx"
    run = jaxres.finetune(path, photos, out=tmp_path, freeze=["stage1"], size=16, **QUICK | {"max_steps": 2})
    before, after = flat(jaxres.load(path).variables), flat(run.model.variables)
    moved = {key.split("/")[1] for key in before if not np.array_equal(before[key], after[key])}
    assert moved == {"stem", "stage2", "head"}
