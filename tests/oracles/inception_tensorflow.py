"""Writes Inception-ResNet-v2 with random weights, and its logits: inception_tensorflow.py OUT narrow|full.

`slim` is TensorFlow's own operations under TF-slim's names; `keras` is `keras.applications`.
"""

import contextlib
import pathlib
import sys

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.src.applications import inception_resnet_v2 as application
from keras.src.legacy.saving import legacy_h5_format

OUT, FULL = pathlib.Path(sys.argv[1]), sys.argv[2] == "full"
SHRINK, REPEATS = (1, (10, 20, 9)) if FULL else (16, (2, 1, 1))
CLASSES = 7
rng = np.random.default_rng(0)


def draw(name, shape):
    if len(shape) > 1:
        return rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype("f4")
    return (rng.uniform(0.6, 1.4, shape) if "variance" in name else rng.normal(0.1, 0.2, shape)).astype("f4")


def expect(folder, network, sizes):
    arrays = {}
    for key, size in sizes.items():
        arrays[key] = rng.standard_normal((1, *size, 3), "f4")
        arrays |= {f"{key}_{name}": value for name, value in network(arrays[key]).items()}
    (OUT / folder).mkdir(parents=True)
    np.savez(OUT / folder / "expected.npz", **arrays)


class Slim:
    def __init__(self, repeats):
        self.repeats, self.variables, self.scopes = repeats, {}, ["InceptionResnetV2"]

    @contextlib.contextmanager
    def scope(self, name):
        self.scopes.append(name)
        yield
        self.scopes.pop()

    def variable(self, name, *shape):
        name = "/".join([*self.scopes, name])
        if name not in self.variables:
            self.variables[name] = draw(name, shape)
        return self.variables[name]

    def conv(self, x, tag, width, stride=1, padding="SAME", kernel=None):
        kernel, width = kernel or map(int, tag[-3:].split("x")), width // SHRINK
        with self.scope(f"Conv2d_{tag}"):
            x = tf.nn.conv2d(x, self.variable("weights", *kernel, x.shape[3], width), stride, padding)
            norm = [
                self.variable(f"BatchNorm/{n}", width) for n in ("moving_mean", "moving_variance", "beta")
            ]
        return tf.nn.relu(tf.nn.batch_normalization(x, *norm, None, 0.001))

    def dense(self, x):
        x = tf.reshape(x, (len(x), -1))
        return x @ self.variable("Logits/weights", x.shape[1], CLASSES) + self.variable(
            "Logits/biases", CLASSES
        )

    def branch(self, number, x, *convs):
        with self.scope(f"Branch_{number}"):
            for tag, width in convs:
                x = self.conv(x, tag, width, *((2, "VALID") if tag.startswith("1a") else ()))
        return x

    def branches(self, x, *branches):
        return [self.branch(number, x, *convs) for number, convs in enumerate(branches)]

    def residual(self, x, name, scale, *branches):
        with self.scope(name):
            mixed = tf.concat(self.branches(x, *branches), 3)
            up = tf.nn.conv2d(
                mixed, self.variable("Conv2d_1x1/weights", 1, 1, mixed.shape[3], x.shape[3]), 1, "SAME"
            )
            return x + scale * (up + self.variable("Conv2d_1x1/biases", x.shape[3]))

    def repeat(self, x, name, count, scale, *branches):
        for number in range(1, count + 1):
            x = tf.nn.relu(self.residual(x, f"{name}_{number}", scale, *branches))
        return x

    def __call__(self, x):
        def pool(x):
            return tf.nn.max_pool2d(x, 3, 2, "VALID")

        x = self.conv(self.conv(x, "1a_3x3", 32, 2, "VALID"), "2a_3x3", 32, 1, "VALID")
        x = pool(self.conv(x, "2b_3x3", 64))
        x = pool(self.conv(self.conv(x, "3b_1x1", 80, 1, "VALID"), "4a_3x3", 192, 1, "VALID"))
        with self.scope("Mixed_5b"):
            long = [("0a_1x1", 64), ("0b_3x3", 96), ("0c_3x3", 96)]
            ends = self.branches(x, [("1x1", 96)], [("0a_1x1", 48), ("0b_5x5", 64)], long)
            x = tf.concat([*ends, self.branch(3, tf.nn.avg_pool2d(x, 3, 1, "SAME"), ("0b_1x1", 64))], 3)
        block35 = (
            [("1x1", 32)],
            [("0a_1x1", 32), ("0b_3x3", 32)],
            [("0a_1x1", 32), ("0b_3x3", 48), ("0c_3x3", 64)],
        )
        x = self.repeat(x, "Repeat/block35", self.repeats[0], 0.17, *block35)
        with self.scope("Mixed_6a"):
            ends = self.branches(x, [("1a_3x3", 384)], [("0a_1x1", 256), ("0b_3x3", 256), ("1a_3x3", 384)])
            x = tf.concat([*ends, pool(x)], 3)
        block17 = [("1x1", 192)], [("0a_1x1", 128), ("0b_1x7", 160), ("0c_7x1", 192)]
        x = self.repeat(x, "Repeat_1/block17", self.repeats[1], 0.10, *block17)
        with self.scope("AuxLogits"):
            aux = self.conv(tf.nn.avg_pool2d(x, 5, 3, "VALID"), "1b_1x1", 128)
            aux = self.dense(self.conv(aux, "2a_5x5", 768, 1, "VALID", aux.shape[1:3]))
        with self.scope("Mixed_7a"):
            long = [("0a_1x1", 256), ("0b_3x3", 288), ("1a_3x3", 320)]
            ends = self.branches(
                x, [("0a_1x1", 256), ("1a_3x3", 384)], [("0a_1x1", 256), ("1a_3x3", 288)], long
            )
            x = tf.concat([*ends, pool(x)], 3)
        block8 = [("1x1", 192)], [("0a_1x1", 192), ("0b_1x3", 224), ("0c_3x1", 256)]
        x = self.repeat(x, "Repeat_2/block8", self.repeats[2], 0.20, *block8)
        x = self.conv(self.residual(x, "Block8", 1.0, *block8), "7b_1x1", 1536)
        with self.scope("Logits"):
            return {"logits": self.dense(tf.nn.avg_pool2d(x, x.shape[1:3], 1, "VALID")), "aux_logits": aux}


