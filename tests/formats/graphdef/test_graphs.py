"""Frozen graphs against TensorFlow's outputs, those that must be refused, and damage."""

import random
import shutil

import jax
import numpy as np
import pytest
from helpers import fuzzing, tf_files
from helpers.support import changed, command, gap, refusal

import jaxres
from jaxres import layers
from jaxres.formats.graphdef import reader, rules

pytestmark = pytest.mark.xdist_group("tensorflow")
# Each case's count of batch norms, and whether it is a ResNet.
CASES = {
    "slim": (15, True),
    "switched": (5, True),
    "home_made": (5, True),
    "keras2": (5, True),
    "assorted": (1, False),
    "planes": (1, False),
}
SLOW = {"keras3": (5, True), "keras3:ResNet50V2": (50, True), "keras2:ResNet50": (54, True)}


@pytest.fixture
def written(oracle, tmp_path_factory):
    return tf_files.written(oracle, tmp_path_factory) / "files/graphs"


@pytest.fixture
def copy(written, tmp_path):
    return lambda case: shutil.copyfile(written / case / "model.pb", tmp_path / "model.pb")


def assert_same_network(folder, norms, is_resnet):
    model = jaxres.load(folder / "model.pb")
    with np.load(folder / "expected.npz") as expected:
        print(folder.name, difference := gap(model(expected["odd"]), expected["odd_logits"]))
    assert difference < 1e-4
    assert sum(isinstance(node.layer, layers.BatchNorm) for node in model.graph.nodes) == norms
    assert ("stage1/block0/norm1" in model.graph.by_name) == is_resnet


@pytest.mark.parametrize("case", CASES)
def test_logits_match_and_batch_norms_stay(written, case):
    assert_same_network(written / case, *CASES[case])


@pytest.mark.slow
def test_keras_3_and_the_applications(oracle, tmp_path):
    oracle("tf_graphs.py", tmp_path, *SLOW)
    for case, expected in SLOW.items():
        assert_same_network(tmp_path / case.replace(":", "-"), *expected)


def test_a_row_of_pixels_is_an_image_and_one_sigmoid_is_two_classes(written):
    model = jaxres.load(written / "flat/model.pb")
    with np.load(written / "flat/expected.npz") as expected:
        assert gap(jax.nn.softmax(model(expected["even"]))[:, 1:], expected["even_logits"]) < 1e-5


def test_the_released_mobilenet_has_tensorflows_features(written, real_data):
    """They are pooled, as for a head: at single pixels TensorFlow's own float32 is 1.6e-4 from its float64."""
    model = jaxres.load(real_data / "wild/frozen-mobilenet.pb")
    with np.load(written / "released.npz") as expected:
        print(difference := gap(model(expected["images"]).mean((1, 2)), expected["features"].mean((1, 2))))
    assert {"conv_dw_1", "conv_dw_1_bn"} < model.variables["params"].keys()
    assert difference < 1e-4
    assert (model.preprocessing.size, model.preprocessing.mean[0]) == ((128, 128), 127.5)


@pytest.mark.parametrize(
    ("case", "mean", "std"), [("slim", 123.68, 1), ("switched", 0, 255), ("home_made", 0, 1)]
)
def test_the_assumed_input_is_the_authors_habit_unless_the_graph_scales_it(written, case, mean, std):
    found = jaxres.load(written / case / "model.pb").preprocessing
    assert (found.mean[0], found.std[0]) == (mean, std)


@pytest.mark.parametrize(
    ("case", "problem", "kernels"),
    [("unknown", "unknown operator LRN", 1), ("training", "in training mode", 2)],
)
def test_what_cannot_be_built_is_named_and_the_tensors_are_read(written, capsys, case, problem, kernels):
    facts, _ = command(capsys, "inspect", written / case / "model.pb")
    assert facts["format"] == "graphdef"
    assert problem in facts["problem"]
    assert (
        sum(value.ndim > 1 for value in jaxres.read_tensors(written / case / "model.pb").values()) == kernels
    )


@pytest.mark.parametrize("case", ["slim", "switched", "keras2"])
def test_a_graph_that_is_not_frozen_says_so(written, tmp_path, capsys, case):
    assert "is not frozen" in refusal(capsys, "convert", written / case / "unfrozen.pb", tmp_path / "never")


