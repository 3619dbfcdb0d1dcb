"""What `torch.export.save` writes: a graph as JSON, and its tensors. Nothing in the file is executed."""

import dataclasses
import functools
import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxres import files
from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError, some
from jaxres.formats.common import streams
from jaxres.formats.common.reading import Probe, TensorFile
from jaxres.formats.pt2 import schema
from jaxres.formats.torch import containers, tensors
from jaxres.formats.torch.pickles import Inert

_KIND = "torch.export"
_PROGRAM = re.compile(r"([^/]*/)?models/([^/]+)\.json")
_COMPILED = re.compile(r"([^/]*/)?data/(aotinductor|executorch)/.*")
# Up to PyTorch 2.7. The tensors are files of `torch.save`, whatever their endings.
_OLD_PROGRAM = "serialized_exported_program.json"
_OLD_TENSORS = re.compile(r"serialized_(state_dict|constants)\.(pt|json)")
_LONGEST_JSON = 1 << 26


def recognises(probe: Probe) -> bool:
    """A zip file with a program or with the mark of the format."""
    marks = (_OLD_PROGRAM, "archive_format")
    return any(name.split("/", 1)[-1] in marks or _COMPILED.fullmatch(name) for name in probe.members)


def read(path: files.Path) -> TensorFile:
    """The parameters, buffers and constants by their names in the module. The graph is left as JSON text."""
    with streams.parsing(path, _KIND):
        archive = _Archive(streams.open_zip(path), path.stat().length)
        names = archive.zip.namelist()
        if _OLD_PROGRAM in names:
            program, parts = _OLD_PROGRAM, map(archive.saved, filter(_OLD_TENSORS.fullmatch, names))
            found = {name: entry for part in parts for name, entry in part.items()}
        else:
            match = _program(path, names)
            program, found = match[0], dict(archive.payloads(match[1] or "", match[2]))
        text = archive.text(program)
    if not found:
        raise JaxresError(f"{path} is a {_KIND} program without any tensor. Export the network itself.")
    guarded = streams.parsing(path, _KIND)
    entries = {name: dataclasses.replace(entry, read=guarded(entry.read)) for name, entry in found.items()}
    return TensorFile("pt2", entries, outputs_first=True, graph=text)


def _program(path: files.Path, names: list[str]) -> re.Match[str]:
    programs = {match[2]: match for match in map(_PROGRAM.fullmatch, names) if match}
    if len(programs) == 1 or "model" in programs:
        return programs.get("model") or next(iter(programs.values()))
    compiled = {match[2] for match in map(_COMPILED.fullmatch, names) if match}
    if not programs and not compiled:
        raise ValueError("it has no program")
    compiler = "AOTInductor" if "aotinductor" in compiled else "ExecuTorch"
    what = f"several programs, {some(list(programs))}" if programs else f"code that {compiler} compiled"
    raise JaxresError(
        f"{path} is a package of {what}. Save one program with torch.export.save, or the model's state_dict."
    )


@dataclasses.dataclass(frozen=True)
class _Archive:
    zip: zipfile.ZipFile
    length: int

    def values(self, name: str) -> np.ndarray:
        with streams.open_member(self.zip, name) as member:
            return streams.take(member, self.zip.getinfo(name).file_size)

    def text(self, name: str) -> bytes:
        if self.zip.getinfo(name).file_size > _LONGEST_JSON:
            raise streams.LimitError(f"{name} has over {_LONGEST_JSON:,} bytes")
        with streams.open_member(self.zip, name) as member:
            return member.read()

    def saved(self, name: str) -> dict[str, Entry]:
        """The tensors of a member that `torch.save` wrote."""
        with streams.open_member(self.zip, name) as member:
            data = member.read()
        if not data:
            return {}
        inner = streams.checked(zipfile.ZipFile(io.BytesIO(data)), len(data))
        contents = containers.read_archive(inner, min(len(data), self.length))
        return tensors.find(contents.root, contents.pickle_size, contents.data_size)

    def payloads(self, folder: str, model: str) -> Iterator[tuple[str, Entry]]:
        """From PyTorch 2.9, each storage is a member. In 2.8 they are files of `torch.save`."""
        names = set(self.zip.namelist())
        for kind in ("weights", "constants"):
            within = f"{folder}data/{kind}/"
            if f"{within}{model}.pt" in names:
                yield from self.saved(f"{within}{model}.pt").items()
                continue
            text = self.text(f"{within}{model}_{kind}_config.json")
            storages: dict[str, tensors.Storage] = {}
            # The pickled ones are objects and tensors of other classes, such as quantised ones.
            plain = {name: row for name, row in json.loads(text)["config"].items() if not row["use_pickle"]}
            described = {
                name: self._tensor(within + row["path_name"], row["tensor_meta"], storages)
                for name, row in plain.items()
            }
            size = sum(storage.size for storage in storages.values())
            yield from tensors.find(described, len(text), size).items()

    def _tensor(self, member: str, meta: Any, storages: dict[str, tensors.Storage]) -> Inert:
        """A tensor as a pickle would describe it."""
        dtype, size = dtype_of(schema.TYPES[meta["dtype"]]), self.zip.getinfo(member).file_size
        whole = tensors.Storage(dtype, size, functools.partial(self.values, member))
        storage = storages.setdefault(member, whole)
        if storage.dtype != dtype:
            raise ValueError(f"{member} has two types")
        shape, strides = (list(map(schema.number, meta[part])) for part in ("sizes", "strides"))
        offset = schema.number(meta["storage_offset"])
        return Inert("torch._utils._rebuild_tensor", (storage, offset, shape, strides))
