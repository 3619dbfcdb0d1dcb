"""Making glibc keep XLA's working memory from one step to the next. Each setting lasts for the whole process.

XLA's CPU backend allocates that memory for every call and frees it after, and new pages cost a fifth of a step.
"""

import ctypes
import functools
import os
import platform

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_CORES = 8
_HOLES, _HOLE = 32, 48 << 20


def share_one_heap() -> None:
    """Lets XLA's threads use the main heap, which alone can keep a block of over 64 MB.

    It works only before JAX's first computation. With many cores, threads would wait for that heap's lock.
    Calls also become synchronous: one in the background frees its memory only after it has reported its end,
    and so the next may take as much again.
    """
    if platform.libc_ver()[0] == "glibc" and len(os.sched_getaffinity(0)) <= _MOST_CORES:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def keep_freed() -> None:
    """Stops glibc from giving freed memory back.

    A small block that came to lie behind the working memory would force the next step to take as much again.
    So holes are left for small blocks. They cost no memory until they are used.
    """
    if not _applies():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.malloc.restype, libc.realloc.restype = ctypes.c_void_p, ctypes.c_void_p
    for block in [libc.malloc(ctypes.c_size_t(_HOLE)) for _ in range(_HOLES + 1)][::-1]:
        libc.realloc(ctypes.c_void_p(block), ctypes.c_size_t(1))  # What stays keeps the holes apart.


class Heap:
    """Keeps one step's working memory resident, and no second copy.

    That memory is the heap's free end. A small block can still come to lie behind it and cut it off, and the
    next step then takes new pages. The end's size shows this beforehand.
    """

    def __init__(self) -> None:
        self._libc, self._end = ctypes.CDLL(None) if _applies() else None, 0
        if self._libc:
            self._libc.mallinfo.restype = _Mallinfo

    def before_step(self) -> None:
        """Gives the free pages back if the step will not use them."""
        if self._libc:
            last, self._end = self._end, self._libc.mallinfo().keepcost
            if abs(self._end - last) > _HOLE:
                self._libc.malloc_trim(0)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_uint * 9), ("keepcost", ctypes.c_uint))


def _applies() -> bool:
    return jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc"
