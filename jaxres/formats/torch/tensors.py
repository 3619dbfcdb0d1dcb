"""Finding the tensors in what a PyTorch pickle describes."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError
from jaxres.formats.common import other_formats, streams
from jaxres.formats.torch.pickles import Inert

_STORAGES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
# Calls whose first argument is the tensor: parameters, and tensors saved from other devices.
_WRAPPERS = {
    *("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter", "Variable"),
    *("_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor"),
}
# Classes whose one argument is their dict, and attributes that add nothing to the names in JAX's libraries.
_MAPPINGS = {"FrozenDict", "FlatMapping", "frozendict", "immutabledict"}
_HOLDERS = {"_mapping", "_dict", "_raw_value", "raw_value", "value"}
_DEEPEST = 200
# A pickle can refer to one object many times, and a tensor can repeat one value along an axis.
_GREATEST_GROWTH, _ALLOWANCE = 64, 1 << 24
_SHORTEST_TENSOR = 8
"""No tensor takes fewer bytes of a pickle than this, unless its container is used again and again."""


@dataclasses.dataclass(eq=False)
class Storage:
    """Values that one or more tensors look into. `read` gives their bytes."""

    dtype: Any
    size: int
    read: Callable[[], np.ndarray]

    @functools.cached_property
    def shared(self) -> np.ndarray:
        """The bytes, read once for all the tensors that look into them."""
        return self.read()


def storage_dtype(kind: Inert) -> Any:
    """The dtype of a class such as `torch.FloatStorage`."""
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGES:
        raise ValueError(f"it has the unknown storage {kind.name}")
    return dtype_of(_STORAGES[name])


def find(root: Any, pickle_size: int, data_size: int, separator: str = ".") -> dict[str, Entry]:
    """The tensors and arrays under `root` by their joined keys; a module's as in its `state_dict()`."""
    search = _Search(pickle_size, streams.most_values(data_size), separator)
    search.visit(root, "")
    total = sum(map(_size, search.found.values()))
    if total > _GREATEST_GROWTH * data_size + _ALLOWANCE:
        raise streams.LimitError(f"its tensors claim {total:,} bytes, far more than it holds")
    return search.found


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize


class _Search:
    def __init__(self, pickle_size: int, most_values: int, separator: str) -> None:
        self.separator = separator
        self.budget = _GREATEST_GROWTH * min(pickle_size, most_values) + (1 << 20)
        self.most_tensors = min(pickle_size, most_values) // _SHORTEST_TENSOR + 1000
        self.array_bytes = pickle_size
        self.tensors: dict[int, tuple[Any, Entry]] = {}
        self.found: dict[str, Entry] = {}
        self.open: set[int] = set()
        self.barren: dict[int, Any] = {}  # Holding each object keeps its id from being used again.

    def visit(self, node: Any, name: str) -> None:
        self.budget -= len(name) + 16
        if len(self.open) > _DEEPEST:
            raise streams.LimitError(f"its contents nest more than {_DEEPEST} deep")
        if self.budget < 0 or len(self.found) > self.most_tensors:
            raise streams.LimitError("its contents repeat without end")
        seen = id(node) in self.open or id(node) in self.barren
        if seen or not isinstance(node, Inert | dict | list | tuple):
            return
        if entry := self._entry(node, name):
            name = name or "tensor"
            self.found[f"{name}#{len(self.found)}" if name in self.found else name] = entry
            return
        before = len(self.found)
        self.open.add(id(node))
        for key, child in _children(node):
            self.visit(child, f"{name}{self.separator}{key}" if name and key != "" else name or str(key))
        self.open.remove(id(node))
        if len(self.found) == before:
            self.barren[id(node)] = node

    def _entry(self, node: Any, name: str) -> Entry | None:
        if id(node) not in self.tensors and (entry := _tensor(node, name)):
            self.tensors[id(node)] = node, entry
            self.array_bytes -= 0 if isinstance(entry, _View) else _size(entry)
            if self.array_bytes < 0:
                raise streams.LimitError("its numpy arrays claim more bytes than it holds")
        return self.tensors[id(node)][1] if id(node) in self.tensors else None