def write_slim(folder, sizes, repeats, one_file):
    network = Slim(repeats)
    expect(folder, network, sizes)
    tensors = network.variables | {"global_step": np.int64(2**33)}
    path, names = str(OUT / folder / "model.ckpt"), list(tensors)
    values = list(map(tf.constant, tensors.values()))
    if one_file:
        tf.raw_ops.Save(filename=path, tensor_names=names, data=values)
    else:
        tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)


def shrink_application():
    conv, block = application.conv2d_bn, application.inception_resnet_block
    kept = dict(zip(("block35", "block17", "block8"), REPEATS, strict=True))

    def narrow(x, filters, *arguments, use_bias=False, **more):
        return conv(x, filters if use_bias else filters // SHRINK, *arguments, use_bias=use_bias, **more)

    def shallow(x, scale, block_type, block_idx, activation="relu"):
        if activation and block_idx > kept[block_type]:
            return x
        return block(x, scale, block_type, min(block_idx, kept[block_type] + 1), activation)

    application.conv2d_bn, application.inception_resnet_block = narrow, shallow


def write_keras(sizes):
    shrink_application()
    # As after an earlier model, the layers' numbers do not start at 0, nor at the same one.
    for _ in range(8):
        keras.layers.Conv2D(1, 1)
    keras.layers.BatchNormalization()
    options = {
        "classes": CLASSES,
        "classifier_activation": None,
        "input_tensor": keras.Input((None, None, 3)),
    }
    model = keras.applications.InceptionResNetV2(weights=None, **options)
    model.set_weights([draw(weight.name, weight.shape) for weight in model.weights])
    expect("keras", lambda x: {"logits": model([x])}, sizes)
    model.save_weights(OUT / "keras/model.weights.h5")
    with h5py.File(OUT / "keras/legacy.h5", "w") as file:  # The form of the released ImageNet weights.
        legacy_h5_format.save_weights_to_hdf5_group(file, model)
    if not FULL:
        model.save(OUT / "keras/whole.h5")
        model.save(OUT / "keras/whole.keras")


write_slim("slim", {"even": (300, 300), "odd": (299, 299)}, REPEATS, one_file=True)
if not FULL:
    write_slim("slim-224", {"even": (224, 224)}, (1, 1, 0), one_file=False)
write_keras({"even": (300, 300), "odd": (299, 299)} if FULL else {"even": (96, 96), "odd": (75, 109)})
