"""A model's class names and preprocessing as the text that an exported file carries."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxres import settings
from jaxres.checkpoint import model_folder
from jaxres.errors import JaxresError, brief
from jaxres.formats.dialects.dialect import Conventions
from jaxres.model import Head, Model
from jaxres.preprocessing import Preprocessing

_VERSIONS = (1, 2)
"""Version 2 adds `heads`, and is written only with them, so that a classifier's file opens in every release."""


def describe(model: Model) -> dict[str, str]:
    """`classes`, `multi_label`, `preprocessing`, any `heads` and `mean_image`, and `jaxres_version`, each as JSON."""
    described = model_folder.describe(model)
    stated = {key: described[key] for key in ("classes", "multi_label", "preprocessing")} | {
        "jaxres_version": 1
    }
    if model.heads:
        stated |= {"heads": described["heads"], "jaxres_version": 2}
    if model.preprocessing.mean_image is not None:
        image = np.asarray(model.preprocessing.mean_image, "<f4")
        stated["mean_image"] = {"shape": image.shape, "float32": base64.b64encode(image.tobytes()).decode()}
    return {key: json.dumps(value) for key, value in stated.items()}


def conventions(metadata: Mapping[str, str]) -> Conventions | None:
    """The inverse of `describe`; None for another tool's metadata."""

    def stated(key: str) -> Any:
        return json.loads(metadata.get(key, "null"))

    if "jaxres_version" not in metadata:
        return None
    try:
        if stated("jaxres_version") not in _VERSIONS:
            raise JaxresError(f"its format is past version {_VERSIONS[-1]}, so it needs a newer jaxres")
        fields = stated("preprocessing")
        if image := stated("mean_image"):
            values = np.frombuffer(base64.b64decode(image["float32"]), "<f4")
            fields["mean_image"] = values.reshape(image["shape"])
        classes = settings.check(list[str] | None, stated("classes"), "classes")
        preprocessing, several = settings.check(Preprocessing, fields), bool(stated("multi_label"))
        heads = settings.check(tuple[Head, ...], stated("heads") or (), "heads")
        return Conventions({}, preprocessing, classes, imagenet=False, multi_label=several, heads=heads)
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise JaxresError(f"its metadata is not as jaxres writes it ({brief(error)})") from error
