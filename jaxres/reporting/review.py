"""A model's results on a set, image by image, as plain data: scores by class, confusions, and its worst mistakes."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from jaxres import pictures
from jaxres.data.passes import Pass
from jaxres.model import Model, names_of
from jaxres.reporting import overlays, saliency
from jaxres.training import segmentation
from jaxres.training.evaluation import Scores

_MISTAKES, _SAMPLES = 12, 6
_SIDE = 192


def of(model: Model, data: Pass, scores: Scores) -> dict[str, Any]:
    """The review.

    `images`, `predicted` and `right` count by class. `confusion` lists (true, predicted, count), and is None
    for multi-label data, where a mistake is a class that is found and is not the image's.
    """
    rows, count = scores.rows, model.num_classes
    if model.segments:
        return _of_masks(model, data, scores)
    if "flags" in rows:
        flags, found = rows["flags"], rows["logits"] > 0
        totals, confusion = [flags.sum(0), found.sum(0), (flags & found).sum(0)], None
        others = np.where(flags, -np.inf, rows["logits"])
        predicted, probability = others.argmax(1), np.exp(-np.logaddexp(0, -others.max(1)))
        wrong = probability > 0.5
    else:
        label, predicted, probability = rows["label"], rows["predicted"], rows["probability"]
        wrong = label != predicted
        totals = [np.bincount(values, minlength=count) for values in (label, predicted, label[~wrong])]
        pairs, times = np.unique(np.stack([label, predicted], 1), axis=0, return_counts=True)
        confusion = np.column_stack([pairs, times]).tolist()

    worst = np.flatnonzero(wrong)[np.argsort(-probability[wrong], kind="stable")][:_MISTAKES]
    mistakes = [
        {
            "labels": np.flatnonzero(rows["flags"][row]).tolist()
            if "flags" in rows
            else [int(rows["label"][row])],
            "predicted": int(predicted[row]),
            "probability": float(probability[row]),
            **shown,
        }
        for row, shown in zip(worst, _shown(model, data, rows["index"][worst], predicted[worst]), strict=True)
    ]
    return {
        "origin": data.origin,
        "metrics": scores.metrics,
        "classes": names_of(model),
        **{
            name: total.tolist() for name, total in zip(("images", "predicted", "right"), totals, strict=True)
        },
        "confusion": confusion,
        "mistakes": mistakes,
    }


def _of_masks(model: Model, data: Pass, scores: Scores) -> dict[str, Any]:
    """The same counts, of pixels; and in place of mistakes, `samples` from the worst image to the best."""
    matrix, order = segmentation.confusion(scores.sums), np.argsort(scores.rows["accuracy"], kind="stable")
    samples = []
    for row in order[np.unique(np.linspace(0, len(order) - 1, _SAMPLES).round().astype(int))]:
        name, both = data.example(int(scores.rows["index"][row]))
        if both is not None:
            pixels, truth = both[..., :-1], both[..., -1]
            found = np.asarray(model(model.preprocessing.normalize(pixels[None]))[0].argmax(-1))
            shown = (pictures.visible(pixels), *(overlays.over(pixels, mask) for mask in (truth, found)))
            for picture in shown:
                picture.thumbnail((2 * _SIDE, 2 * _SIDE))
            accuracy = float(scores.rows["accuracy"][row])
            samples.append({"name": name, "accuracy": accuracy, "pictures": list(map(_jpeg, shown))})
    totals = {"images": matrix.sum(1), "predicted": matrix.sum(0), "right": np.diag(matrix)}
    return {
        "origin": data.origin,
        "metrics": scores.metrics,
        "classes": names_of(model),
        **{name: total.tolist() for name, total in totals.items()},
        "confusion": np.column_stack([np.argwhere(matrix), matrix[matrix > 0]]).tolist(),
        "samples": samples,
    }


def _shown(model: Model, data: Pass, indices: np.ndarray, predicted: np.ndarray) -> list[dict[str, Any]]:
    """Each image's name, the image as the network saw it, and the same under the map of the predicted class."""
    examples = [data.example(int(index)) for index in indices]
    inputs = [pixels for _, pixels in examples if pixels is not None]
    if not inputs or len(inputs) < len(examples):
        return [{"name": name, "image": None, "map": None} for name, _ in examples]
    batch = np.stack(inputs)
    maps = saliency.maps(model, model.preprocessing.ready(batch), predicted)
    shown = []
    for index, (name, _) in enumerate(examples):
        picture = pictures.visible(batch[index])
        picture = picture.resize(tuple(max(side * _SIDE // max(picture.size), 1) for side in picture.size))  # type: ignore[arg-type]
        heated = None if maps is None else _jpeg(_heated(picture, maps[index]))
        shown.append({"name": name, "image": _jpeg(picture), "map": heated})
    return shown


def _heated(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    import matplotlib

    smooth = Image.fromarray(np.nan_to_num(heat / max(heat.max(), 1e-12))).resize(
        picture.size, Image.Resampling.BICUBIC
    )
    colours = matplotlib.colormaps["inferno"](np.asarray(smooth), bytes=True)[..., :3]
    return Image.blend(picture.convert("L").convert("RGB"), Image.fromarray(colours), 0.6)


def _jpeg(picture: Image.Image) -> str:
    picture.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(encoded.getvalue()).decode()
