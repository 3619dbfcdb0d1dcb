"""timm's side of the benchmark. run.py starts it, in the environment of `make peers`."""

import json
import resource
import sys
from typing import Any

import timm
import torch
from PIL import Image
from torchvision import datasets, transforms
from worker import serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True


def facts() -> dict[str, Any]:
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 1024 * resource.getrusage(0).ru_maxrss
    return {"peak": peak, "platform": DEVICE, "version": f"PyTorch {torch.__version__}"}


def product(side: str, precision: str) -> None:
    matrix = torch.ones(int(side), int(side), dtype=getattr(torch, precision), device=DEVICE)
    serve(lambda: matrix @ matrix, lambda result: result[0, 0].item(), facts)


def train(name: str, batch: str, precision: str, *how: str) -> None:
    model, images = _model_and_images(name, int(batch), how)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    labels = torch.arange(int(batch), device=DEVICE)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with _computing_in(precision):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    serve(step, torch.Tensor.item, facts)


def infer(name: str, batch: str, precision: str, *how: str) -> None:
    model, images = _model_and_images(name, int(batch), how)
    torch.backends.cudnn.allow_tf32 = False
    model.eval()
    with torch.no_grad(), _computing_in(precision):
        serve(lambda: model(images), lambda logits: logits[0, 0].item(), facts)


def finetune(source: str, folder: str, seed: str, precision: str) -> None:
    """The usual recipe: a random head, 4 epochs at 224 px, AdamW at 1e-3 in one cycle, crops and flips."""
    torch.manual_seed(int(seed))
    data = {part: datasets.ImageFolder(f"{folder}/{part}") for part in ("train", "val")}
    model = timm.create_model(f"hf-hub:{source}", pretrained=True, num_classes=len(data["train"].classes))
    model.to(DEVICE, memory_format=torch.channels_last)
    data["val"].transform = _fitting(model)
    crops = [transforms.RandomResizedCrop(224, (0.35, 1)), transforms.RandomHorizontalFlip()]
    data["train"].transform = transforms.Compose(crops + data["val"].transform.transforms[-2:])
    batches = torch.utils.data.DataLoader(data["train"], 32, True, num_workers=2, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 4 * len(batches))

    def logits(images: torch.Tensor) -> Any:
        with _computing_in(precision):
            return model(images.to(DEVICE, memory_format=torch.channels_last)).float().cpu()

    for _ in range(4):
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        scored = torch.utils.data.DataLoader(data["val"], 32, num_workers=2)
        hits = sum((logits(images).argmax(1) == labels).sum().item() for images, labels in scored)
    print(json.dumps({"top1": hits / len(data["val"])}))


def predict(source: str, photo: str) -> None:
    model = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
    with torch.no_grad():
        print(model(_fitting(model)(Image.open(photo).convert("RGB"))[None]).argmax().item())


def _fitting(model: Any) -> Any:
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def _computing_in(precision: str) -> Any:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16")


def _model_and_images(name: str, count: int, how: tuple[str, ...]) -> tuple[Any, torch.Tensor]:
    layout = torch.channels_last if "channels-last" in how else torch.contiguous_format
    model = timm.create_model(name).to(DEVICE, memory_format=layout)
    images = torch.randn(count, 3, 224, 224).to(DEVICE, memory_format=layout)
    return torch.compile(model) if "compiled" in how else model, images


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
