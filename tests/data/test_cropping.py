"""The kernel, the devices and Pillow cut the same crops."""

import functools

import jax
import numpy as np
import pytest
from PIL import Image

from jaxres.backends.cpu.kernels import machine
from jaxres.data import cropping, windows
from jaxres.data.windows import Axis
from jaxres.preprocessing import Preprocessing

SIDES = np.array([[61, 83], [200, 37], [20, 24], [3, 2], [130, 170]])
SIZE = (19, 22)


def on_host(images, cut, interpolation):
    out = np.zeros((len(images), cut[0].centres.shape[1], cut[1].centres.shape[1], images[0].shape[2]), "u1")
    cropping.cut(images, cut, Preprocessing(interpolation=interpolation), out, np.arange(len(images)))
    return out


def without_the_kernel(images, cut, interpolation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "vectors", lambda: None)
        return on_host(images, cut, interpolation)


def on_device(images, cut, interpolation):
    canvases = np.full((len(images), *np.max([own.shape for own in images], 0)), 77, "u1")
    for canvas, own in zip(canvases, images, strict=True):
        canvas[: len(own), : own.shape[1]] = own
    return np.asarray(
        jax.jit(jax.vmap(functools.partial(windows.filtered, interpolation=interpolation)))(canvases, cut)
    )


def by_pillow(pixels, start, length, interpolation):
    """Rows first, and band by band."""
    method, (top, left), (bottom, right) = Image.Resampling[interpolation.upper()], start, start + length
    bands = map(Image.fromarray, np.moveaxis(pixels, 2, 0))
    bands = (band.resize((band.width, SIZE[0]), method, (0, top, band.width, bottom)) for band in bands)
    return np.dstack([band.resize(SIZE[::-1], method, (left, 0, right, SIZE[0])) for band in bands])


@pytest.mark.parametrize("way", [on_host, without_the_kernel, on_device])
@pytest.mark.parametrize(
    ("interpolation", "bands"), list(zip(windows.FILTERS, (3, 1, 4, 2, 3, 3), strict=True))
)
def test_a_crop_is_pillows_to_within_two_levels(way, interpolation, bands):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*sides, bands), "u1") for sides in SIDES]
    length = SIDES * rng.uniform(0.4, 1, SIDES.shape)
    start, flips = (SIDES - length) * rng.integers(0, 3, SIDES.shape) / 2, np.arange(len(SIDES)) % 2 == 1
    cut = tuple(map(Axis.of, SIZE, SIDES.T, start.T, length.T, SIZE, (0, 0), (False, flips)))
    expected = np.stack([by_pillow(*own, interpolation) for own in zip(images, start, length, strict=True)])
    expected[flips] = expected[flips, :, ::-1]
    gaps = np.abs(way(images, cut, interpolation).astype(int) - expected)
    assert gaps.max() <= 2
    assert gaps.mean() < 0.01


@pytest.mark.parametrize("way", [on_host, on_device])
def test_fine_stripes_become_grey(way):
    board = (np.indices((100, 100, 3))[:2].sum(0) % 2 * 255).astype("u1")
    found = way([board], windows.whole(np.array([[100, 100]]), (43, 43)), "bilinear")
    assert np.abs(found[:, 1:-1, 1:-1] - 127.5).max() < 3


@pytest.mark.parametrize("interpolation", windows.FILTERS)
def test_a_crop_does_not_depend_on_the_images_that_it_is_cut_with(interpolation):
    images = [np.random.default_rng(0).integers(0, 256, (*sides, 3), "u1") for sides in SIDES]
    together = on_host(images, windows.whole(SIDES, SIZE), interpolation)
    for index, own in enumerate(images):
        alone = on_host([own], windows.whole(SIDES[index : index + 1], SIZE), interpolation)
        assert np.array_equal(alone[0], together[index])
    assert np.array_equal(
        on_host(images[:1], windows.whole(SIDES[:1], (61, 83)), interpolation)[0], images[0]
    )
