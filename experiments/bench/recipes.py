"""python experiments/bench/recipes.py FOLDER

Compares the default recipe with timm's usual one, both in jaxres, on both hub ResNets and on two sets that are not
flowers: 1,000 training and 1,000 test images of FOLDER/cifar10, and as many patches of FOLDER/camvid, each labelled by
the class that fills most of it. All sizes are scaled down, from 224 px to 64, so that it takes minutes.
"""

import pathlib
import sys
from typing import Any

import numpy as np
from PIL import Image

import jaxres

COUNT, SIDE, UNLABELLED = 1000, 64, 11
RECIPES: dict[str, dict[str, Any]] = {
    "default": {"train_size": 48},
    "timm's": {"epochs": 4, "lr": 1e-3, "warmup": 0.3, "label_smoothing": 0, "min_area": 0.35},
}
Set = tuple[np.ndarray, list[str]]


def cifar(folder: pathlib.Path) -> Set:
    paths = sorted(folder.glob("*/*"))
    paths = paths[:: len(paths) // COUNT]
    return np.stack([jaxres.read_image(path) for path in paths]), [path.parent.name for path in paths]


def patches(folder: pathlib.Path) -> Set:
    rng, found = np.random.default_rng(0), []
    paths = sorted(folder.glob("images/*"))
    for path in paths:
        image, mask = jaxres.read_image(path), np.asarray(Image.open(folder / f"masks/{path.stem}.png"))
        for top, left in rng.integers(np.array(mask.shape) - SIDE, size=(2 * COUNT // len(paths), 2)):
            box = np.s_[top : top + SIDE, left : left + SIDE]
            if (label := np.bincount(mask[box].ravel()).argmax()) != UNLABELLED:
                found.append((image[box].copy(), str(label)))
    images, labels = zip(*(found[i] for i in rng.permutation(len(found))[:COUNT]), strict=True)
    return np.stack(images), list(labels)


def main(root: pathlib.Path) -> None:
    sets = {
        "cifar10": (cifar(root / "cifar10/train"), cifar(root / "cifar10/test")),
        "camvid": (patches(root / "camvid/train"), patches(root / "camvid/val")),
    }
    common: dict[str, Any] = {
        "size": SIDE,
        "crop": 1,
        "validate_every": 10**6,
        "report": False,
        "quiet": True,
    }
    for source in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        for name, (train, (images, labels)) in sets.items():
            known = np.isin(labels, train[1])
            val = (images[known], np.array(labels)[known].tolist())
            for recipe, options in RECIPES.items():
                metrics = jaxres.finetune(source, train, val=val, **common, **options).metrics
                print(
                    f"{source}, {name}, {recipe}: {metrics['top1']:.1%} in {metrics['seconds']:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
