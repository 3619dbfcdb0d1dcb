"""Freezes networks, each with TensorFlow's output: tf_graphs.py OUT CASE...

A case is a function here, `keras2` or `keras3`, or one of those two with a colon and an application.
tf_checkpoints.py writes the quick cases, since importing TensorFlow takes longer than they do.
"""

import pathlib
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1, rng = tf.compat.v1, np.random.default_rng(0)
QUICK = "slim switched home_made assorted flat planes training unknown keras2"
SIZES = {"even": (32, 32), "odd": (37, 41)}


def weight(*shape, name="weights"):
    values = rng.normal(0, np.prod(shape[:-1]) ** -0.5 if shape[1:] else 0.2, shape)
    return v1.Variable(values.astype("f4"), name=name, use_resource=False)


def statistics(width):
    """Scale, offset, mean and variance."""
    positive = [v1.Variable(rng.uniform(0.6, 1.4, width).astype("f4"), use_resource=False) for _ in range(2)]
    return positive[0], weight(width, name="beta"), weight(width, name="mean"), positive[1]


def conv(x, width, stride=1, size=3):
    return tf.nn.conv2d(x, weight(size, size, x.shape[-1], width), stride, "SAME")


def dense(x, width):
    return tf.matmul(x, weight(x.shape[-1], width)) + weight(width, name="biases")


def resnet(x, norm, activation):
    """Two stages. The second's shortcut pools and pads."""
    x = activation(norm(conv(x, 4)))
    x = activation(x + norm(conv(activation(norm(conv(x, 4))), 4)))
    shortcut = tf.pad(tf.nn.avg_pool2d(x, 2, 2, "SAME"), [(0, 0), (0, 0), (0, 0), (2, 2)])
    return activation(norm(conv(activation(norm(conv(x, 8, 2))), 8)) + shortcut)


def unfused(x):
    scale, offset, mean, variance = statistics(x.shape[-1])
    return tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)


def image(*shape, dtype="float32"):
    return v1.placeholder(dtype, shape or (None, None, None, 3), "x")


def switched():
    """Batch norm and dropout under a flag that has a default, and a choice of a class at the end."""
    training = v1.placeholder_with_default(False, (), "keras_learning_phase")

    def norm(x):
        given = statistics(x.shape[-1])
        return tf.cond(
            training,
            lambda: v1.nn.fused_batch_norm(x, *given[:2])[0],
            lambda: tf.raw_ops.FusedBatchNorm(
                **dict(zip(("x", "scale", "offset", "mean", "variance"), (x, *given), strict=True)),
                is_training=False,
            )[0],
        )

    x = tf.reduce_mean(resnet(image(), norm, tf.nn.relu), (1, 2))
    logits = dense(tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x), 5)
    return logits, tf.argmax(tf.nn.softmax(logits), 1)


def home_made():
    """Bytes, scaled in the graph; batch norm and leaky ReLU by hand; dropouts whose rate is an input; a loss."""
    keep = v1.placeholder("float32", (), "keep")

    def norm(x):
        scale, offset, mean, variance = statistics(x.shape[-1])
        return scale * (x - mean) / tf.sqrt(variance + 1e-5) + offset

    x = tf.cast(image(dtype="uint8"), "float32")[..., ::-1] / 127.5 - 1
    x = tf.reduce_mean(resnet(x, norm, lambda x: tf.maximum(0.1 * x, x)), (1, 2))
    x = tf.nn.relu(dense(v1.nn.dropout(x, rate=1 - keep), 6))
    logits = dense(x / keep * tf.floor(keep + (tf.random.uniform(tf.shape(x)) * 1 + 0)), 5)
    loss = tf.nn.softmax_cross_entropy_with_logits(v1.placeholder("float32", (None, 5)), logits)
    return logits, tf.reduce_mean(loss)


def assorted():
    """No ResNet: dilated and depthwise convolutions, weights in bytes, old Keras's ReLU6, slices and joins."""
    x = tf.clip_by_value(tf.nn.relu(4 * unfused(conv(image(), 6, 2, 5))), 0, 6)
    x = tf.nn.elu(tf.nn.atrous_conv2d(x, weight(3, 3, 6, 6), 3, "SAME"))
    x = tf.nn.swish(tf.nn.depthwise_conv2d(x, weight(3, 3, 6, 2), [1] * 4, "SAME", dilations=(2, 2)))
    first, second = tf.split(tf.nn.max_pool2d(x, 3, 2, "VALID"), 2, 3)
    codes = tf.constant(rng.integers(0, 256, (3, 3, 6, 4), "u1"), tf.quint8)
    second = tf.nn.conv2d(
        second,
        tf.quantization.dequantize(codes, -0.31, 0.27, "MIN_FIRST"),
        1,
        [(0, 0), (2, 0), (1, 1), (0, 0)],
    )
    x = tf.concat([tf.clip_by_value(9 * first, 0, 6), tf.nn.leaky_relu(second), first[..., 1:3]], -1)[
        :, ::2, ::2
    ]
    x = tf.reduce_max(tf.tanh(tf.concat([x, tf.zeros_like(x)], 3) / 4), (1, 2), keepdims=True)
    logits = tf.squeeze(tf.nn.bias_add(conv(x, 5, size=1), weight(5)), (1, 2))
    return logits, logits


def flat():
    """Pixels in a row, a flattened map and one sigmoid."""
    x = tf.nn.relu(conv(tf.reshape(image(None, 32 * 32 * 3), (-1, 32, 32, 3)), 2, 4))
    x = tf.reshape(x, (-1, tf.reduce_prod(tf.shape(x)[1:])))
    probability = tf.sigmoid(tf.matmul(x, weight(128, 1)) + weight(1))
    return probability, probability


