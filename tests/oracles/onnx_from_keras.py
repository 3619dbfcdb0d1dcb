"""Converts Keras networks with tf2onnx, each with Keras's logits: onnx_from_keras.py OUT NETWORK:OPSET..."""

import pathlib
import sys

import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras as keras
from tf_keras import layers


def small():
    """SAME padding, a gate, a padded shortcut and a softmax."""

    def unit(x, width, stride=1):
        return layers.BatchNormalization()(layers.Conv2D(width, 3, stride, "same")(x))

    image = keras.Input((None, None, 3))
    x = layers.ReLU()(unit(layers.Rescaling(0.5, -0.1)(image), 8, 2))
    x = layers.MaxPool2D(3, 2, "same")(x)
    y = unit(layers.ReLU(6.0)(unit(x, 8)), 8)
    gate = layers.Dense(4, "swish")(layers.GlobalAvgPool2D()(y))
    gate = layers.Reshape((1, 1, 8))(layers.Dense(8, "sigmoid")(gate))
    x = layers.ReLU()(x + y * gate)
    shortcut = tf.pad(layers.AvgPool2D(2, 2, "same")(x), [(0, 0), (0, 0), (0, 0), (4, 4)])
    x = layers.ReLU()(shortcut + unit(layers.ReLU()(unit(x, 16, 2)), 16))
    x = layers.BatchNormalization()(layers.GlobalAvgPool2D()(x))
    return keras.Model(image, layers.Dense(5, "softmax")(x))


def application(name):
    body = getattr(keras.applications, name)(include_top=False, weights=None, pooling="avg")
    return keras.Model(body.input, layers.Dense(5, "softmax")(body.output))


def write(folder, name, opset):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = small() if name == "small" else application(name)
    for weight in model.weights:
        if len(weight.shape) == 1:
            positive = "gamma" in weight.name or "variance" in weight.name
            weight.assign(rng.uniform(*((0.6, 1.2) if positive else (-0.2, 0.2)), weight.shape))
    size = (None, None) if name == "small" else (64, 64)
    signature = [tf.TensorSpec((None, *size, 3), name="x")]
    tf2onnx.convert.from_function(
        tf.function(model), signature, opset=int(opset), output_path=str(folder / "model.onnx")
    )
    model.layers[-1].activation, arrays = keras.activations.linear, {}
    for key, size in {"even": (64, 64), "odd": (75, 97)}.items():
        arrays[key] = rng.standard_normal((2, *size, 3), np.float32)
        arrays[f"{key}_logits"] = model(arrays[key]).numpy()
    np.savez(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        write(pathlib.Path(sys.argv[1]) / case.replace(":", "-"), *case.split(":"))
