"""What a checkpoint, or a file beside it, says of its network."""

import argparse
import collections
import pickle
import time
import types
import zipfile

import numpy as np
import pytest
from helpers import fuzzing

import jaxres
from jaxres import files
from jaxres.formats import detect
from jaxres.formats.torch import pickles, statements
from jaxres.formats.torch.pickles import Inert

IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
MMCLS = """
model = dict(type='ImageClassifier', backbone=dict(type='ResNet', depth=50, style='pytorch'),
    head=dict(type='MultiLabelLinearClsHead', num_classes=3))
data_root = 'C:\\data'
img_norm_cfg = dict(mean=[0.5 * 255, 100, 110], std=[50, 60, 70], to_rgb=True)
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', size=(256, -1)),
    dict(type='CenterCrop', crop_size=224), dict(type='Normalize', **img_norm_cfg)]
"""
MMPRETRAIN = """
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
model = dict(backbone=dict(type='ResNet', act_cfg=dict(type='LeakyReLU', negative_slope=0.1)))
test_pipeline = [dict(type='Resize', scale=64)]
test_dataloader = dict(dataset=dict(pipeline=[
    dict(type='ResizeEdge', scale=200, edge='short', interpolation='bicubic'),
    dict(type='CenterCrop', crop_size=(160, 150))]))
"""
CIFAR = """
dataset_type = 'CIFAR10'
data_preprocessor = dict(mean=[125, 123, 114], std=[51, 50, 52], to_rgb=False)
"""
MMDET = """/home/me/configs/_base_/faster_rcnn.py
model = dict(backbone=dict(type='ResNet', style='pytorch', strides=(1, 2, 2, 1)))
/home/me/configs/faster_rcnn_caffe_dc5.py
model = dict(backbone=dict(style='caffe', dilations=(1, 1, 1, 2)))
test_pipeline = [dict(type='MultiScaleFlipAug', img_scale=(1333, 800), transforms=[
    dict(type='Resize', keep_ratio=True),
    dict(type='Normalize', mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], to_rgb=False)])]
"""
MMSEG = """
crop_size = (512, 1024)
model = {'backbone': dict(type=ResNetV1c, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)),
    'data_preprocessor': dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True),
    'decode_head': dict(type='PSPHead')}
"""
LIGHTNING = {"model": {"act_fn_name": "leakyrelu"}, "mean": [0.5] * 3, "std": [0.25] * 3, "image_size": 40}
CASES = {
    "mmcls": (
        {"meta": {"config": MMCLS, "CLASSES": ("a", "b", "c")}},
        {"stride": "v1.5", "mean": (127.5, 100, 110), "std": (50, 60, 70), "channels": "rgb"}
        | {"size": (224, 224), "crop": 0.875, "multi_label": True, "classes": ["a", "b", "c"]},
    ),
    "mmpretrain": (
        {"meta": {"cfg": MMPRETRAIN, "dataset_meta": {"classes": ["a", "b"]}}},
        IMAGENET
        | {"channels": "rgb", "activation": "leaky_relu:0.1", "classes": ["a", "b"]}
        | {"size": (150, 160), "crop": 0.75, "interpolation": "bicubic"},
    ),
    "cifar": ({"meta": {"cfg": CIFAR}}, {"mean": (125, 123, 114), "std": (51, 50, 52), "channels": "rgb"}),
    "mmdet": (
        {"meta": {"config": MMDET}},
        {"stride": "v1", "output_stride": 16, "channels": "bgr"}
        | {"mean": (103.53, 116.28, 123.675), "std": (1, 1, 1)},
    ),
    "mmseg": (
        {"meta": {"cfg": MMSEG}},
        IMAGENET | {"channels": "rgb", "output_stride": 8, "size": (512, 1024), "crop": 1},
    ),
    "lightning": (
        {"hyper_parameters": LIGHTNING | {"crop_size": 32, "class_names": ["a", "b"]}},
        {"activation": "leaky_relu", "mean": (127.5,) * 3, "std": (63.75,) * 3}
        | {"size": (32, 32), "crop": 0.8, "classes": ["a", "b"]},
    ),
    "namespace": (
        {"hparams": argparse.Namespace(input_size=[3, 48, 64], task="multilabel")},
        {"size": (48, 64), "multi_label": True},
    ),
    "another layer's": (
        {"hyper_parameters": {"backbone": "resnet18", "activation": "gelu", "input_size": 512}}
        | {"hparams": {"mean": 0.0, "std": 0.02}},
        {},
    ),
    "class_to_idx": ({"class_to_idx": {"10": 1, "2": 2, "1": 0}}, {"classes": ["1", "10", "2"]}),
    "idx_to_class": ({"idx_to_class": collections.OrderedDict({1: "b", 0: "a"})}, {"classes": ["a", "b"]}),
    "attribute": ({"model": types.SimpleNamespace(class_to_idx={"b": 1, "a": 0})}, {"classes": ["a", "b"]}),
    "malformed": (
        {"classes": 10, "class_to_idx": {"a": 0, "b": 0}, "idx_to_class": {0: "a", 2: "c"}}
        | {"class_names": [["a"]], "meta": {"config": "model = dict("}, "img_size": 10**400}
        | {"hparams": {"mean": [0.5, float("nan")], "std": [1, 1], "img_mean": [1] * 3, "img_std": [0] * 3}},
        {},
    ),
}


