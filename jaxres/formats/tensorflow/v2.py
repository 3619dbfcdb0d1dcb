"""TensorFlow's second checkpoint format: a table that says where each tensor lies in the data shards."""

import collections
import functools
import math
import os
from typing import Any

import numpy as np

from jaxres import files
from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common.reading import Probe
from jaxres.formats.tensorflow import records
from jaxres.formats.tensorflow.records import Extents, Shape
from jaxres.formats.tensorflow.table import DamagedError, Table, checksum


class Index:
    """An index. The shards beside it are opened only when a tensor is read."""

    def __init__(self, table: Table) -> None:
        self._path = table.path
        self._header = records.parse("Header", table.get(b""))
        self._locations = {key: records.parse("Location", value) for key, value in table.items() if key}
        self._totals: dict[int, int] = collections.Counter()
        for location in self._locations.values():
            if min(location.offset, location.size) < 0 or not 0 <= location.shard < self._header.shards:
                raise DamagedError("it puts a tensor in an impossible place")
            self._totals[location.shard] += location.size

    def entries(self) -> dict[str, Entry]:
        """The numeric tensors. A partitioned variable is one of them; its slices' keys start with a zero."""
        return {
            records.text(name): Entry(
                *records.describe(name, location, self._path), functools.partial(self._read, name)
            )
            for name, location in self._locations.items()
            if name[0] and location.type not in records.NOT_NUMBERS
        }

    def lacking(self) -> str:
        """Why the first shard that is missing or too short cannot be read."""
        try:
            for number in self._totals:
                self._shard(number, 0)
        except JaxresError as error:
            return str(error)
        return ""

    def _shard(self, number: int, end: int) -> str:
        """The path of a shard, which must reach to the byte `end`."""
        shard = f"{self._path.removesuffix('.index')}.data-{number:05}-of-{self._header.shards:05}"
        if not os.path.exists(shard):
            raise JaxresError(
                f"{self._path} holds only names and shapes. The weights are in {os.path.basename(shard)}, "
                "which is missing. Put it in the same folder."
            )
        with records.reading(shard):
            # The total also bounds the memory that tensors which share their bytes could claim.
            if (size := os.path.getsize(shard)) < (needed := max(end, self._totals[number])):
                if stand_in := Probe.of(files.Path(shard)).stand_in:
                    raise JaxresError(f"{shard} {stand_in}")
                raise DamagedError(f"it has {size:,} bytes, where its index needs {needed:,}")
        return shard

    def _read(self, name: bytes) -> np.ndarray:
        location = self._locations[name]
        shape, dtype = records.describe(name, location, self._path)

        def piece(part: Extents, shape: Shape) -> np.ndarray:
            if (found := self._locations.get(records.slice_key(name, part))) is None:
                raise DamagedError(f"a slice of {records.text(name)} is missing")
            return self._values(name, found, shape, dtype)

        with records.reading(self._path):
            if location.slices:
                return records.join(name, shape, records.slices(location), piece)
            return self._values(name, location, shape, dtype)

    def _values(self, name: bytes, location: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
        if location.size != math.prod(shape) * dtype.itemsize:
            raise DamagedError(f"the size of {records.text(name)} is not that of its shape")
        shard = self._shard(location.shard, location.offset + location.size)
        with records.reading(shard), open(shard, "rb") as file:
            data = np.empty(location.size, np.uint8)
            file.seek(location.offset)
            file.readinto(data.data)
            if checksum(data) != location.checksum:
                raise DamagedError(f"the checksum of {records.text(name)} is not the one in its index")
        values = data.view(dtype).reshape(shape)
        return values.byteswap() if self._header.big_endian else values
