"""python experiments/regression.py PHOTOS OUT [rotation|mark ...]

Regression on real photos with a target that is computed: the angle by which a photo was turned, or the radius of a
ring drawn on it. PHOTOS has `train` and `val` folders. It runs `jaxres finetune` with its defaults, then the same
recipe in timm (regression_timm.py), and prints the R² of each one's last model.
"""

import json
import pathlib
import subprocess
import sys

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import jaxres

SOURCE = "timm/resnet18.a1_in1k"
SIDE = 224
HERE = pathlib.Path(__file__).resolve().parent


def rotation(photo: Image.Image, rng: np.random.Generator) -> tuple[Image.Image, float]:
    """The photo turned by up to 40 degrees, as a scanner or a careless hand leaves it, with black corners."""
    angle = rng.uniform(-40, 40)
    return photo.rotate(angle, Image.Resampling.BICUBIC), angle


def mark(photo: Image.Image, rng: np.random.Generator) -> tuple[Image.Image, float]:
    """The photo with a ring of any colour at any place."""
    radius = rng.uniform(10, 60)
    x, y = rng.uniform(radius, SIDE - radius, 2)
    ImageDraw.Draw(photo).circle((x, y), radius, outline=tuple(rng.integers(0, 256, 3).tolist()), width=4)
    return photo, radius


def write(photos: pathlib.Path, folder: pathlib.Path, target: str) -> pathlib.Path:
    rng, rows = np.random.default_rng(0), [f"path,{target},split"]
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "val"):
        for path in sorted((photos / split).glob("*/*.jpg")):
            photo, value = globals()[target](ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)), rng)
            photo.save(folder / f"{len(rows)}.jpg", quality=90)
            rows.append(f"{len(rows)}.jpg,{value:.2f},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def main(photos: str, out: str, *targets: str) -> None:
    for target in targets or ("rotation", "mark"):
        table = write(pathlib.Path(photos), pathlib.Path(out, target), target)
        run = jaxres.finetune(SOURCE, table, out=table.parent / "run")
        print(target, "jaxres", json.dumps(run.history[-1]["val"]), flush=True)
        peer = [f"{HERE.parent}/.peers/bin/python", f"{HERE}/regression_timm.py", SOURCE, str(table), run.out]
        print(target, "timm", subprocess.check_output(peer, text=True), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
