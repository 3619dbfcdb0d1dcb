"""jaxres's side of the benchmark. run.py starts it."""

import contextlib
import json
import pathlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from worker import ROUND_SECONDS, TINY_DEPTHS, TINY_WIDTHS, serve, side_of, timed

import jaxres
from jaxres import backends

UNTIMED_ROUNDS, LONGEST_LOG, ENDLESS = 2, 100, 100_000


class EnoughError(Exception):
    """Ends a run from its callback."""


def create(name: str, classes: int = 1000) -> jaxres.Model:
    if name == "tiny":
        return jaxres.create("resnet18", classes, depths=TINY_DEPTHS, widths=TINY_WIDTHS, size=side_of(name))
    return jaxres.create(name, classes)


def facts(**more: Any) -> dict[str, Any]:
    device = jax.local_devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use") or 1024 * resource.getrusage(0).ru_maxrss
    return {"peak": peak, "platform": device.platform, "version": f"JAX {jax.__version__}", **more}


def product(side: str, precision: str) -> None:
    matrix = jnp.ones((int(side), int(side)), precision)
    multiply = jax.jit(lambda a: jnp.dot(a, a, precision="highest"))
    serve(lambda: multiply(matrix), jax.block_until_ready, facts)


def train(name: str, batch: str, precision: str) -> None:
    model = create(name)
    update = _updater(model, _images(model, int(batch)), precision)
    serve(update, jax.block_until_ready, lambda: facts(macs=model.macs))


def infer(name: str, batch: str, precision: str) -> None:
    model = create(name)
    images = jnp.asarray(_images(model, int(batch)))
    serve(lambda: model(images, precision), jax.block_until_ready, lambda: facts(macs=model.macs))


def loop(name: str, batch: str, data: str, rounds: str, precision: str = "auto") -> None:
    """Prints the seconds of a step in `jaxres.train`, and of the step alone before and after that run.

    `data` is a folder with train and val, which is read without a cache, or a number of 32 px images to draw
    and hold in memory. The run's first rounds are untimed, so that the loader uses up its lead.
    """
    options: dict[str, Any] = {"batch_size": int(batch), "precision": precision, "optimizer": "sgd"}
    if data.isdigit():
        pixels, labels = _pixels(int(data), 32), np.arange(int(data)) % 10
        source: Any = (pixels, labels)
        model = create(name, 10)
        options |= {"pad": 4, "val": (255 - pixels[:10], labels[:10])}
    else:
        source, model = (
            data,
            create(name, sum(path.is_dir() for path in pathlib.Path(data, "train").iterdir())),
        )
        options |= {"cache_gb": 0}
    update = _updater(model, _pixels(int(batch), side_of(name)), precision)
    first = [timed(update, jax.block_until_ready, 2) for _ in range(2)][-1]
    count = max(round(ROUND_SECONDS / first), 1)
    bare = [timed(update, jax.block_until_ready, count) for _ in range(int(rounds) // 2)]
    marks: list[tuple[float, int]] = []

    def mark(record: dict[str, Any]) -> None:
        """A record holds a step's loss, so that step has ended."""
        if not marks or time.perf_counter() - marks[-1][0] >= ROUND_SECONDS:
            marks.append((time.perf_counter(), record["step"]))
        if len(marks) > UNTIMED_ROUNDS + int(rounds):
            raise EnoughError

    options |= {"max_steps": ENDLESS, "validate_every": ENDLESS, "log_every": min(count, LONGEST_LOG)}
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(EnoughError):
        jaxres.train(source, model, out=out, callback=mark, quiet=True, **options)
    timed(update, jax.block_until_ready, 1)
    bare += [timed(update, jax.block_until_ready, count) for _ in range(int(rounds) - len(bare))]
    seconds, steps = np.diff(marks[UNTIMED_ROUNDS:][: int(rounds) + 1], axis=0).T
    print(json.dumps({"loop": list(seconds / steps), "bare": bare}))


def _updater(model: jaxres.Model, images: np.ndarray, precision: str) -> Callable[[], Any]:
    """Each call begins a step of SGD on these images, which stay on the device."""
    step = jaxres.make_step(model, optax.sgd(0.01, 0.9), precision=precision)
    state, batch = step.init(), jax.device_put((images, np.arange(len(images)) % model.num_classes))

    def update() -> Any:
        nonlocal state
        state, _ = step(state, *batch)
        return state

    return update


def _pixels(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)


def _images(model: jaxres.Model, count: int) -> np.ndarray:
    return model.preprocess(_pixels(count, model.preprocessing.size[0]))


if __name__ == "__main__":
    backends.prepare_process()  # As the commands do.
    with backends.reusing_memory():
        globals()[sys.argv[1]](*sys.argv[2:])
