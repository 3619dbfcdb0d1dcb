"""Reading a pickle as a description: nothing that it names is imported or called.

`pickle.Unpickler` is not used even with `find_class` restricted, because a few bytes can make it allocate
gigabytes for its memo, or hash a tuple for ever. `pickletools` splits the stream into instructions.
"""

import dataclasses
import io
import pickletools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jaxres.formats.common import streams

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_IGNORED = {"PROTO", "FRAME", "READONLY_BUFFER"}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Inert:
    """A class or function by its name, or the call of one that the pickle asks for.

    Attributes:
        name: such as `argparse.Namespace`.
        state: what would become the object's attributes.
        items: what would be set in it by key, or appended to it.
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[str, Any] = dataclasses.field(default_factory=dict)


def load(
    stream: Any,
    size: int,
    persistent: Callable[[Any], Any] = lambda key: None,
    called: Callable[[Inert], Any] = lambda call: call,
) -> Any:
    """Reads one pickle as plain data and `Inert` objects. Keys become text, and sets become lists.

    Args:
        stream: bytes or a memory map, whose `read` never allocates more than is there.
        size: of the whole file, which limits the number of instructions.
        persistent: gives the value of a reference to something outside the pickle.
        called: gives what stands for the result of a call.
    """
    machine, most = _Machine(persistent, called), streams.most_values(size)
    for count, (opcode, argument) in enumerate(_instructions(stream)):
        if count > most:
            raise streams.LimitError(f"its pickle has more than {most:,} instructions")
        if opcode.name in _LITERALS:
            machine.stack.append(argument)
        elif opcode.name in _EMPTY:
            machine.stack.append(_EMPTY[opcode.name]())
        elif opcode.name not in _IGNORED:
            machine.step(opcode.name, argument)
    return machine.stack.pop()


def _instructions(stream: Any) -> Iterator[tuple[Any, Any]]:
    """As `pickletools.genops`, which takes the bytes of Python 2's first protocol for ASCII."""
    stream = io.BytesIO(stream) if isinstance(stream, bytes) else stream
    while (code := stream.read(1)) != b".":
        if code not in _OPCODES:
            raise ValueError(
                f"its pickle has the unknown instruction {code!r}" if code else "its pickle ends early"
            )
        opcode = _OPCODES[code]
        if opcode.name == "STRING":
            with warnings.catch_warnings(action="ignore"):  # Damage makes escapes that Python remarks on.
                text = stream.readline()[1:-2].decode("unicode_escape")
            yield opcode, text
        else:
            yield opcode, opcode.arg and opcode.arg.reader(stream)


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any], called: Callable[[Inert], Any]) -> None:
        self.persistent, self.called = persistent, called
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "MARK":
                self.marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "POP":
                (self.marks if self.marks and self.marks[-1] == len(stack) else stack).pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._last(1) if name == "APPEND" else self._marked()
                _append(stack[-1], values)
            case "SETITEM" | "SETITEMS":
                values = self._last(2) if name == "SETITEM" else self._marked()
                _assign(stack[-1].items if isinstance(stack[-1], Inert) else stack[-1], values)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Inert):
                    stack[-1].state = state
            case _:
                stack.append(self._make(name, argument))

    def _make(self, name: str, argument: Any) -> Any:
        match name:
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._last(int(name[-1])))
            case "TUPLE":
                return tuple(self._marked())
            case "LIST" | "FROZENSET":
                return self._marked()
            case "DICT":
                return _assign({}, self._marked())
            case "GLOBAL":
                return Inert(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Inert(".".join(part[:200] for part in self._last(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self.called(_call(*self._last(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "INST":
                return Inert(argument.replace(" ", "."), tuple(self._marked()))
            case "OBJ":
                kind, *args = self._marked()
                return _call(kind, tuple(args))
            case "PERSID" | "BINPERSID":
                return self.persistent(argument if name == "PERSID" else self.stack.pop())
        raise ValueError(f"its pickle has the instruction {name}")

    def _marked(self) -> list[Any]:
        return self._last(len(self.stack) - self.marks.pop())

    def _last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]


def _call(function: Any, args: Any) -> Inert:
    if not isinstance(function, Inert) or not isinstance(args, tuple):
        raise ValueError("its pickle calls something that is no class or function")
    return Inert(function.name, args)


def _append(target: Any, values: list[Any]) -> None:
    if isinstance(target, Inert):
        target.items.update({str(len(target.items) + i): value for i, value in enumerate(values)})
    else:
        target.extend(values)


def _assign(target: Any, values: list[Any]) -> Any:
    for key, value in zip(values[::2], values[1::2], strict=True):
        plain = isinstance(key, str | float) or (isinstance(key, int) and key.bit_length() <= 64)
        target[str(key) if plain else f"#{len(target)}"] = value
    return target
