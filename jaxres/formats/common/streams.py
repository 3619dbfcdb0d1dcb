"""Reading arrays' bytes from plain files and zip members, and reporting damage."""

import contextlib
import copy
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxres import files
from jaxres.errors import JaxresError, brief

_CHUNK = 1 << 20
_GREATEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


class LimitError(Exception):
    """A file is past a limit that no checkpoint of weights comes near."""


def most_values(size: int) -> int:
    """How many instructions or values, other than tensors' own, a file of `size` bytes may hold."""
    return 1_000_000 + size // 64


@contextlib.contextmanager
def parsing(path: files.Path | str, kind: str) -> Iterator[None]:
    """Reports whatever goes wrong inside the block as damage to a file of this kind."""
    try:
        yield
    except JaxresError:
        raise
    except LimitError as error:
        raise JaxresError(
            f"The {kind} file {path} is past jaxres's limits: {error}. Save the weights alone, in a flat dict."
        ) from error
    except Exception as error:  # Damaged data makes zipfile, zlib, numpy and msgpack raise all kinds.
        raise JaxresError(
            f"{path} is an incomplete or damaged {kind} file ({brief(error)}). Download it again."
        ) from error


def take(stream: IO[bytes], size: int) -> np.ndarray:
    """The next `size` bytes, which the caller has checked against the file, without a second copy."""
    data = np.empty(size, np.uint8)
    for start in range(0, size, _CHUNK):
        wanted = min(_CHUNK, size - start)
        chunk = stream.read(wanted)
        if len(chunk) < wanted:
            raise EOFError("it ends inside a tensor")
        data[start : start + wanted] = np.frombuffer(chunk, np.uint8)
    return data


def take_at(path: files.Path, offset: int, size: int) -> np.ndarray:
    """`size` bytes of a local file."""
    with open(path, "rb") as file:
        file.seek(offset)
        return take(file, size)


def sizes(values: Any) -> tuple[int, ...]:
    """A shape or strides that a file declares."""
    if len(values) > 32 or not all(isinstance(n, int) and 0 <= n < 1 << 63 for n in values):
        raise ValueError("a tensor has an impossible shape")
    return tuple(map(int, values))


def open_zip(path: files.Path) -> zipfile.ZipFile:
    """Opens a zip file whose members claim no more bytes than it can hold."""
    return checked(zipfile.ZipFile(str(path)), path.stat().length)


def checked(archive: zipfile.ZipFile, length: int) -> zipfile.ZipFile:
    """The archive of `length` bytes, unless its members claim more than that can hold."""
    members = archive.infolist()
    if sum(member.compress_size for member in members) > length:
        raise ValueError("its members are larger than the file")
    for member in members:
        if member.compress_type not in _GREATEST_RATIO:
            raise ValueError(f"{member.filename} has a compression other than deflate")
        if member.file_size > member.compress_size * _GREATEST_RATIO[member.compress_type]:
            raise ValueError(f"{member.filename} claims more bytes than it holds")
    return archive


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Opens a member. Reading it to its end verifies its checksum, unless the writer left that at zero."""
    member = copy.copy(archive.getinfo(name))
    if not member.CRC:
        del member.CRC
    return archive.open(member)
