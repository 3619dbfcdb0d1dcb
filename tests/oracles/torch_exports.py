"""Loads each NAME.safetensors strictly into the model that NAME.json describes: torch_exports.py FOLDER.

The logits for `images.npz` go to NAME.npz.
"""

import json
import pathlib
import sys

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision


def build(name, arguments):
    if name == "torchvision":
        return torchvision.models.ResNet(
            getattr(torchvision.models.resnet, arguments.pop("block")), **arguments
        )
    if name == "inception_resnet_v2":
        depths, model = arguments.pop("depths"), timm.create_model(name, **arguments)
        model.repeat, model.repeat_1 = model.repeat[: depths[0]], model.repeat_1[: depths[1]]
        model.repeat_2 = model.repeat_2[: depths[2] - 1]
        return model
    if name.endswith("_bit"):  # timm fixes its depth.
        depths, model = arguments.pop("layers"), timm.create_model(name, **arguments)
        for stage, depth in zip(model.stages, depths, strict=True):
            stage.blocks = stage.blocks[:depth]
        return model
    return timm.create_model(name, **arguments)


folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.json"):
    with torch.device("meta"):
        model = build(*json.loads(path.read_text())).eval()
    tensors = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    assert tensors.keys() == model.state_dict().keys(), tensors.keys() ^ model.state_dict().keys()
    model.load_state_dict(tensors, strict=True, assign=True)
    with np.load(folder / "images.npz") as images, torch.no_grad():
        logits = {size: model(torch.tensor(x).permute(0, 3, 1, 2)).numpy() for size, x in images.items()}
    np.savez(path.with_suffix(".npz"), **logits)
