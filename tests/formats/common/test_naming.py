"""An imported ResNet gets our paths from its wiring, whatever its layers were called."""

import dataclasses

import pytest
from helpers.support import changed, flat, gap, images, tiny_model

import jaxres
from jaxres import layers
from jaxres.formats.common import naming
from jaxres.formats.common.network import Network
from jaxres.formats.dialects.dialect import Conventions
from jaxres.graph.graph import Graph, Node
from jaxres.surgery import trees


def anonymous(model):
    names = {node.name: f"n{i}" for i, node in enumerate(model.graph.nodes)}
    nodes = tuple(
        Node(names[n.name], n.layer, tuple(names.get(i, i) for i in n.inputs)) for n in model.graph.nodes
    )
    graph = Graph(model.graph.inputs, nodes, {k: names[v] for k, v in model.graph.outputs.items()}, {})
    tensors = {}
    for key, leaf in flat(model.variables).items():
        collection, *path, name = key.split("/")
        tensors[f"{collection}/{names['/'.join(path)]}/{name}"] = leaf
    return Network("test", graph, tensors, Conventions(), [])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": "resnet50", "stride": "v1"},
        {"name": "resnet50", "stride": "end", "widths": (16, 32, 64)},
        {"preact": True, "project_first": True},
        {"name": "resnet50", "preact": True, "stride": "end"},
        {"name": "seresnet50d", "stem": (4, 4, 8)},
        {"shortcut": "pad", "stem_pool": None},
        {"widths": (8, 8, 8)},
        {"output_stride": 4, "num_classes": 0},
    ],
    ids=str,
)
def test_every_variant_gets_its_own_paths_back(options):
    model = tiny_model(**{"depths": (2, 3, 2), "widths": (8, 16, 32)} | options)
    named = naming.with_our_paths(anonymous(model))
    found = model.replace(network=named.graph, variables=trees.nest(named.tensors))
    assert not changed(found, model)
    for path in ("stem", "stage1", "stage2/block1", "stage3"):
        assert named.graph.nodes.index(named.graph.by_name[named.graph.taps[path]]) == list(
            model.graph.by_name
        ).index(model.graph.taps[path])


def test_a_folded_resnet_keeps_its_convolutions_paths(tiny):
    folded = jaxres.fold_batch_norm(tiny)
    named = naming.with_our_paths(anonymous(folded))
    assert not changed(trees.nest(named.tensors), folded)
    assert gap(folded.replace(network=named.graph)(images()), tiny(images())) < 1e-5


def test_another_network_keeps_its_names(tiny):
    network = anonymous(tiny)
    joins = [
        Node(n.name, layers.Multiply(parent=None), n.inputs) for n in network.graph.nodes if len(n.inputs) > 1
    ]
    network = dataclasses.replace(network, graph=network.graph.with_nodes(*joins))
    assert naming.with_our_paths(network) is network
