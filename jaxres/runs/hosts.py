"""Several hosts. The first alone reads and writes the run folder, and tells the others what they need."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from jaxres.errors import HostLostError, JaxresError, brief
from jaxres.recipes.options import Cluster
from jaxres.training import memory
from jaxres.training.parallel import Parallel

_HEARTBEAT_SECONDS = 30
_SHUTDOWN_SECONDS = 20


def join(cluster: Cluster) -> None:
    """Connects to the other hosts, if any are asked for. It must come before JAX's first computation."""
    explicit = (cluster.coordinator, cluster.processes, cluster.process_id)
    if jax.distributed.is_initialized() or not (cluster.distributed or explicit != (None, None, None)):
        return
    if not cluster.distributed and None in explicit:
        raise JaxresError("--coordinator, --processes and --process-id go together. Give all three.")
    try:
        jax.distributed.initialize(
            *explicit,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise JaxresError(
            f"Cannot join the other hosts: {brief(error)} Outside a TPU pod, Slurm or MPI, give --coordinator, "
            "--processes and --process-id. In a script, call jax.distributed.initialize() before all else."
        ) from error
    # The first exchange among any set of devices has a short time limit, which compiling a step can exceed.
    gather(0)
    parallel = Parallel()
    jax.block_until_ready(parallel.map(parallel.sum)(parallel.each(0.0)))


def is_first() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's value, which is made of dicts, lists, scalars and numpy arrays."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(serialization.msgpack_serialize(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [
        serialization.msgpack_restore(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)
    ]


def on_first(action: Callable[[], Any]) -> Any:
    """Runs an action on the first host. Every host gets its result, or its `JaxresError`."""
    if jax.process_count() == 1:
        return action()
    try:
        outcome = {"result": action() if is_first() else None}
    except JaxresError as error:
        outcome = {"error": str(error)}
    data = np.frombuffer(serialization.msgpack_serialize(outcome), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    data = multihost_utils.broadcast_one_to_all(data if is_first() else np.zeros(size, np.uint8))
    outcome = serialization.msgpack_restore(np.asarray(data, np.uint8).tobytes())
    if "error" in outcome:
        raise JaxresError(outcome["error"])
    return outcome["result"]


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Turns the runtime's errors for a lost host and for a full device into ones that name the fix."""
    try:
        with memory.explaining_exhaustion():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() > 1 and any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE")):
            raise HostLostError(
                f"Another host stopped answering ({brief(error)}). Run the same command on all hosts to resume."
            ) from error
        raise
