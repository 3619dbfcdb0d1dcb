"""Reading ONNX files: external data, damage, and the released file."""

import json
import random

import numpy as np
import onnx
import pytest
from helpers import fuzzing, onnx_text
from helpers.support import changed, command, flat, gap, images, tiny_model

import jaxres
from jaxres.formats.onnx import reader

BODY = "a = Conv(x, w_4_3_3_3) g = GlobalAveragePool(a) v = Flatten(g) y = Gemm<transB=1>(v, w_2_4, w_2)"
RELEASED = "checkpoints/onnx/resnet20_cifar10_pre.onnx"


def external(folder, **stated):
    """A model whose tensors are in `weights.bin`, with the first tensor's place changed."""
    folder.mkdir(exist_ok=True)
    path = folder / "a.onnx"
    onnx.save(
        onnx_text.build(BODY), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    proto = onnx.load(path, load_external_data=False)
    for pair in proto.graph.initializer[0].external_data:
        pair.value = str(stated.get(pair.key, pair.value))
    path.write_bytes(proto.SerializeToString())
    return path


def as_lists(tensors):
    return {name: (value.dtype.name, value.tolist()) for name, value in tensors.items()}


def test_tensors_of_any_network_and_type_are_read_by_content(tmp_path, capsys):
    stored = {
        "half": np.array([[1.5, -2]], "f2"),
        "global_step": np.array(7, "i8"),
        "flags": np.array([True, False]),
        "empty": np.zeros((0, 3), "f4"),
    }
    proto = onnx_text.build("y = LSTM(x, half)", **stored)
    proto.graph.initializer.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [2], [1, 2]))
    proto.doc_string = "long " * 2000
    (tmp_path / "model.bin").write_bytes(proto.SerializeToString())
    assert as_lists(jaxres.read_tensors(tmp_path)) == as_lists(stored) | {"listed": ("float32", [1, 2])}
    facts, _ = command(capsys, "inspect", tmp_path)
    assert (facts["format"], facts["tensors"]) == ("onnx", 5)
    assert "unknown operator LSTM" in facts["problem"]


def test_weights_may_be_constant_nodes_or_half_precision(tmp_path):
    whole = jaxres.load(onnx_text.write(tmp_path / "whole.onnx", BODY))
    proto = onnx_text.build(BODY)
    for tensor in proto.graph.initializer:
        half = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"))
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=half))
    del proto.graph.initializer[:]
    onnx.save(proto, tmp_path / "a.onnx")
    assert set(jaxres.read_tensors(tmp_path / "a.onnx")) == {"w_4_3_3_3", "w_2_4", "w_2"}
    for key, value in flat(jaxres.load(tmp_path / "a.onnx").variables).items():
        assert (value == flat(whole.variables)[key].astype("f2")).all()


def test_inspect_lists_what_the_main_output_does_not_use(tmp_path, capsys):
    path = onnx_text.write(tmp_path / "a.onnx", BODY + " aux = MatMul(v, w_4_9)", outputs=("y", "aux"))
    facts, _ = command(capsys, "inspect", path)
    assert (facts["dialect"], facts["params"], facts["unused"]) == ("onnx", 108 + 8 + 2, ["w_4_9"])


def test_a_transformers_config_beside_the_file_is_used(tmp_path):
    path = onnx_text.write(tmp_path / "model.onnx", BODY, shape="N,3,H,W")
    config = {"model_type": "resnet", "id2label": {"0": "cat", "1": "dog"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 40, "image_mean": [0.2] * 3}))
    model = jaxres.load(path)
    assert (model.classes, model.preprocessing.size, model.preprocessing.mean[0]) == (
        ["cat", "dog"],
        (40, 40),
        51,
    )


def test_external_data_beside_the_file_is_read(tmp_path):
    path = external(tmp_path / "model")
    assert not changed(jaxres.load(path.parent), jaxres.load(onnx_text.write(tmp_path / "whole.onnx", BODY)))
    assert reader.companions(jaxres.files.locate(path)) == [jaxres.files.locate(path.parent / "weights.bin")]


