"""python experiments/read_speed.py [RUNS]

Times a whole process that reads every tensor of a ResNet-50 (100 MB), with jaxres and with the file's own
framework, and gives its peak memory. It needs `make peers`.
"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

PEERS = str(pathlib.Path(__file__).parents[1].resolve() / ".peers/bin/python")
RUNS = int(sys.argv[1]) if sys.argv[1:] else 3
WRITE = (
    """
import torch, torchvision, safetensors.torch
model = torchvision.models.resnet50().eval()
torch.save(model.state_dict(), "a.pt")
safetensors.torch.save_file(model.state_dict(), "a.safetensors")
torch.onnx.export(model, torch.zeros(1, 3, 224, 224), "a.onnx", dynamo=False, do_constant_folding=False)
""",
    """
import keras, tensorflow as tf
model = keras.applications.ResNet50(weights=None)
model.save("a.h5")
tensors = [tf.constant(value) for value in model.get_weights()]
names = [f"w{i}" for i in range(len(tensors))]
tf.raw_ops.SaveV2(prefix="v2", tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors)
tf.raw_ops.SaveSlices(filename="v1", tensor_names=names, shapes_and_slices=[""] * len(names), data=tensors)
""",
)
_TENSORFLOW = (
    "import tensorflow as tf; r = tf.train.load_checkpoint(path); "
    "[r.get_tensor(name) for name in r.get_variable_to_shape_map()]"
)
THEIRS = {
    "a.pt": "import torch; torch.load(path)",
    "a.safetensors": "import safetensors.torch; safetensors.torch.load_file(path)",
    "v1": _TENSORFLOW,
    "v2": _TENSORFLOW,
    "a.h5": "import keras; keras.saving.load_model(path, compile=False).get_weights()",
    "a.onnx": "import onnx; list(map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer))",
}
OURS = "import jaxres; [value.max() for value in jaxres.read_tensors(path).values()]"  # Touches every byte.


def measure(python: str, code: str, folder: str) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    began = time.perf_counter()
    child = subprocess.Popen([python, "-c", code], cwd=folder, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: {code}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for code in WRITE:
            measure(PEERS, code, folder)
        for name, theirs in THEIRS.items():
            shown = []
            for python, code in ((sys.executable, OURS), (PEERS, theirs)):
                runs = [measure(python, f"path = {name!r}; {code}", folder) for _ in range(RUNS)]
                seconds, peak = map(statistics.median, zip(*runs, strict=True))
                shown.append(f"{seconds:.1f} s, {peak:.0f} MB")
            print(f"{name}: jaxres {shown[0]}; its framework {shown[1]}", flush=True)


if __name__ == "__main__":
    main()
