"""Making glibc keep XLA's working memory from one step to the next.

XLA's CPU backend allocates that memory for every call and frees it after, and new pages cost a fifth of a step.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator

import jax

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MOST_CORES = 8
_HOLES = 32
_HOLE = 48 << 20

_lock = threading.RLock()  # The garbage collector may end a block in a thread that is starting one.
_open_blocks = 0
_undo = contextlib.ExitStack()


def share_one_heap() -> None:
    """Lets XLA's threads use the main heap, which alone can keep a block of over 64 MB.

    With many cores, threads would wait for that heap's lock.
    Calls also become synchronous: one in the background frees its memory only after it has reported its end,
    and so the next may take as much again. glibc and JAX read these settings once, so neither can be undone.
    """
    if len(os.sched_getaffinity(0)) <= _MOST_CORES:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keeping_freed() -> Iterator[Callable[[], None]]:
    """Stops glibc from giving freed memory back while any such block is open. Yields `_Heap.before_step`."""
    global _open_blocks
    try:
        with _lock:
            _open_blocks += 1
            if _open_blocks == 1:
                _keep_freed()
        yield _Heap().before_step
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _undo.close()


def _keep_freed() -> None:
    """Makes the settings, and notes how to undo them. glibc never again adapts its thresholds to the program.

    A small block that came to lie behind the working memory would force the next step to take as much again.
    So holes are left for small blocks. They cost no memory until they are used.
    """
    libc = ctypes.CDLL(None)
    _undo.callback(libc.malloc_trim, 0)
    _undo.callback(libc.mallopt, _M_MMAP_MAX, _at_start("mmap_max", 65536))
    _undo.callback(libc.mallopt, _M_TRIM_THRESHOLD, _at_start("trim_threshold", 128 << 10))
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.malloc.restype, libc.realloc.restype = ctypes.c_void_p, ctypes.c_void_p
    for block in [libc.malloc(ctypes.c_size_t(_HOLE)) for _ in range(_HOLES + 1)][::-1]:
        wall = libc.realloc(ctypes.c_void_p(block), ctypes.c_size_t(1))  # What stays keeps the holes apart.
        _undo.callback(libc.free, ctypes.c_void_p(wall))


def _at_start(name: str, default: int) -> int:
    """A setting as the environment gave it, since glibc cannot be asked. To `mallopt`, -1 is the largest size."""
    tunables = dict(entry.partition("=")[::2] for entry in os.environ.get("GLIBC_TUNABLES", "").split(":"))
    try:
        value = int(tunables.get(f"glibc.malloc.{name}") or os.environ[f"MALLOC_{name.upper()}_"], 0)
    except (KeyError, ValueError):
        return default
    return value if value < 2**31 else -1


class _Heap:
    """Keeps one step's working memory resident, and no second copy.

    That memory is the heap's free end. A small block can still come to lie behind it and cut it off, and the
    next step then takes new pages. The end's size shows this beforehand.
    """

    def __init__(self) -> None:
        self._libc, self._end = ctypes.CDLL(None), 0
        self._libc.mallinfo.restype = _Mallinfo

    def before_step(self) -> None:
        """Gives the free pages back if the step will not use them."""
        last, self._end = self._end, self._libc.mallinfo().keepcost
        if abs(self._end - last) > _HOLE:
            self._libc.malloc_trim(0)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_uint * 9), ("keepcost", ctypes.c_uint))