@pytest.mark.parametrize(
    "location", ["../weights.bin", "inner/weights.bin", "..\\weights.bin", "ABSOLUTE", ".."]
)
def test_external_data_elsewhere_is_refused(tmp_path, location):
    external(tmp_path)
    path = external(tmp_path / "model", location=location.replace("ABSOLUTE", str(tmp_path / "weights.bin")))
    external(tmp_path / "model/inner")
    with pytest.raises(jaxres.JaxresError, match="own folder"):
        jaxres.read_tensors(path)


def test_a_link_is_followed_only_to_where_the_model_itself_is(tmp_path):
    real, links = external(tmp_path / "blobs"), tmp_path / "snapshot"
    links.mkdir()
    (links / "weights.bin").symlink_to(real.parent / "weights.bin")
    (links / "linked.onnx").symlink_to(real)
    (links / "copied.onnx").write_bytes(real.read_bytes())
    assert as_lists(jaxres.read_tensors(links / "linked.onnx")) == as_lists(jaxres.read_tensors(real))
    with pytest.raises(jaxres.JaxresError, match="link to another folder"):
        jaxres.read_tensors(links / "copied.onnx")


@pytest.mark.parametrize(
    ("stated", "problem"),
    [
        ({"location": "lost.bin"}, r"lost\.bin, which is missing"),
        ({"offset": 2**40}, "too short"),
        ({"offset": -4}, "damaged"),
        ({"length": 2**40}, "damaged"),
    ],
)
def test_a_wrong_place_is_refused(tmp_path, stated, problem):
    with pytest.raises(jaxres.JaxresError, match=problem):
        jaxres.read_tensors(external(tmp_path, **stated))


def test_tensors_cannot_claim_the_same_bytes_many_times(tmp_path):
    path = external(tmp_path)
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer.add().CopyFrom(proto.graph.initializer[0])
    proto.graph.initializer[-1].name = "again"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(jaxres.JaxresError, match="too short"):
        jaxres.read_tensors(path)


def test_half_a_download_is_called_that(tmp_path):
    path = onnx_text.write(tmp_path / "a.onnx", BODY)
    data = path.read_bytes()
    for length in (20, len(data) // 2, len(data) - 6, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(jaxres.JaxresError, match="incomplete"):
            jaxres.read_tensors(path)


def test_huge_declared_sizes_deep_nesting_and_endless_graphs_are_refused(tmp_path):
    def field(tag, data):
        length, digits = len(data), []
        while length > 127:
            length, digits = length >> 7, [*digits, length & 127 | 128]
        return bytes([tag, *digits, length]) + data

    huge, nested = onnx_text.build(BODY), b""
    huge.graph.initializer[0].dims[0] = 2**40
    for _ in range(2000):  # A graph in an attribute of a node of a graph.
        nested = field(0x0A, field(0x2A, field(0x32, nested)))
    path = onnx_text.write(tmp_path / "a.onnx", BODY)
    tails = {"deep": nested, "endless": b"\x0a\x00" * (reader.MOST_PARTS + 1)}
    cases = [(name, path.read_bytes() + field(0x3A, tail)) for name, tail in tails.items()]
    assert fuzzing.assert_survives(path, cases=[*cases, ("huge", huge.SerializeToString())]) == {"refused": 3}


def test_reading_takes_at_most_three_times_the_files_size(tmp_path):
    stored = {f"t{i}": np.ones(2**19, "f4") for i in range(8)}
    path = onnx_text.write(tmp_path / "a.onnx", BODY, **stored)
    jaxres.read_tensors(path)
    # Protobuf's own copy, which tracemalloc does not see, is the third.
    assert len(fuzzing.attempt(path, 2 * path.stat().st_size)) == 11


@pytest.fixture
def gated(tmp_path):
    """An export without its metadata, so that its operators are translated."""
    model = tiny_model(widths=(4, 8), stem=(4,), squeeze=0.5, shortcut="pad", activation="gelu")
    jaxres.export(model, tmp_path / "ours.onnx")
    proto = onnx.load(tmp_path / "ours.onnx")
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "bare.onnx")
    return tmp_path / "bare.onnx"


