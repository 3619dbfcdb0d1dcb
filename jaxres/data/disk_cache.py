"""Decoded images on a local disk, for later epochs and runs. Whatever is wrong with it costs only time.

A set has two files, which only grow, so processes can share them without a lock: `.pixels`, which is mapped into
memory, and `.index`. An image is found by the digest of its file, and its pixels are checked each time they are read.
"""

import contextlib
import mmap
import os
import pathlib
import shutil
import stat
import struct
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np
import psutil

from jaxres import cache, console

_ENTRY = struct.Struct("<QQIIIIIIQ")
_SHARE_OF_FREE_DISK = 0.1
_NOT_LOCAL = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "weka",
    "afs",
    "9p",
    "fuse.",
    "tmpfs",
    "ramfs",
)
_SPARE_FOLDER = "/var/tmp"
_MOST_ENTRIES_AN_IMAGE = 1.5
_MOST_SECONDS_LOST, _MOST_SECONDS_AT_ONCE = 10, 0.1


class Entry(NamedTuple):
    """Where an image is.

    Attributes:
        key: the digest of its file.
        checksum, side: as `Reader.inspect` gives them.
        microseconds: that it took to decode.
        total: the sum of the other fields and of the pixels.
    """

    key: int
    offset: int
    height: int
    width: int
    bands: int
    checksum: int
    side: int
    microseconds: int
    total: int = 0

    def lost_since(self, began: float) -> float:
        """The seconds by which using the disk since then took longer than decoding. One stall counts little."""
        return min(time.perf_counter() - began, _MOST_SECONDS_AT_ONCE) - self.microseconds / 1e6

    def summed(self, pixels: np.ndarray) -> int:
        """What `total` must be. Adding 64-bit words is as fast as memory, which a CRC is not."""
        flat, whole = pixels.reshape(-1), pixels.size // 8 * 8
        words = int(np.add.reduce(flat[:whole].view(np.uint64))) + int.from_bytes(flat[whole:].data)
        return (words + sum(self[:-1])) % 2**64


class Mapped:
    """An open file of pixels."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory: mmap.mmap | bytes = b""

    def __call__(self, entry: Entry) -> np.ndarray | None:
        """An image, if it is whole."""
        memory, end = self._memory, entry.offset + entry.height * entry.width * entry.bands
        try:
            if end > os.fstat(self.descriptor).st_size:  # Reading past a mapped file's end kills a process.
                return None
            if end > len(memory):
                self._memory = memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            pixels = np.ndarray(entry[2:5], np.uint8, memory, entry.offset)
        except (OSError, ValueError, TypeError):
            return None
        return pixels if pixels.size and entry.summed(pixels) == entry.total else None


class Disk:
    """The folder of all sets, with the bytes that may still be added to it."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self._opened = folder, list[pathlib.Path]()
        taken = sum(path.stat().st_size for path in folder.iterdir())
        # It is to be within its share of what is free once it is full.
        self.room = (shutil.disk_usage(folder).free + taken) / (1 + 1 / _SHARE_OF_FREE_DISK) - taken

    @classmethod
    def found(cls) -> "Disk | None":
        """In jaxres's cache or, if that is not a local disk to write to, in /var/tmp. None if neither will do."""
        for folder in (
            cache.folder() / "images",
            pathlib.Path(_SPARE_FOLDER, f"jaxres-images-{os.getuid()}"),
        ):
            with contextlib.suppress(OSError):
                if _is_local(folder) and _made_private(folder):
                    return cls(folder)
        return None

    def open(self, name: str, images: int, size: float) -> "DiskCache | None":
        """The cache of a set of this many images and bytes. Those that were used longest ago make room for it."""
        path = self.folder / f"{name}.pixels"
        self._opened.append(path)
        with contextlib.suppress(OSError):
            if _size(path.with_suffix(".index")) > _MOST_ENTRIES_AN_IMAGE * images * _ENTRY.size:
                self._remove(path)  # Its files have changed.
            for other in sorted(set(self.folder.glob("*.pixels")) - set(self._opened), key=os.path.getmtime):
                if self.room < max(size - _size(path), 0):
                    self._remove(other)
            if self.room < -_size(path) / 10:  # The disk has filled up since.
                self._remove(path)
            return DiskCache(self, path)
        return None

    def _remove(self, path: pathlib.Path) -> None:
        for own in (path.with_suffix(".index"), path):
            self.room += _size(own)
            own.unlink(missing_ok=True)


