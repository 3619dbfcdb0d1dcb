"""Colour changes, erasing, mixing and balanced sampling."""

import numpy as np
import pytest
from helpers.support import for_scoring

from jaxres.data import colour, loader
from jaxres.data.augment import Augmentation
from jaxres.data.mixing import Mixing
from jaxres.data.reader import Reader
from jaxres.preprocessing import Preprocessing

SMALL = Preprocessing((16, 16), crop=1.0)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), "u1")


def augmented(pixels, count, **fields):
    change = Augmentation((16, 16), 1.0, False, **fields)
    return np.stack([change(pixels, SMALL, np.random.default_rng(i)) for i in range(count)])


def stream(labels, batches, augmentation, shard=None, mixing=None, balance=False):
    dataset, shard = for_scoring((NOISE, labels)), shard or loader.Shard()
    reader = Reader(dataset.fetch, SMALL)
    found = list(loader.training_batches(dataset, reader, augmentation, 8, batches, 0, shard, balance))
    if mixing:
        found = [
            mixing(own, 0, shard.place(n * len(own["label"]), 8))
            for n, own in zip(batches, found, strict=True)
        ]
    return {key: np.stack([batch[key] for batch in found]) for key in found[0]}


def test_padding_shifts_by_every_offset_and_fills_with_the_mean():
    dot = np.zeros((16, 16, 3), "u1")
    dot[8, 8] = 255
    shifted = augmented(dot, 300, pad=2)
    assert set(map(tuple, np.argwhere(shifted[..., 0] == 255)[:, 1:] - 8)) == {
        (y, x) for y in range(-2, 3) for x in range(-2, 3)
    }
    assert set(map(tuple, shifted.reshape(-1, 3).tolist())) == {(0, 0, 0), (255, 255, 255), (124, 116, 104)}


def test_jitter_spans_its_range_of_brightness():
    levels = augmented(np.full((16, 16, 3), 100, "u1"), 300, jitter=0.4).mean((1, 2, 3))
    assert 58 <= levels.min() < 64
    assert 136 < levels.max() <= 140


def test_lighting_varies_along_imagenets_first_component():
    shifts = augmented(np.full((16, 16, 3), 128, "u1"), 600, lighting=0.1)[:, 0, 0] - 128.0
    assert shifts.std(0) == pytest.approx([255 * 0.1 * 0.2175 / 3**0.5] * 3, rel=0.1)
    assert np.corrcoef(shifts.T).min() > 0.9


def test_erasing_hits_its_share_of_images_and_spares_the_original():
    black = np.zeros((16, 16, 3), "u1")
    areas = augmented(black, 1500, erase=0.25).any(-1).mean((1, 2))
    assert 0.2 < (areas > 0).mean() < 0.3
    assert 0.25 < areas.max() < 0.4
    assert not black.any()


@pytest.mark.xdist_group("recipes")
@pytest.mark.parametrize("name", colour.OPERATIONS)
def test_randaugments_operations_are_torchvisions(torch_recipes, name):
    theirs = torch_recipes[f"op {name.replace('-', '').replace('saturation', 'color')}"]
    ours = colour.operate(torch_recipes["pixels"], name, 9 / 30)
    assert (ours != theirs).mean() <= (0.05 if "shear" in name else 0)  # A shear has ties between two pixels.


@pytest.mark.parametrize("mixing", [Mixing(mixup=1), Mixing(cutmix=1), Mixing(0.2, 1)], ids=str)
def test_a_mixed_image_holds_its_own_by_its_share(mixing):
    labels = np.arange(200) % 2
    images = np.broadcast_to((255 * labels).astype("u1")[:, None, None, None], (200, 9, 12, 3))
    mixed = mixing({"image": images, "label": labels}, 0, 0)
    white = mixed["share"] * mixed["label"] + (1 - mixed["share"]) * mixed["partner"]
    np.testing.assert_allclose(mixed["image"].mean((1, 2, 3)) / 255, white, atol=0.002)
    assert mixed["share"].std() > 0.15


def test_mixup_keeps_the_sum_of_a_pair_of_floats():
    images = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("f4")
    mixed = Mixing(mixup=1)({"image": images, "label": np.arange(2)}, 0, 0)["image"]
    np.testing.assert_allclose(mixed.sum(0), images.sum(0), atol=1e-6)


def test_everything_at_once_depends_only_on_seed_and_position():
    every = (np.arange(40) % 5, Augmentation((16, 16), 0.3, True, 2, 0.4, 0.1, 9, 0.5))
    more = {"mixing": Mixing(0.2, 1), "balance": True}
    whole, late = (stream(every[0], range(start, 12), every[1], **more) for start in (0, 7))
    halves = [stream(every[0], range(12), every[1], loader.Shard(host, 2, 3), **more) for host in (0, 1)]
    for key, values in whole.items():
        assert np.array_equal(late[key], values[7:])
        assert np.array_equal(np.concatenate([half[key] for half in halves], 1), values)


def test_balanced_sampling_draws_each_class_equally_often():
    labels = np.repeat([0, 1, 2], [34, 5, 1])
    drawn = stream(labels, range(150), Augmentation((16, 16), 1.0, False), balance=True)["label"]
    assert np.bincount(drawn.ravel()) == pytest.approx([400] * 3, abs=40)


def test_without_a_random_crop_training_sees_the_pixels_that_scoring_sees():
    dataset, preprocessing = (
        for_scoring((NOISE, np.arange(40) % 2)),
        SMALL.replace(crop=0.5, keep_sized=False),
    )
    augmentation = Augmentation(SMALL.size, 1.0, False)
    read = dataset.reader(preprocessing, None, augmentation)(dataset.names[0])
    assert np.array_equal(
        augmentation(read, preprocessing, np.random.default_rng(0)), preprocessing.fit(NOISE[0])
    )
