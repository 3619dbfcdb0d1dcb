"""Writes ResNets as tensorpack does, with their logits in TensorFlow: tensorpack_models.py OUT KIND...

tensorpack itself needs TensorFlow 1, so only its names and its wiring are here.
"""

import pathlib
import sys

import numpy as np
import tensorflow as tf

DEPTHS = (1, 2)


class Network:
    """Draws each weight when it is first used."""

    def __init__(self, kind):
        self.kind, self.weights, self.rng = kind, {}, np.random.default_rng(0)

    def get(self, name, *shape):
        if name not in self.weights:
            positive = name.endswith(("gamma", "variance/EMA"))
            spread = np.prod(shape[:-1] or 25) ** -0.5
            values = self.rng.uniform(0.5, 1.3, shape) if positive else self.rng.normal(0, spread, shape)
            self.weights[name] = values.astype("f4")
        return self.weights[name]

    def conv(self, x, name, width, kernel, stride=1, padding="SAME"):
        return tf.nn.conv2d(x, self.get(f"{name}/W", kernel, kernel, x.shape[-1], width), stride, padding)

    def norm(self, x, name):
        leaves = ("mean/EMA", "variance/EMA", "beta", "gamma")
        return tf.nn.batch_normalization(x, *(self.get(f"{name}/bn/{n}", x.shape[-1]) for n in leaves), 1e-5)

    def dense(self, x, name, width):
        return tf.matmul(x, self.get(f"{name}/W", x.shape[-1], width)) + self.get(f"{name}/b", width)

    def block(self, x, name, width, stride, first):
        preact = "preact" in self.kind
        if "basic" in self.kind:
            plan = [(width, 3, stride), (width, 3, 1)]
        else:
            early, late = (stride, 1) if self.kind == "caffe" else (1, stride)
            plan = [(width, 1, early), (width, 3, late), (4 * width, 1, 1)]
        y = tf.nn.relu(self.norm(x, f"{name}/preact")) if preact and not first else x
        for i, step in enumerate(plan, start=1):
            y = self.conv(y, f"{name}/conv{i}", *step)
            if i < len(plan):
                y = tf.nn.relu(self.norm(y, f"{name}/conv{i}"))
            elif not preact:
                y = self.norm(y, f"{name}/conv{i}")
        if self.kind == "se":
            gate = tf.nn.relu(self.dense(tf.reduce_mean(y, (1, 2)), f"{name}/fc1", width // 2))
            y *= tf.sigmoid(self.dense(gate, f"{name}/fc2", 4 * width))[:, None, None]
        if x.shape[-1] != y.shape[-1]:
            x = self.conv(x, f"{name}/convshortcut", y.shape[-1], 1, stride)
            x = x if preact else self.norm(x, f"{name}/convshortcut")
        return x + y if preact else tf.nn.relu(x + y)

    def __call__(self, x):
        if self.kind == "caffe":
            x = self.conv(tf.pad(x, [(0, 0), (3, 2), (3, 2), (0, 0)]), "conv0", 4, 7, 2, "VALID")
            x += self.get("conv0/b", 4)
        else:
            x = self.conv(x, "conv0", 4, 7, 2)
        x = tf.nn.max_pool2d(tf.nn.relu(self.norm(x, "conv0")), 3, 2, "SAME")
        for group, depth in enumerate(DEPTHS):
            for i in range(depth):
                x = self.block(x, f"group{group}/block{i}", 4 << group, 2 if group and not i else 1, not i)
            if "preact" in self.kind:
                x = tf.nn.relu(self.norm(x, f"group{group}/bnlast"))
        return self.dense(tf.reduce_mean(x, (1, 2)), "linear", 5)


for kind in sys.argv[2:]:
    network, arrays, folder = Network(kind), {}, pathlib.Path(sys.argv[1])
    for key, size in {"even": (32, 32), "odd": (43, 37)}.items():
        arrays[key] = network.rng.standard_normal((2, *size, 3)).astype("f4")
        arrays[f"{key}_logits"] = network(tf.constant(arrays[key])).numpy()
    np.savez(folder / f"{kind}-expected.npz", **arrays)
    ending = "" if kind == "caffe" else ":0"
    np.savez_compressed(folder / f"{kind}.npz", **{name + ending: w for name, w in network.weights.items()})
