"""Which images count as the same photo."""

import numpy as np
import pytest
from helpers.photos import VERSIONS, encoded, photo
from PIL import Image, ImageDraw

from jaxres.data import copies
from jaxres.data.dataset import Dataset
from jaxres.data.hashes import Hasher


def originals(files):
    return copies.find(Hasher()(Dataset("files", range(len(files)), files.__getitem__)))


def test_resized_and_recompressed_copies_are_found_and_other_photos_are_not():
    files = [version(photo(number)) for number in range(150) for version in (encoded, *VERSIONS)]
    assert originals(files).tolist() == [index // 5 * 5 for index in range(len(files))]


def test_grey_copies_and_very_many_versions_are_found():
    files = [encoded(image) for n in range(30) for image in (photo(n), photo(n).convert("L"))]
    assert originals(files).tolist() == [index // 2 * 2 for index in range(60)]
    sizes = [encoded(photo(n, 160).resize((side, side))) for n in range(5) for side in range(130, 155)]
    assert originals(sizes).tolist() == [index // 25 * 25 for index in range(125)]


def test_files_that_are_no_images_and_flat_colours_are_only_copies_of_the_same_bytes():
    flat = [encoded(Image.new("RGB", (20, 20), colour)) for colour in ("red", "blue", "black", "gray", "red")]
    assert originals([b"a", b"b", b"a", *flat]).tolist() == [0, 1, 0, 3, 4, 5, 6, 3]
    assert originals([b"a"]).tolist() == [0]


def test_parts_under_a_fixed_camera_are_not_one_photo():
    files, scene = [], photo(0, 96)
    for x, y in np.random.default_rng(0).integers(0, 90, (60, 2)):
        image = scene.copy()
        ImageDraw.Draw(image).ellipse((x, y, x + 4, y + 4), "black")
        files.append(encoded(image))
    assert np.bincount(originals([*files, files[0]])).max() == 2


@pytest.mark.parametrize(("name", "most_joined"), [("flowers", 0.003), ("cifar10", 0.003)])
def test_copies_of_real_photos_are_found_among_the_others(real_data, name, most_joined):
    """Both sets have a few repeats of their own: Barz and Denzler found them for 3.3% of CIFAR-10's test images."""
    paths = sorted((real_data / name).glob("*/*/*"))[:: 1 if name == "flowers" else 3]
    files, chosen = [path.read_bytes() for path in paths], range(0, len(paths), len(paths) // 60)
    for turn, index in enumerate(chosen):
        with Image.open(paths[index]) as image:
            files.append(VERSIONS[1 + turn % 3](image.convert("RGB")))
    found = originals(files)
    assert np.array_equal(found[len(paths) :], found[list(chosen)])
    assert np.mean(found[: len(paths)] != np.arange(len(paths))) <= most_joined
