"""Writes TensorFlow checkpoints, and what TensorFlow makes of them: tf_checkpoints.py OUT narrow|full [DATA].

OUT/files holds each kind of file, with its tensors in expected.npz. Every other folder holds a ResNet with
random weights, and its logits. slim's are built by tf_slim; the others are TensorFlow's operations under
their project's names. With DATA, OUT/released.npz holds the logits of the real official ResNet-32 there.
"""

import collections
import functools
import os
import pathlib
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf_slim needs it.

import numpy as np
import tensorflow as tf
import tf_graphs
import tf_slim as slim
from tf_keras.src.legacy_tf_layers import normalization
from tf_slim.nets import resnet_v1, resnet_v2

# TensorFlow looks for slim's batch norm under the name that it has in tf_keras's source tree.
sys.modules["tf_keras.legacy_tf_layers.normalization"] = normalization

OUT, FULL = pathlib.Path(sys.argv[1]), sys.argv[2] == "full"
WIDTH, DEPTHS, CLASSES = (64, (3, 4, 6, 3), 1000) if FULL else (4, (2, 2), 7)
SIZES = {"even": (224, 224), "odd": (225, 193)} if FULL else {"even": (48, 48), "odd": (47, 61)}
v1, rng = tf.compat.v1, np.random.default_rng(0)


def folder(name):
    (OUT / name).mkdir(parents=True)
    return OUT / name


def save(path, tensors, version, slices=None):
    names, values = [name for name, _ in tensors], [tf.constant(value) for _, value in tensors]
    slices = slices or [""] * len(names)
    if version == 1:
        tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=slices, data=values)
    else:
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=slices, tensors=values)


def expect_tensors(where, tensors):
    """npz has no bfloat16, so each tensor is stored as its bytes, under its name, dtype and shape."""
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    np.savez(
        where / "expected.npz",
        **{f"{name} {a.dtype} {a.shape}": np.frombuffer(a.tobytes(), "u1") for name, a in arrays.items()},
    )


def write_types():
    both = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "bool"]
    both += ["complex64", "complex128"]
    for version, kinds in ((1, both), (2, [*both, "bfloat16", "uint32", "uint64"])):
        tensors = {"scalar": np.int64(-(2**40)), "naïve/name": np.float32([1, np.nan, -np.inf])}
        for kind in kinds:
            dtype = tf.as_dtype(kind)
            tensors[kind] = rng.normal(0, 50, (2, 3)).astype(dtype.as_numpy_dtype)
            if dtype.is_integer:
                tensors[kind] = np.array([[dtype.min, 0, 1], [2, 3, dtype.max]], kind)
            if dtype.is_complex:
                tensors[kind] *= 1 + 2j
        tensors["empty"] = np.zeros((0, 3), "f4")
        where = folder(f"files/types-v{version}")
        save(where / "model.ckpt", [*tensors.items(), ("words", [b"left", b"out"])], version)
        expect_tensors(where, tensors)


def write_slices():
    grid = rng.standard_normal((200, 3), "f4")
    parts = {"0,70:0,1": grid[:70, :1], "0,70:1,2": grid[:70, 1:], "70,130:-": grid[70:]}
    for version in (1, 2):
        where, pieces = folder(f"files/slices-v{version}"), [("grid", part) for part in parts.values()]
        save(where / "model.ckpt", pieces, version, [f"200 3 {part}" for part in parts])
        expect_tensors(where, {"grid": grid})


def write_blocks():
    """Enough for a V1 file's and an index's tables to have several blocks."""
    tensors = {f"{i}/{rng.bytes(300).hex()}": rng.standard_normal(i % 200, "f4") for i in range(600)}
    for version in (1, 2):
        where = folder(f"files/blocks-v{version}")
        save(where / "model.ckpt", tensors.items(), version)
        expect_tensors(where, tensors)


