"""Exported safetensors files: in timm and torchvision, and back in jaxres.

torch/test_files.py has the quick check that an export equals PyTorch's own state dict.
"""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import fuzzing
from helpers.support import changed, command, flat, gap, images, tiny_model

import jaxres
from jaxres.surgery import trees

pytestmark = pytest.mark.xdist_group("export-safetensors")
IMAGES = {"even": images(2, (76, 76)), "odd": images(2, (75, 83))}
DEPTHS, INNER = (2, 1, 1, 1), (8, 16, 24, 32)
BASIC = {"depths": DEPTHS, "widths": INNER, "stem": (64,), "num_classes": 5}
BOTTLENECK = BASIC | {"widths": tuple(4 * width for width in INNER)}
TIMM = {"layers": DEPTHS, "channels": INNER, "num_classes": 5}
FULL = (256, 512, 1024, 2048)
SLOW = pytest.mark.slow
# Our name and options, then theirs.
CASES = {
    "torchvision": (
        "resnext50_2x4d",
        BASIC | {"widths": FULL},
        "torchvision",
        {"block": "Bottleneck", "layers": DEPTHS, "groups": 2, "width_per_group": 4, "num_classes": 5},
    ),
    "se-d": ("seresnet50d", BOTTLENECK | {"stem": (32, 32, 64)}, "seresnet152d", TIMM),
    "dilated-backbone": (
        "resnet18",
        BASIC | {"output_stride": 8, "activation": "silu", "num_classes": 0},
        "resnet18",
        TIMM | {"output_stride": 8, "act_layer": "silu", "num_classes": 0},
    ),
    "big-transfer": (
        "resnetv2_50",
        BASIC | {"widths": (128,) * 4, "norm": "group", "standardize_weights": 1e-10, "stem_pool": "zeros"},
        "resnetv2_50x1_bit",
        TIMM | {"channels": (128,) * 4},
    ),
    "v2": ("resnetv2_50", BOTTLENECK, "resnetv2_50", TIMM | {"channels": BOTTLENECK["widths"]}),
    "v2-d": (
        "resnetv2_50d",
        BOTTLENECK | {"stem": (32, 32, 64)},
        "resnetv2_50d",
        TIMM | {"channels": BOTTLENECK["widths"]},
    ),
    "rs": (
        "seresnet50d",
        BOTTLENECK | {"stem": (32, 32, 64), "squeeze": 0.25, "stem_pool": "conv"},
        "resnetrs50",
        TIMM,
    ),
    "resnet18": ("resnet18", {}, "torchvision", {"block": "BasicBlock", "layers": (2, 2, 2, 2)}),
    "inception": (
        "inception_resnet_v2",
        {"depths": (2, 1, 2), "num_classes": 5},
        "inception_resnet_v2",
        {"depths": (2, 1, 2), "num_classes": 5},
    ),
}


def build(name, options):
    """A model in which no variable has a trivial value."""
    model, rng = jaxres.create(name, **options), np.random.default_rng(0)
    values = {key: np.asarray(leaf) for key, leaf in flat(model.variables).items()}
    noisy = {k: v + rng.uniform(0, 0.3, v.shape).astype("f4") for k, v in values.items() if v.ndim == 1}
    if options.get("standardize_weights"):  # Small enough for the epsilon to matter.
        noisy |= {key: value / 1000 for key, value in values.items() if value.ndim == 4}
    return model.replace(variables=trees.update(model.variables, noisy))


