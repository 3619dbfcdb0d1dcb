"""Logits against timm, torchvision and transformers."""

import json

import numpy as np
import pytest
from support import gap

import jaxres

pytestmark = pytest.mark.xdist_group("parity")
HUB = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"]
SHORT = {"layers": [1, 2, 1, 1]}
NARROW = {"depths": [1, 2, 1, 1], "hidden_sizes": [32, 64, 96, 128], "embedding_size": 16, "num_labels": 7}
RANDOM = [
    *(("torchvision", name, {}) for name in ("resnet34", "resnet101", "wide_resnet50_2", "resnext50_32x4d")),
    ("timm", "resnet152", {"channels": [8, 8, 16, 16]}),
    *(("timm", name, SHORT) for name in ("resnet18d", "resnet50d", "resnet50s", "resnet26t", "resnetrs50")),
    *(("timm", name, SHORT) for name in ("seresnet18", "seresnext26d_32x4d", "resnet50_gn", "senet154")),
    *(("timm", name, SHORT) for name in ("resnetv2_18", "resnetv2_50", "resnetv2_50d")),
    ("timm", "resnetv2_50x1_bit", {"channels": [128, 128, 256, 256]}),
    *(("timm", name, SHORT | {"output_stride": 8}) for name in ("resnet18", "resnet50", "resnet50d")),
    ("timm", "resnetv2_50", SHORT | {"output_stride": 16}),
    ("timm", "resnet18", SHORT | {"in_chans": 1, "act_layer": "silu"}),
    ("timm", "resnet18", SHORT | {"num_classes": 0}),
    ("transformers", "basic", NARROW | {"layer_type": "basic"}),
    ("transformers", "v1", NARROW | {"downsample_in_bottleneck": True}),
    ("transformers", "first-strided", NARROW | {"downsample_in_first_stage": True}),
]


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cases = [f"{kind}:{name}:{json.dumps(arguments)}" for kind, name, arguments in RANDOM]
    oracle("torch_models.py", folder, *cases, *(f"hub:{name}" for name in HUB))
    return folder


def assert_same_logits(model, folder):
    with np.load(folder / "expected.npz") as expected:
        for size in ("even", "odd"):
            difference = gap(model(expected[size]), expected[f"{size}_logits"])
            print(f"{folder.name}, {size}: {difference:.1e}")
            assert difference < 1e-4


@pytest.mark.parametrize("name", HUB)
def test_pretrained_logits_match(written, name):
    assert_same_logits(jaxres.load(name), written / str(len(RANDOM) + HUB.index(name)))


@pytest.mark.parametrize("number", range(len(RANDOM)), ids=[f"{kind}-{name}" for kind, name, _ in RANDOM])
def test_random_variants_match(written, number):
    assert_same_logits(jaxres.load(written / str(number)), written / str(number))


@pytest.mark.slow
@pytest.mark.parametrize("name", [HUB[0], HUB[2]])
def test_photos_give_the_same_input_and_answer(oracle, real_data, tmp_path, name):
    folder = real_data / "imagenet100/images"
    oracle("torch_photos.py", tmp_path / "expected.npz", name, folder)
    model = jaxres.load(name)
    with np.load(tmp_path / "expected.npz") as expected:
        batch = model.preprocess([jaxres.read_image(path) for path in sorted(folder.iterdir())])
        assert np.abs(batch - expected["batch"]).mean() < 1e-3
        answers = zip(jaxres.predict(model, folder), expected["top"], strict=True)
        assert sum(found["label"] == model.classes[top] for found, top in answers) >= 99


def test_a_stock_model_names_its_classes(real_data):
    (found,) = jaxres.predict(HUB[0], real_data / "imagenet100/images/n01440764_tench.JPEG")
    assert found["label"].startswith("tench")
