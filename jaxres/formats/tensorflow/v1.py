"""TensorFlow's first checkpoint format: a table whose records hold the values themselves."""

import functools
import math

import numpy as np

from jaxres.entry import Entry
from jaxres.formats.tensorflow import records
from jaxres.formats.tensorflow.records import Extents, Shape
from jaxres.formats.tensorflow.table import DamagedError, Table


def entries(tables: list[Table]) -> dict[str, Entry]:
    """The numeric tensors of a checkpoint's files. There are several only if it was saved in shards."""
    kinds: dict[bytes, tuple[Shape, np.dtype, str]] = {}
    homes: dict[bytes, dict[Extents, Table]] = {}
    for table in tables:
        with records.reading(table.path):
            for tensor in records.parse("Record", table.get(b"")).contents.tensors:
                if tensor.type in records.NOT_NUMBERS:
                    continue
                kind = (*records.describe(tensor.name, tensor, table.path), records.TYPES[tensor.type][1])
                if kinds.setdefault(tensor.name, kind) != kind:
                    raise DamagedError(f"it describes {records.text(tensor.name)} in two ways")
                homes.setdefault(tensor.name, {}).update(dict.fromkeys(records.slices(tensor), table))

    def read(name: bytes) -> np.ndarray:
        shape, dtype, field = kinds[name]
        with records.reading(tables[0].path):
            piece = functools.partial(_piece, name, homes[name], dtype, field)
            return records.join(name, shape, list(homes[name]), piece)

    return {
        records.text(name): Entry(*kinds[name][:2], functools.partial(read, name)) for name in sorted(kinds)
    }


def _piece(
    name: bytes, homes: dict[Extents, Table], dtype: np.dtype, field: str, part: Extents, shape: Shape
) -> np.ndarray:
    table, count = homes[part], math.prod(shape)
    with records.reading(table.path):
        # One expression, so that each copy of a large tensor is freed as soon as the next exists.
        values = getattr(
            records.parse("Record", table.get(records.slice_key(name, part))).piece.values, field
        )
        if len(values) != count * (dtype.itemsize if isinstance(values, bytes) else 1):
            raise DamagedError(f"{records.text(name)} does not have the {count} values of its shape")
    if isinstance(values, bytes):
        return np.frombuffer(values, dtype).reshape(shape).copy()
    # Half precision is stored as the integer with the same bits.
    return np.array(values).astype(np.uint16 if field == "halves" else dtype).view(dtype).reshape(shape)
