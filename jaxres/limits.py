"""The cores and the memory that this process may use. In a container or a Slurm job, they are not the machine's."""

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator

import psutil

_MEMBERSHIP, _GROUPS = pathlib.Path("/proc/self/cgroup"), pathlib.Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""A limit, what is used of it, and the prefix in `memory.stat`: for version 2 of Linux's control groups, and 1."""


def cores() -> int:
    """Those that it may run on, or fewer if its quota of processor time is less."""
    found = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No quota is written as "max", or as -1.
                quota, period = (int(word) for name in names for word in _words(group / name))
                found += [math.ceil(quota / period)] * (quota > 0)
    return min(found)


def free_memory() -> int:
    """The bytes that it can still take. Files that the system only caches count as free."""
    found = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, used, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                left = int(*_words(group / limit)) - int(*_words(group / used))
                words = _words(group / "memory.stat")
                sizes = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                found.append(
                    left + sum(sizes.get(f"{prefix}{use}_file", 0) for use in ("active", "inactive"))
                )
    return max(min(found), 0)


def _groups(controller: str) -> Iterator[pathlib.Path]:
    """The folders of this process's control group and of all above it, as each can set a limit."""
    for line in _words(_MEMBERSHIP) if _MEMBERSHIP.exists() else ():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = pathlib.Path(name.lstrip("/"))
            yield from (_GROUPS / (controllers and controller) / group for group in (own, *own.parents))


def _words(path: pathlib.Path) -> list[str]:
    return path.read_text("utf-8").split()
