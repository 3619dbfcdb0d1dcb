"""PyTorch's optimisers, schedules, losses and RandAugment on small inputs: torch_recipes.py OUT.npz."""

import sys

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torchvision.transforms import InterpolationMode, RandAugment, autoaugment

torch.manual_seed(0)
found = {"start": torch.randn(4, 3), "gradients": torch.randn(12, 4, 3)}
RUNS = {
    "sgd": (lambda p: SGD(p, 0.1, 0.9, weight_decay=0.05), lambda o: lr_scheduler.MultiStepLR(o, [4, 10])),
    "nesterov": (
        lambda p: SGD(p, 0.1, 0.8, weight_decay=0.05, nesterov=True),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 13),
    ),
    "adam": (lambda p: Adam(p, 0.1, weight_decay=0.05), lambda o: lr_scheduler.PolynomialLR(o, 13, 0.9)),
    "adamw": (lambda p: AdamW(p, 0.1, weight_decay=0.05), lambda o: lr_scheduler.LinearLR(o, 1 / 5, 1, 4)),
}
for name, (make, scheduled) in RUNS.items():
    weight = found["start"].clone().requires_grad_()
    optimizer = make([weight])
    scheduler = scheduled(optimizer)
    for gradient in found["gradients"]:
        weight.grad = gradient.clone()
        optimizer.step()
        scheduler.step()
    found[name] = weight.detach()

logits, teacher, labels = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([0, 1, 2, 3, 3, 1])
weights, share, flags = torch.tensor([0.5, 1, 2, 3]), torch.rand(6), (torch.rand(6, 4) < 0.4).float()
mixed = share[:, None] * functional.one_hot(labels) + (1 - share[:, None]) * functional.one_hot(
    labels.flip(0)
)
softened = [functional.log_softmax(x / 3, 1) for x in (logits, teacher)]
found |= {
    **{"logits": logits, "teacher": teacher, "labels": labels, "weights": weights, "share": share},
    "flags": flags,
    "smoothed": functional.cross_entropy(logits, labels, label_smoothing=0.1),
    "weighted": functional.cross_entropy(logits, labels, weights, reduction="sum") / 6,
    "mixed": functional.cross_entropy(logits, mixed, label_smoothing=0.1),
    "distilled": 0.3 * functional.cross_entropy(logits, labels)
    + 0.7 * 9 * functional.kl_div(*softened, reduction="batchmean", log_target=True),
    "multi": functional.binary_cross_entropy_with_logits(logits, flags, pos_weight=weights, reduction="sum")
    / 6,
}

pixels = torch.randint(20, 230, (40, 56, 3), dtype=torch.uint8).numpy()
found["pixels"] = pixels
for name, (magnitudes, _) in RandAugment()._augmentation_space(31, (40, 56)).items():
    magnitude = float(magnitudes[9]) if magnitudes.ndim else 0.0
    changed = autoaugment._apply_op(Image.fromarray(pixels), name, magnitude, InterpolationMode.NEAREST, None)
    found[f"op {name.lower()}"] = np.asarray(changed)
np.savez(sys.argv[1], **found)
