"""Exports PyTorch networks to ONNX, each with PyTorch's logits: onnx_from_torch.py OUT NETWORK:EXPORTER:OPSET...

Exporters: `script` (TorchScript's, which folds batch norm), `kept` (the same without folding), `free` (with a
free batch and image size), `dynamo`, and `dynamo_kept` (a free batch size, and no optimisation).
"""

import pathlib
import sys

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=3, stride=1, norm=nn.BatchNorm2d, **more):
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False, **more), norm(outputs)]


class Block(nn.Module):
    def __init__(self, branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or (lambda x: x)

    def forward(self, x):
        return functional.relu(self.branch(x) + self.shortcut(x))


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def cifar():
    """Shortcuts that slice and pad, and a pool whose window is read off the map."""

    def shortcut(x):
        return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4))

    return nn.Sequential(
        *unit(3, 8),
        nn.ReLU(),
        Block([*unit(8, 8), nn.ReLU(), *unit(8, 8)]),
        Block([*unit(8, 16, stride=2), nn.ReLU(), *unit(16, 16)], shortcut),
        Apply(lambda x: functional.avg_pool2d(x, int(x.size(3))).view(x.size(0), -1)),
        nn.Linear(16, 5),
    )


def gated():
    """Group norm, and squeeze-and-excitation as torchvision, timm and most papers' code write it."""

    def norm(width):
        return nn.GroupNorm(4, width)

    def by_convolutions(x, reduce, expand):
        return x * expand(reduce(x.mean((2, 3), keepdim=True)).relu()).sigmoid()

    def by_dense_layers(x, reduce, expand):
        batch, channels, _, _ = x.size()
        gate = expand(reduce(functional.adaptive_avg_pool2d(x, 1).view(batch, channels)).relu()).sigmoid()
        return x * gate.view(batch, channels, 1, 1).expand_as(x)

    first = Apply(by_convolutions, nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1))
    second = Apply(by_dense_layers, nn.Linear(16, 4, bias=False), nn.Linear(4, 16))
    pooled = nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)
    return nn.Sequential(
        *unit(3, 8, 7, 2, norm),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Block([*unit(8, 8, norm=norm), nn.ReLU(), *unit(8, 8, norm=norm), first]),
        Block(
            [*unit(8, 16, 3, 2, norm), nn.ReLU(), *unit(16, 16, norm=norm, groups=2), second],
            nn.Sequential(pooled, *unit(8, 16, 1, norm=norm)),
        ),
        Apply(lambda x: x.mean((2, 3))),
        nn.Linear(16, 5),
    )


def assorted():
    """No ResNet: every activation and pool, and channels that are split, swapped and joined."""

    def branches(x, left, right):
        first, second = x.chunk(2, 1)
        joined = torch.cat([left(first), right(second) * 0.3, x[:, [5, 0]]], 1)
        return joined - functional.avg_pool2d(joined, 3, 1, 1)

    def pools(x):
        return torch.cat([x.amax((2, 3)), functional.adaptive_avg_pool2d(x, 1)[:, :, 0, 0]], 1)

    mean = torch.tensor([0.1, -0.2, 0.3]).view(1, 3, 1, 1)
    return nn.Sequential(
        Apply(lambda x: (x - mean) / (1 + mean)),
        nn.ZeroPad2d((0, 1, 2, 1)),
        nn.Conv2d(3, 8, (3, 5), (2, 1)),
        nn.GELU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        Apply(
            branches,
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=2, dilation=2), nn.SiLU()),
            nn.Sequential(nn.Conv2d(4, 4, 3, padding="same", groups=4), nn.ReLU6()),
        ),
        nn.InstanceNorm2d(10, affine=True),
        nn.LeakyReLU(0.2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ELU(),
        Apply(pools),
        nn.BatchNorm1d(20),
        nn.Tanh(),
        nn.Dropout(),
        nn.Linear(20, 5),
    )


def build(name):
    if name in ("cifar", "gated", "assorted"):
        return globals()[name]()
    if name == "resnet":
        from torchvision.models import resnet

        return resnet.ResNet(resnet.Bottleneck, [1, 2, 1, 1], 5, width_per_group=8)
    import timm

    return timm.create_model(name, pretrained="." in name)


def randomise(model):
    """Norms start as the identity, which would hide most mistakes."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm):
            module.weight.data.uniform_(0.4, 0.9)
            module.bias.data.normal_(0, 0.2)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.6, 1.6)
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")


def write(folder, name, exporter, opset):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model, arrays = build(name).eval(), {}
    if "." not in name:
        randomise(model)
    sizes = ((32, 32), (37, 37)) if name in ("cifar", "gated", "assorted") else ((64, 64), (75, 97))
    for key, size in zip(("even", "odd"), sizes, strict=True):
        images = torch.randn(2, 3, *size)
        with torch.no_grad():
            arrays |= {key: images.permute(0, 2, 3, 1).numpy(), f"{key}_logits": model(images).numpy()}
    np.savez(folder / "expected.npz", **arrays)
    options = {
        "script": {"dynamo": False},
        "kept": {"dynamo": False, "do_constant_folding": False},
        "free": {"dynamo": False, "dynamic_axes": {"x": {0: "n", 2: "height", 3: "width"}}},
        "dynamo": {"dynamo": True},
        "dynamo_kept": {"dynamo": True, "optimize": False, "dynamic_shapes": [{0: "n"}]},
    }[exporter]
    example = torch.zeros(1 if exporter in ("script", "dynamo") else 2, 3, *sizes[0])
    torch.onnx.export(
        model, (example,), folder / "model.onnx", input_names=["x"], opset_version=int(opset), **options
    )
    safetensors.torch.save_file(model.state_dict(), folder / "weights.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[2:]:
        write(pathlib.Path(sys.argv[1]) / case.replace(":", "-"), *case.split(":"))
