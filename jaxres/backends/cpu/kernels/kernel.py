"""Kernels as JAX operations. Sizes are arguments, so each kernel is compiled once, for all shapes."""

import ctypes
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.backends.cpu.kernels import handler, machine
from jaxres.backends.cpu.kernels.code import Code, Int, Pointer

_LINE = 16
"""The float32 values in a cache line."""
_registering = threading.Lock()
_registered: set[str] = set()


class Kernel:
    """Makes a kernel of a function `(code, task, scratch, *arguments, *results, **numbers)`.

    The function writes the code of one task. Tasks run in any order and at the same time, so no two may write
    to one place. `scratch` is the thread's own. Each keyword is an `Int`, a named tuple of them, or a `bool`.
    A kernel is compiled anew for each value of a `bool`, and for each argument or result that is None.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._kinds = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}

    def __call__(
        self,
        *arguments: jax.Array | None,
        out: Sequence[Any],
        tasks: int,
        scratch: int = 0,
        reuse: Any = None,
        **numbers: Any,
    ) -> list[Any]:
        """Runs it. `out` has each result's shape, and `scratch` is a number of float32 values.

        `reuse` maps the place of an argument to that of the result which may overwrite it.
        """
        given = [argument for argument in arguments if argument is not None]
        if any(argument.dtype != jnp.float32 for argument in given):
            raise TypeError(f"{self._function.__name__} takes float32, not {[a.dtype for a in given]}")
        workers, scratch = min(tasks, machine.threads()), round_up(scratch + 1, _LINE)
        out = [*out, (workers, scratch)]
        flags = {key: numbers[key] for key, kind in self._kinds.items() if kind is bool}
        name = self._register([a is not None for a in arguments], [s is not None for s in out], flags)
        values = [tasks, workers, scratch, *jax.tree.leaves([numbers[key] for key in self._kinds])]
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in out if shape is not None]
        call = jax.ffi.ffi_call(name, shapes, vmap_method="sequential", input_output_aliases=reuse)
        results = iter(call(*given, numbers=np.array(values, np.int64)))
        return [None if shape is None else next(results) for shape in out[:-1]]

    def _register(self, arguments: list[bool], results: list[bool], flags: dict[str, bool]) -> str:
        variant = "".join(str(int(flag)) for flag in (*arguments, *results, *flags.values()))
        name = f"{self._function.__module__}{self._function.__name__}_{variant}".replace(".", "_")

        def task(code: Code, frame: Pointer, number: Int, worker: Int) -> None:
            given, places = handler.numbers(frame), itertools.count(handler.OWN)
            numbers: dict[str, Any] = {}
            for key, kind in self._kinds.items():
                own = [given.read(Int, next(places)) for _ in getattr(kind, "_fields", [key])]
                numbers[key] = own[0] if kind in (Int, bool) else kind(*own)
            *buffers, scratch = (
                find(frame, sum(present[:i])) if present[i] else None
                for find, present in ((handler.argument, arguments), (handler.result, results))
                for i in range(len(present))
            )
            assert scratch is not None
            self._function(
                code, number, scratch + worker * given.read(Int, handler.SCRATCH), *buffers, **numbers | flags
            )

        with _registering:
            if name not in _registered:
                address = machine.load(name, lambda: handler.module(name, machine.lanes(), task))
                capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p)(address))
                jax.ffi.register_ffi_target(name, capsule, platform="cpu")
                _registered.add(name)
        return name


def routine(function: Callable[..., None]) -> Callable[..., None]:
    """Makes a function of `code`, `Int`s, `Pointer`s and tuples of them a call, so that it is written only once.

    Its keywords are Python's values, and it is written once for each choice of them.
    """

    @functools.wraps(function)
    def call(code: Code, *arguments: Any, **choices: Any) -> None:
        leaves, groups = jax.tree.flatten(arguments)
        values = [code.integer(leaf) if isinstance(leaf, int) else leaf for leaf in leaves]
        name = "_".join([function.__name__, *map(str, choices.values())])

        def body(own: Code, *flat: Any) -> None:
            function(own, *jax.tree.unflatten(groups, flat), **choices)

        Pointer(code, code.define(name, [type(value) for value in values], body))(*values)

    return call


def parts(total: int, size: int) -> int:
    """The number of blocks of this size that cover a total."""
    return -(-total // size)


def round_up(value: int, unit: int) -> int:
    """The next multiple of a unit."""
    return parts(value, unit) * unit


def even(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, of the fewest equal blocks of about `most` that cover a total."""
    return round_up(parts(total, parts(total, max(most, unit))), unit)


def whole_vectors(array: jax.Array, axis: int = -1) -> jax.Array:
    """The array with zeros after its channels, up to a multiple of the vector length."""
    config = [(0, 0, 0)] * array.ndim
    config[axis] = (0, -array.shape[axis] % machine.lanes(), 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), config) if config[axis][1] else array
