""".peers/bin/python experiments/torch_pruning_peer.py WEIGHTS TRAIN TEST SECONDS [PRUNER ...]

Torch-Pruning at half the MACs, to compare with `jaxres prune --macs 0.5`. WEIGHTS is akamaster's CIFAR ResNet-56,
or a ResNet-18 that `jaxres convert` wrote as safetensors. Each pruner is tried with new batch-norm statistics, and
the best on a fifth of TRAIN is retrained for SECONDS on the rest. The best checkpoint there is scored on TEST.
"""

import copy
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import safetensors.torch
import timm
import torch
import torch_pruning as tp
from torch import nn
from torch.nn import functional
from torchvision import datasets, transforms

WEIGHTS, TRAIN, TEST, SECONDS = *sys.argv[1:4], float(sys.argv[4])
SMALL = not WEIGHTS.endswith(".safetensors")
SIDE, BATCH = (32, 64) if SMALL else (224, 32)
IMPORTANCES = {
    "l1": lambda: tp.importance.GroupMagnitudeImportance(p=1),
    "l2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "lamp": tp.importance.LAMPImportance,
    "taylor": tp.importance.GroupTaylorImportance,
}


class Block(nn.Module):
    """Torch-Pruning cannot follow a shortcut that pads channels, so it gets the same map as a 1x1 convolution."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.shortcut: Any = nn.Identity()
        if width != inputs:
            self.shortcut = nn.Conv2d(inputs, width, 1, 2, bias=False)
            self.shortcut.weight.data = functional.pad(torch.eye(inputs), (0, 0, width // 4, width // 4))[
                ..., None, None
            ]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


def load() -> nn.Module:
    if not SMALL:
        weights = safetensors.torch.load_file(WEIGHTS)
        model = timm.create_model("resnet18", num_classes=len(weights["fc.bias"]))
        model.load_state_dict(weights)
        return model
    model = nn.Sequential()
    parts = {"conv1": nn.Conv2d(3, 16, 3, 1, 1, bias=False), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU()}
    for number, width in enumerate((16, 32, 64), start=1):
        parts[f"layer{number}"] = nn.Sequential(
            Block(max(width // 2, 16), width), *(Block(width, width) for _ in range(8))
        )
    for name, part in (
        parts | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "linear": nn.Linear(64, 10)}
    ).items():
        model.add_module(name, part)
    weights = torch.load(WEIGHTS, "cpu", weights_only=True)["state_dict"]
    assert not model.load_state_dict(
        {k.removeprefix("module."): v for k, v in weights.items()}, False
    ).unexpected_keys
    return model


def images(folder: str, augmented: bool) -> Any:
    bicubic = transforms.InterpolationMode.BICUBIC
    crop = (
        transforms.RandomCrop(32, 4)
        if SMALL
        else transforms.RandomResizedCrop(192, (0.35, 1), interpolation=bicubic)
    )
    fit = [] if SMALL else [transforms.Resize(235, bicubic), transforms.CenterCrop(224)]
    last = [
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    return datasets.ImageFolder(
        folder, transforms.Compose(([crop, transforms.RandomHorizontalFlip()] if augmented else fit) + last)
    )


def logits(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        return model(x.contiguous(memory_format=torch.channels_last)).float()


@torch.no_grad()
def accuracy(model: nn.Module, data: Any) -> float:
    model.eval()
    return sum(
        (logits(model, x).argmax(1) == y).sum().item() for x, y in torch.utils.data.DataLoader(data, BATCH)
    ) / len(data)


def forever(data: Any) -> Iterator[Any]:
    while True:
        yield from torch.utils.data.DataLoader(data, BATCH, True, drop_last=True)


def pruned(whole: nn.Module, name: str, batches: list[Any]) -> nn.Module:
    """`name` is an importance, with "-global" for one ranking of all layers. Bisection finds the ratio."""
    example, (low, high) = torch.zeros(1, 3, SIDE, SIDE), (0.0, 0.9)
    budget, graded = tp.utils.count_ops_and_params(whole, example)[0] / 2, copy.deepcopy(whole).eval()
    for x, y in batches if name.startswith("taylor") else ():
        functional.cross_entropy(logits(graded, x), y).backward()
    for _ in range(7):
        model, ratio = copy.deepcopy(graded), (low + high) / 2
        for own, original in zip(model.parameters(), graded.parameters(), strict=True):
            own.grad = original.grad
        head = [module for module in model.modules() if isinstance(module, nn.Linear)]
        options = {
            "global_pruning": name.endswith("-global"),
            "max_pruning_ratio": 0.8,
            "ignored_layers": head,
        }
        tp.pruner.BasePruner(
            model, example, IMPORTANCES[name.split("-")[0]](), pruning_ratio=ratio, **options
        ).step()
        if tp.utils.count_ops_and_params(model, example)[0] <= budget:
            best, high = model, ratio
        else:
            low = ratio
    best.zero_grad()
    torch.optim.swa_utils.update_bn(batches, best)
    return best.to(memory_format=torch.channels_last)


def retrained(model: nn.Module, batches: Iterator[Any], held: Any) -> nn.Module:
    """Torch-Pruning's own recipe, SGD at 0.01, for CIFAR; timm's AdamW for its weights. The rate falls by the clock."""
    own = model.parameters()
    optimizer = (
        torch.optim.SGD(own, 0.01, 0.9, weight_decay=5e-4, fused=True)
        if SMALL
        else torch.optim.AdamW(own, 1e-3, fused=True)
    )
    peak, spent, checkpoints = optimizer.defaults["lr"], 0.0, []
    for end in (0.8 * SECONDS, SECONDS):
        model.train()
        while spent < end:
            began, (x, y) = time.monotonic(), next(batches)
            optimizer.param_groups[0]["lr"] = peak * min(
                20 * spent / SECONDS, (1 + math.cos(math.pi * spent / SECONDS)) / 2
            )
            optimizer.zero_grad()
            functional.cross_entropy(logits(model, x), y).backward()
            optimizer.step()
            spent += time.monotonic() - began
        checkpoints.append((accuracy(model, held), spent, copy.deepcopy(model)))
    return max(checkpoints)[2]


def main() -> None:
    torch.manual_seed(0)
    whole, plain = load(), images(TRAIN, False)
    held = torch.utils.data.Subset(plain, range(0, len(plain), 5))
    batches = forever(torch.utils.data.Subset(images(TRAIN, True), [i for i in range(len(plain)) if i % 5]))
    some = [next(batches) for _ in range(6)]
    names = sys.argv[5:] or [name + scope for name in IMPORTANCES for scope in ("", "-global")]
    models = {name: pruned(whole, name, some) for name in names}
    scores = {name: accuracy(model, held) for name, model in models.items()}
    best = max(scores, key=scores.__getitem__)
    print(f"Held out, before retraining: {scores}", flush=True)
    print(f"{best}: {accuracy(retrained(models[best], batches, held), images(TEST, False)):.2%} on {TEST}")


if __name__ == "__main__":
    main()
