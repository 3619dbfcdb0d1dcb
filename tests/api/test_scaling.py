"""Labels stop a command whose assumed scaling is far worse than another, and never one that is right."""

import re
import shlex

import numpy as np
import pytest
from helpers.support import command, refusal
from helpers.swatches import write

import jaxres
from jaxres import layers
from jaxres.assumptions import Assumption
from jaxres.graph.graph import IMAGE, Graph, Node
from jaxres.model import Model
from jaxres.preprocessing import Preprocessing

OPEN = Assumption("mean", "the input is usual", "convention", ("--mean", "--std", "--channels"))
ORDER = Assumption("channels", "the order is BGR", "measured", ("--channels",))
TRUE = Preprocessing((4, 4), mean=(0.0,) * 3, std=(255.0,) * 3)
USUAL = Preprocessing((4, 4))
COLOURS = np.array([(60, 60, 60), (120, 120, 120), (190, 190, 190), (170, 110, 60), (60, 110, 170)])


def nearest_colour(preprocessing, *assumptions, favouring=0):
    """A network that gives the nearest of the colours, if its pixels go from 0 to 1."""
    nodes = (
        Node("pool", layers.GlobalPool(parent=None), (IMAGE,)),
        Node("head", layers.Dense(len(COLOURS), parent=None), ("pool",)),
    )
    centres = np.float32(COLOURS / 255)
    head = {"kernel": 40 * centres.T, "bias": np.float32(favouring - 20 * (centres**2).sum(1))}
    graph = Graph({IMAGE: (None, None, 3)}, nodes, {"logits": "head"}, {})
    return Model(graph, {"params": {"head": head}}, preprocessing, assumptions=assumptions)


def patches(counts=(60,) * 5, noise=15, seed=0):
    labels = np.repeat(np.arange(len(counts)), counts)
    colours = COLOURS[labels] + np.random.default_rng(seed).normal(0, noise, (len(labels), 3))
    return np.tile(colours.clip(0, 255).astype("u1")[:, None, None], (1, 4, 4, 1)), labels


def accuracy(pixels, labels):
    return np.mean(np.linalg.norm(pixels[:, 0, :1] - COLOURS[None], axis=-1).argmin(1) == labels)


def stop(call, *arguments, **options):
    with pytest.raises(jaxres.JaxresError, match="As assumed") as raised:
        call(*arguments, quiet=True, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("wrong", "assumed", "flags"),
    [
        (USUAL, OPEN, "--channels rgb --mean 0 --std 255"),
        (USUAL.replace(channels="bgr"), OPEN, "--channels rgb --mean 0 --std 255"),
        (TRUE.replace(channels="bgr"), ORDER, "--channels rgb --mean 0 --std 255"),
        (TRUE.replace(std=(1.0,) * 3), Assumption("std", "", "measured", ("--std",)), "--std 255"),
    ],
)
def test_the_named_flags_mend_the_reading_and_the_present_ones_keep_it(
    wrong, assumed, flags, tmp_path, capsys
):
    pixels, labels = patches()
    table = write(tmp_path / "data", pixels, label=labels)
    jaxres.save(nearest_colour(wrong, assumed), tmp_path / "model")
    message = refusal(capsys, "evaluate", tmp_path / "model", table)
    old, named, new, present = re.search(
        r"gets (\d+)% .* with (.*) it gets (\d+)%.*assumed, (.*)\.$", message
    ).groups()
    assert (named, int(new)) == (flags, round(100 * accuracy(pixels, labels)))
    for given, shown in ((named, new), (present, old)):
        scores, _ = command(capsys, "evaluate", tmp_path / "model", table, *shlex.split(given))
        assert round(100 * scores["top1"]) == int(shown)


def test_prune_and_split_stop_too_and_so_do_batches(tmp_path):
    model, (pixels, labels) = nearest_colour(USUAL, OPEN), patches()
    assert "--std 255" in stop(jaxres.prune, model, (pixels, labels), keep=0.5, out=tmp_path / "pruned")
    assert "--std 255" in stop(jaxres.split, model, (pixels, labels), groups="2", out=tmp_path / "split")
    assert "--std 255" in stop(jaxres.evaluate, model, [(pixels[i::9], labels[i::9]) for i in range(9)])
    assert "--std 255" in stop(jaxres.evaluate, model, (pixels, np.eye(5)[labels]), task="multi_label")


def test_what_a_file_states_or_training_settled_is_not_tried(monkeypatch):
    monkeypatch.setattr(Model, "__call__", None)
    stated = Assumption("mean", "", "stated", OPEN.override)
    for model in (
        nearest_colour(USUAL),
        nearest_colour(USUAL, stated),
        nearest_colour(USUAL, OPEN).as_trained(),
    ):
        assert jaxres.evaluate(model, patches(), quiet=True)["top1"] < 0.8


@pytest.mark.parametrize(("noise", "most"), [(3, 64), (40, 1200)])
def test_a_right_reading_passes_after_few_images(noise, most, monkeypatch):
    batches, call = [], Model.__call__
    monkeypatch.setattr(Model, "__call__", lambda model, batch: batches.append(batch) or call(model, batch))
    data = patches((400,) * 5, noise)
    scores = jaxres.evaluate(nearest_colour(TRUE, OPEN), data, quiet=True)
    assert scores["top1"] == pytest.approx(accuracy(*data), abs=1e-3)
    assert 0 < sum(map(len, batches)) <= most
    assert len({batch.shape for batch in batches}) == 1


@pytest.mark.parametrize("counts", [(0, 0, 300, 0, 0), (0, 10, 290, 0, 0), (290, 10, 0, 0, 0)])
def test_a_scaling_that_only_favours_the_commonest_class_is_no_better(counts):
    data = patches(counts, noise=70)
    scores = jaxres.evaluate(nearest_colour(TRUE, OPEN), data, quiet=True)
    assert scores["top1"] == pytest.approx(accuracy(*data)) and scores["top1"] < 0.8


def test_a_few_images_prove_nothing():
    assert jaxres.evaluate(nearest_colour(USUAL, OPEN), patches((4,) * 5), quiet=True)["top1"] < 0.8


def test_a_real_network_with_pixels_from_0_to_1_is_stopped(real_data):
    model = jaxres.load(real_data / "checkpoints/onnx/resnet20_cifar10_pre.onnx", mean=0, std=255)
    message = stop(jaxres.evaluate, model.replace(assumptions=(OPEN,)), real_data / "cifar10/test")
    assert "--channels rgb --mean 12" in message
    assert abs(int(re.findall(r"(\d+)%", message)[1]) - 91.65) < 3  # ONNX Runtime's score.
