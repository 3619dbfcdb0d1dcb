"""Images whose labels can be computed: a brightness to regress, and a tint to classify."""

import numpy as np
from PIL import Image

TINTS = {"warm": (30, 0, -30), "cold": (-30, 0, 30)}


def swatches(count=64, seed=0):
    """The pixels, each one's weight in kg, which follows from its brightness, and its tint."""
    rng = np.random.default_rng(seed)
    levels, tints = rng.uniform(60, 190, count), [list(TINTS)[i % 2] for i in range(count)]
    colours = levels[:, None] + np.array([TINTS[tint] for tint in tints])
    pixels = (colours[:, None, None] + rng.normal(0, 5, (count, 16, 16, 3))).clip(0, 255).astype("u1")
    return pixels, (1000 + levels / 4).round(2), tints


def write(folder, pixels, **columns):
    """The images as files, and a CSV with these columns."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{index}.png")
    rows = [
        ("path", *columns),
        *zip((f"{i}.png" for i in range(len(pixels))), *columns.values(), strict=True),
    ]
    (folder / "labels.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return folder / "labels.csv"
