"""Usage: torch_variants.py OUT. Narrow ResNets that differ from the usual one in a way that no shape shows.

Each gets its statistics from a pass over smooth noise. NAME.npz has an input and PyTorch's logits.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

OUT = Path(sys.argv[1])
torch.set_grad_enabled(False)
torch.manual_seed(0)
USUAL = [(16, 16, 1), (16, 32, 2), (32, 32, 1)]


def images(count):
    octaves = [torch.randn(count, 1, n, n) + 0.4 * torch.randn(count, 3, n, n) for n in (2, 4, 8, 16, 32)]
    x = sum(functional.interpolate(own, 32, mode="bilinear") for own in octaves)
    return x / x.std()


def unit(inputs, width, kernel=3, stride=1):
    return [nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width)]


class Block(nn.Module):
    def __init__(self, inputs, width, stride, is_late=False, act=nn.ReLU):
        super().__init__()
        first, second = (1, stride) if is_late else (stride, 1)
        self.main = nn.Sequential(*unit(inputs, width, 3, first), act(), *unit(width, width, 3, second))
        self.skip, self.act = nn.Sequential(*(unit(inputs, width, 1, stride) if stride > 1 else [])), act()

    def forward(self, x):
        return self.act(self.main(x) + self.skip(x))


class Pyramid(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.stride, self.extra = stride, width - inputs
        self.main = nn.Sequential(
            nn.BatchNorm2d(inputs), *unit(inputs, width, 3, stride), nn.ReLU(), *unit(width, width)
        )

    def forward(self, x):
        return self.main(x) + functional.pad(
            functional.avg_pool2d(x, self.stride), (0, 0, 0, 0, 0, self.extra)
        )


def body(act=nn.ReLU, **options):
    return [*unit(3, 16), act(), nn.Sequential(*(Block(*own, act=act, **options) for own in USUAL))]


def write(name, maps, head):
    model = nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0, 0.3)
    model.train()(images(64))
    x = images(3)
    torch.save(model.eval().state_dict(), OUT / f"{name}.pth")
    np.savez(OUT / f"{name}.npz", x=x.permute(0, 2, 3, 1).numpy(), y=model(x).numpy())


write("second_stride", body(is_late=True), [nn.Linear(32, 5)])
write("wide_tail", [*body(), *unit(32, 64, 1), nn.ReLU()], [nn.Linear(64, 5)])
write("late_head_norm", body(), [nn.Linear(32, 24), nn.ReLU(), nn.BatchNorm1d(24), nn.Linear(24, 5)])
blocks = [Pyramid(16 + 4 * i, 20 + 4 * i, 2 if i in (2, 4) else 1) for i in range(6)]
write("pyramid", [*unit(3, 16), nn.Sequential(*blocks), nn.BatchNorm2d(40), nn.ReLU()], [nn.Linear(40, 5)])
