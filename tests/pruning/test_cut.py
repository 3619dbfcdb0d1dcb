"""Which channels go together, which are chosen, and what the cut network computes."""

import hypothesis
import numpy as np
import pytest
from helpers import networks
from helpers.support import flat, gap, tiny_model

import jaxres
from jaxres.graph import channels
from jaxres.pruning import choosing, criteria, cutting, mending
from jaxres.surgery import trees
from jaxres.tasks.classification import Classification


def compare_with_masking(model, soft=False):
    plain = cutting.without_standardisation(model)
    coupling = channels.couple(plain.graph, model.preprocessing.size)
    choice = choosing.Choice(coupling, np.random.default_rng(0).random(coupling.count), (), 1)
    kept = choice.mask(choice.evenly(0.6))
    small = cutting.cut(plain, coupling, kept, soft)
    assert small.params == model.params if soft else small.params < 0.8 * model.params
    expected = networks.masked(model, {name: kept[units] for name, units in coupling.units.items()})
    assert max(gap(found, expected[name]) for name, found in networks.outputs(small).items()) < 1e-5


def widths(model):
    return {
        key[7:-7]: leaf.shape[-1] for key, leaf in flat(model.variables).items() if key.endswith("/kernel")
    }


@pytest.mark.parametrize("kind", networks.KINDS)
def test_a_cut_network_computes_what_the_masked_one_does(kind):
    compare_with_masking(networks.network(kind))


@pytest.mark.parametrize("kind", ["weightless", "se-d", "big-transfer"])
def test_so_does_a_zeroed_one(kind):
    compare_with_masking(networks.network(kind), soft=True)


@hypothesis.settings(max_examples=20)
@hypothesis.given(networks.random_models())
def test_so_does_any_graph(model):
    compare_with_masking(model)


@pytest.mark.slow
def test_so_does_inception_resnet():
    compare_with_masking(jaxres.create("inception_resnet_v2", 10))


@hypothesis.settings(max_examples=40)
@hypothesis.given(networks.random_models(["group norm"]))  # Shifted groups can tie all channels into one.
def test_any_graph_meets_a_budget_and_prunes_again(model):
    small = jaxres.prune(model, macs=0.5, quiet=True)
    assert 0.45 <= small.macs / model.macs <= 0.5
    assert jaxres.prune(small, keep=0.5, quiet=True).macs < small.macs


@pytest.mark.parametrize(
    "name",
    ["resnet18", "resnet20", "resnet56", "seresnext26_32x4d", "resnetv2_26", "wrn16_4", "icnet_resnet18"],
)
def test_half_the_macs(name):
    model = jaxres.create(name, 10)
    assert 0.45 <= jaxres.prune(model, macs=0.5, quiet=True).macs / model.macs <= 0.5


@pytest.mark.parametrize(
    "file", ["caffe/*.caffemodel", "keras/cifar10_ResNet20v1*", "onnx/*.onnx", "pytorch/resnet20*"]
)
def test_imported_networks(real_data, file):
    model = jaxres.load(next((real_data / "checkpoints").glob(file)))
    compare_with_masking(model)
    assert 0.45 <= jaxres.prune(model, macs=0.5).macs / model.macs <= 0.5


def test_half_of_every_layer_is_the_network_of_half_the_widths():
    small = jaxres.prune(jaxres.create("resnet18"), keep=0.5)
    assert small.graph == jaxres.create("resnet18", stem=(32,), widths=(32, 64, 128, 256)).graph


def test_a_budget_of_parameters():
    model = jaxres.create("resnet20", 10)
    assert 0.55 <= jaxres.prune(model, params=0.6).params / model.params <= 0.6


def test_a_residual_stream_makes_one_choice_by_the_l1_norm_of_all_its_filters():
    model = networks.network("basic")
    old, makers = flat(model.variables), ["block0/shortcut/conv", "block0/conv2", "block1/conv2"]
    norms = sum(np.abs(old[f"params/stage2/{path}/kernel"]).sum((0, 1, 2)) for path in makers)
    kept, new = np.sort(np.argsort(-norms)[:16]), flat(jaxres.prune(model, keep=0.5).variables)
    for path in makers:
        key = f"batch_stats/stage2/{path.replace('conv', 'norm')}/mean"
        np.testing.assert_array_equal(new[key], old[key][kept])
    np.testing.assert_array_equal(new["params/head/kernel"], old["params/head/kernel"][kept])


