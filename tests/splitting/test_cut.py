"""The cut into branches, and groups that are fixed beforehand."""

import math

import numpy as np
import pytest
from helpers import networks
from helpers.support import flat, gap, images, tiny_model

import jaxres
from jaxres.graph import weights
from jaxres.splitting import assignments, clustering, cutting
from jaxres.splitting.layout import Layout, Tree
from jaxres.surgery import trees

DEEP = {"widths": (16, 32, 48), "depths": (1, 2, 2), "num_classes": 9}


def unequal(layout):
    rng = np.random.default_rng(0)
    sizes = {bundle.name: (layout.tree.count(bundle.level), len(bundle.units)) for bundle in layout.bundles}
    return assignments.hardened(
        layout, {name: rng.random(size) * np.linspace(1, 2, size[0])[:, None] for name, size in sizes.items()}
    )


def compare_with_zeroing(model, counts):
    layout = Layout.of(model, Tree.even(counts))
    groups, zeroed = unequal(layout), {}
    for node in layout.mixing:
        rows, columns = (
            layout.at_level(groups, layout.levels[node.name])[side] for side in layout.sides(node)
        )
        key = f"params/{node.name}/kernel"
        zeroed[key] = np.asarray(flat(model.variables)[key]) * (rows[:, None] == columns)
    split, dense = (
        cutting.cut(model, layout, groups),
        model.replace(variables=trees.update(model.variables, zeroed)),
    )
    assert gap(split(networks.batch(model)), networks.outputs(dense)["logits"]) < 1e-5
    assert model.params - split.params == sum((kernel == 0).sum() for kernel in zeroed.values())
    return split, dense


@pytest.mark.parametrize("counts", [(3,), (2, 2), (4, 4, 2), (5, 3, 2)], ids=str)
def test_a_split_network_is_the_dense_one_without_its_weights_outside_the_blocks(counts):
    split, dense = compare_with_zeroing(tiny_model(**DEEP), counts)
    assert gap(*(model.features(images(), "stage3")["stage3"] for model in (split, dense))) < 1e-5


@pytest.mark.parametrize("kind", ["bottleneck", "pre-activation", "weightless", "se-d"])
def test_so_is_one_of_any_blocks(kind):
    compare_with_zeroing(tiny_model(**networks.KINDS[kind] | DEEP), (4, 3, 2))


def test_so_is_one_with_grouped_convolutions():
    compare_with_zeroing(networks.network("grouped"), (2, 2))


@pytest.mark.parametrize("file", ["caffe/*.caffemodel", "keras/cifar10_ResNet20v1*", "onnx/*.onnx"])
def test_so_is_an_imported_one(real_data, file):
    compare_with_zeroing(jaxres.load(next((real_data / "checkpoints").glob(file))), (2, 2, 2))


def test_branches_meet_only_at_the_logits():
    graph = compare_with_zeroing(tiny_model(**DEEP), (2, 2))[0].graph
    first, second = (set(graph.slice({"end": f"head/split{number}"}).by_name) for number in (1, 2))
    assert {name.split("/")[0] for name in first & second} == {"stem", "stage1", "stage2"}


@pytest.mark.parametrize(
    ("counts", "saved"),
    [((4,), (0.35, 0)), ((2, 2), (38.36, 17.34)), ((2, 2, 2), (47.89, 34.68)), ((4, 4, 2), (67.08, 43.35))],
)
def test_the_savings_of_wrn_16_8_with_equal_groups(counts, saved):
    def kernels(model):
        declared = weights.declared(model.graph, (32, 32))
        return sum(math.prod(weight.shape) for key, weight in declared.items() if key.endswith("kernel"))

    model = jaxres.create("wrn16_8", 100)
    layout = Layout.of(model, Tree.even(counts))
    groups = clustering.for_classes(model, layout, np.arange(100) % counts[0], np.random.default_rng(0))
    split = cutting.cut(model, layout, groups)
    assert (kernels(model) / 1e6, 2 * model.macs / 1e9) == pytest.approx((11.00, 3.10), abs=0.005)
    found = 100 - 100 * kernels(split) / kernels(model), 100 - 100 * split.macs / model.macs
    assert found == pytest.approx(saved, abs=0.005)


def test_no_group_is_left_empty(tiny):
    layout = Layout.of(tiny, Tree.even((3, 2)))
    start = assignments.start(layout, "softmax", 0)
    groups = assignments.hardened(
        layout, assignments.soft({k: v + 9 * np.eye(len(v))[:, :1] for k, v in start.items()})
    )
    for bundle in layout.bundles:
        assert np.bincount(groups[bundle.units])[1:].tolist() == [1] * (layout.tree.count(bundle.level) - 1)


def test_clustering_finds_planted_classes_and_channels():
    model, rng = tiny_model(num_classes=8), np.random.default_rng(0)
    classes, features = np.array([0, 1, 0, 0, 1, 0, 0, 0]), rng.permutation([0] * 12 + [1] * 4)
    kernel = (features[:, None] == classes) + rng.normal(0, 0.05, (16, 8)).astype("f4")
    model = model.replace(variables=trees.update(model.variables, {"params/head/kernel": kernel}))
    tree, leaves = clustering.spectral(kernel.T, (2,), 0)
    layout = Layout.of(model, tree)
    found = clustering.for_classes(model, layout, leaves)[layout.sides(layout.nodes[-1])[0]]
    assert (leaves.tolist(), found.tolist()) == (classes.tolist(), features.tolist())


@pytest.mark.parametrize(
    "nested",
    [
        [[["a", "c"], ["b"]], [["d", "e"]]],
        {"x": {"y": ["A", " c"], "z": "b"}, "w": ["d", "e"]},
        [[[0, 2], [1]], [3, 4]],
    ],
)
def test_a_users_tree(nested):
    tree, leaves = clustering.of_nested(nested, list("abcde"), None)
    assert (tree.levels, leaves.tolist()) == (((0, 1, 2), (0, 0, 1)), [0, 1, 0, 2, 2])


@pytest.mark.parametrize(
    ("nested", "counts", "message"),
    [
        ([["a"], ["b"]], None, "leaves out c"),
        ([["a", "c"], ["b", "c"]], None, "repeats c"),
        ([["a", "x"], ["b", "c"]], None, "the model lacks: x"),
        ([["a", "b", "c"], []], None, "an empty group"),
        (["a", "b", "c"], None, "needs two or more"),
        ([["a"], ["b", "c"]], (3, 2), "must end in 2"),
    ],
)
def test_a_wrong_tree(nested, counts, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        clustering.of_nested(nested, list("abc"), counts)
