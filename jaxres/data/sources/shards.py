"""Reading any record of a TFRecord or an ArrayRecord file, from any thread."""

import functools
import struct
import threading
from collections.abc import Generator
from typing import Any

from jaxres import files
from jaxres.formats.tensorflow.table import checksum as masked_crc

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MOST_OPEN = 256


class DamagedRecordError(ValueError):
    """A record is cut short, or does not match its checksum."""


def scan(path: files.Path, kind: str) -> Generator[tuple[int, bytes], None, None]:
    """Every record in order, each with the place by which `read` finds it."""
    if kind == "array_record":
        with _array_record(str(path)) as reader:
            yield from ((index, reader.read([index])[0]) for index in range(reader.num_records()))
        return
    size = path.stat().length
    with path.open("rb") as file:
        while (place := file.tell()) < size:
            yield place, _tf_record(file, size - place)


def read(path: files.Path, kind: str, place: int) -> bytes:
    """One record."""
    if kind == "array_record":
        with _array_record(str(path)) as reader:
            record: bytes = reader.read([place])[0]
        return record
    with _unbuffered(path) as file:
        file.seek(place)
        return _tf_record(file, 1 << 31)


def _unbuffered(path: files.Path) -> Any:
    """An object store's files read megabytes ahead by default."""
    if not files.is_remote(path):
        return open(path, "rb")
    import fsspec

    return fsspec.open(str(path), "rb", block_size=1 << 18)


def _tf_record(file: Any, left: int) -> bytes:
    header = file.read(_HEADER.size)
    length, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (left, 0)
    if _HEADER.size + length + _FOOTER.size > left or checksum != masked_crc(header[:8]):
        raise DamagedRecordError("it is cut short or damaged")
    record: bytes = file.read(length)
    if file.read(_FOOTER.size) != _FOOTER.pack(masked_crc(record)):
        raise DamagedRecordError("a record does not match its checksum")
    return record


class _ArrayRecord:
    """An open file, which one thread at a time may use."""

    def __init__(self, path: str) -> None:
        from array_record.python import array_record_module

        self._reader = array_record_module.ArrayRecordReader(
            path, "readahead_buffer_size:0", file_reader_buffer_size=1 << 15
        )
        self._lock = threading.RLock()

    def __enter__(self) -> Any:
        if not self._reader.ok():
            raise DamagedRecordError("it is cut short or damaged")
        self._lock.acquire()
        return self._reader

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._lock.release()
        if isinstance(error, RuntimeError):
            raise DamagedRecordError(str(error)) from error


def _array_record(path: str) -> _ArrayRecord:
    return _opened(path, 0 if files.is_remote(path) else files.Path(path).stat().mtime)


@functools.lru_cache(_MOST_OPEN)
def _opened(path: str, modified: int) -> _ArrayRecord:
    return _ArrayRecord(path)
