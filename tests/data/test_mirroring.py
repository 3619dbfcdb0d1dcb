"""The default flip is left out where it would change a class, and only there."""

import json
import pathlib

import numpy as np
import pytest
from helpers import support
from helpers.support import QUICK
from PIL import Image
from sklearn.datasets import load_digits

import jaxres
from jaxres.data import mirroring
from jaxres.data.sources.classified import Classified


def arrows(count, seed=0):
    """Triangles at random places that point to the left, and then as many to the right."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:24, :24][:, None] - rng.integers(10, 15, (2, 2 * count, 1, 1))
    pixels = ((abs(y) * 2 < x + 6) & (x < 6)) * 200 + rng.integers(0, 40, x.shape)
    pixels[count:] = pixels[count:, :, ::-1]
    return np.stack([pixels] * 3, -1).astype("u1"), np.repeat([0, 1], count)


def blotches(count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), "u1")
    return np.stack([Image.fromarray(own).resize((24, 24), Image.Resampling.BICUBIC) for own in coarse])


def evidence(images, labels, names=None):
    names = names or [f"class{label}" for label in range(labels.max() + 1)]
    data = Classified("memory", list(map(str, range(len(labels)))), None, labels, names)
    return mirroring.changes_labels([data], lambda name: images[int(name)])


def flips(run):
    return json.loads(pathlib.Path(run.out, "run.json").read_text())["recipe"]["flip"]


def test_arrows_are_learned_by_default_and_a_stored_run_is_not_judged_again(
    tiny, tmp_path, capsys, monkeypatch
):
    options = QUICK | {"val": arrows(20, 1), "max_steps": 80, "validate_every": 80, "out": tmp_path}
    run = jaxres.finetune(tiny, arrows(40), **options | {"quiet": False, "lr": 0.01})
    said = capsys.readouterr().err
    assert "Flips: none" in said
    assert "--no-flip" in said
    assert run.metrics["top1"] >= 0.9
    monkeypatch.setattr(mirroring, "changes_labels", None)
    for more in ({}, {"seed": 0}, {"flip": False}):
        assert jaxres.finetune(tiny, arrows(40), lr=0.01, **options | more).metrics == run.metrics
    assert flips(jaxres.finetune(tiny, arrows(40), flip=True, val=options["val"], **QUICK))


def test_training_from_scratch_and_any_of_several_columns_count_too(tiny, tmp_path):
    (images, labels), rows = arrows(30), ["path,shade,way"]
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(pixels // (1 + number % 2)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{'ab'[number % 2]},{'cd'[label]}")
    (table := tmp_path / "a.csv").write_text("\n".join(rows))
    assert not flips(
        jaxres.train(table, tiny, label_column=["shade", "way"], val=table, **QUICK | {"max_steps": 1})
    )


def test_digits_and_one_mirrored_pair_among_other_classes_are_found():
    digits = load_digits()
    assert evidence((digits.images[..., None] * 15).astype("u1"), digits.target)
    images, labels = arrows(30)
    tinted = blotches(600) // 2 + np.repeat(blotches(20, 1)[:, :, :1] // 2, 30, axis=0)
    assert "of class0, class1," in evidence(np.concatenate([images, tinted]), np.arange(660) // 30)
    assert evidence(images, np.stack([labels, np.arange(60) % 2 * 3 - 1], 1), ["a", "b", "c"])


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["Left-arm", "Right-arm"], True),
        (["turnLeft", "turnRight"], True),
        (["right whale", "orca"], False),
        (["left lung", "right kidney"], False),
    ],
)
def test_names_can_tell(names, found):
    assert bool(evidence(blotches(4), np.zeros(4, int), names)) == found


@pytest.mark.parametrize("seed", range(5))
def test_copies_a_watermark_and_upright_arrows_keep_the_flip(seed):
    images, labels = blotches(40, seed), np.arange(40) % 2
    assert not evidence(np.repeat(images, 3, axis=0), np.repeat(labels, 3))
    images[labels == 1, :12] //= 4
    images[:, -4:, :8] = 255
    assert not evidence(images, labels)
    images, labels = arrows(40, seed)
    assert not evidence(images.swapaxes(1, 2), labels)


@pytest.mark.parametrize("name", ["flowers", "cifar10"])
def test_photos_keep_the_flip(real_data, name):
    data = support.splits(real_data / name)["train"]
    assert not mirroring.changes_labels([data], data.reader(support.tiny_model(size=32).preprocessing))