def planes():
    """NCHW, which not every CPU build runs, so the expected output is that of its NHWC twin."""
    x, kernel, bias, given = image(), weight(3, 3, 3, 4), weight(4), statistics(4)

    def network(x, layout):
        y = tf.nn.bias_add(tf.nn.conv2d(x, kernel, (2, 1), "SAME", layout), bias, layout)
        y = v1.nn.fused_batch_norm(y, *given, data_format=layout, is_training=False)[0]
        y = tf.nn.max_pool2d(tf.nn.relu6(y), (3, 2), 2, "SAME", layout)
        return tf.matmul(tf.reduce_mean(y, (layout.index("H"), layout.index("W"))), head)

    head = weight(4, 5)
    return network(x, "NHWC"), network(tf.transpose(x, (0, 3, 1, 2)), "NCHW")


def training():
    logits = dense(tf.reduce_mean(v1.nn.fused_batch_norm(conv(image(), 4), *statistics(4)[:2])[0], (1, 2)), 5)
    return logits, logits


def unknown():
    x = tf.nn.local_response_normalization(conv(image(), 4))
    return x, x


def slim():
    """It needs the Keras that tf_checkpoints.py sets up."""
    import tf_slim
    from tf_slim.nets import resnet_v1

    blocks = [resnet_v1.resnet_v1_block(f"block{i}", 4 * i, 2, 3 - i) for i in (1, 2)]
    with tf_slim.arg_scope(resnet_v1.resnet_arg_scope()):
        logits, ends = resnet_v1.resnet_v1(image(), blocks, 5, False, output_stride=4, scope="resnet_v1_14")
    return tf.squeeze(logits, (1, 2)), ends["predictions"]


def randomised(variable):
    positive = "gamma" in variable.name or "variance" in variable.name
    return rng.uniform(*((0.6, 1.2) if positive else (-0.2, 0.2)), variable.shape).astype("f4")


def write_graph(folder, build):
    """Freezes what `build` returns second, and runs what it returns first."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        expected, output = build()
        session.run(v1.global_variables_initializer())
        for variable in v1.global_variables() if build is slim else ():
            if len(variable.shape) == 1:
                variable.load(randomised(variable))
        (folder / "unfrozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), [output.op.name])
        (folder / "model.pb").write_bytes(frozen.SerializeToString())
        arrays, x = {}, graph.get_tensor_by_name("x:0")
        for key, size in SIZES.items():
            shape = (2, *(SIZES["even"] if build is flat else size), 3)
            images = rng.integers(0, 256, shape) if x.dtype == "uint8" else rng.standard_normal(shape)
            fed = {x: images.reshape(2, -1) if build is flat else images}
            fed |= {"keep:0": 1} if build is home_made else {}
            arrays |= {key: images.astype("f4"), f"{key}_logits": session.run(expected, fed)}
    np.savez(folder / "expected.npz", **arrays)


def write_keras(folder, version, application=""):
    """As TensorFlow 2 freezes a model of Keras 2 or 3."""
    keras = __import__({"keras2": "tf_keras", "keras3": "keras"}[version])
    layers = keras.layers
    keras.utils.set_random_seed(0)

    def unit(x, width, stride=1, size=3):
        return layers.BatchNormalization()(layers.Conv2D(width, size, stride, "same")(x))

    if application:
        body = getattr(keras.applications, application)(include_top=False, weights=None)
        start, x = body.input, body.output
    else:
        start = keras.Input((None, None, 3))
        x = layers.ReLU()(unit(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, -0.1)(start)), 4, 2))
        y = unit(layers.ReLU(6.0)(unit(x, 8, 2)), 8)
        gate = layers.Dense(8, "sigmoid")(layers.Dense(4, "swish")(layers.GlobalAvgPool2D()(y)))
        x = layers.ReLU()(unit(x, 8, 2, 1) + y * layers.Reshape((1, 1, 8))(gate))
    x = layers.Dropout(0.5)(layers.BatchNormalization()(layers.GlobalAvgPool2D()(x)))
    logits = layers.Dense(5)(x)
    model = keras.Model(start, layers.Softmax()(logits))
    for variable in model.weights:
        if len(variable.shape) == 1:
            variable.assign(randomised(variable))
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((None, 32, 32, 3)))
    (folder / "unfrozen.pb").write_bytes(function.graph.as_graph_def().SerializeToString())
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "model.pb").write_bytes(frozen.SerializeToString())
    arrays = {key: rng.standard_normal((2, *size, 3), "f4") for key, size in SIZES.items()}
    outputs = {f"{key}_logits": keras.Model(start, logits)(images) for key, images in arrays.items()}
    np.savez(folder / "expected.npz", **arrays, **outputs)


def write_released(folder, data):
    """The real MobileNet's features, for the first photo of each class of CIFAR-10."""
    paths = [min(kind.iterdir()) for kind in sorted((data / "cifar10/test").iterdir())]
    pixels = tf.image.resize([tf.io.decode_image(path.read_bytes(), 3) for path in paths], (128, 128))
    images = pixels.numpy() / 127.5 - 1
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString((data / "wild/frozen-mobilenet.pb").read_bytes()), name="")
        np.savez(
            folder / "released.npz", images=images, features=session.run("output_0:0", {"input_1:0": images})
        )


def write(out, cases):
    for case in cases:
        name, *application = case.split(":")
        folder = out / case.replace(":", "-")
        folder.mkdir(parents=True)
        if name.startswith("keras"):
            write_keras(folder, name, *application)
        else:
            v1.disable_control_flow_v2()
            write_graph(folder, globals()[name])
            v1.enable_control_flow_v2()


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]), sys.argv[2:])
