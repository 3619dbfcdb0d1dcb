"""What `torch.save` writes, and plain pickles. Nothing in the file is executed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxres import files
from jaxres.errors import JaxresError
from jaxres.formats.common import shards, streams
from jaxres.formats.common.reading import Probe, TensorFile
from jaxres.formats.torch import containers, modules, plain_pickle, statements, tensors
from jaxres.formats.torch.pickles import Inert

_MAGIC = 0x1950A86A20F9469CFC6C
_SUFFIX = ".bin"
_TIMM_INPUT = ("mean", "std", "input_size", "crop_pct", "interpolation")

entry_points = functools.partial(shards.indexes, suffix=_SUFFIX)
companions = functools.partial(shards.listed, suffix=_SUFFIX)


def recognises(probe: Probe) -> bool:
    """Any of the three layouts, a plain pickle, or the index of several such files."""
    return _layout(probe) is not None or shards.is_index(probe, _SUFFIX)


def read(path: files.Path) -> TensorFile:
    """Lists the tensors; those in nested containers get dotted names."""
    return shards.read(path, _SUFFIX, _read_file)


def is_plain_pickle(probe: Probe) -> bool:
    """Whether a file is a pickle that `torch.save` did not write."""
    return _layout(probe) is plain_pickle.read


def _layout(probe: Probe) -> Callable[[files.Path], containers.Contents] | None:
    start = probe.start
    if any(map(containers.is_pickle, probe.members)):
        return containers.read_zip
    if _MAGIC.to_bytes(10, "little") in start[:24] or start.startswith(b"L%dL" % _MAGIC):
        return containers.read_legacy
    if start[257:262] == b"ustar" and any(start.startswith(b"sys_info\0", at) for at in (0, 1024)):
        return containers.read_tar
    return plain_pickle.read if plain_pickle.recognises(probe) else None


def _read_file(path: files.Path) -> TensorFile:
    layout = _layout(Probe.of(path))
    kind = "pickle" if layout is plain_pickle.read else "PyTorch"
    with streams.parsing(path, kind):
        if layout is None:
            raise ValueError("it lacks PyTorch's signature")
        contents = layout(path)
        found = tensors.find(contents.root, contents.pickle_size, contents.data_size)
        outputs_first = kind == "PyTorch" or plain_pickle.has_outputs_first(found)
        if not outputs_first:  # The names of JAX's libraries have slashes.
            found = tensors.find(contents.root, contents.pickle_size, contents.data_size, "/")
    if not found:
        raise JaxresError(
            f"{path} is a {kind} file without any tensor. Give the file that holds the weights."
        )
    guarded = streams.parsing(path, kind)
    entries = {name: dataclasses.replace(entry, read=guarded(entry.read)) for name, entry in found.items()}
    file = TensorFile(kind.lower(), entries, outputs_first, config=_timm_config(contents.root))
    return dataclasses.replace(
        file, stated=statements.stated(contents.root), modules=modules.described(contents.root)
    )


def _timm_config(root: Any) -> dict[str, Any]:
    """timm's training script saves its arguments, which name variants that shapes cannot show."""
    if not (isinstance(root, dict) and root.get("version") == 2 and isinstance(root.get("args"), Inert)):
        return {}
    given = root["args"].state
    if not isinstance(given, dict) or not isinstance(given.get("model"), str):
        return {}
    arguments = given["model_kwargs"] if isinstance(given.get("model_kwargs"), dict) else {}
    stated = {key: given[key] for key in _TIMM_INPUT if given.get(key)}
    if given.get("img_size"):
        stated.setdefault("input_size", [3, given["img_size"], given["img_size"]])
    return {
        "architecture": given["model"].rpartition("/")[2],
        "pretrained_cfg": stated,
        "model_args": {
            key: value if _is_plain(value) else "..."
            for key, value in {"global_pool": given.get("gp"), **arguments}.items()
        },
    }


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | int | float | None) for item in items)
