"""Writes a part of timm's ResNet family at full size, with its configs: timm_registry.py OUT PART PARTS.

Each file has the true names and shapes and a hole for the values, so it takes no time and no space.
"""

import json
import pathlib
import sys

import timm
import torch

MODULES = ["resnet", "resnetv2", "res2net", "resnest", "sknet", "senet", "tresnet", "selecsls"]
names = sorted({*timm.list_models(module=MODULES), *timm.list_models(["*resne[tx]*"])})
for name in names[int(sys.argv[2]) :: int(sys.argv[3])]:
    with torch.device("meta"):
        model = timm.create_model(name)
    (folder := pathlib.Path(sys.argv[1]) / name).mkdir(parents=True)
    timm.models._hub.save_config_for_hf(model, folder / "config.json")
    (folder / "params").write_text(str(sum(parameter.numel() for parameter in model.parameters())))
    header, end = {}, 0
    for key, tensor in model.state_dict().items():
        start, end = end, end + 4 * tensor.numel()
        header[key] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
