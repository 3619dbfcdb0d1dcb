"""python experiments/bench/recipes.py FOLDER [NETWORK ...]

Compares the default recipe with timm's usual one, both in jaxres, on two sets that are not flowers: 1,000 training and
500 test images of FOLDER/cifar10, and as many patches of FOLDER/camvid, each labelled by its commonest class.
"""

import pathlib
import sys
from typing import Any

import numpy as np
from PIL import Image

import jaxres

TRAINED, SCORED, SIDE, UNLABELLED = 1000, 500, 96, 11
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "timm's": {"epochs": 4, "size": 224, "lr": 1e-3, "warmup": 0.3, "label_smoothing": 0, "min_area": 0.35},
}
Set = tuple[np.ndarray, list[str]]


def cifar(folder: pathlib.Path, count: int) -> Set:
    paths = sorted(folder.glob("*/*"))
    paths = paths[:: len(paths) // count]
    return np.stack([jaxres.read_image(path) for path in paths]), [path.parent.name for path in paths]


def patches(folder: pathlib.Path, count: int) -> Set:
    rng, found = np.random.default_rng(0), []
    paths = sorted(folder.glob("images/*"))
    for path in paths:
        image, mask = jaxres.read_image(path), np.asarray(Image.open(folder / f"masks/{path.stem}.png"))
        for top, left in rng.integers(np.array(mask.shape) - SIDE, size=(2 * count // len(paths), 2)):
            box = np.s_[top : top + SIDE, left : left + SIDE]
            if (label := np.bincount(mask[box].ravel()).argmax()) != UNLABELLED:
                found.append((image[box].copy(), str(label)))
    images, labels = zip(*(found[i] for i in rng.permutation(len(found))[:count]), strict=True)
    return np.stack(images), list(labels)


def main(root: pathlib.Path, networks: list[str]) -> None:
    sets = {
        "cifar10": (cifar(root / "cifar10/train", TRAINED), cifar(root / "cifar10/test", SCORED)),
        "camvid": (patches(root / "camvid/train", TRAINED), patches(root / "camvid/val", SCORED)),
    }
    common: dict[str, Any] = {"validate_every": 10**6, "report": False, "quiet": True}
    for network in networks:
        for name, (train, (images, labels)) in sets.items():
            known = np.isin(labels, train[1])
            val = (images[known], np.array(labels)[known].tolist())
            for recipe, options in RECIPES.items():
                metrics = jaxres.finetune(
                    f"timm/{network}.a1_in1k", train, val=val, **common, **options
                ).metrics
                print(
                    f"{network}, {name}, {recipe}: {metrics['top1']:.1%} in {metrics['seconds']:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:] or ["resnet18", "resnet50"])
