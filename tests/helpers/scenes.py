"""Small images with masks."""

import numpy as np
from PIL import Image

from helpers.support import COLOURS

NAMES = list(COLOURS)


def scene(seed, size=(40, 56)):
    """Three bands of colour, in a random order, under a first row that is to be ignored."""
    rng = np.random.default_rng(seed)
    mask = rng.permutation(3)[np.searchsorted(np.sort(rng.integers(8, size[1] - 8, 2)), np.arange(size[1]))]
    mask = np.tile(mask.astype("u1"), (size[0], 1))
    image = rng.normal(np.array(list(COLOURS.values()))[mask], 20).clip(0, 255).astype("u1")
    mask[0] = 255
    return image, mask


def put(path, array, palette=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(array)
    if palette:
        picture.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    picture.save(path)


def write(root, counts=(("train", 8), ("val", 3)), named=True, sizes=((40, 56),)):
    for split, count in counts:
        for i in range(count):
            image, mask = scene(i + 100 * (split == "val"), sizes[i % len(sizes)])
            put(root / split / f"images/{i}.png", image)
            put(root / split / f"masks/{i}.png", mask)
    if named:
        (root / "classes.txt").write_text("\n".join(NAMES))
    return root
