"""The arrays and text attributes of an HDF5 file, without following anything that leads out of it."""

import dataclasses
import functools
import math
import os
from typing import Any

import numpy as np

from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError, brief
from jaxres.formats.common import streams

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MOST_EXPANSION = 32
"""How many times its size a compressed file may declare. Trained weights shrink by a tenth."""
_DEEPEST = 64
# Deflate, shuffle, Fletcher-32 and LZF. For any other, libhdf5 would look for a plug-in to load.
_FILTERS = (1, 2, 3, 32000)


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file holds, by path. The root group's path is empty.

    Attributes:
        texts: for each group, those of its attributes that are strings or lists of strings.
    """

    arrays: dict[str, Entry]
    texts: dict[str, dict[str, list[str]]]


def contents(path: str, label: str) -> Contents:
    """Lists a local file, which then stays open for its entries. `label` names it in errors."""
    import h5py

    with streams.parsing(label, "HDF5"):
        return _walk(h5py.File(path, "r"), os.path.getsize(path), label)


def _walk(file: Any, size: int, label: str) -> Contents:
    import h5py

    found, pending, seen = Contents({}, {}), [("", file["/"])], set()
    room = MOST_EXPANSION * size
    while pending:
        path, item = pending.pop()
        if isinstance(item, h5py.Dataset) and (dtype := _dtype(item)) is not None:
            room -= _checked_size(item, path, size, label)
            if room < 0:
                raise streams.LimitError(
                    f"with {path[:100]}, its data expands more than {MOST_EXPANSION}-fold"
                )
            read = functools.partial(_read, file, path, dtype, label)
            found.arrays[path] = Entry(item.shape, dtype, read)
        elif isinstance(item, h5py.Group):
            if item.id in seen:
                raise _elsewhere(label, path[:100])
            if path.count("/") > _DEEPEST:
                raise streams.LimitError(f"its groups nest more than {_DEEPEST} deep")
            seen.add(item.id)
            found.texts[path] = _texts(item)
            for name in reversed(list(item)):
                child = f"{path}/{name}" if path else name
                if "/" in name or item.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                    raise _elsewhere(label, child)
                pending.append((child, item[name]))
    return found


def _dtype(dataset: Any) -> Any:
    """The dtype of an array of numbers, and None for anything else."""
    if dataset.shape is None:
        return None
    if dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2 and not dataset.dtype.names:
        return dtype_of("bfloat16")  # HDF5 lacks the type, so Keras stores two opaque bytes.
    return dataset.dtype.newbyteorder("=") if dataset.dtype.kind in "biufc" else None


def _checked_size(dataset: Any, path: str, size: int, label: str) -> int:
    """The bytes that reading a dataset takes, once it is known to lie in the file."""
    plan = dataset.id.get_create_plist()
    if plan.get_external_count() or dataset.is_virtual:
        raise _elsewhere(label, path)
    filters = [plan.get_filter(i)[0] for i in range(plan.get_nfilters())]
    if unknown := [code for code in filters if code not in _FILTERS]:
        raise JaxresError(
            f"{path} in {label} is compressed with HDF5 filter {unknown[0]}, which needs a plug-in. "
            "Rewrite the file with `h5repack -f NONE`."
        )
    declared, stored = math.prod(dataset.shape) * dataset.dtype.itemsize, dataset.id.get_storage_size()
    if declared and not stored:
        raise JaxresError(
            f"{path} in {label} has a shape, but its values were never written. Save the weights again."
        )
    if stored > size or (declared > stored and not filters):
        raise _damaged(label, f"{path} declares more data than the file holds")
    return max(declared, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)


def _texts(group: Any) -> dict[str, list[str]]:
    import h5py

    texts = {}
    for name in group.attrs:
        attribute = group.attrs.get_id(name)
        if attribute.shape is not None and h5py.check_string_dtype(attribute.dtype):
            values = np.ravel(np.asarray(group.attrs[name], object))
            texts[name] = [
                (v if isinstance(v, bytes) else v.encode(errors="replace")).decode(errors="replace")
                for v in values
            ]
    return texts


def _read(file: Any, path: str, dtype: Any, label: str) -> np.ndarray:
    try:
        value = np.asarray(file[path][()])
        return value.view(dtype) if value.dtype.kind == "V" else value.astype(dtype, copy=False)
    except Exception as error:
        raise _damaged(label, f"{path}: {brief(error)}") from error


def _damaged(label: str, reason: str) -> JaxresError:
    return JaxresError(f"{label} is an incomplete or damaged HDF5 file ({reason}). Download it again.")


def _elsewhere(label: str, path: str) -> JaxresError:
    return JaxresError(
        f"{path} in {label} is a link, or is stored in another file, and jaxres follows neither. "
        "Save the weights again with Keras, which writes them all into one file."
    )
