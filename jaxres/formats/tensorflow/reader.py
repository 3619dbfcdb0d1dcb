"""TensorFlow's checkpoints, V1 and V2: finding one among its files, and opening it."""

import re

from jaxres import files
from jaxres.errors import JaxresError
from jaxres.formats.common.reading import Probe, TensorFile
from jaxres.formats.tensorflow import records, v1, v2
from jaxres.formats.tensorflow.table import MAGIC, Table

_FIRST_RECORD = re.compile(rb"\x00\x00[\x80-\xff]{0,4}[\x01-\x7f][\x08\x0a]")
_DATA = re.compile(r"(.+)\.data-\d{5}-of-\d{5}")
_V1_SHARD = re.compile(r"(.+)-[\d?]{5}-of-(\d{5})")
_ENTRY_POINT = re.compile(r".*(\.index|\.ckpt|(?<!-of)-\d+|(?<!\.data)-00000-of-\d{5})")
_STATE = "checkpoint"


def recognises(probe: Probe) -> bool:
    """A table's last bytes. One that was cut short shows by its first record, or by its name."""
    if probe.end.endswith(MAGIC) or _FIRST_RECORD.match(probe.start):
        return True
    # Snappy hides the first record of an old index. Text under such a name is an error page or a pointer.
    return probe.path.suffix == ".index" and b"\0" in probe.start and bool(companions(probe.path))


def entry_points(path: files.Path) -> list[files.Path]:
    """The V1 file or the index that a folder, a prefix or another of the checkpoint's files stands for."""
    if path.is_dir():
        return _in_folder(path)
    if not path.exists():
        return _of_prefix(path.parent, path.name)
    if path.name == "saved_model.pb" and not Probe.of(path).start.startswith(
        b"\x0a"
    ):  # Else it is a frozen graph.
        found = _of_prefix(path.parent / "variables", "variables")
        problem = "holds only a graph. The weights are in the folder `variables` beside it, which is missing"
    elif path.name == _STATE and (newest := _newest(path)):
        found = _of_prefix(path.parent, newest)
        problem = f"only names the checkpoint {newest}, which is missing"
    elif match := _DATA.fullmatch(path.name):
        found = _of_prefix(path.parent, match[1])
        problem = f"holds only values. Their names and shapes are in {match[1]}.index, which is missing"
    elif path.suffix == ".meta" and Probe.of(path).start.startswith((b"\x0a", b"\x12")):
        found = _of_prefix(path.parent, path.stem)
        problem = f"holds only a graph. The weights are in {path.stem} or its .index and .data files, which are missing"
    else:
        return []
    if not found:
        raise JaxresError(f"{path} {problem}. Keep all of a checkpoint's files together.")
    return found


def companions(path: files.Path) -> list[files.Path]:
    """The shards of an index, or all those of a V1 file that is one of several."""
    shard = _V1_SHARD.fullmatch(path.name)
    prefix = shard[1] if shard else path.name.removesuffix(".index") + ".data"
    pattern = re.compile(re.escape(prefix) + r"-\d{5}-of-" + (shard[2] if shard else r"\d{5}"))
    return [child for child in files.children(path.parent) if pattern.fullmatch(child.name)]


def read(path: files.Path) -> TensorFile:
    """Reads names and shapes; a tensor's checksum is verified when it is read. Strings are left out."""
    table = _table(path)
    with records.reading(table.path):
        # Under the empty key, V2 starts with a number (of shards) and V1 with a message (its contents).
        if table.get(b"")[:1] == b"\x08":
            index = v2.Index(table)
            return TensorFile("tensorflow", index.entries(), outputs_first=False, lacking=index.lacking())
        return TensorFile("tensorflow", v1.entries(_v1_shards(path) or [table]), outputs_first=False)


def _table(path: files.Path) -> Table:
    with records.reading(str(path)):
        return Table(str(path))


def _v1_shards(path: files.Path) -> list[Table]:
    match = _V1_SHARD.fullmatch(path.name)
    if not match:
        return []
    return [_table(path.parent / f"{match[1]}-{i:05}-of-{match[2]}") for i in range(int(match[2]))]


def _of_prefix(folder: files.Path, prefix: str) -> list[files.Path]:
    if (folder / f"{prefix}.index").exists():
        return [folder / f"{prefix}.index"]
    if not folder.is_dir():
        return []
    if match := _V1_SHARD.fullmatch(prefix):
        prefix = match[1]
    # ry's ResNet-L50.meta belongs to ResNet-L50.ckpt.
    pattern = re.compile(re.escape(prefix) + r"(-00000-of-\d{5}|\.ckpt|\.ckpt\.index)?")
    found = [child for child in files.children(folder) if pattern.fullmatch(child.name) and _is_table(child)]
    return found[:1]


def _in_folder(folder: files.Path) -> list[files.Path]:
    """A SavedModel's variables, the checkpoint that a `checkpoint` file names, or else every one there."""
    if found := _of_prefix(folder / "variables", "variables"):
        return found
    if (newest := _newest(folder / _STATE)) and (found := _of_prefix(folder, newest)):
        return found
    return [path for path in files.children(folder) if _ENTRY_POINT.fullmatch(path.name) and _is_table(path)]


def _is_table(path: files.Path) -> bool:
    return recognises(Probe.of(path))


def _newest(state: files.Path) -> str:
    """The prefix that a `checkpoint` file names, without its folder: that was on the training machine."""
    line = Probe.of(state).start.partition(b"\n")[0] if state.exists() else b""
    if not line.startswith(b"model_checkpoint_path"):
        return ""
    from google.protobuf import text_format

    try:
        named = text_format.Parse(line.decode(), records.messages()["State"]()).model_checkpoint_path
    except (text_format.ParseError, UnicodeError):
        return ""
    return str(re.split(r"[/\\]", named)[-1])
