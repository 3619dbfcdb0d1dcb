"""Decoding."""

import io

import numpy as np
import pytest
from PIL import Image

import jaxres
from jaxres.data import images
from jaxres.data.reader import Reader
from jaxres.preprocessing import Preprocessing


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_stays_a_ramp(kind):
    ramp = np.arange(256, dtype="u2")[None] * 257
    assert images.decode(encoded(Image.fromarray(ramp), kind), "ramp")[0].T.tolist() == [list(range(256))] * 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_every_mode_gives_the_same_rgb_under_any_name(tmp_path, mode):
    image = Image.new("RGB", (5, 4), (255, 102, 0)).convert(mode)
    (tmp_path / "a.jpg").write_bytes(encoded(image, "TIFF" if mode == "CMYK" else "PNG"))
    pixels = jaxres.read_image(tmp_path / "a.jpg")
    assert (pixels.dtype, pixels.tolist()) == (np.uint8, [[[255, 102, 0]] * 5] * 4)


def test_grey_is_repeated_and_transparency_becomes_white():
    assert images.decode(encoded(Image.new("L", (1, 1), 77)), "a").tolist() == [[[77] * 3]]
    assert images.decode(encoded(Image.new("RGBA", (1, 1), (0, 0, 0, 0))), "a").tolist() == [[[255] * 3]]
    assert images.decode(encoded(Image.new("RGBA", (1, 1), (1, 2, 3, 4))), "a", raw=True).tolist() == [
        [[1, 2, 3, 4]]
    ]


@pytest.mark.parametrize("short_side", [None, 20])
def test_a_rotated_photo_is_upright_for_prediction_and_for_training(short_side):
    upright, exif = np.zeros((160, 160, 3), "u1"), Image.Exif()
    upright[:80], exif[274] = 255, 6
    stored = encoded(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif)
    pixels = Reader(lambda _: stored, Preprocessing((20, 20)), short_side)("a")
    assert pixels[:8].min() > 240
    assert pixels[-8:].max() < 15


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
        *((f"hopper{end}", "hopper.jpg") for end in (".bmp", ".gif", ".webp")),
        *((f"hopper_orientation_{end}", "hopper.jpg") for end in ("3.jpg", "6.jpg", "7.webp")),
    ],
)
def test_odd_images_look_like_their_twins(real_data, name, twin):
    with Image.open(real_data / "odd-images" / twin) as expected:
        assert distance(jaxres.read_image(real_data / "odd-images" / name), np.asarray(expected)) < 15


def test_every_odd_image_is_rgb_and_none_is_blank(real_data):
    paths = [path for path in (real_data / "odd-images").iterdir() if "LICENSE" not in path.name]
    for path in paths:
        pixels = jaxres.read_image(path)
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)
        assert pixels.min() < pixels.max(), path.name
    assert len(paths) == 19


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:1200], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a whole file in any of"),
        (b"P5 20000 20000 255 ", "exceeds limit"),
    ],
    ids=["empty", "half", "postscript", "huge"],
)
def test_a_bad_file_is_named_with_its_fault(data, reason):
    with pytest.raises(jaxres.JaxresError, match=rf"a\.jpg: .*{reason}"):
        images.decode(data, "a.jpg")


def test_pillows_own_images_are_read_as_their_files_are(tiny):
    upright = np.random.default_rng(0).integers(0, 256, (16, 16, 3), "u1")
    exif = Image.Exif()
    exif[0x0112] = 3
    ramp = np.linspace(0, 255, 256).round().reshape(16, 16)
    for data, expected in [
        (encoded(Image.fromarray(upright[::-1, ::-1]), exif=exif), upright),
        (encoded(Image.fromarray((257 * ramp).astype("u2"))), ramp.astype("u1")),
        (encoded(Image.new("RGBA", (16, 16))), np.full((16, 16), 255, "u1")),
    ]:
        picture = Image.open(io.BytesIO(data))
        assert np.array_equal(tiny.preprocess([picture]), tiny.preprocess([expected]))
        assert jaxres.predict(tiny, picture) == jaxres.predict(tiny, expected)


def test_an_array_of_default_integers_holds_bytes(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(256).reshape(16, 16))
    assert jaxres.read_image(tmp_path / "a.npy")[..., 0].ravel().tolist() == list(range(256))
