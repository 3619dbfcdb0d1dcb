"""Stand-ins for the little of TensorFlow that TFDS's image sets use while they are prepared."""

import contextlib
import glob
import importlib.util
import io
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

_FILES = types.SimpleNamespace(
    GFile=open,
    exists=os.path.exists,
    glob=lambda pattern: sorted(glob.glob(os.fspath(pattern))),
    isdir=os.path.isdir,
    listdir=lambda path: sorted(os.listdir(path)),
    walk=os.walk,
)


@contextlib.contextmanager
def without_tensorflow(builder: Any) -> Iterator[None]:
    """Within it, the builder opens local files and encodes images without TensorFlow, unless that is installed."""
    from tensorflow_datasets.core import utils
    from tensorflow_datasets.core.features import image_feature

    with contextlib.ExitStack() as stack:
        if not importlib.util.find_spec("tensorflow"):
            stack.enter_context(mock.patch.object(image_feature._ImageEncoder, "_encode_image", _encoded))
            stack.enter_context(mock.patch.multiple(utils, png_to_jpeg=_as_jpeg, jpeg_cmyk_to_rgb=_as_jpeg))
            stand_in = types.SimpleNamespace(io=types.SimpleNamespace(gfile=_FILES))
            for name in {kind.__module__ for kind in type(builder).__mro__}:
                if "tf" in vars(sys.modules.get(name, sys)) and not name.startswith(
                    "tensorflow_datasets.core"
                ):
                    stack.enter_context(mock.patch.dict(vars(sys.modules[name]), tf=stand_in))
        yield


def _encoded(encoder: Any, pixels: np.ndarray) -> bytes:
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    picture.save(encoded := io.BytesIO(), encoder.encoding_format, quality=95)
    return encoded.getvalue()


def _as_jpeg(data: bytes, quality: int = 100) -> bytes:
    Image.open(io.BytesIO(data)).convert("RGB").save(encoded := io.BytesIO(), "jpeg", quality=quality)
    return encoded.getvalue()