class DiskCache:
    """One set's images. Any thread may use it. If the disk proves slower than decoding, it is left alone.

    Attributes:
        entries: its images, by key.
        is_old: it had some when it was opened.
    """

    def __init__(self, disk: Disk, path: pathlib.Path) -> None:
        self._disk, self._lock, self._seconds_lost = disk, threading.Lock(), 0.0
        self._pixels, self._index = self._opened(path), self._opened(path.with_suffix(".index"))
        os.utime(path)
        rows = path.with_suffix(".index").read_bytes()
        torn = bytes(-len(rows) % _ENTRY.size)
        os.write(self._index, torn)
        self.entries = {row[0]: Entry(*row) for row in _ENTRY.iter_unpack(rows + torn)}
        self._length = _size(path)
        self.mapped, self.is_old = Mapped(self._pixels), bool(rows)

    def read(self, key: int) -> tuple[np.ndarray, Entry] | None:
        """An image, if it is there and whole."""
        if not (entry := self.entries.get(key)):
            return None
        began, pixels = time.perf_counter(), self.mapped(entry)
        self.lose(entry.lost_since(began))
        return None if pixels is None else (pixels, entry)

    def write(self, key: int, pixels: np.ndarray, checksum: int, side: int, seconds: float) -> bool:
        """Adds an image that took so long to decode, if there is room."""
        if pixels.size > self._disk.room or self._seconds_lost > _MOST_SECONDS_LOST:
            return False
        pixels, padding = np.ascontiguousarray(pixels), bytes(-pixels.size % 8)
        height, width, bands = pixels.shape
        entry = Entry(key, 0, height, width, bands, checksum, side, min(int(seconds * 1e6), 2**31))
        total = entry.summed(pixels)
        try:
            with self._lock:
                began = time.perf_counter()
                if pixels.size + len(padding) + _ENTRY.size > self._disk.room:
                    return False
                written = os.writev(self._pixels, [pixels.data.cast("B"), padding])
                end = os.lseek(self._pixels, 0, os.SEEK_CUR)
                self._disk.room -= max(end - self._length, written) + _ENTRY.size  # Others may write too.
                self._length, entry = (
                    end,
                    entry._replace(offset=end - written, total=(total + end - written) % 2**64),
                )
                os.write(self._index, _ENTRY.pack(*entry))
                self.lose(entry.lost_since(began))
        except OSError:
            self._disk.room = 0
            return False
        self.entries[key] = entry
        return True

    def lose(self, seconds: float) -> None:
        """Adds to what the disk has lost against decoding."""
        if self._seconds_lost <= _MOST_SECONDS_LOST:
            self._seconds_lost = max(self._seconds_lost + seconds, 0)
            if self._seconds_lost > _MOST_SECONDS_LOST:
                self.entries, self.is_old = {}, False
                console.say(
                    f"The disk of {self._disk.folder} is slower than decoding, so this run no longer uses it."
                )

    def _opened(self, path: pathlib.Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def _size(path: pathlib.Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _is_local(folder: pathlib.Path) -> bool:
    mounts = [
        own for own in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(own.mountpoint)
    ]
    return not mounts or not max(mounts[::-1], key=lambda own: len(own.mountpoint)).fstype.startswith(
        _NOT_LOCAL
    )


def _made_private(folder: pathlib.Path) -> bool:
    """Makes the folder, and says whether it is this user's alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        return False
    folder.chmod(0o700)
    return stat.S_IMODE(folder.stat().st_mode) & 0o077 == 0
