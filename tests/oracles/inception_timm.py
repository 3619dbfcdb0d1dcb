"""Writes timm's Inception-ResNet-v2 with random weights, and its logits: inception_timm.py OUT narrow|full."""

import pathlib
import sys

import numpy as np
import timm
import torch

folder, full = pathlib.Path(sys.argv[1]) / "timm", sys.argv[2] == "full"
torch.manual_seed(0)
model = timm.create_model("inception_resnet_v2.tf_in1k", num_classes=7).eval()
if not full:
    model.repeat, model.repeat_1, model.repeat_2 = model.repeat[:2], model.repeat_1[:1], model.repeat_2[:1]

# Torch's layers go by their tensors' shapes, so smaller tensors make the narrow network.
for name, tensor in model.state_dict(keep_vars=True).items():
    if tensor.ndim:
        tensor.data = torch.empty([n if full or n < 16 else n // 16 for n in tensor.shape])
    if tensor.ndim > 1:
        torch.nn.init.kaiming_normal_(tensor.data)
    elif name.endswith(("weight", "running_var")):
        tensor.data.uniform_(0.6, 1.4)
    elif tensor.ndim:
        tensor.data.normal_(0.1, 0.2)
timm.models._hub.save_for_hf(model, folder, safe_serialization=True)

arrays = {}
for key, size in (
    {"even": (300, 300), "odd": (299, 299)} if full else {"even": (96, 96), "odd": (75, 109)}
).items():
    images = torch.randn(1, 3, *size)
    with torch.no_grad():
        arrays |= {key: images.permute(0, 2, 3, 1).numpy(), f"{key}_logits": model(images).numpy()}
np.savez(folder / "expected.npz", **arrays)
