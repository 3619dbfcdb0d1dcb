"""timm's side of the benchmark. run.py starts it, in a Python that has timm."""

import json
import os
import pathlib
import resource
import sys
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms
from worker import TINY_DEPTHS, TINY_WIDTHS, serve, side_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
ON_GPU = {"num_workers": min(len(os.sched_getaffinity(0)), 8), "pin_memory": True, "persistent_workers": True}
LOADING: dict[str, Any] = ON_GPU if DEVICE == "cuda" else {"num_workers": 2}


def facts() -> dict[str, Any]:
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 1024 * resource.getrusage(0).ru_maxrss
    return {"peak": peak, "platform": DEVICE, "version": f"PyTorch {torch.__version__}"}


def product(side: str, precision: str) -> None:
    matrix = torch.ones(int(side), int(side), dtype=getattr(torch, precision), device=DEVICE)
    serve(lambda: matrix @ matrix, lambda result: result[0, 0].item(), facts)


def train(name: str, batch: str, precision: str, *how: str) -> None:
    model, images = _model_and_images(name, int(batch), how)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    labels, scaler = torch.arange(int(batch), device=DEVICE), _scaler(precision)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with _computing_in(precision):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        _descend(loss, optimizer, scaler)
        return loss

    serve(step, torch.Tensor.item, facts)


def infer(name: str, batch: str, precision: str, *how: str) -> None:
    model, images = _model_and_images(name, int(batch), how)
    torch.backends.cudnn.allow_tf32 = False
    model.eval()
    with torch.no_grad(), _computing_in(precision):
        serve(lambda: model(images), lambda logits: logits[0, 0].item(), facts)


def logits(source: str, images: str, out: str) -> None:
    """Computes on the CPU, where float32 is never rounded to TF32, and prints the facts."""
    with torch.no_grad():
        np.save(out, _pretrained(source).eval()(torch.tensor(np.load(images)).permute(0, 3, 1, 2)).numpy())
    print(json.dumps(facts() | {"timm": timm.__version__, "cudnn": torch.backends.cudnn.version()}))


def finetune(source: str, folder: str, seed: str, precision: str) -> None:
    """The usual recipe: a random head, 4 epochs at 224 px, AdamW at 1e-3 in one cycle, crops and flips."""
    torch.manual_seed(int(seed))
    data = {part: datasets.ImageFolder(f"{folder}/{part}") for part in ("train", "val")}
    model = _pretrained(source, num_classes=len(data["train"].classes))
    model.to(DEVICE, memory_format=torch.channels_last)
    data["val"].transform = _fitting(model)
    side = model.pretrained_cfg["input_size"][-1]
    crops = [transforms.RandomResizedCrop(side, (0.35, 1)), transforms.RandomHorizontalFlip()]
    data["train"].transform = transforms.Compose(crops + data["val"].transform.transforms[-2:])
    batches = torch.utils.data.DataLoader(data["train"], 32, True, drop_last=True, **LOADING)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 4 * len(batches))
    scaler = _scaler(precision)

    def forward(images: torch.Tensor) -> Any:
        with _computing_in(precision):
            return model(images.to(DEVICE, memory_format=torch.channels_last, non_blocking=True)).float()

    for _ in range(4):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(forward(images), labels.to(DEVICE, non_blocking=True))
            _descend(loss, optimizer, scaler)
            schedule.step()
    model.eval()
    with torch.no_grad():
        scored = torch.utils.data.DataLoader(data["val"], 32, **LOADING)
        hits = sum((forward(images).argmax(1).cpu() == labels).sum().item() for images, labels in scored)
    print(json.dumps({"top1": hits / len(data["val"])}))


def predict(source: str, photo: str) -> None:
    model = _pretrained(source).eval()
    with torch.no_grad():
        print(model(_fitting(model)(Image.open(photo).convert("RGB"))[None]).argmax().item())


def _create(name: str, **options: Any) -> Any:
    if name == "tiny":
        return timm.create_model("resnet18", layers=TINY_DEPTHS, channels=TINY_WIDTHS, **options)
    return timm.create_model(name, **options)


def _pretrained(source: str, **options: Any) -> Any:
    """`source` is a hub id, or a file that is named after its network."""
    if not os.path.isfile(source):
        return timm.create_model(f"hf-hub:{source}", pretrained=True, **options)
    name = pathlib.Path(source).stem
    overlay = {"file": source, "input_size": (3, side_of(name), side_of(name))}
    return _create(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)


def _scaler(precision: str) -> Any:
    return torch.amp.GradScaler(DEVICE, enabled=precision == "float16")


def _descend(loss: torch.Tensor, optimizer: Any, scaler: Any) -> None:
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def _fitting(model: Any) -> Any:
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def _computing_in(precision: str) -> Any:
    return torch.autocast(
        DEVICE, torch.float16 if precision == "float16" else torch.bfloat16, precision != "float32"
    )


def _model_and_images(name: str, count: int, how: tuple[str, ...]) -> tuple[Any, torch.Tensor]:
    layout = torch.channels_last if "channels-last" in how else torch.contiguous_format
    model = _create(name).to(DEVICE, memory_format=layout)
    images = torch.randn(count, 3, side_of(name), side_of(name)).to(DEVICE, memory_format=layout)
    return torch.compile(model) if "compiled" in how else model, images


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