def saved(path, beside):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": np.ones(2), **beside}, 2))
    return files.Path(path)


@pytest.mark.parametrize("name", CASES)
def test_what_a_checkpoint_states(tmp_path, name):
    beside, expected = CASES[name]
    assert detect.open_tensors(saved(tmp_path / "model.pth", beside)).stated == expected


def test_what_fastais_learner_states():
    def made(name, **state):
        return Inert(f"fastai.{name}", state=state)

    def pipeline(*steps):
        return made("Pipeline", fs=made("L", items=list(steps)))

    mean, std = (pickles.load(pickle.dumps(np.full((1, 3, 1, 1), x, "f4")), 0) for x in (0.4, 0.2))
    vocabulary = made("CategoryMap", items=made("L", items=["cat", "dog"]))
    loader = made(
        "TfmdDL",
        after_item=pipeline(made("Resize", size=Inert("fastuple", ((64, 96),)))),
        after_batch=pipeline(made("IntToFloatTensor", div=255.0), made("Normalize", mean=mean, std=std)),
        dataset=made("Datasets", tls=[pipeline(made("Categorize", vocab=vocabulary))]),
    )
    assert statements.stated(made("Learner", dls=made("DataLoaders", loaders=[loader]))) == {
        "size": (96, 64),
        "crop": 1,
        "mean": (102,) * 3,
        "std": (51,) * 3,
        "classes": ["cat", "dog"],
    }


def test_a_config_is_never_executed(tmp_path):
    mark = tmp_path / "ran"
    config = (
        f"open({str(mark)!r}, 'w')\nmodel = dict(x=open({str(mark)!r}, 'w'), backbone=dict(style='caffe'))"
    )
    assert detect.open_tensors(saved(tmp_path / "a", {"meta": {"config": config}})).stated == {"stride": "v1"}
    assert not mark.exists()


@pytest.mark.parametrize(
    "extra",
    ["x = " + "[" * 5000, "x = " + "-" * 50_000 + "1", "x = dict(a=x, b=x)\n" * 500, "#" * 300_000],
    ids=["deep", "signs", "doubling", "long"],
)
def test_a_config_past_a_limit_is_passed_over_quickly(tmp_path, extra):
    path, start = saved(tmp_path / "a", {"meta": {"cfg": CIFAR + extra}}), time.process_time()
    assert detect.open_tensors(path).stated == {}
    assert time.process_time() - start < 2


def test_a_damaged_config_is_never_an_error(tmp_path):
    texts = [MMCLS, MMPRETRAIN, MMDET, MMSEG]
    mutants = [mutant for text in texts for _, mutant in fuzzing.mutants(text.encode(), 30)]
    for word in ("None", "[]", "dict()", "'x'", "-1", "1e999"):
        pieces = [text.split("=") for text in texts]
        mutants += [
            ("=".join(parts[:at]) + f"={word}, _=" + "=".join(parts[at:])).encode()
            for parts in pieces
            for at in range(1, len(parts))
        ]
    paths = (saved(tmp_path / "a", {"meta": {"cfg": mutant.decode("latin-1")}}) for mutant in mutants)
    assert {bool(detect.open_tensors(path).stated) for path in paths} == {True, False}


@pytest.mark.parametrize(
    ("contents", "classes"),
    [
        (b"0 Class 1\n1 Class 2\n", ["Class 1", "Class 2"]),
        (b"0 a\n5 b\n", None),
        (b"\xff\x00\xfe\x80\x81", None),
        (b"", None),
        (b"a\n" * 600_000, None),
    ],
    ids=["numbered", "gap", "binary", "empty", "large"],
)
def test_labels_beside_a_file_name_its_classes_unless_it_does(tmp_path, contents, classes):
    (tmp_path / "labels.txt").write_bytes(contents)
    saved(tmp_path / "model.pth", {})
    assert detect.open_tensors(files.Path(tmp_path)).stated.get("classes") == classes
    assert detect.open_tensors(saved(tmp_path / "own", {"classes": ["x"]})).stated == {"classes": ["x"]}


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_an_export_keeps_its_own_names_beside_other_labels(tiny, tmp_path, name):
    (tmp_path / "labels.txt").write_text("w\nx\ny\nz\n")
    jaxres.export(tiny.replace(classes=[*"abcd"]), tmp_path / name)
    assert jaxres.load(tmp_path / name).classes == [*"abcd"]
    assert not detect.open_tensors(files.Path(tmp_path / name)).stated
