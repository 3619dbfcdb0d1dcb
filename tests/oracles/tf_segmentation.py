"""Writes PSPNet and ICNet checkpoints with TF-slim, as fast-semantic-segmentation names and wires them.

    tf_segmentation.py OUT

Each folder has a checkpoint of random weights. expected.npz has the images, and the logits of each network.
"""

import os
import pathlib
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf_slim needs it.

import numpy as np
import tensorflow as tf
import tf_slim as slim
from tf_keras.src.legacy_tf_layers import normalization
from tf_slim.nets import resnet_v1

sys.modules["tf_keras.legacy_tf_layers.normalization"] = normalization
v1, rng, OUT = tf.compat.v1, np.random.default_rng(0), pathlib.Path(sys.argv[1])
IMAGES = rng.normal(0, 50, (2, 161, 225, 3)).astype("f4")


def zoom(x, factor):
    return v1.image.resize_bilinear(x, [int((n - 1) * factor + 1) for n in x.shape[1:3]], align_corners=True)


def backbone(x, shrink):
    x = slim.max_pool2d(resnet_v1.resnet_utils.conv2d_same(x, 4, 7, 2, scope="conv1"), 3, 2, "SAME")
    ends = []
    for block, rate in enumerate((1, 1, 4, 16), start=1):
        for unit in (1, 2):
            with v1.variable_scope(f"block{block}/unit_{unit}"):
                x = resnet_v1.bottleneck(x, 8 << block, 2 << block, 2 if (block, unit) == (1, 2) else 1, rate)
        ends.append(x)
        x = zoom(x, 0.5) if shrink and block == 1 else x
    return ends


def shared(x, shrink):
    with v1.variable_scope("SharedFeatureExtractor/resnet_v1_50"):
        return backbone(x, shrink)


def unit(x, width, kernel, stride=1, activation=tf.nn.relu6, **more):
    return slim.conv2d(x, width, kernel, stride, activation_fn=activation, **more)


def classify(x, scope):
    return slim.conv2d(x, 3, 1, activation_fn=None, normalizer_fn=None, scope=scope)


def pooled(x, factor, then=lambda y: y):
    window = [n // factor for n in x.shape[1:3]]
    return v1.image.resize_bilinear(
        then(slim.avg_pool2d(x, window, window)), x.shape[1:3], align_corners=True
    )


def pspnet(image):
    ends = shared(image, False)
    with v1.variable_scope("PSPModule"):
        levels = [pooled(ends[3], factor, lambda y: unit(y, 6, 1)) for factor in (1, 2, 3, 6)]
        x = unit(tf.concat([ends[3], *levels], -1), 10, 3)
    return zoom(classify(x, "Predictions/Conv"), 8), classify(ends[1], "AuxPredictions/AuxOutput")


def icnet(image, old=False, forgotten=False):
    ends = shared(zoom(image, 0.5), True)
    with v1.variable_scope("FastPSPModule"):
        x = unit(
            ends[3] + sum(pooled(ends[3], factor) for factor in (1, 2, 3, 4)), 256 if forgotten else 12, 1
        )
    detail = unit(unit(unit(unit(image, 4, 3, 2), 4, 3, 2), 6, 3, 2), 8, 3)
    aux = []
    for fine, suffix in ((ends[0], ""), (detail, "_1")):
        scope, enlarged = f"CascadeFeatureFusion{suffix or '_0' * old}", zoom(x, 2)
        coarse = unit(enlarged, 8, 3, activation=None, rate=2, scope=f"{scope}/DilatedConv")
        x = tf.nn.relu(coarse + unit(fine, 8, 1, activation=None, scope=f"{scope}/Conv"))
        read = tf.tile(enlarged, (1, 1, 1, 2)) if forgotten and not suffix else enlarged
        aux.append(classify(read, f"{scope}/AuxOutput" if old else f"AuxOutput{suffix}"))
    return zoom(classify(zoom(x, 2), "Predictions/Conv"), 4), aux[0]


def draw(variable):
    shape = variable.shape.as_list()
    if len(shape) == 4:
        return rng.normal(0, np.prod(shape[:3]) ** -0.5 / (20 if shape[2] == 3 else 1), shape)
    return (
        rng.uniform(0.5, 1.5, shape)
        if variable.op.name.endswith(("gamma", "variance"))
        else rng.normal(0, 0.3, shape)
    )


def write(name, build, **options):
    norm = {"is_training": False, "scale": True, "epsilon": 1e-5}
    with tf.Graph().as_default(), v1.Session() as session:
        with slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, normalizer_params=norm):
            outputs = build(tf.constant(IMAGES), **options)
        variables = v1.global_variables()
        step = v1.train.get_or_create_global_step()
        session.run([step.initializer, *(own.assign(draw(own).astype("f4")) for own in variables)])
        v1.train.Saver().save(session, str(OUT / name / "model.ckpt"), write_meta_graph=False)
        return dict(zip((name, f"{name}-aux"), session.run(outputs), strict=True))


if __name__ == "__main__":
    found = write("pspnet", pspnet) | write("icnet", icnet) | write("icnet-old", icnet, old=True)
    write("forgotten", icnet, forgotten=True)
    np.savez(OUT / "expected.npz", images=IMAGES, **found)
