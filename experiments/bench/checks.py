"""jaxres's side of the checks of an accelerator. accelerator.py starts it, and each function prints its findings."""

import concurrent.futures
import importlib.metadata
import json
import math
import os
import pathlib
import signal
import sys
import time
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from ours import create
from PIL import Image
from worker import side_of

import jaxres

TINTS = {"blue": (0, 0, 60), "green": (0, 60, 0), "grey": (20, 20, 20), "red": (60, 0, 0)}
LIBRARIES = ("jax", "flax", "optax", "orbax", "libtpu", "nvidia-cudnn", "numpy", "pillow")
LOGS = 8


def prepare(name: str, count: str, weights: str = "") -> dict[str, Any]:
    """Writes NAME.safetensors with timm's names, images.npy and a folder of drawn photos. Describes the machine."""
    model, rng = create(name), np.random.default_rng(0)

    def drawn(path: Any, leaf: Any) -> Any:
        """Norms start as the identity, and a block's last one at zero, which would hide most mistakes."""
        low, high = {"scale": (0.4, 0.9), "var": (0.6, 1.6)}.get(path[-1].key, (-0.2, 0.2))
        return rng.uniform(low, high, leaf.shape).astype(np.float32) if leaf.ndim == 1 else leaf

    if weights:
        model = jaxres.restore(model, weights)[0]
    else:
        model = model.replace(variables=jax.tree.map_with_path(drawn, model.variables))
    jaxres.export(model, f"{name}.safetensors")
    size = (500, 375) if side_of(name) > 32 else (48, 36)
    parts = ["train"] * int(count) + ["val"] * (int(count) // 2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda number: _draw_photo(parts[number], number, size), range(len(parts))))
    batch = math.lcm(8, jax.local_device_count())
    np.save("images.npy", model.preprocess(map(jaxres.read_image, paths[:batch])))
    return _machine()


def compute(source: str, out: str, *precisions: str) -> dict[str, Any]:
    """Saves the logits in each precision, and what one float32 step of plain SGD does.

    Without precisions it is the reference, and takes JAX's own gradients.
    """
    model, images = jaxres.load(source), np.load("images.npy")
    found = {precision: np.asarray(model(images, precision)) for precision in precisions or ["float32"]}
    step = jaxres.make_step(model, optax.sgd(1.0), precision="float32", custom_gradients=bool(precisions))
    state, metrics = step(step.init(), images, np.arange(len(images)))
    before, after = _vectors(model), _vectors(step.model(state))
    found |= {"gradients": before["params"] - after["params"], "statistics": after["batch_stats"]}
    np.savez(out, loss=metrics["loss"], **found)  # type: ignore[arg-type]
    return {"platform": jax.default_backend()}


def finetune(source: str, data: str, steps: str, precision: str) -> dict[str, Any]:
    run = jaxres.finetune(source, data, out=precision, precision=precision, **_options(steps))
    return run.metrics | {"classes": run.model.num_classes}


def killed(source: str, data: str, steps: str) -> None:
    """Makes one run to its end, and kills this process in a second one, once that has a checkpoint."""

    def kill(record: dict[str, Any]) -> None:
        if record["step"] < int(steps) // 4:
            return
        time.sleep(0.5)  # A fast device could end the run before its first checkpoint is written.
        if any(
            path.read_text().endswith("\n}\n") for path in pathlib.Path("cut").glob("checkpoints/*/step.json")
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    jaxres.finetune(source, data, out="whole", **_resumable(steps))
    jaxres.finetune(source, data, out="cut", callback=kill, **_resumable(steps))


def resumed(source: str, data: str, steps: str) -> dict[str, Any]:
    """`drift` is the distance between the two runs' last weights, over their distance from the first."""
    records: list[dict[str, Any]] = []
    options = _resumable(steps)
    run = jaxres.finetune(source, data, out="cut", callback=records.append, **options)
    first = jaxres.replace_head(jaxres.load(source), run.model.classes or [])
    start, whole, cut = map(_vectors, (first, jaxres.load("whole/last"), jaxres.load("cut/last")))
    logged = [record["step"] for record in records if "val" not in record]
    return run.metrics | {
        "classes": run.model.num_classes,
        "resumed_from": min(logged, default=int(steps) + options["log_every"]) - options["log_every"],
        "bit_identical": all(whole[key].tobytes() == cut[key].tobytes() for key in whole),
        "drift": float(
            np.linalg.norm(cut["params"] - whole["params"])
            / np.linalg.norm(start["params"] - whole["params"])
        ),
    }


def _machine() -> dict[str, Any]:
    device = jax.local_devices()[0]
    installed = {found.name or "": found.version for found in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in sorted(installed) if name.lower().startswith(LIBRARIES)}
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "capability": str(getattr(device, "compute_capability", "")),
        "memory_gb": (device.memory_stats() or {}).get("bytes_limit", 0) / 1e9,
        "runtime": device.client.platform_version,
        "cores": len(os.sched_getaffinity(0)),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": versions | {"jaxres": jaxres.__version__, "python": sys.version.split()[0]},
    }


def _options(steps: str) -> dict[str, Any]:
    return {"max_steps": int(steps), "validate_every": int(steps), "report": False, "quiet": True}


def _resumable(steps: str) -> dict[str, Any]:
    every = int(steps) // LOGS
    return _options(steps) | {"log_every": every, "checkpoint_every": 2 * every, "keep_checkpoints": LOGS}


def _vectors(model: jaxres.Model) -> dict[str, np.ndarray]:
    """Each collection's values, in a row."""
    return {
        name: np.concatenate([np.ravel(leaf) for _, leaf in sorted(flatten_dict(tree).items())])
        for name, tree in jax.device_get(model.variables).items()
    }


def _draw_photo(part: str, number: int, size: tuple[int, int]) -> pathlib.Path:
    """It has detail at every scale, so that it decodes as slowly as a real one. Its tint is its class."""
    rng, (name, tint) = np.random.default_rng(number), list(TINTS.items())[number % len(TINTS)]
    pixels = np.array(tint, np.uint8)
    for shrink, strength in ((100, 70), (16, 70), (2, 55)):
        noise = rng.integers(0, strength, (size[1] // shrink + 4, size[0] // shrink + 4, 3), np.uint8)
        pixels = pixels + np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
    path = pathlib.Path("photos", part, name, f"{number}.jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)
    return path


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