def test_a_graph_as_text_and_a_saved_models_are_called_that(written, tmp_path, capsys):
    (tmp_path / "a.pb").write_text('node {\n  name: "x"\n  op: "Placeholder"\n}\n')
    assert "graph as text" in refusal(capsys, "inspect", tmp_path / "a.pb")
    shutil.copyfile(written.parent / "saved-model/saved_model.pb", tmp_path / "b.pb")
    assert "SavedModel" in refusal(capsys, "inspect", tmp_path / "b.pb")


def parsed(path):
    return reader._messages()["Graph"].FromString(path.read_bytes())


def test_neither_the_files_name_nor_the_order_of_its_nodes_matters(copy, tmp_path):
    path = copy("switched")
    graph, expected = parsed(path), jaxres.load(path).variables
    graph.nodes.reverse()
    path.unlink()
    (tmp_path / "saved_model.pb").write_bytes(graph.SerializeToString())
    for source in (tmp_path, tmp_path / "saved_model.pb"):
        assert not changed(jaxres.load(source), expected)


def test_a_constants_last_value_stands_for_the_rest(tmp_path):
    graph = reader._messages()["Graph"]()
    for name, values in {b"short": [1, 2], b"none": []}.items():
        tensor = graph.nodes.add(name=name, kind=b"Const").attributes.add(key=b"value").value.tensor
        tensor.type = 1
        tensor.floats.extend(values)
        for size in (1, 3):
            tensor.shape.axes.add(size=size)
    (tmp_path / "a.pb").write_bytes(graph.SerializeToString())
    found = {name: value.tolist() for name, value in jaxres.read_tensors(tmp_path / "a.pb").items()}
    assert found == {"short": [[1, 2, 2]], "none": [[0, 0, 0]]}


def test_huge_constants_loops_and_endless_graphs_are_refused(copy):
    path = copy("planes")
    huge, loop = parsed(path), parsed(path)
    tensor = huge.nodes.add(name=b"huge", kind=b"Const").attributes.add(key=b"value").value.tensor
    tensor.type, tensor.shape.axes.add().size = 1, 2**40
    loop.nodes[0].inputs.append(loop.nodes[-1].name)
    cases = [("huge", huge.SerializeToString()), ("loop", loop.SerializeToString())]
    cases.append(("endless", path.read_bytes() + b"\x0a\x00" * reader.MOST_PARTS))
    assert fuzzing.assert_survives(path, cases=cases, load=True) == {"refused": 3}


@pytest.mark.parametrize("count", [36, pytest.param(400, marks=pytest.mark.slow)])
def test_damaged_bytes_give_a_model_or_an_error(copy, count):
    assert fuzzing.assert_survives(copy("switched"), count=count, load=True)["refused"]


def rewired(path, count):
    """Files that parse, in which one node has another kind, input, attribute or list of sizes."""
    rng, data = random.Random(0), path.read_bytes()
    kinds = sorted(
        [*rules.RULES, "Switch", "Merge", "IdentityN", "Placeholder", "PlaceholderWithDefault", "Const"]
    )
    numbers = [0, -1, 3, 2**20, 2**31 - 1]
    for _ in range(count):
        graph = reader._messages()["Graph"].FromString(data)
        index = rng.randrange(1, len(graph.nodes))
        node, change = graph.nodes[index], rng.randrange(4)
        if change == 0:
            node.kind = rng.choice(kinds).encode()
        elif change == 1:
            del node.inputs[len(node.inputs) - rng.randint(0, 1) :]
            node.inputs.insert(0, rng.choice(graph.nodes[:index]).name + rng.choice((b"", b"", b":1")))
        elif change == 2:
            del node.inputs[-1:]
        for attribute in node.attributes if change == 3 else ():
            value = attribute.value
            if value.tensor.type == 3:
                content = np.array(rng.choices(numbers, k=len(value.tensor.content) // 4), "i4")
                value.tensor.content, value.tensor.ints[:] = content.tobytes(), [rng.choice(numbers)]
            elif rng.random() < 0.3:
                value.Clear()
                value.list.ints.extend(rng.choices(numbers, k=rng.choice((0, 1, 4))))
        yield str(node)[:2000], graph.SerializeToString()


@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["assorted", "home_made"])
def test_damaged_nodes_give_a_model_or_an_error(written, copy, case, count):
    cases = rewired(written / case / "model.pb", count)
    assert fuzzing.assert_survives(copy(case), cases=cases, load=True)["refused"]
