"""Tracing, replay, counts, and `Model` as a Flax citizen."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.support import changed, flat, gap, images, plain_model, tiny_model

import jaxres
from jaxres import layers
from jaxres.architectures import ResNet, Style, catalog
from jaxres.graph import weights
from jaxres.graph.graph import Graph
from jaxres.graph.trace import trace


@pytest.mark.parametrize(
    ("name", "classes", "params", "gigamacs"),
    [  # torchvision's published tables
        ("resnet18", 1000, 11_689_512, 1.81),
        ("resnet34", 1000, 21_797_672, 3.66),
        ("resnet50", 1000, 25_557_032, 4.09),
        ("resnet101", 1000, 44_549_160, 7.80),
        ("resnet152", 1000, 60_192_808, 11.51),
        ("wide_resnet50_2", 1000, 68_883_240, 11.40),
        ("resnext50_32x4d", 1000, 25_028_904, 4.23),
        # He et al. give 0.27M and 1.7M; these are the exact sums for weightless shortcuts.
        ("resnet20", 10, 269_722, 0.04),
        ("resnet110", 10, 1_727_962, 0.25),
        ("wrn16_8", 10, 10_961_370, 1.55),
    ],
)
def test_counts_are_the_published_ones(name, classes, params, gigamacs):
    module, size = catalog.build(name, classes)
    graph = trace(module, 3)
    declared = weights.declared(graph, (size, size)).values()
    assert sum(np.prod(weight.shape) for weight in declared if weight.collection == "params") == params
    assert weights.count_macs(graph, (size, size)) / 1e9 == pytest.approx(gigamacs, abs=0.005)


@pytest.mark.parametrize(
    "style", [Style(), Style(preact=True, stride="end", padding="same"), Style(shortcut="pad", squeeze=0.25)]
)
def test_replay_is_the_module(style):
    module, x = ResNet((((4, 4, 8),) * 2, ((4, 4, 16),)), 5, (8,), style=style), images(4, (21, 18))
    variables = jax.jit(module.init)(jax.random.key(0), x)
    model = jaxres.from_module(module, variables)
    assert (
        Graph.from_json(json.loads(json.dumps(model.graph.to_json())))
        == model.graph
        == trace(model.module, 3)
    )

    def training(network):
        return jax.jit(lambda: network.apply(variables, x, train=True, mutable=["batch_stats"]))()

    assert not changed(training(module), training(model.module))
    assert gap(model(x), jax.jit(module.apply)(variables, x)) < 1e-5


@pytest.mark.parametrize(
    ("stride", "strided", "side"),
    [("v1", "stage2/block0/conv1", 8), ("v1.5", "stage2/block0/conv2", 8), ("end", "stage1/block0/conv2", 4)],
)
def test_stride_placements(stride, strided, side):
    model = tiny_model(name="resnet50", stride=stride)
    inner = [
        n.name for n in model.graph.nodes if getattr(n.layer, "stride", 1) == 2 and "block0/conv" in n.name
    ]
    assert inner == [strided]
    assert model.features(images(1, (32, 32)), "stage1")["stage1"].shape == (1, side, side, 8)


def test_the_cifar_shortcut_is_every_second_pixel_between_zero_channels():
    model = jaxres.create("resnet20", 10, depths=(1, 1, 1))
    found = model.features(images(1, (32, 32)), ["stage1", "stage2/block0/shortcut"])
    expected = np.pad(np.asarray(found["stage1"])[:, ::2, ::2], [(0, 0)] * 3 + [(8, 8)])
    assert np.array_equal(found["stage2/block0/shortcut"], expected)


def test_dilation_computes_the_strided_features_densely():
    strided, dilated, x = tiny_model(), tiny_model(output_stride=4), images(1, (32, 32))
    dense = dilated.features(x, "stage2")["stage2"]
    assert gap(dense[:, ::2, ::2], strided.features(x, "stage2")["stage2"]) < 1e-5


def test_jit_vmap_jvp_and_hessian_work_through_the_module(tiny):
    x, direction = images(3), images(3, seed=1)

    def logits(x):
        return tiny.module.apply(tiny.variables, x)

    def training(x):
        return jnp.square(tiny.module.apply(tiny.variables, x, train=True, mutable=["batch_stats"])[0]).sum()

    assert gap(jax.jit(jax.vmap(lambda one: logits(one[None])[0]))(x), tiny(x)) < 1e-5
    forward = jax.jit(lambda: jax.jvp(training, (x,), (direction,))[1])()
    assert gap(forward, jnp.vdot(jax.jit(jax.grad(training))(x), direction)) < 1e-4
    assert np.isfinite(jax.jit(jax.hessian(lambda s: training(s * x + direction)))(1.0))


def test_a_module_of_our_layers_gets_all_surgery():
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = layers.BatchNorm(name="norm")(layers.Conv(6, name="conv")(x), train=train)
            return layers.Dense(2, name="out")(layers.GlobalPool()(x + 0.5 * layers.Activation()(x)))

    x = images(2, channels=1)
    model = jaxres.from_module(Mine(), Mine().init(jax.random.key(0), x), size=16)
    assert model.macs == 16 * 16 * 9 * 6 + 6 * 2
    assert gap(jaxres.fold_batch_norm(model)(x), model(x)) < 1e-5
    assert flat(jaxres.replace_head(model, 5).variables)["params/out/kernel"].shape == (6, 5)


def test_any_other_module_is_refused_by_graph_surgery():
    model = plain_model()
    assert gap(model(images()), model.module.apply(model.variables, images())) < 1e-6
    with pytest.raises(jaxres.JaxresError, match="Plain has no graph"):
        jaxres.replace_head(model, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model(np.zeros((1, 16, 16, 3), "u1")), "model.preprocess"),
        (lambda model: model(images().transpose(0, 3, 1, 2)), r"\(N, H, W, 3\)"),
        (lambda model: model.preprocess(np.zeros((16, 16, 3), "u1")), "list of images"),
        (lambda model: model.features(images(), "stage_2"), "Did you mean 'stage2'"),
        (lambda model: jaxres.create("resnet51"), "Unknown model"),
        (lambda model: jaxres.create("resnet18", width=(1,)), "Did you mean 'widths'"),
    ],
)
def test_mistakes_name_the_fix(tiny, mistake, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        mistake(tiny)
