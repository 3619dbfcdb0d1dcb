"""ONNX files from a few lines of ONNX's text syntax."""

import re

import numpy as np
import onnx
import onnx.parser


def build(body, opset=13, shape="N,3,12,12", outputs=("y",), kind="float", **stored):
    """The model from `x` to `y`.

    A name such as `w_8_3` or `w2_8_3` is a random tensor of that shape, and `p_8` a positive one. `i[1,2]` and
    `f[0.5]` are constant lists, and `i(1)` and `f(0.5)` scalars.
    """
    rng = np.random.default_rng(0)

    def constant(match):
        values = np.array(re.findall(r"[^, ]+", match[3]), np.int64 if match[1] == "i" else np.float32)
        name = f"constant{len(stored)}"
        stored[name] = values if match[2] == "[" else values[0]
        return name

    body = re.sub(r"\b([if])([\[(])([-\d., ]*)[\])]", constant, body)
    for name in dict.fromkeys(re.findall(r"\b[wp]\d*(?:_\d+)+\b", body)):
        sides = [int(side) for side in name.split("_")[1:]]
        values = rng.uniform(0.5, 1.5, sides) if name[0] == "p" else rng.normal(0, 0.3, sides)
        stored[name] = values.astype(np.float32)
    results = ", ".join(f"float[] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g ({kind}[{shape}] x) => ({results}) {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in stored.items())
    return model


def write(path, *arguments, **keywords):
    path.write_bytes(build(*arguments, **keywords).SerializeToString())
    return path
