"""Runs an export of Teachable Machine as its instructions say: teachable_machine.py OUT FOLDER PHOTO..."""

import pathlib
import sys

import numpy as np
import tf_keras
from PIL import Image, ImageOps

out, folder, *photos = map(pathlib.Path, sys.argv[1:])
fitted = [
    ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), Image.Resampling.LANCZOS) for path in photos
]
batch = np.stack(fitted).astype("f4") / 127.5 - 1
probabilities = tf_keras.models.load_model(folder / "keras_model.h5", compile=False).predict(batch, verbose=0)
names = [line.split(" ", 1)[1] for line in (folder / "labels.txt").read_text().splitlines()]
np.savez(out, batch=batch, probabilities=probabilities, labels=np.array(names)[probabilities.argmax(1)])
