"""jaxres's side of the benchmark. run.py starts it."""

import contextlib
import json
import resource
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from worker import serve

import jaxres
from jaxres.training import memory


def facts(**more: Any) -> dict[str, Any]:
    device = jax.local_devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use") or 1024 * resource.getrusage(0).ru_maxrss
    return {"peak": peak, "platform": device.platform, "version": f"JAX {jax.__version__}", **more}


def product(side: str, precision: str) -> None:
    matrix = jnp.ones((int(side), int(side)), precision)
    multiply = jax.jit(lambda a: jnp.dot(a, a, precision="highest"))
    serve(lambda: multiply(matrix), jax.block_until_ready, facts)


def train(name: str, batch: str, precision: str) -> None:
    model = jaxres.create(name)
    step = jaxres.make_step(model, optax.sgd(0.01, 0.9), precision=precision)
    state, images, labels = step.init(), jnp.asarray(_images(model, int(batch))), jnp.arange(int(batch))

    def update() -> Any:
        nonlocal state
        state, _ = step(state, images, labels)
        return state

    serve(update, jax.block_until_ready, lambda: facts(macs=model.macs))


def infer(name: str, batch: str, precision: str) -> None:
    model = jaxres.create(name)
    images = jnp.asarray(_images(model, int(batch)))
    serve(lambda: model(images, precision), jax.block_until_ready, lambda: facts(macs=model.macs))


def loop(name: str, batch: str, folder: str) -> None:
    """Prints the seconds of a bare step, and of one in `finetune` that decodes its JPEG files without a cache."""
    model, count, times = jaxres.create(name, num_classes=5), int(batch), []
    step = jaxres.make_step(model, optax.adamw(1e-3))
    state, images, labels = step.init(), np.zeros((count, 224, 224, 3), np.uint8), np.arange(count) % 5

    def bare() -> list[float]:
        nonlocal state
        found = []
        for _ in range(5):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, images, labels))
            found.append(time.perf_counter() - began)
        return found[1:]

    def note(_: Any) -> None:
        times.append(time.perf_counter())
        if len(times) == 12:
            raise InterruptedError

    before = bare()
    options: dict[str, Any] = {
        "size": 224,
        "batch_size": count,
        "cache_gb": 0,
        "log_every": 1,
        "callback": note,
    }
    with contextlib.suppress(InterruptedError):
        jaxres.finetune(model, folder, out="loop", validate_every=1000, quiet=True, **options)
    print(json.dumps({"bare": statistics.mean(before + bare()), "loop": np.diff(times[2:]).mean()}))


def _images(model: jaxres.Model, count: int) -> np.ndarray:
    return model.preprocess(np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8))


if __name__ == "__main__":
    memory.share_one_heap()  # As finetune and evaluate do.
    memory.keep_freed()
    globals()[sys.argv[1]](*sys.argv[2:])
