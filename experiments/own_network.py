"""Fills a network of your own from a file of weights alone, whose names no dialect knows.

    python experiments/own_network.py cifar10-resnet20.h5 models/resnet20

The file is that of SeHwanJoo/cifar10-ResNet-tensorflow, which publishes 91.52% on CIFAR-10's test set.
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxres
from jaxres import layers

RENAME = {
    "conv2d": "stem",
    "sequential": "stage1",
    "sequential_1": "stage2",
    "sequential_2": "stage3",
    "batch_normalization": "norm",
    "conv2d_1": "head",
}


class Unit(nn.Module):
    """A pre-activation block whose shortcut has no weights."""

    width: int
    first: bool

    @nn.compact
    def __call__(self, x: Any, train: bool) -> Any:
        extra = self.width - x.shape[-1]
        y = layers.Activation()(layers.BatchNorm(epsilon=1e-3, name="batchnorm_1")(x, train=train))
        x = y if self.first else x
        if extra:
            x = layers.Pad(channels=(extra // 2, extra // 2))(layers.AvgPool(2, 2, "same")(x))
        y = layers.Conv(self.width, 3, 2 if extra else 1, "same", name="conv1")(y)
        y = layers.Activation()(layers.BatchNorm(epsilon=1e-3, name="batchnorm_2")(y, train=train))
        return layers.Add()(x, layers.Conv(self.width, 3, 1, "same", name="conv2")(y))


class Stage(nn.Module):
    """Three units."""

    width: int

    @nn.compact
    def __call__(self, x: Any, train: bool) -> Any:
        for i in (1, 2, 3):
            x = Unit(self.width, (self.width, i) == (16, 1), name=f"res_net_unit_{i}")(x, train)
        return x


class Network(nn.Module):
    """ResNet-20. It is made of `jaxres.layers`, so it can be cut, exported and opened without this code."""

    @nn.compact
    def __call__(self, x: Any, train: bool = False) -> Any:
        x = layers.Conv(16, 3, 1, "same", name="stem")(x)
        for i, width in enumerate((16, 32, 64), start=1):
            x = Stage(width, name=f"stage{i}")(x, train)
        x = layers.Activation()(layers.BatchNorm(epsilon=1e-3, name="norm")(x, train=train))
        return layers.Dense(10, name="head")(layers.GlobalPool()(x))


def main(weights: str, out: str) -> None:
    """Restores the file into the network, and saves the model."""
    variables = jax.jit(Network().init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    model = jaxres.from_module(Network(), variables, size=32, mean=120.7076, std=64.1501)
    model, report = jaxres.restore(model, weights, rename=RENAME)
    print(report)
    jaxres.save(model, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