def write_training_folder(version):
    """A Saver's own work: two steps, a shard for each of two devices, and a variable partitioned over both."""
    where = folder(f"files/saver-v{version}")
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        devices = iter(("/cpu:0", "/cpu:1") * 9)
        with v1.device(lambda op: next(devices) if op.type == "VarHandleOp" else op.device):
            table = v1.get_variable("table", (7, 3), partitioner=v1.fixed_size_partitioner(3))
            v1.get_variable("dense/kernel", (3, 2))
            step = v1.train.get_or_create_global_step()
        saver = v1.train.Saver(sharded=True, write_version=version)
        for number in (900, 1000):
            session.run(v1.global_variables_initializer())
            session.run(step.assign(number))
            saver.save(session, str(where / "model.ckpt"), number)
        whole = {v.op.name: v for v in v1.global_variables() if "part_" not in v.name}
        expect_tensors(where, session.run(whole | {"table": tf.convert_to_tensor(table)}))


def write_saved_model():
    module = tf.Module()
    module.kernel, module.inner = tf.Variable(rng.standard_normal((3, 2), "f4")), tf.Module()
    module.inner.count = tf.Variable(5)
    where = folder("files/saved-model")
    tf.saved_model.save(module, str(where))
    named = {"kernel": module.kernel, "inner/count": module.inner.count}
    expect_tensors(where, {f"{name}/.ATTRIBUTES/VARIABLE_VALUE": v.numpy() for name, v in named.items()})


def draw(name, shape):
    if len(shape) > 1:
        return rng.normal(0, np.sqrt(1.5 / np.prod(shape[:-1])), shape).astype("f4")
    if name.endswith(("variance", "sigma")):
        return rng.uniform(0.5, 1.5, shape).astype("f4")
    return rng.normal(0.8 if name.endswith("gamma") else 0.1, 0.15, shape).astype("f4")


def write_network(name, variables, logits, file="model.ckpt", version=2, extra=None):
    where, arrays = folder(name), {}
    for key, size in SIZES.items():
        arrays[key] = rng.standard_normal((2, *size, 3), "f4")
        arrays[f"{key}_logits"] = np.asarray(logits(arrays[key]))
    np.savez(where / "expected.npz", **arrays)
    save(where / file, (variables | (extra or {})).items(), version)


