"""Usage: torch_home_made.py OUT COUNT. Random ResNets as people write them, under names that mean nothing.

Each gets its statistics from passes over smooth noise. NUMBER.npz has an input, PyTorch's logits and what was drawn.
`children`, `fastai`, `mlp_head` and the `whole_*` models are a narrow torchvision ResNet, changed as people do,
and `blur` and `average` are timm's anti-aliased ones.
"""

import json
import random
import string
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

OUT, COUNT = Path(sys.argv[1]), int(sys.argv[2])
torch.set_grad_enabled(False)
ACTIVATIONS = {"relu": nn.ReLU, "leaky": lambda: nn.LeakyReLU(0.1), "silu": nn.SiLU, "elu": nn.ELU}


def images(count, size):
    octaves = [torch.randn(count, 1, n, n) + 0.4 * torch.randn(count, 3, n, n) for n in (2, 4, 8, 16, 32)]
    x = sum(functional.interpolate(own, size, mode="bilinear") for own in octaves)
    return x / x.std()


class Block(nn.Module):
    def __init__(self, inputs, width, stride, style):
        super().__init__()
        self.style, self.stride, self.extra, self.act = (
            style,
            stride,
            width - inputs,
            ACTIVATIONS[style["act"]](),
        )
        narrow = width // 2
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if style["bottleneck"]:
            shapes = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, width, 1, 1)]
        convs = [nn.Conv2d(i, o, k, s, k // 2, bias=style["bias"]) for i, o, k, s in shapes]
        norms = [nn.BatchNorm2d(shape[0 if style["pre"] else 1]) for shape in shapes]
        projection = None
        if self.extra and style["shortcut"].startswith("conv"):
            kernel = 3 if style["shortcut"] == "conv3" else 1
            projection = nn.Sequential(nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False))
            projection.extend([] if style["pre"] else [nn.BatchNorm2d(width)])
        pairs = [own for pair in zip(convs, norms, strict=True) for own in pair[:: -1 if style["pre"] else 1]]
        own = [*convs, *norms] if style["convs_first"] else pairs
        own = [projection, *own] if style["projection_first"] else [*own, projection]
        self.own, self.parts = (
            nn.ModuleList(layer for layer in own if layer is not None),
            (convs, norms, projection),
        )

    def forward(self, x):
        (convs, norms, projection), pre = self.parts, self.style["pre"]
        y = first = self.act(norms[0](x)) if pre else x
        for i, conv in enumerate(convs):
            y = conv(y) if pre else norms[i](conv(y))
            if i + 1 < len(convs):
                y = self.act(norms[i + 1](y) if pre else y)
        if projection is not None:
            x = projection(first)
        elif self.extra:
            before = self.extra // 2 if self.style["shortcut"] == "pad" else 0
            x = functional.pad(
                x[..., :: self.stride, :: self.stride], (0, 0, 0, 0, before, self.extra - before)
            )
        return x + y if pre else self.act(x + y)


def drawn(rng):
    style = {
        name: rng.random() < 0.35 for name in ("pre", "bottleneck", "bias", "convs_first", "projection_first")
    }
    style["act"] = rng.choice(["relu", "relu", *ACTIVATIONS])
    style["shortcut"] = rng.choice(["conv", "conv", "conv3", "pad", "pad_end"])
    style |= {"pool": rng.random() < 0.25, "hidden": rng.choice([0, 0, 24]), "flat": rng.random() < 0.3}
    style["depths"], width = [rng.randint(1, 2) for _ in range(rng.randint(2, 3))], rng.choice([16, 24])
    layers = [nn.Conv2d(3, width, 3, 1, 1, bias=False)]
    layers += [] if style["pre"] else [nn.BatchNorm2d(width), ACTIVATIONS[style["act"]]()]
    layers += [nn.MaxPool2d(3, 2, 1)] * style["pool"]
    for stage, depth in enumerate(style["depths"]):
        layers.append(nn.Sequential())
        for number in range(depth):
            grows = 2 if stage and not number else 1
            layers[-1].append(Block(width, width := width * grows, grows, style))
    layers += [nn.BatchNorm2d(width), ACTIVATIONS[style["act"]]()] * style["pre"]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    layers += [nn.Linear(width, width := style["hidden"]), nn.ReLU()] if style["hidden"] else []
    return nn.Sequential(*layers, nn.Linear(width, 7)), style


def scrambled(tensors, rng, flat):
    """Each module gets a random name. A flat file keeps no nesting either."""
    names = {}

    def word(path):
        return names.setdefault(tuple(path), "".join(rng.choices(string.ascii_lowercase, k=6)))

    def name(*path, leaf):
        return ".".join([*([word(path)] if flat else (word(path[: i + 1]) for i in range(len(path)))), leaf])

    return {name(*key.split(".")[:-1], leaf=key.split(".")[-1]): value for key, value in tensors.items()}


def write(name, model, saved, size=32, style=None):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = None
            norm.reset_running_stats()
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0, 0.3)
    model.train()(images(64, size))
    x = images(3, size)
    torch.save(saved(model.eval()), OUT / f"{name}.pth")
    np.savez(
        OUT / f"{name}.npz", x=x.permute(0, 2, 3, 1).numpy(), y=model(x).numpy(), style=json.dumps(style)
    )


