"""python experiments/copies.py DATA OUT.png

Counts the images below a folder that jaxres takes for copies of another, and draws each beside that one.
"""

import pathlib
import sys
import time

import numpy as np
from PIL import Image

from jaxres.data import copies, images
from jaxres.data.dataset import Dataset
from jaxres.data.hashes import Hasher

SIDE, COLUMNS, MOST_DRAWN = 80, 8, 160


def main(folder: str, out: str) -> None:
    names = [str(path) for path in sorted(pathlib.Path(folder).rglob("*")) if images.is_named(path.name)]
    began = time.perf_counter()
    hashes = Hasher()(Dataset(folder, names, lambda name: pathlib.Path(name).read_bytes()))
    read = time.perf_counter()
    originals = copies.find(hashes)
    repeats = np.flatnonzero(originals != np.arange(len(names)))
    print(
        f"{len(repeats):,} of {len(names):,} images repeat another. "
        f"Reading took {read - began:.1f} s, and comparing {time.perf_counter() - read:.1f} s."
    )
    drawn, width = repeats[:MOST_DRAWN], 2 * SIDE + 10
    sheet = Image.new("RGB", (COLUMNS * width, (len(drawn) // COLUMNS + 1) * (SIDE + 10)), "white")
    for place, index in enumerate(drawn):
        for side, name in enumerate((names[originals[index]], names[index])):
            picture = Image.fromarray(images.read_image(name)).resize((SIDE, SIDE))
            sheet.paste(picture, (place % COLUMNS * width + side * SIDE, place // COLUMNS * (SIDE + 10)))
    sheet.save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
