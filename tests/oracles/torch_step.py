"""Writes a model before and after one PyTorch step, and its gradients: torch_step.py OUT.

PyTorch computes in float64, so that the comparison measures only our own rounding.
"""

import pathlib
import sys

import numpy as np
import safetensors.torch
import timm
import torch
from torch_models import randomised


def save(name, tensors):
    safetensors.torch.save_file(
        {key: value.float() for key, value in tensors.items()}, out / f"{name}.safetensors"
    )


out = pathlib.Path(sys.argv[1])
torch.manual_seed(0)
model = randomised(timm.create_model("resnet50", layers=(1, 2, 1, 1), channels=(8, 8, 16, 16), num_classes=7))
images, labels = torch.randn(8, 3, 64, 72), torch.arange(8) % 7
save("before", model.state_dict())
model.double().train()
loss = torch.nn.functional.cross_entropy(model(images.double()), labels)
loss.backward()
save("gradients", model.state_dict() | {name: value.grad for name, value in model.named_parameters()})
torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1).step()
save("after", model.state_dict())
np.savez(
    out / "batch.npz", images=images.permute(0, 2, 3, 1).numpy(), labels=labels.numpy(), loss=loss.item()
)