for seed in range(COUNT):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model, style = drawn(rng)
    write(str(seed), model, lambda own: scrambled(own.state_dict(), rng, style["flat"]), style=style)  # noqa: B023


class Basic(nn.Module):
    """With torchvision's names."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU()
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        own = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*own[: 2 * (stride > 1)])

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class BothPools(nn.Module):
    def forward(self, x):
        return torch.cat([x.amax((2, 3)), x.mean((2, 3))], 1)


def named():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.conv1, model.bn1, model.relu = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    model.layer1, model.layer2 = (
        nn.Sequential(Basic(16, 16, 1)),
        nn.Sequential(Basic(16, 32, 2), Basic(32, 32, 1)),
    )
    model.avgpool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)
    return model


def with_activation(model, activation):
    for layer in list(model.modules()):
        if hasattr(layer, "relu"):
            layer.relu = activation
    return model


def weights(model):
    return model.state_dict()


write("usual", named(), weights)
write("children", nn.Sequential(*named()), weights)
head = [
    BothPools(),
    nn.BatchNorm1d(64),
    nn.Linear(64, 32, False),
    nn.ReLU(),
    nn.BatchNorm1d(32),
    nn.Linear(32, 5, False),
]
write("fastai", nn.Sequential(nn.Sequential(*list(named())[:-3]), nn.Sequential(*head)), weights)
model = named()
model.fc = nn.Sequential(nn.Linear(32, 12), nn.ReLU(), nn.Dropout(), nn.Linear(12, 5))
write("mlp_head", model, weights)
write("leaky", with_activation(named(), nn.LeakyReLU(0.1)), weights)
write("mish", with_activation(named(), nn.Mish()), weights)
write("hard_swish", with_activation(named(), nn.Hardswish()), weights)
write("unknown", with_activation(named(), nn.Softplus(0.3)), weights)

model = with_activation(named(), nn.LeakyReLU(0.17))
model.layer2[0].conv1.stride = model.layer2[0].downsample[0].stride = (1, 1)
model.layer2[1].conv2.dilation = model.layer2[1].conv2.padding = (2, 2)
model.bn1.eps, model.fc = 0.1, nn.Sequential(nn.Linear(32, 12), nn.Tanh(), nn.Linear(12, 5))
write("whole", model, lambda own: {"epoch": 3, "model": own})
write("whole_selu", with_activation(named(), nn.SELU()), lambda own: own)

model = named()
config = "model = dict(backbone=dict(type='ResNet'))\nimg_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=True)\n"
meta = {"config": config, "CLASSES": list("abcde")}
write(
    "openmmlab",
    model,
    lambda own: {
        "meta": meta,
        "state_dict": {("head." if k[:2] == "fc" else "backbone.") + k: v for k, v in weights(own).items()},
    },
)

for name, layer in {"blur": timm.layers.BlurPool2d, "average": nn.AvgPool2d}.items():
    narrow = {"channels": (8, 8, 16, 16), "num_classes": 5, "aa_layer": layer, "zero_init_last": False}
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), **narrow)
    x = images(2, 64)
    torch.save(model.state_dict(), OUT / f"{name}.pth")
    np.savez(OUT / f"{name}.npz", x=x.permute(0, 2, 3, 1).numpy(), y=model.eval()(x).numpy())