class Network:
    """Operations whose variables are drawn when they are first named."""

    def __init__(self, leaves, epsilon, padding="SAME", variables=None):
        self.leaves, self.epsilon, self.padding, self.variables = leaves, epsilon, padding, variables or {}

    def variable(self, name, *shape):
        if name not in self.variables:
            self.variables[name] = draw(name, shape)
        return self.variables[name]

    def conv(self, x, scope, size, width, stride=1):
        kernel = self.variable(f"{scope}/{self.leaves[0]}", size, size, x.shape[3], width)
        if self.padding == "SAME":
            return tf.nn.conv2d(x, kernel, stride, "SAME")
        return tf.nn.conv2d(tf.pad(x, [[0, 0], *[[size // 2] * 2] * 2, [0, 0]]), kernel, stride, "VALID")

    def norm(self, x, scope):
        values = [
            self.variable(f"{scope}/{leaf}", x.shape[3]) for leaf in (*self.leaves[1:], "beta", "gamma")
        ]
        return tf.nn.batch_normalization(x, *values, self.epsilon)

    def classify(self, x, weights, biases, classes=CLASSES):
        return tf.reduce_mean(x, (1, 2)) @ self.variable(weights, x.shape[3], classes) + self.variable(
            biases, classes
        )

    def write(self, name, function, **options):
        write_network(name, self.variables, functools.partial(function, self), **options)


def units(bottleneck, width=WIDTH):
    """Each unit's stage and place from 0, its stride, and its kernel sizes and widths."""
    for stage, depth in enumerate(DEPTHS):
        inner = width << stage
        convs = [(1, inner), (3, inner), (1, 4 * inner)] if bottleneck else [(3, inner)] * 2
        yield from ((stage, unit, 2 if stage and not unit else 1, convs) for unit in range(depth))


def pool(x):
    return tf.nn.max_pool2d(x, 3, 2, "SAME")


def caffe_pool(x):
    """Rounding up is one more row and column that never win."""
    return tf.nn.max_pool2d(
        tf.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]], constant_values=-np.inf), 3, 2, "VALID"
    )


def post_activation(net, x, bottleneck, scopes):
    """Units that stride in their first convolution. `scopes` gets a layer's place; its number 0 projects."""
    for stage, unit, stride, convs in units(bottleneck):

        def layer(x, number, size, width, stride, place=(stage, unit)):
            conv, norm = scopes(*place, number)
            x = net.conv(x, conv, size, width, stride)
            return net.norm(x, norm) if norm else x

        y = x
        for number, conv in enumerate(convs, 1):
            y = layer(tf.nn.relu(y), number, *conv, stride if number == 1 else 1)
        if stride > 1 or x.shape[3] != y.shape[3]:
            x = layer(x, 0, 1, y.shape[3], stride)
        x = tf.nn.relu(x + y)
    return x


def ry(net, x, bottleneck=True, small=False, pool=pool):
    def scopes(stage, unit, number):
        layer = ("shortcut", *("abc" if bottleneck else "AB"))[number]
        return (f"scale{stage + (1 if small else 2)}/block{unit + 1}/{layer}",) * 2

    x = tf.nn.relu(net.norm(net.conv(x, "scale1", *((3, WIDTH) if small else (7, WIDTH, 2))), "scale1"))
    x = post_activation(net, x if small else pool(x), bottleneck, scopes)
    return net.classify(x, "fc/weights", "fc/biases")


def dalgu90(net, x, repository):
    def scopes(stage, unit, number):
        if repository == "1k":
            scope = f"res{stage + 2}{chr(97 + unit)}/branch{('1', '2a', '2b', '2c')[number]}"
            return f"{scope}/conv", f"{scope}/bn"
        scope = f"conv{stage + 2}_{unit + 1}"
        if repository == "r18" and not number:
            return f"{scope}/shortcut", None
        return f"{scope}/conv_{number or 'shortcut'}", f"{scope}/bn_{number or 'shortcut'}"

    x = pool(tf.nn.relu(net.norm(net.conv(x, "conv1/conv", 7, WIDTH, 2), "conv1/bn")))
    head = "fc1000/fc" if repository == "1k" else "logits/fc"
    return net.classify(
        post_activation(net, x, repository != "r18", scopes), f"{head}/weights", f"{head}/biases"
    )


def wrn(net, x, k):
    x = net.conv(x, "init_conv", 3, WIDTH)
    for stage, unit, stride, [(_, width), _] in units(False, WIDTH * k):
        scope = f"unit_{stage + 1}_{unit}"
        y = tf.nn.relu(net.norm(x, f"{scope}/bn_1"))
        if not unit:
            x = y if width == y.shape[3] else net.conv(y, f"{scope}/shortcut", 1, width, stride)
        y = tf.nn.relu(net.norm(net.conv(y, f"{scope}/conv_1", 3, width, stride), f"{scope}/bn_2"))
        x += net.conv(y, f"{scope}/conv_2", 3, width)
    return net.classify(tf.nn.relu(net.norm(x, "unit_last/bn")), "logits/fc/weights", "logits/fc/biases")


def official(net, x, version, bottleneck, small=False, prefix="resnet_model/", layout=None, classes=CLASSES):
    made = collections.Counter()

    def scope(kind):
        made[kind] += 1
        return prefix + (f"{kind}_{made[kind] - 1}" if made[kind] > 1 else kind)

    def conv(x, *shape):
        x = net.conv(x, scope("conv2d"), *shape)
        return norm(x) if version == 1 else x

    def norm(x):
        return net.norm(x, scope("batch_normalization"))

    def activate(x):
        return tf.nn.relu(norm(x) if version == 2 else x)

    layout = layout or list(units(bottleneck))
    x = conv(x, 3, layout[0][3][0][1]) if small else conv(x, 7, WIDTH, 2)
    x = tf.nn.relu(x) if version == 1 else x
    x = x if small else pool(x)
    for _, unit, stride, convs in layout:
        y = activate(x)
        x = x if unit else conv(y, 1, convs[-1][1], stride)
        for number, (size, width) in enumerate(convs):
            y = conv(activate(y) if number else y, size, width, stride if number == bottleneck else 1)
        x = tf.nn.relu(x + y) if version == 1 else x + y
    return net.classify(activate(x), f"{prefix}dense/kernel", f"{prefix}dense/bias", classes)


def write_slim(version):
    nets, graph = (resnet_v1, resnet_v2)[version - 1], tf.Graph()
    block, build = (getattr(nets, f"resnet_v{version}{ending}") for ending in ("_block", ""))
    with graph.as_default(), slim.arg_scope(nets.resnet_arg_scope()):
        images = v1.placeholder("float32", (None, None, None, 3))
        blocks = [
            block(f"block{i + 1}", WIDTH << i, depth, 1 if i == len(DEPTHS) - 1 else 2)
            for i, depth in enumerate(DEPTHS)
        ]
        logits, _ = build(images, blocks, CLASSES, is_training=False, scope=f"resnet_v{version}_50")
        drawn = {v.op.name: draw(v.op.name, v.shape) for v in v1.global_variables()}
        assign, feed = slim.assign_from_values(drawn)
    extra = {"global_step": np.int64(2**33)}
    if version == 1:
        extra["resnet_v1_50/mean_rgb"] = np.float32([123.68, 116.78, 103.94])
    else:
        extra |= {f"{name}/ExponentialMovingAverage": value + 1 for name, value in drawn.items()}
    session = v1.Session(graph=graph)
    session.run(assign, feed)
    write_network(
        f"slim-v{version}",
        drawn,
        lambda x: session.run(logits, {images: x})[:, 0, 0],
        version=version,
        extra=extra,
    )


def write_networks():
    moving, partial = ("moving_mean", "moving_variance"), functools.partial
    net = Network(("weights", *moving), 1e-3)
    net.write("ry", ry, file="ResNet-L50.ckpt", version=1)
    with tf.Graph().as_default():
        v1.placeholder("float32", name="images")
        v1.train.export_meta_graph(str(OUT / "ry/ResNet-L50.meta"))
    net = Network(net.leaves, 1e-5, "symmetric", net.variables)
    net.write("ry-caffe", partial(ry, pool=caffe_pool), version=1)
    write_slim(1)
    write_slim(2)
    if FULL:
        return
    Network(net.leaves, 1e-3).write("ry-basic", partial(ry, bottleneck=False), version=1)
    Network(net.leaves, 1e-3).write("ry-cifar", partial(ry, bottleneck=False, small=True), version=1)

    for name, function in {
        "dalgu90-resnet18": partial(dalgu90, repository="r18"),
        "splitnet-imagenet22k": partial(dalgu90, repository="22k"),
        "splitnet-imagenet": partial(dalgu90, repository="1k"),
        "splitnet-wrn": partial(wrn, k=2),
        "splitnet-wrn-1": partial(wrn, k=1),
    }.items():
        Network(("kernel", "mu", "sigma"), 1e-5).write(name, function, extra={"global_step": np.int32(9)})

    for version in (1, 2):
        for kind, options in (("bottleneck", (True,)), ("basic", (False,)), ("cifar", (False, True))):
            net = Network(("kernel", *moving), 1e-5, "symmetric")
            net.write(f"official-v{version}-{kind}", lambda *a, o=(version, *options): official(*a, *o))


def write_released(data):
    """The real file's logits, for noise and for the first photos of each class."""
    reader = tf.train.load_checkpoint(str(data / "checkpoints/tf-v2"))
    variables = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    net = Network(("kernel", "moving_mean", "moving_variance"), 1e-5, "symmetric", variables)
    layout = [(s, u, 2 if s and not u else 1, [(3, 16 << s)] * 2) for s in range(3) for u in range(5)]
    paths = [p for kind in sorted((data / "cifar10/test").iterdir()) for p in sorted(kind.iterdir())[:4]]
    pixels = np.stack([tf.io.decode_image(path.read_bytes(), 3) for path in paths])
    arrays = {
        "even": tf.image.per_image_standardization(pixels),
        "odd": rng.standard_normal((2, 33, 27, 3), "f4"),
    }
    logits = {f"{key}_logits": official(net, x, 2, False, True, "", layout, 10) for key, x in arrays.items()}
    np.savez(OUT / "released.npz", pixels=pixels, **arrays, **logits)


write_networks()
if not FULL:
    write_types()
    write_slices()
    write_blocks()
    write_saved_model()
    write_training_folder(1)
    write_training_folder(2)
    tf_graphs.write(OUT / "files/graphs", tf_graphs.QUICK.split())
if sys.argv[3:]:
    write_released(pathlib.Path(sys.argv[3]))
    tf_graphs.write_released(OUT / "files/graphs", pathlib.Path(sys.argv[3]))