def test_auxiliary_heads_are_cut_to_match():
    model = networks.network("icnet")
    small = jaxres.prune(model, keep=0.5)
    assert small.graph.outputs == model.graph.outputs
    for key in ("params/aux_head/kernel", "params/aux_head_1/kernel"):
        before, after = (flat(own.variables)[key].shape for own in (model, small))
        assert after == (1, 1, before[2] // 2, 4)


def test_widths_are_rounded():
    model = jaxres.create("resnet18", 16)
    for options, multiple in (({"keep": 0.7}, 16), ({"macs": 0.4}, 16), ({"keep": 0.4, "multiple": 32}, 32)):
        found = widths(jaxres.prune(model, **options))
        assert [width % multiple for path, width in found.items() if path != "head"] == [0] * 20


@pytest.mark.parametrize("kind", ["weightless", "grouped", "big-transfer"])
def test_keeping_one_percent_empties_no_layer_and_breaks_no_group(kind):
    model = networks.network(kind)
    small = jaxres.prune(model, keep=0.01)
    assert min(widths(small).values()) >= 1
    assert np.isfinite(small(networks.batch(small))).all()
    if kind == "grouped":  # One group of four is left, with its 2 inputs and 2 outputs.
        assert flat(small.variables)["params/stage1/block0/conv2/kernel"].shape == (3, 3, 2, 2)


def test_a_layer_that_is_left_alone_keeps_its_stream_whole():
    found = widths(jaxres.prune(networks.network("basic"), keep=0.5, leave="stage2/block1/conv2"))
    assert [found[f"stage2/block0/{name}"] for name in ("conv1", "conv2", "shortcut/conv")] == [16, 32, 32]


def pixels(count=2):
    return list(np.random.default_rng(0).integers(0, 256, (count, 64, 16, 16, 3), "u1"))


def with_idle_and_twin_channels():
    """In one layer, channel 0 is large and read by nothing, and channel 1 repeats channel 2."""
    model, block = tiny_model(), "params/stage2/block0"
    values = {key: np.array(leaf) for key, leaf in flat(model.variables).items()}
    for key in (key for key in values if "stage2/block0/conv1" in key or "stage2/block0/norm1" in key):
        values[key][..., 1] = values[key][..., 2]
    values[f"{block}/conv1/kernel"][..., 0] *= 50
    values[f"{block}/conv2/kernel"][..., 0, :] = 0
    return model.replace(variables=trees.update(model.variables, values))


def test_the_criterion_that_uses_data_finds_a_large_filter_that_nothing_reads():
    model = with_idle_and_twin_channels()
    coupling = channels.couple(model.graph, (16, 16))
    own = coupling.units["stage2/block0/conv1"]
    assert criteria.l1(model, coupling)[own].argmax() == 0
    scores = criteria.fisher(model, coupling, pixels(), Classification().sensitivity, 0)[own]
    assert (scores[0], scores.max() > 0) == (0, True)


def test_refitting_makes_up_for_a_channel_that_another_repeats():
    model = with_idle_and_twin_channels()
    coupling = channels.couple(model.graph, (16, 16))
    kept = np.arange(coupling.count) != coupling.units["stage2/block0/conv1"][1]
    batch = model.preprocess(pixels()[0])
    plain, refitted = (
        gap(cutting.cut(own, coupling, kept)(batch), model(batch))
        for own in (model, mending.refit(model, coupling, kept, pixels()))
    )
    assert refitted < plain / 5


def test_recalibrated_statistics_are_those_of_the_images(tiny):
    found = flat(mending.recalibrate(tiny, pixels()).variables)
    maps = np.asarray(tiny.features(tiny.preprocess(np.concatenate(pixels())), "stem/conv")["stem/conv"])
    assert gap(found["batch_stats/stem/norm/mean"], maps.mean((0, 1, 2))) < 1e-4
    assert gap(found["batch_stats/stem/norm/var"], maps.var((0, 1, 2))) < 1e-3
