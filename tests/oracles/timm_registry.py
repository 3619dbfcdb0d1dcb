"""Writes the names and sizes of timm's ResNet-family models as JSON: timm_registry.py OUT."""

import json
import pathlib
import sys

import timm
import torch

MODULES = ["resnet", "resnetv2", "res2net", "resnest", "sknet", "senet", "tresnet", "selecsls"]
names = {*timm.list_models(module=MODULES), *timm.list_models(["*resne[tx]*"])}
sizes = {}
for name in sorted(names):
    with torch.device("meta"):
        sizes[name] = sum(parameter.numel() for parameter in timm.create_model(name).parameters())
pathlib.Path(sys.argv[1]).write_text(json.dumps(sizes))
