"""The quick decoder gives Pillow's pixels, or leaves the file to it."""

import io

import numpy as np
import pytest
from PIL import Image

from jaxres.data import images, jpeg
from jaxres.data.reader import Reader
from jaxres.preprocessing import Preprocessing

PHOTO = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert("RGB")


def encoded(picture=PHOTO, orientation=None, order=">", **how):
    exif, file = Image.Exif(), io.BytesIO()
    exif.endian = order
    exif.update({271: "a camera"} | ({274: orientation} if orientation else {}))
    picture.save(file, "JPEG", exif=exif, **how)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        encoded(),
        encoded(orientation=1),
        encoded(orientation=1, order="<"),
        encoded(PHOTO.convert("L"), progressive=True),
    ],
    ids=["plain", "upright", "little-endian", "grey"],
)
def test_an_upright_jpeg_is_decoded_as_by_pillow(data):
    assert np.abs(jpeg.decode(data, 64).astype(int) - Image.open(io.BytesIO(data)).convert("RGB")).max() <= 1
    assert 20 <= len(jpeg.decode(data, 20)) <= 32


@pytest.mark.parametrize(
    "data",
    [
        encoded(orientation=6),
        encoded(orientation=2, order="<"),
        encoded(xmp=b'<rdf:Description tiff:Orientation="3"/>'),
        encoded(PHOTO.convert("CMYK")),
        encoded()[:-200],
        encoded()[:30],
    ],
    ids=["turned", "mirrored", "xmp", "cmyk", "cut off", "only a header"],
)
def test_any_other_is_left_to_pillow(data):
    assert jpeg.decode(data, 64) is None


def test_training_reads_each_odd_image_as_scoring_does(real_data):
    paths = [path for path in (real_data / "odd-images").rglob("*") if images.is_named(path.name)]
    reader = Reader(images.Files(""), Preprocessing(), short_side=10**5)
    assert paths
    for path in map(str, paths):
        try:
            expected = images.decode(images.Files("")(path), path)
        except images.BadImageError:
            assert reader(path) is None
        else:
            assert np.abs(reader(path).astype(int) - expected).max() <= 1
