"""A file that jaxres cannot use is refused as what it is."""

import io
import pickle
import struct

import h5py
import numpy as np
import pytest
from helpers.support import command, refusal
from PIL import Image

import jaxres

NOISE = np.random.default_rng(0).bytes(5000)


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


FILES = {
    "TensorFlow Lite": struct.pack("<I", 28) + b"TFL3" + NOISE,
    "Core ML": b"\x08\x04\x12\x0b\x0a\x09\x0a\x05image\x12\x00\xa2\x19" + NOISE,
    "TensorRT": b"ptrt" + NOISE,
    "GGUF": b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + NOISE,
    "Darknet": struct.pack("<iiiQ", 0, 2, 5, 32013312) + NOISE,
    "MXNet": struct.pack("<QQQ", 0x112, 0, 1) + NOISE,
    "PaddlePaddle": pickle.dumps({"fc.weight": np.ones((2, 2)), "StructuredToParameterName@@": {}}, 2),
    "Torch7": struct.pack("<iii", 4, 1, 3) + b"V 1" + struct.pack("<i", 13) + b"nn.Sequential" + NOISE,
    "distributed PyTorch": b"\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n)\x81.",
    "a picture": written(lambda stream: Image.new("RGB", (4, 4)).save(stream, "JPEG")),
    "one numpy array": written(lambda stream: np.save(stream, np.ones(3))),
    "is text": "époque 1: 91%\n".encode() * 400,
    "in no format": b"\x07" + NOISE,
}


def assert_refused_as(capsys, path, kind):
    message = refusal(capsys, "inspect", path).replace(str(path), "")
    assert kind in message
    assert not any(word in message for word in ("incomplete", "damaged", "again"))


@pytest.mark.parametrize("kind", FILES)
def test_another_format_is_named(tmp_path, capsys, kind):
    (tmp_path / "model").write_bytes(FILES[kind])
    assert_refused_as(capsys, tmp_path / "model", kind)


def test_a_released_tflite_file_is_named(real_data, capsys):
    assert_refused_as(capsys, real_data / "wild/cifar10.tflite", "TensorFlow Lite")


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["__0_0.distcp", ".metadata"], "distributed PyTorch"),
        (["Manifest.json", "Data"], "Core ML"),
        (["inference.pdiparams"], "PaddlePaddle"),
    ],
)
def test_a_folder_of_another_format_is_named(tmp_path, capsys, names, kind):
    for name in names:
        (tmp_path / name).write_bytes(b"\x07" + NOISE)
    assert_refused_as(capsys, tmp_path, kind)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [("a/" * 70 + "w", {}, "64 deep"), ("w", {"compression": "gzip"}, "32-fold")],
    ids=["deep", "zeros"],
)
def test_an_hdf5_file_past_a_limit_is_not_called_damaged(tmp_path, capsys, name, options, limit):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset(name, data=np.zeros(100_000), **options)
    assert_refused_as(capsys, tmp_path / "model.h5", limit)


@pytest.mark.parametrize(("window", "kind"), [((3, 3, 3), "a 3-D network"), ((3,), "a 1-D network")])
def test_a_network_of_other_dimensions_is_named_and_its_tensors_are_listed(tmp_path, capsys, window, kind):
    names = ("conv1.weight", "layer1.0.conv1.weight", "layer1.0.conv2.weight")
    np.savez(tmp_path / "model.npz", **{name: np.ones((4, 4, *window)) for name in names})
    with pytest.raises(jaxres.JaxresError, match=kind):
        jaxres.load(tmp_path)
    facts, _ = command(capsys, "inspect", tmp_path)
    assert (facts["tensors"], kind in facts["problem"]) == (3, True)
