"""A first look at a file, by which its format is chosen."""

import dataclasses
import functools
import zipfile

from jaxres import files
from jaxres.errors import JaxresError, brief

_LENGTH = 4096


@dataclasses.dataclass(frozen=True)
class Probe:
    """A local or remote file, or a folder, whose `start` and `end` are empty.

    Attributes:
        start: its first 4,096 bytes.
        end: its last 4,096 bytes.
    """

    path: files.Path
    size: int = 0
    start: bytes = b""
    end: bytes = b""

    @classmethod
    def of(cls, path: files.Path) -> "Probe":
        """Reads both ends."""
        if path.is_dir():
            return cls(path)
        try:
            size = path.stat().length
            with path.open("rb") as file:
                start = file.read(_LENGTH)
                file.seek(max(size - _LENGTH, 0))
                return cls(path, size, bytes(start), bytes(file.read(_LENGTH)))
        except OSError as error:
            raise JaxresError(
                f"Cannot read {path}: {error.strerror or brief(error)}. Check the path."
            ) from error

    @property
    def stand_in(self) -> str:
        """What a failed download left in a file's place, and the fix, as a sentence about it; else nothing."""
        if not self.start:
            return "is empty. Download it again."
        if self.start.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself."
        if self.start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            return (
                "is a web page, probably an error page saved in place of the weights. Download the raw file."
            )
        return ""

    @functools.cached_property
    def members(self) -> list[str]:
        """The names in a zip file; none for any other file, or for one whose directory is lost."""
        if not self.start.startswith(b"PK\x03\x04"):
            return []
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
                return archive.namelist()
        except Exception:  # zipfile has many errors for a damaged directory.
            return []
