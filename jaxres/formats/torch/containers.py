"""The three layouts in which `torch.save` has kept a pickle and its storages."""

import dataclasses
import functools
import io
import mmap
import struct
import tarfile
import zipfile
from typing import Any

import numpy as np

from jaxres import files
from jaxres.formats.common import streams
from jaxres.formats.torch import pickles
from jaxres.formats.torch.pickles import Inert
from jaxres.formats.torch.tensors import Storage, storage_dtype

_INFLATION = 1 << 22


@dataclasses.dataclass(frozen=True)
class Contents:
    """What was saved, and how many bytes the pickle and the whole checkpoint hold."""

    root: Any
    pickle_size: int
    data_size: int


def read_zip(path: files.Path) -> Contents:
    """Since PyTorch 1.6: `data.pkl`, and one member for each storage."""
    return read_archive(streams.open_zip(path), path.stat().length)


def read_archive(archive: zipfile.ZipFile, length: int) -> Contents:
    """The same of an open archive of `length` bytes, which may lie inside another."""
    names = archive.namelist()
    folder = next(name for name in names if is_pickle(name)).removesuffix("data.pkl")
    big_endian = f"{folder}byteorder" in names and _says(archive, f"{folder}byteorder", b"big")
    storages: dict[str, Storage] = {}

    def read(name: str, size: int, dtype: Any) -> np.ndarray:
        with streams.open_member(archive, name) as member:
            data = streams.take(member, size)
        return data.view(dtype).byteswap().view(np.uint8) if big_endian else data

    def persistent(reference: Any) -> Storage:
        name, dtype = f"{folder}data/{_key(reference[2])}", storage_dtype(reference[1])
        size = archive.getinfo(name).file_size
        return storages.setdefault(name, Storage(dtype, size, functools.partial(read, name, size, dtype)))

    if archive.getinfo(f"{folder}data.pkl").file_size > length + _INFLATION:
        raise streams.LimitError("its pickle unpacks to more than the whole file")
    with streams.open_member(archive, f"{folder}data.pkl") as member:
        pickle = member.read()
    total = sum(member.file_size for member in archive.infolist())
    return Contents(pickles.load(pickle, length, persistent), len(pickle), total)


def is_pickle(member: str) -> bool:
    """Whether a zip member is the pickle of a checkpoint."""
    return member.partition("/")[2] == "data.pkl"


def read_legacy(path: files.Path) -> Contents:
    """Before 1.6: three pickles of header, the object, the storages' keys, then each storage."""
    storages: dict[str, Storage] = {}
    places: dict[str, Storage] = {}

    def persistent(reference: Any) -> Any:
        if reference[0] == "module":
            return reference[1]
        key, dtype, (count,) = _key(reference[2]), storage_dtype(reference[1]), streams.sizes(reference[4:5])
        # The storages follow the pickle, so where this one lies is known only later.
        storage = storages.setdefault(key, Storage(dtype, count * dtype.itemsize, lambda: places[key].read()))
        return _part(storage, *reference[5][1:]) if len(reference) > 5 and reference[5] else storage

    with _mapped(path) as data:
        root = [pickles.load(data, len(data), persistent) for _ in range(4)][-1]
        pickle_size = data.tell()
        for key in map(_key, pickles.load(data, len(data))):
            places[key] = _next_storage(path, data, storages[key].dtype)
        if any(key not in places or places[key].size != storage.size for key, storage in storages.items()):
            raise ValueError("a storage is missing, or has another size than declared")
        return Contents(root, pickle_size, len(data))


def lone_storage(data: bytes) -> Storage:
    """A legacy file in memory that holds one storage, whose values come last."""
    stream = io.BytesIO(data)
    reference = [pickles.load(stream, len(data), lambda reference: reference) for _ in range(5)][3]
    dtype, (count,) = storage_dtype(reference[1]), streams.sizes(reference[4:5])
    start, size = stream.tell() + 8, count * dtype.itemsize
    if start + size != len(data):
        raise ValueError("a storage has another size than declared")
    return Storage(dtype, size, lambda: np.frombuffer(data, np.uint8, size, start))


def read_tar(path: files.Path) -> Contents:
    """PyTorch 0.1, whose files torchvision served for years: a tar of `storages`, `tensors` and `pickle`."""
    objects: dict[str, Any] = {}
    with _mapped(path) as data:
        with tarfile.open(fileobj=data, mode="r:") as archive:
            members = {member.name: member for member in archive}
        load = functools.partial(pickles.load, data, len(data))

        data.seek(members["storages"].offset_data)
        for _ in range(load()):
            key, _, kind = load()
            objects[_key(key)] = _next_storage(path, data, storage_dtype(kind))
        for key, whole, start, count in load():
            objects[_key(key)] = _part(objects[_key(whole)], start, count)

        data.seek(members["tensors"].offset_data)
        for _ in range(load()):
            key, storage, _ = load()
            rank = int.from_bytes(data.read(8)[:4], "little")
            *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", data.read(16 * rank + 8))
            shape, strides = (numbers[:rank], numbers[rank:]) if rank else ([0], [1])  # It had no scalars.
            arguments = (objects.get(_key(storage)), offset, shape, strides)
            objects[_key(key)] = Inert("torch._utils._rebuild_tensor", arguments)

        data.seek(members["pickle"].offset_data)
        root = load(lambda key: key[0] if isinstance(key, tuple) else objects[_key(key)])
        return Contents(root, min(members["pickle"].size, len(data)), len(data))


def _says(archive: zipfile.ZipFile, name: str, word: bytes) -> bool:
    with streams.open_member(archive, name) as member:
        return member.read(len(word) + 16) == word


def _mapped(path: files.Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _key(value: Any) -> str:
    if not isinstance(value, str | int) or len(str(value)) > 200:
        raise ValueError("a storage has no proper key")
    return str(value)


def _next_storage(path: files.Path, data: mmap.mmap, dtype: Any) -> Storage:
    """Steps over a count and that many values."""
    count = data.read(8)
    start, size = data.tell(), int.from_bytes(count, "little") * dtype.itemsize
    if len(count) < 8 or start + size > len(data):
        raise EOFError("it ends inside a tensor")
    data.seek(start + size)
    return Storage(dtype, size, functools.partial(streams.take_at, path, start, size))


def _part(whole: Storage, start: Any, count: Any) -> Storage:
    first, size = (n * whole.dtype.itemsize for n in streams.sizes([start, count]))
    if first + size > whole.size:
        raise ValueError("a view reaches beyond its storage")
    return Storage(whole.dtype, size, lambda: whole.shared[first : first + size])
