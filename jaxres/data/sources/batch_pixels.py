"""Telling batches of pixels from batches that are normalised already."""

from collections.abc import Sequence

import numpy as np

from jaxres import ranges
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing

_FIX = "Give the pixels as they are, or normalise them with model.preprocess."


def are_normalised(batches: Sequence[np.ndarray], preprocessing: Preprocessing) -> bool:
    """Whether these images are the network's input as they are. Refuses those that are another network's."""
    if any(batch.dtype.kind != "f" for batch in batches):
        return False
    low, high = min(float(np.nanmin(own)) for own in batches), max(float(np.nanmax(own)) for own in batches)
    black, white = _bounds(preprocessing)
    if low >= -0.1 * high:
        if black >= 0:  # The network itself takes 0 to 1, or 0 to 255.
            return white / 16 < high <= 1.1 * white
        return 1.1 < high <= 1.1 * white < 16  # A bright batch.
    if -1.001 <= low <= -0.9 and 0.9 <= high <= 1.001 and not (-1.5 < black < -0.75 and white < 1.5):
        return False
    reach = max(-black, white)
    outside = np.mean([np.mean((own < black - reach / 4) | (own > white + reach / 4)) for own in batches])
    if preprocessing.standardize or (outside < 0.1 and max(-low, high) > reach / 16):
        return True
    if preprocessing.windowed or batches[0].shape[-1] != 3:  # Such as Hounsfield units.
        return False
    raise JaxresError(
        f"The batches go from {low:.4g} to {high:.4g}, and this model's input from {black:.4g} to {white:.4g}, so "
        f"they were normalised for another model. {_FIX}"
    )


def fitted(images: np.ndarray, preprocessing: Preprocessing, normalised: bool) -> np.ndarray:
    """A batch as uint8 at the model's size, or as it is if the batches are normalised."""
    if images.dtype.kind == "f" and normalised:
        if images.shape[-1] != preprocessing.bands:
            raise JaxresError(
                f"A batch has {images.shape[-1]} channels, and the model takes {preprocessing.bands}. "
                "Make it with model.preprocess."
            )
        if images.size and images.min() >= 0 and images.max() > 16 * _bounds(preprocessing)[1]:
            raise JaxresError(
                f"A batch goes up to {images.max():.4g}, but the first seemed normalised. {_FIX}"
            )
        return images
    if images.dtype != np.uint8 and images.size:
        span, within = ranges.span([ranges.Extent.of(images)]), preprocessing.pixel_range
        if not within or (ranges.exceeds(span, within) and not preprocessing.windowed):
            raise JaxresError(
                f"A batch goes from {ranges.text(span)}, unlike the first. Give all on one scale, and the values of "
                "black and white with pixel_range=(LOW, HIGH)."
            )
        images = ranges.scaled(images, within)
    if images.shape[1:] == (*preprocessing.size, preprocessing.bands):
        return images
    return np.stack([preprocessing.fit(image) for image in images])


def _bounds(preprocessing: Preprocessing) -> ranges.Range:
    """The lowest and the highest value of the network's input; with `standardize`, the usual ones."""
    if preprocessing.standardize:
        return -3, 3
    mean = (
        preprocessing.mean if preprocessing.mean_image is None else np.mean(preprocessing.mean_image, (0, 1))
    )
    black, white = (np.subtract(value, mean) / np.array(preprocessing.std) for value in (0, 255))
    return float(black.min()), float(white.max())
