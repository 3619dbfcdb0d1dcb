"""Made-up photos, which have detail at every scale as real ones do, and what people do to them."""

import csv
import io

import numpy as np
from PIL import Image


def photo(number, size=48):
    rng = np.random.default_rng([7, number])
    layers = [
        np.asarray(
            Image.fromarray(rng.integers(0, 256, (side, side, 3), "u1")).resize((size, size), 3), float
        )
        / side**0.5
        for side in (3, 6, 12, 24)
    ]
    pixels = sum(layers)
    return Image.fromarray((255 * (pixels - pixels.min()) / np.ptp(pixels)).astype("u1"))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


VERSIONS = (
    encoded,
    lambda image: encoded(image, "JPEG", quality=70),
    lambda image: encoded(image.resize((image.width * 3 // 4, image.height * 3 // 4)), "BMP"),
    lambda image: encoded(image.resize((image.width * 2, image.height * 2)), "JPEG", quality=60),
)


def write(folder, numbers, version=0):
    """`numbers` maps each file's name to its photo's."""
    for name, number in numbers.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(VERSIONS[version](photo(number)))
    return folder


def classes(numbers, prefix=""):
    """Names for these photos, in two classes that have nothing to do with their looks."""
    return {f"{prefix}{'ab'[number % 2]}/{number}.png": number for number in numbers}


def split_of(run):
    """The names in each part of a run's split.csv."""
    parts = {}
    with open(f"{run}/split.csv", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            parts.setdefault(row["part"], []).append(row["image"])
    return parts
