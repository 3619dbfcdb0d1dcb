"""python experiments/splitnet_published.py wrn|22k DATA OUT [SOURCE]

The published recipes of SplitNet (Kim et al., 2017). Neither has been run to the end with jaxres.

wrn: WRN-16-8 on CIFAR-100 (DATA may be tfds:cifar100), grouped 2-2-2 from random weights. The published network
also has dropout before each split layer, and starts its branches with new batch norms; this one keeps them.
22k: ResNet-50 on ImageNet-22K, grouped 1-4-4 from a SOURCE that was trained on it. The published code for its second
phase cannot run, so that phase has the first one's schedule.
"""

import pathlib
import sys
from typing import Any

import jaxres

COMMON: dict[str, Any] = {"optimizer": "sgd", "warmup": 0, "label_smoothing": 0, "sync_norms": False}
WRN: dict[str, Any] = COMMON | {"batch_size": 90, "lr": 0.1, "pad": 4, "holdout": 0.1, "standardize": True}
IMAGENET: dict[str, Any] = COMMON | {
    **{"batch_size": 256, "lr": 0.001, "milestones": (10, 20), "max_steps": 831_000},
    **{"train_size": 224, "min_area": 0.25, "jitter": 0.4},
}
RECIPES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "wrn": (
        "2-2-2",
        WRN
        | {
            "gammas": (1, 1, 10),
            "boost": 1,
            "freeze": "stage*/**/scale",
            "milestones": (240, 300),
            "max_steps": 200_000,
        },
        WRN | {"weight_decay": 5e-4, "milestones": (100, 140), "max_steps": 120_000},
    ),
    "22k": (
        "1-4-4",
        IMAGENET
        | {"gammas": (1, 1, 3), "form": "simplex", "boost": 10, "lr_scale": {"stage3": 10}}
        | {"freeze_scale": False, "freeze": "stem/norm/scale"},
        IMAGENET | {"lr_scale": {"stage3": 10, "stage4": 10, "head": 10}},
    ),
}


def main(name: str, data: str, folder: str, source: str | None = None) -> None:
    (groups, grouping, retraining), out = RECIPES[name], pathlib.Path(folder)
    if name != "wrn" and not source:
        raise SystemExit("Name the trained ResNet-50 as SOURCE.")
    model = source or jaxres.create("wrn16_8", 100)
    jaxres.split(model, data, groups=groups, phase="group", distill=0, out=out / "grouped", **grouping)
    jaxres.split(out / "grouped", groups=groups, phase="cut", out=out / "cut", overwrite=True)
    print(jaxres.finetune(out / "cut", data, out=out / "split", **retraining))


if __name__ == "__main__":
    main(*sys.argv[1:])
