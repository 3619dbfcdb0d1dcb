""".peers/bin/python experiments/cifar_pytorch.py CIFAR_FOLDER EPOCHS

The recipe of cifar_resnet20.yaml in PyTorch, shortened to some epochs, to compare jaxres with.
The folder has train/CLASS/IMAGE and test/CLASS/IMAGE. The rate falls at a half and at three quarters.
"""

import sys
import time

import numpy as np
import torch
import torchvision
from torch import nn
from torch.nn import functional

BATCH = 128


def unit(channels: int, width: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels, width, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(width)]


class Block(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.stride, self.extra = width // channels, (width - channels) // 2
        self.body = nn.Sequential(*unit(channels, width, self.stride), nn.ReLU(), *unit(width, width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.extra:
            return (
                self.body(x) + functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.extra, self.extra))
            ).relu()
        return (self.body(x) + x).relu()


def read(folder: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Normalised NHWC images, and their labels."""
    data = torchvision.datasets.ImageFolder(folder)
    images = torch.from_numpy(np.stack([np.asarray(image) for image, _ in data])) / 255
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return (images - mean) / std, torch.tensor(data.targets)


def augmented(images: torch.Tensor) -> torch.Tensor:
    padded, corners = functional.pad(images, (0, 0, 4, 4, 4, 4)), torch.randint(9, (len(images), 2)).tolist()
    crops = torch.stack(
        [image[y : y + 32, x : x + 32] for image, (y, x) in zip(padded, corners, strict=True)]
    )
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(2), crops)


def main(folder: str, epochs: int) -> None:
    torch.manual_seed(0)
    (images, labels), test = read(f"{folder}/train"), read(f"{folder}/test")
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model = nn.Sequential(*unit(3, 16, 1), nn.ReLU(), *map(Block, widths[:-1], widths[1:]), *head)
    model.to(memory_format=torch.channels_last)
    steps, began = epochs * -(-len(images) // BATCH), time.monotonic()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4])
    for epoch in range(1, epochs + 1):
        model.train()
        for chosen in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            logits = model(augmented(images[chosen]).permute(0, 3, 1, 2))
            functional.cross_entropy(logits, labels[chosen]).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            found = torch.cat([model(part.permute(0, 3, 1, 2)).argmax(1) for part in test[0].split(BATCH)])
        top1 = (found == test[1]).float().mean()
        print(f"Epoch {epoch}: top1 {top1:.2%}, {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
