"""jaxres's side of the benchmark. run.py starts it."""

import contextlib
import json
import resource
import sys
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from worker import serve

import jaxres
from jaxres import backends
from jaxres.training.step import Step

UNTIMED, TIMED = 2, 4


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


def loop(name: str, batch: str, folder: str, rounds: str) -> None:
    """Prints the seconds of a step in `finetune`, which decodes JPEG files without a cache, and of it alone.

    They take turns. Each turn begins untimed, until the loader has used up its lead, or has come to rest.
    """
    found: dict[str, list[float]] = {"loop": [], "bare": []}
    starts: list[float] = []

    update = Step.update

    def alone(step: Step, count: int, state: Any, *inputs: Any) -> Any:
        for _ in range(count):
            state, metrics = update(step, state, *inputs)
            backends.wait_on_cpu(metrics)
        return jax.block_until_ready(state)

    def by_turns(step: Step, state: Any, *inputs: Any) -> Any:
        starts.append(time.perf_counter())
        if len(starts) > UNTIMED + TIMED:
            found["loop"].append((starts[-1] - starts[UNTIMED]) / TIMED)
            starts.clear()
            state = alone(step, 1, state, *inputs)
            began = time.perf_counter()
            state = alone(step, TIMED, state, *inputs)
            found["bare"].append((time.perf_counter() - began) / TIMED)
            if len(found["bare"]) == int(rounds):
                raise InterruptedError
        return update(step, state, *inputs)

    options: dict[str, Any] = {"size": 224, "batch_size": int(batch), "cache_gb": 0, "validate_every": 10**6}
    with mock.patch.object(Step, "update", by_turns), contextlib.suppress(InterruptedError):
        jaxres.finetune(f"timm/{name}.a1_in1k", folder, out="loop", quiet=True, **options)
    print(json.dumps(found))


def _images(model: jaxres.Model, count: int) -> np.ndarray:
    return model.preprocess(np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8))


if __name__ == "__main__":
    backends.prepare_process()  # As the commands do.
    with backends.reusing_memory():
        globals()[sys.argv[1]](*sys.argv[2:])
