"""Saves networks with torch.export, each with PyTorch's output: torch_programs.py OUT NETWORK:STYLE...

Styles: `plain`, `free` (a free batch size), `core` (after `run_decompositions`, with a free batch size) and
`training` (exported in that mode).
"""

import pathlib
import sys

import numpy as np
import torch
from onnx_from_torch import Apply, Block, build, randomise, unit
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    """Leaky ReLU and sums in place, and a shortcut that is filled up with zeros."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.stride = outputs // inputs
        self.first = nn.Sequential(*unit(inputs, outputs, stride=self.stride))
        self.second = nn.Sequential(*unit(outputs, outputs))

    def forward(self, x):
        y = self.second(functional.leaky_relu(self.first(x), 0.1, inplace=True))
        if self.stride > 1:
            x = functional.avg_pool2d(x, 1, 2)
            x = torch.cat([x, torch.zeros_like(x)], 1)
        y += x
        return functional.leaky_relu_(y, 0.1)


class Normalise(nn.Module):
    """Its tensors are no part of the state_dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]), persistent=False)
        self.std = torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)

    def forward(self, x):
        return (x - self.mean[:, None, None]) / self.std


def body():
    return nn.Sequential(*unit(3, 4), nn.LeakyReLU(0.1), Residual(4, 4), Residual(4, 8))


def fastai():
    """Both pools, an MLP and a softmax, on a body that is frozen."""

    def frozen(x, part):
        with torch.no_grad():
            return part(x)

    def pools(x):
        return torch.cat([functional.adaptive_max_pool2d(x, 1), functional.adaptive_avg_pool2d(x, 1)], 1)

    head = [nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 12, False), nn.ReLU(), nn.Linear(12, 5)]
    return nn.Sequential(Apply(frozen, body()), Apply(pools), nn.Flatten(), *head, nn.Softmax(1))


def binary():
    pooled = Apply(lambda x: x.view(x.size(0), x.size(1), -1).mean(-1))
    return nn.Sequential(
        Normalise(), body(), pooled, nn.Linear(8, 1), Apply(lambda x: x.sigmoid().squeeze(1))
    )


def labels():
    return nn.Sequential(body(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5), nn.Sigmoid())


def unknown():
    return nn.Sequential(*unit(3, 4), nn.SELU())


def overwritten():
    def halved(x):
        x[:, :2].mul_(0.5)
        return x.relu()

    return nn.Sequential(*unit(3, 4), Block(unit(4, 4)), Apply(halved))


def write(folder, name, style):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    own = name in ("fastai", "binary", "labels", "unknown", "overwritten")
    model, arrays = (globals()[name]() if own else build(name)).eval(), {}
    if "." not in name:
        randomise(model)
    sizes = ((32, 32), (37, 37)) if own or name in ("cifar", "gated", "assorted") else ((64, 64), (75, 97))
    for key, size in zip(("even", "odd"), sizes, strict=True):
        images = torch.randn(3, 3, *size)
        with torch.no_grad():
            arrays |= {key: images.permute(0, 2, 3, 1).numpy(), f"{key}_logits": model(images).numpy()}
    np.savez(folder / "expected.npz", **arrays)
    torch.save(model.state_dict(), folder / "weights.pth")
    free = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}]} if style in ("free", "core") else {}
    example = torch.zeros(1 if style == "plain" and name != "fastai" else 2, 3, *sizes[0])
    program = torch.export.export(model.train(style == "training"), (example,), **free)
    torch.export.save(program.run_decompositions() if style == "core" else program, folder / "model.pt2")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[2:]:
        write(pathlib.Path(sys.argv[1]) / case.replace(":", "-"), *case.split(":"))