@pytest.mark.parametrize("count", [36, pytest.param(600, marks=pytest.mark.slow)])
def test_damaged_bytes_give_a_model_or_an_error(gated, tmp_path, count):
    for path in (gated, gated.with_name("ours.onnx"), external(tmp_path / "external")):
        assert fuzzing.assert_survives(path, count=count, load=True)["refused"]


def rewired(proto, count):
    """Files that parse, in which one operator has another type, input or attribute."""
    from jaxres.formats.onnx.interpreter import RULES

    rng = random.Random(0)
    names = [*(t.name for t in proto.graph.initializer), *(node.output[0] for node in proto.graph.node), ""]
    attributes = [
        "axis",
        "axes",
        "perm",
        "pads",
        "strides",
        "group",
        "epsilon",
        "to",
        "kernel_shape",
        "value",
    ]
    values = [
        0,
        -1,
        2**62,
        1.5,
        float("nan"),
        "text",
        [0],
        [2, 3],
        [-1, -1],
        [2**40] * 2,
        [0.5] * 2,
        [3, 2, 1, 0],
    ]
    for _ in range(count):
        mutant = onnx.ModelProto.FromString(proto.SerializeToString())
        node = rng.choice(mutant.graph.node)
        for change in rng.sample(range(4), rng.randint(1, 2)):
            if change == 0:
                node.op_type = rng.choice(sorted(RULES))
            elif change == 1:
                node.input.insert(rng.randint(0, len(node.input)), rng.choice(names))
            elif change == 2:
                del node.input[-1:]
            else:
                name = rng.choice([attribute.name for attribute in node.attribute] * 4 + attributes)
                node.attribute.append(onnx.helper.make_attribute(name, rng.choice(values)))
        yield str(node), mutant.SerializeToString()


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_damaged_operators_give_a_model_or_an_error(gated, count):
    outcomes = fuzzing.assert_survives(gated, cases=rewired(onnx.load(gated), count), load=True)
    assert outcomes["refused"] > count / 4


def test_the_released_resnet20_has_onnx_runtimes_logits_and_our_paths(real_data, oracle, tmp_path):
    (tmp_path / "a.onnx").symlink_to(real_data / RELEASED)
    batch = images(1, (32, 32))
    np.save(tmp_path / "a.in.npy", batch.transpose(0, 3, 1, 2))
    oracle("onnx_runtime.py", tmp_path)
    model = jaxres.load(real_data / RELEASED)
    print(difference := gap(model(batch), np.load(tmp_path / "a.out.npy")))
    assert difference < 1e-4
    assert flat(model.variables)["params/stage3/block0/shortcut/conv/kernel"].shape == (1, 1, 32, 64)


@pytest.mark.slow
def test_the_released_resnet20_has_its_accuracy(real_data, capsys):
    result, _ = command(capsys, "evaluate", real_data / RELEASED, real_data / "cifar10/test")
    print(result)
    assert result["top1"] == pytest.approx(0.9165, abs=0.0005)


@pytest.mark.slow
def test_the_released_file_of_tf2onnx_has_its_accuracy(real_data, tmp_path, capsys):
    for kind in (real_data / "cifar10/test").iterdir():
        (tmp_path / kind.name).mkdir()
        for photo in sorted(kind.iterdir())[:50]:
            (tmp_path / kind.name / photo.name).symlink_to(photo)
    result, _ = command(capsys, "evaluate", real_data / "wild/tf2onnx.onnx", tmp_path)
    assert result["top1"] == pytest.approx(0.65)
