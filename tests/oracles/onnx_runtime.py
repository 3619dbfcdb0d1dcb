"""Runs each FOLDER/NAME.onnx on NAME.in.npy with ONNX Runtime, and writes NAME.out.npy: onnx_runtime.py FOLDER"""

import pathlib
import sys

import numpy as np
import onnxruntime

if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for path in sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
        print(path.name, file=sys.stderr)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {session.get_inputs()[0].name: np.load(path.with_suffix(".in.npy"))})
        np.save(path.with_suffix(".out.npy"), outputs[0])
