"""The ways in which people scale a network's input."""

from typing import Any

from jaxres.preprocessing import Preprocessing

_CIFAR10_MEAN = (125.307, 122.961, 113.8575)
_COLOUR: dict[str, tuple[Any, Any]] = {
    "ImageNet's mean and deviation": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "ImageNet's mean": ((123.68, 116.78, 103.94), 1.0),
    "CIFAR-10's mean and deviation": (_CIFAR10_MEAN, (62.993, 62.089, 66.705)),
    "CIFAR-10's mean, and the deviation within its images": (_CIFAR10_MEAN, (51.5865, 50.847, 51.255)),
    "CIFAR-100's mean and deviation": ((129.304, 124.07, 112.434), (68.17, 65.392, 70.418)),
    "CIFAR-10's mean and deviation over all colours": (120.7076, 64.1501),
    "CIFAR-10's mean, over 255": (_CIFAR10_MEAN, 255.0),
}
_GREY: dict[str, tuple[Any, Any]] = {
    "MNIST's mean and deviation": (33.3285, 78.5655),
    "Fashion-MNIST's mean and deviation": (72.94, 90.02),
}
_ANY: dict[str, tuple[Any, Any]] = {
    "0 to 1": (0.0, 255.0),
    "-1 to 1": (127.5, 127.5),
    "0 to 255": (0.0, 1.0),
}


def usual(preprocessing: Preprocessing) -> dict[str, Preprocessing]:
    """By name, the preprocessing with each common mean and deviation. It keeps its channel order."""
    bands, order = preprocessing.bands, -1 if preprocessing.channels == "bgr" else 1

    def each(values: Any) -> tuple[float, ...]:
        return values[::order] if isinstance(values, tuple) else (values,) * bands

    return {
        name: preprocessing.replace(mean=each(mean), std=each(std), mean_image=None, standardize=False)
        for name, (mean, std) in ({1: _GREY, 3: _COLOUR}.get(bands, {}) | _ANY).items()
    }
