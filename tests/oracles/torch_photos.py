"""Writes a hub model's input and top class for each JPEG in a folder: torch_photos.py OUT ID FOLDER."""

import pathlib
import sys

import numpy as np
import timm
import torch
import transformers
from PIL import Image

out, name, folder = sys.argv[1:]
photos = [Image.open(path).convert("RGB") for path in sorted(pathlib.Path(folder).iterdir())]
with torch.no_grad():
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        batch = torch.stack([transform(photo) for photo in photos])
        logits = model(batch)
    else:
        batch = transformers.AutoImageProcessor.from_pretrained(name)(
            photos, return_tensors="pt"
        ).pixel_values
        logits = transformers.ResNetForImageClassification.from_pretrained(name).eval()(batch).logits
np.savez(out, batch=batch.permute(0, 2, 3, 1).numpy(), top=logits.argmax(1).numpy())
