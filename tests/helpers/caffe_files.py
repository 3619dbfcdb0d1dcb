"""Caffe definitions as text, and small binary files written field by field."""

import struct

import numpy as np

STATISTICS = "batch_norm_param { use_global_stats: true }"


def layer(name, kind, bottom="", settings="", top=None):
    """One layer. `bottom` and `top` hold names between spaces. A `kind` after a dot makes an old layer."""
    blobs = [f'bottom: "{n}"' for n in bottom.split()] + [f'top: "{n}"' for n in (top or name).split()]
    opening = f"layers {{ type: {kind[1:]}" if kind[0] == "." else f'layer {{ type: "{kind}"'
    return f'{opening} name: "{name}" {" ".join(blobs)} {settings} }}\n'


def conv(name, bottom, width, kernel=3, more="", kind="Convolution"):
    settings = f"num_output: {width} kernel_size: {kernel} pad: {kernel // 2} {more}"
    return layer(name, kind, bottom, f"convolution_param {{ {settings} }}")


def pool(name, bottom, settings="pool: AVE global_pooling: true", kind="Pooling"):
    return layer(name, kind, bottom, f"pooling_param {{ {settings} }}")


def dense(name, bottom, width, more="", kind="InnerProduct"):
    return layer(name, kind, bottom, f"inner_product_param {{ num_output: {width} {more} }}")


def norm(blob, suffix, settings=STATISTICS):
    scale = layer(f"scale{suffix}", "Scale", blob, "scale_param { bias_term: true }", blob)
    return layer(f"bn{suffix}", "BatchNorm", blob, settings, blob) + scale


def relu(blob):
    return layer(f"{blob}_relu", "ReLU", blob, top=blob)


def image(size=224):
    return f'input: "data" input_dim: 1 input_dim: 3 input_dim: {size} input_dim: {size}\n'


def resnet(depths=(3, 4, 6, 3), width=64, classes=1000, size=224, places=False):
    """He's bottleneck ResNet, from `data` to `fc<classes>`. Places365's has no stem bias, and numbers its units."""
    statistics = "param { lr_mult: 0 } " * 3 if places else STATISTICS

    def branch(name, bottom, channels, kernel, stride=1):
        text = conv(f"res{name}", bottom, channels, kernel, f"stride: {stride} bias_term: false")
        return text + norm(f"res{name}", name, statistics)

    text = conv("conv1", "data", width, 7, "stride: 2" + " bias_term: false" * places)
    text += norm("conv1", "_conv1", statistics) + relu("conv1")
    text += pool("pool1", "conv1", "pool: MAX kernel_size: 3 stride: 2")
    x = "pool1"
    for stage, depth in enumerate(depths):
        for block in range(depth):
            numbered = places and block and stage in (1, 2)
            unit = f"{stage + 2}{f'b{block}' if numbered else chr(ord('a') + block)}"
            inner, stride, shortcut = width << stage, 2 if stage and not block else 1, x
            a, b, c = (f"{unit}_branch2{letter}" for letter in "abc")
            if not block:
                text += branch(f"{unit}_branch1", x, 4 * inner, 1, stride)
                shortcut = f"res{unit}_branch1"
            text += branch(a, x, inner, 1, stride) + relu(f"res{a}")
            text += branch(b, f"res{a}", inner, 3) + relu(f"res{b}") + branch(c, f"res{b}", 4 * inner, 1)
            x = f"res{unit}"
            text += layer(x, "Eltwise", f"{shortcut} res{c}") + relu(x)
    text += pool("pool5", x, f"pool: AVE kernel_size: {size >> len(depths) + 1} stride: 1")
    return text + dense(f"fc{classes}", "pool5", classes)


def field(number, value):
    """A protobuf field: a whole number, a float32, text or bytes."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value % 2**64)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob(array, old=False, shape=None):
    """A BlobProto, with its fields in the order of their numbers, as Caffe writes them."""
    array = np.asarray(array)
    shape = array.shape if shape is None else shape
    values = field(5, array.astype("<f4").tobytes())
    if old:
        return b"".join(field(i, n) for i, n in enumerate((1, 1, 1, *shape)[-4:], 1)) + values
    return values + field(7, b"".join(field(1, n) for n in shape))


def caffemodel(weights):
    """Weights without wiring, as converters write them: by layer name, its type and its arrays or blobs."""

    def message(name, kind, *arrays):
        blobs = (field(7, array if isinstance(array, bytes) else blob(array)) for array in arrays)
        return field(100, field(1, name) + field(2, kind) + b"".join(blobs))

    return b"".join(message(name, *rest) for name, rest in weights.items())
