"""Random changes of colour, and RandAugment. Each takes and gives uint8 RGB or grey, height x width x bands."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

# The principal components of ImageNet's colours, on a scale of 0 to 1 (Krizhevsky et al. 2012).
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
OPERATIONS = (
    *("identity", "autocontrast", "equalize", "posterize", "solarize", "rotate"),
    *("shear-x", "shear-y", "translate-x", "translate-y", *_ENHANCERS),
)
_OPERATIONS_EACH = 2
STRONGEST = 30


def jitter(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Multiplies brightness, contrast and saturation by 1 +- `strength`, in a random order."""
    picture = _picture(pixels)
    for name in rng.permutation(["brightness", "contrast", "saturation"]):
        picture = _ENHANCERS[name](picture).enhance(rng.uniform(1 - strength, 1 + strength))
    return np.atleast_3d(np.asarray(picture))


def lighting(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Adds one colour to all pixels, drawn along the principal components."""
    shift = 255 * _EIGENVECTORS @ (rng.normal(0, deviation, 3) * _EIGENVALUES)
    shift = shift if pixels.shape[2] == 3 else shift.mean()
    lit: np.ndarray = (pixels + np.round(shift).astype(np.int16)).clip(0, 255).astype(np.uint8)
    return lit


def randaugment(pixels: np.ndarray, magnitude: float, rng: np.random.Generator) -> np.ndarray:
    """Two of the operations of Cubuk et al. 2020, at a magnitude of up to 30, with torchvision's ranges."""
    for name in rng.choice(OPERATIONS, _OPERATIONS_EACH):
        pixels = operate(pixels, name, magnitude / STRONGEST * rng.choice((-1, 1)))
    return pixels


def operate(pixels: np.ndarray, name: str, level: float) -> np.ndarray:
    """One operation, at a level from -1 to 1."""
    picture = _picture(pixels)
    reach = 150 / 331 * level
    affine = {
        "shear-x": (1, 0.3 * level, 0, 0, 1, 0),
        "shear-y": (1, 0, 0, 0.3 * level, 1, 0),
        "translate-x": (1, 0, -int(reach * picture.width), 0, 1, 0),
        "translate-y": (1, 0, 0, 0, 1, -int(reach * picture.height)),
    }
    if name in affine:
        picture = picture.transform(picture.size, Image.Transform.AFFINE, affine[name])
    elif name in _ENHANCERS:
        picture = _ENHANCERS[name](picture).enhance(1 + 0.9 * level)
    elif name == "rotate":
        picture = picture.rotate(30 * level)
    elif name == "posterize":
        picture = ImageOps.posterize(picture, 8 - round(4 * abs(level)))
    elif name == "solarize":
        picture = ImageOps.solarize(picture, int(np.ceil(255 * (1 - abs(level)))))
    elif name != "identity":
        picture = ImageOps.equalize(picture) if name == "equalize" else ImageOps.autocontrast(picture)
    return np.atleast_3d(np.asarray(picture))


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
