""".peers/bin/python experiments/regression_timm.py SOURCE TABLE RUN

The recipe of a jaxres regression run, in timm and PyTorch. regression.py starts it. The head starts
from the same values and the batches come in the same order, so that chance does not decide the comparison.
"""

import csv
import json
import math
import pathlib
import sys
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image


def read(table: pathlib.Path, split: str) -> tuple[Any, Any]:
    rows = [row for row in csv.reader(table.read_text().splitlines()) if row[2] == split]
    pixels = np.stack([np.asarray(Image.open(table.parent / row[0])) for row in rows])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor([float(row[1]) for row in rows])


def main(source: str, table: str, run: str) -> None:
    recipe = json.loads(pathlib.Path(run, "run.json").read_text())["recipe"]
    steps, size, seed = recipe["steps"], recipe["batch_size"], recipe["seed"]
    model = timm.create_model(f"hf-hub:{source}", pretrained=True, num_classes=1)
    model = model.to(memory_format=torch.channels_last)
    model.fc.weight.data[:] = torch.tensor(np.random.default_rng(seed).normal(0, 0.01, model.num_features))
    torch.nn.init.zeros_(model.fc.bias)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    groups = [
        {
            "params": [value],
            "lr": recipe["lr"] * (recipe["new_head_factor"] if name.startswith("fc.") else 1),
            "weight_decay": recipe["weight_decay"] if value.ndim > 1 else 0,
        }
        for name, value in model.named_parameters()
    ]
    optimizer, rising = torch.optim.AdamW(groups), round(recipe["warmup"] * steps)

    def factor(step: int) -> float:
        done = max(step - rising, 0) / (steps + 1 - rising)
        return float(min((step + 1) / (rising + 1), 1) * (1 + math.cos(math.pi * done)) / 2)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    images, labels = read(pathlib.Path(table), "train")
    centre, spread = labels.mean(), labels.std(correction=0)
    epochs = range(steps * size // len(labels) + 1)
    order = torch.tensor(
        np.concatenate([np.random.default_rng([seed, 0, n]).permutation(len(labels)) for n in epochs])
    )
    for chosen in order.split(size)[:steps]:
        output = model((images[chosen] - mean) / std)[:, 0]
        torch.nn.functional.mse_loss(output, (labels[chosen] - centre) / spread).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    images, labels = read(pathlib.Path(table), "val")
    model.eval()
    with torch.no_grad():
        outputs = torch.cat([model((batch - mean) / std)[:, 0] for batch in images.split(size)])
    errors = outputs * spread + centre - labels
    r2 = 1 - errors.square().mean() / labels.var(correction=0)
    print(json.dumps({"r2": float(r2), "mae": float(errors.abs().mean())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