class _View(Entry):
    """A tensor that takes no memory beyond its storage's."""


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """Each child with its key, which is empty for one that adds nothing to the name."""
    if not isinstance(node, Inert):
        return node.items() if isinstance(node, dict) else enumerate(node)
    if isinstance(node.state, dict) and "_modules" in node.state:
        return [("", node.state.get(part)) for part in ("_parameters", "_buffers", "_modules")]
    if node.name == "collections.OrderedDict":  # Python 2 passes the items as a list of pairs.
        pairs = node.args[0] if node.args else ()
        return [*node.items.items(), *((k if isinstance(k, str | int) else "#", v) for k, v in pairs)]
    if node.name.rpartition(".")[2] in _MAPPINGS and node.args:
        return [("", node.args[0])]
    state = (
        node.state[-1] if isinstance(node.state, tuple) and node.state else node.state
    )  # With `__slots__`.
    if node.name.startswith("flax.") and isinstance(state, dict):
        return [("" if key in _HOLDERS else key, child) for key, child in state.items()]
    return [*node.items.items(), ("", node.state), ("", node.args)]


def _tensor(node: Any, name: str) -> Entry | None:
    if not isinstance(node, Inert):
        return None
    package, function, args = node.name.partition(".")[0], node.name.rpartition(".")[2], node.args
    if package == "numpy":
        return _array(function, node)
    if package == "jax" and function in ("_reconstruct_array", "reconstruct_device_array") and args:
        return _array("_reconstruct", Inert("", state=args[2]))
    if package != "torch":
        return None
    if function in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return _view(args[0], args[0].dtype, *args[1:4], flags=args[6] if len(args) > 6 else None)
    if function == "_rebuild_tensor_v3":
        dtype = dtype_of(args[6].name.removeprefix("torch."))
        return _view(args[0], dtype, *args[1:4], flags=args[7] if len(args) > 7 else None)
    if function in ("_rebuild_from_type", "_rebuild_from_type_v2"):
        if args[1].name.endswith(("DTensor", "ShardedTensor")):
            raise JaxresError(f"The tensor {name} is {other_formats.DISTRIBUTED}")
        return _tensor(Inert(args[0].name, args[2]), name)
    if function in _WRAPPERS and (args or node.state):
        return _tensor((args or node.state)[0], name)
    if function == "_rebuild_qtensor" or (".quantized." in node.name and "Functional" not in function):
        raise JaxresError(
            f"The checkpoint is quantised for PyTorch's integer inference, as its {name or 'model'} shows. "
            "Use the 16- or 32-bit checkpoint that it was made from."
        )
    if function == "_rebuild_meta_tensor_no_storage":
        raise JaxresError(
            f"The tensor {name} was saved from the meta device, without values. Save the model after loading it."
        )
    return None


def _view(storage: Storage, dtype: Any, offset: Any, shape: Any, strides: Any, *, flags: Any) -> Entry:
    (offset,), shape, strides = streams.sizes([offset]), streams.sizes(shape), streams.sizes(strides)
    count = math.prod(shape)
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if dtype.kind in "OSU" or (count and (last + 1) * dtype.itemsize > storage.size):
        raise ValueError("a tensor reaches beyond its storage")
    steps = [stride * dtype.itemsize if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]

    def read() -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        # As in PyTorch, tied and repeated values share their memory.
        array = np.ndarray(shape, dtype, storage.shared, offset * dtype.itemsize, steps)
        array = np.asarray(array.conj()) if conjugated else array
        return np.asarray(-array) if negated else array

    conjugated, negated = (isinstance(flags, dict) and flags.get(key) is True for key in ("conj", "neg"))
    return _View(shape, dtype, read)


def _array(function: str, node: Inert) -> Entry | None:
    """A numpy array or scalar, in each of the three forms in which numpy pickles one."""
    if function == "_reconstruct" and node.state:
        shape, kind, fortran, data = node.state[-4:]
    elif function == "_frombuffer" and node.args:
        data, kind, shape, fortran = *node.args[:3], node.args[3] == "F"
    elif function == "scalar" and node.args:
        (kind, data), shape, fortran = node.args, (), False
    else:
        return None
    code = kind.args[0] if kind.args else None
    if isinstance(code, Inert) and code.name.endswith("bfloat16"):
        dtype = stored = dtype_of("bfloat16")
    elif isinstance(code, str) and re.fullmatch(r"[biufc]\d\d?", code):
        dtype, stored = np.dtype(code), np.dtype(code).newbyteorder(kind.state[1])
    else:
        return None
    if isinstance(data, Inert):  # Protocol 2 has no bytes, and spells them as a call that encodes text.
        data = data.args[0] if data.args else b""
    shape = streams.sizes(shape)
    if not isinstance(data, str | bytes | bytearray) or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("a numpy array's bytes do not fit its shape")

    @functools.cache
    def read() -> np.ndarray:
        values = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, stored)
        return values.reshape(shape, order="F" if fortran else "C").astype(dtype, copy=False)

    is_permuted = function == "_frombuffer" and node.args[3] == "K"
    return (
        Entry(shape, dtype, read).transposed(streams.sizes(node.args[4]))
        if is_permuted
        else Entry(shape, dtype, read)
    )