@pytest.fixture(scope="module")
def exported(oracle, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("exports"), {}
    np.savez(folder / "images.npz", **IMAGES)
    for case, (name, options, *theirs) in CASES.items():
        models[case] = build(name, options)
        jaxres.export(models[case], folder / f"{case}.safetensors")
        (folder / f"{case}.json").write_text(json.dumps(theirs))
    oracle("torch_exports.py", folder)
    return folder, models


@SLOW
@pytest.mark.parametrize("case", CASES)
def test_pytorch_loads_it_strictly_and_gives_the_same_logits(exported, case, record_property):
    folder, models = exported
    both = (models[case], jaxres.load(folder / f"{case}.safetensors"))
    with np.load(folder / f"{case}.npz") as expected:
        found = [gap(model(batch), expected[size]) for model in both for size, batch in IMAGES.items()]
    record_property("gaps", found)
    assert max(found) < 1e-4


def metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def assert_comes_back(model, path):
    back = jaxres.load(path)
    assert (back.graph, back.preprocessing, back.classes) == (model.graph, model.preprocessing, model.classes)
    assert not changed(back, model)


def test_a_model_under_timms_names_comes_back_whole(tmp_path, capsys):
    model = build("seresnet18", BASIC | {"activation": "gelu", "classes": ["a", "é", "c", "d", "e"]})
    mean = np.random.default_rng(0).uniform(0, 255, (8, 9, 3)).astype("f4")
    model = model.replace(preprocessing=model.preprocessing.replace(mean_image=mean, channels="bgr"))
    jaxres.export(model, tmp_path / "model.safetensors")
    assert "give timm.create_model act_layer='gelu'" in capsys.readouterr().err
    stated = metadata(tmp_path / "model.safetensors")
    assert (stated["format"], json.loads(stated["classes"])) == ("pt", model.classes)
    assert_comes_back(model, tmp_path / "model.safetensors")
    facts, _ = command(capsys, "inspect", tmp_path / "model.safetensors")
    assert facts["unused"] == facts["assumptions"] == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stride": "v1"}, "stage2/block0/conv1 has another stride"),
        ({"padding": "same"}, "stem/conv has another padding"),
        ({"stem_pool": "ceil"}, "stem/pool has another"),
        ({"epsilon": 1e-3}, "stem/norm has another epsilon"),
        ({"shortcut": "pad", "stem": (32,)}, "a shortcut without weights"),
        ({"shortcut_norm": False}, "has no norm"),
        ({"depths": (1, 1), "widths": (8, 16)}, "four stages"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_network_that_timm_would_get_wrong_keeps_our_names(options, reason, tmp_path, capsys):
    model = build("resnet50", BOTTLENECK | {"depths": (1,) * 4} | options)
    jaxres.export(model, tmp_path / "model.safetensors")
    assert reason in capsys.readouterr().err
    assert not changed(safetensors.numpy.load_file(tmp_path / "model.safetensors"), model)
    assert_comes_back(model, tmp_path / "model.safetensors")


def test_inception_gets_timms_names_and_the_changes_are_told(tmp_path, capsys):
    model = build("inception_resnet_v2", {"depths": (1, 1, 2), "width": 1 / 16, "num_classes": 5})
    jaxres.export(model, tmp_path / "model.safetensors")
    assert "auxiliary head is left out; batch norms get the scale" in capsys.readouterr().err
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert {"repeat_2.0.conv2d.bias", "block8.conv2d.bias", "mixed_5b.branch3.1.bn.weight"} < tensors.keys()
    assert tensors["classif.weight"].shape == (5, 96)


@pytest.fixture
def small(tmp_path):
    model = tiny_model(depths=(1,), widths=(2,), stem=(2,))
    jaxres.export(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_newer_format_is_refused_and_its_tensors_can_still_be_read(small, tmp_path):
    tensors = safetensors.numpy.load_file(small)
    safetensors.numpy.save_file(tensors, tmp_path / "newer", metadata(small) | {"jaxres_version": "3"})
    with pytest.raises(jaxres.JaxresError, match="newer jaxres"):
        jaxres.load(tmp_path / "newer")
    assert not changed(jaxres.read_tensors(tmp_path / "newer"), tensors)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=SLOW)])
def test_damage_gives_a_model_or_an_error(small, count):
    assert fuzzing.assert_survives(small, count=count, load=True)["refused"]


def test_metadata_of_the_wrong_kind_gives_a_model_or_an_error(small):
    tensors, whole = safetensors.numpy.load_file(small), metadata(small)
    wrong = ("null", "[]", '{"a": 1}', "7", "[" * 50_000)
    edits = [{key: text} for key in (*whole, "jaxres_names", "mean_image") for text in wrong]
    for old, new in (
        ('"features": 2', '"features": 2000000000'),
        ('"stride": 2', '"stride": 0'),
        ("image", "x"),
    ):
        assert old in whole["jaxres_graph"]
        edits.append({"jaxres_graph": whole["jaxres_graph"].replace(old, new)})
    cases = [(str(edit)[:80], safetensors.numpy.save(tensors, whole | edit)) for edit in edits]
    assert fuzzing.assert_survives(small, cases=cases, load=True)["refused"]
