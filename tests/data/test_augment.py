"""Crops, colour changes, erasing and mixing."""

import jax
import numpy as np
import pytest
from helpers.feeding import crops, fed
from helpers.support import for_scoring

from jaxres.data import colour, draws
from jaxres.data.augment import Augmentation
from jaxres.data.mixing import Mixing
from jaxres.preprocessing import Preprocessing

SMALL = Preprocessing((16, 16), crop=1.0)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), "u1")
operate = jax.jit(colour.operate)


def augmented(pixels, count, **fields):
    return crops(pixels, count, Augmentation((16, 16), 1.0, False, **fields), SMALL)


def test_the_numbers_are_splitmix64s():
    """The first outputs of Vigna's reference code from the state 1234567."""
    states = 1234567 + np.arange(1, 3, dtype="u8") * np.uint64(0x9E3779B97F4A7C15)
    assert draws._mixed(states).tolist() == [6457827717110365317, 3203168211198807973]


def test_the_numbers_of_other_seeds_uses_and_places_are_independent():
    rows = [draws.uniform(seed, use, np.arange(20_000), 2) for seed in (0, 1, 2**32 - 1) for use in draws.Use]
    rows = np.concatenate(rows)
    assert np.abs(rows.mean(1) - 1 / 2).max() < 0.01
    assert np.abs(np.corrcoef([*rows[:, 1:], *rows[:, :-1]]) - np.eye(2 * len(rows))).max() < 0.035


def test_crops_cover_the_stated_areas_and_aspects_and_half_are_mirrored():
    y, x = np.mgrid[:200, :200]
    pixels, augmentation = np.stack([x, y, y], -1).astype("u1"), Augmentation((100, 100), 0.35, True)
    found = crops(pixels, 300, augmentation, Preprocessing()).astype(int)
    across, down = found[:, 0, -1, 0] - found[:, 0, 0, 0], found[:, -1, 0, 1] - found[:, 0, 0, 1]
    areas, aspects = np.abs(across) * down / 200**2, np.abs(across) / down
    assert 0.33 < areas.min() < 0.4
    assert 0.85 < areas.max() <= 1
    assert (aspects.min(), aspects.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.03)
    assert 0.4 < (across < 0).mean() < 0.6


@pytest.mark.parametrize("sides", [(20, 2000), (2000, 20), (1, 1)])
def test_a_crop_of_a_strip_takes_its_breadth_and_is_not_squashed(sides):
    rows, columns = Augmentation((8, 8), 0.35, False).windows(0, np.arange(50), np.tile(sides, (50, 1)))
    assert np.all((rows.step / columns.step > 0.74) & (rows.step / columns.step < 1.34))
    for axis, side in zip((rows, columns), sides, strict=True):
        assert 0 < axis.centres.min() < axis.centres.max() < side
        assert side != 20 or np.allclose(axis.step, 20 / 8)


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
    pixels = torch_recipes["pixels"]
    ours = operate(
        pixels, colour.operations(np.array(colour.OPERATIONS.index(name)), np.array(9 / 30), pixels.shape[:2])
    )
    assert (ours != theirs).mean() <= (0.05 if "shear" in name else 0)  # A shear has ties between two pixels.


def test_grey_images_take_every_change_of_colour():
    every = Augmentation((16, 16), 1.0, False, 0, 0.4, 0.1, 9, 0.5)
    found = crops(NOISE[0, ..., :1], 20, every, SMALL.for_bands(1))
    assert found.shape == (20, 16, 16, 1)
    assert len({image.tobytes() for image in found}) == 20


@pytest.mark.parametrize(
    ("mixing", "batch_size"), [(Mixing(mixup=1), 8), (Mixing(cutmix=1), 8), (Mixing(0.2, 1), 6)], ids=str
)
def test_a_mixed_image_holds_its_own_by_its_share(mixing, batch_size):
    """With 6, a pair lies across the two devices."""
    labels = np.arange(40) % 2
    images = np.broadcast_to((255 * labels).astype("u1")[:, None, None, None], (40, 9, 12, 3))
    plain, fitted = Augmentation((9, 12), 1, False), Preprocessing((9, 12))
    mixed = fed(for_scoring((images, labels)), plain, fitted, range(25), batch_size, mixing=mixing)
    white = mixed["share"] * mixed["label"] + (1 - mixed["share"]) * mixed["partner"]
    np.testing.assert_allclose(mixed["image"].mean((2, 3, 4)) / 255, white, atol=0.002)
    assert np.array_equal(mixed["partner"][:, ::2], mixed["label"][:, 1::2])
    assert mixed["share"].std() > 0.15


def test_mixups_shares_follow_the_beta_distribution():
    shares = Mixing(mixup=0.2).draw(0, np.arange(20_000), (8, 8))["share"]
    assert (shares.mean(), shares.var()) == pytest.approx((1 / 2, 1 / (4 * (2 * 0.2 + 1))), abs=0.01)


def test_mixup_keeps_the_sum_of_a_pair_of_floats():
    images, mixing = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("f4"), Mixing(mixup=1)
    mixed = jax.vmap(mixing)(images, images[::-1], mixing.draw(0, np.arange(2), (4, 4)))
    np.testing.assert_allclose(mixed.sum(0), images.sum(0), atol=1e-6)


def test_without_a_random_crop_training_sees_the_pixels_that_scoring_sees():
    preprocessing = SMALL.replace(crop=0.5, keep_sized=False)
    found = crops(NOISE[0], 2, Augmentation(SMALL.size, 1.0, False), preprocessing)
    assert np.array_equal(found[0], preprocessing.fit(NOISE[0]))
