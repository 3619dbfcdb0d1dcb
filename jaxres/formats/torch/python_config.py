"""The values that a config in Python's syntax assigns. It is parsed, and never executed."""

import ast
import operator
import re
import warnings
from typing import Any

_LONGEST, _MOST_STEPS = 1 << 18, 200_000
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def read(text: str) -> dict[str, Any]:
    """The names at the top level. What is not plain data is None, and a text past a limit has no names.

    mmcv once stored a config as each inherited file's path and text in turn, so a dict updates an earlier one.
    """
    if len(text) > _LONGEST:
        return {}
    reader = _Reader()
    try:
        with warnings.catch_warnings(action="ignore"):  # Python remarks on the backslashes of Windows paths.
            tree = ast.parse(re.sub(r"(?m)^[^\s=#'\"]+\.py$", "", text))
        for statement in tree.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    reader.names[name] = reader.merged(reader.names.get(name), reader.value(value))
    except (SyntaxError, ValueError, RecursionError, MemoryError, ArithmeticError):
        return {}
    return reader.names


class _Reader:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self.steps = 0

    def value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):  # The newer configs name a class where the older have a string.
                return self.names.get(name, name)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(self.value, items))
            case ast.Dict(keys=keys, values=values):
                return self._mapping([key and str(getattr(key, "value", "")) for key in keys], values)
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return self._mapping([word.arg for word in keywords], [word.value for word in keywords])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -number if type(number := self.value(operand)) in (int, float) else None
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                operands = self.value(left), self.value(right)
                if all(type(x) in (int, float) for x in operands):
                    return _ARITHMETIC[type(op)](*map(float, operands))
        return None

    def merged(self, old: Any, new: Any) -> Any:
        if not isinstance(old, dict) or not isinstance(new, dict) or new.get("_delete_"):
            return new
        self._count(len(old) + len(new) + 1)
        return old | {key: self.merged(old.get(key), value) for key, value in new.items()}

    def _mapping(self, keys: list[Any], nodes: list[ast.expr]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in zip(keys, map(self.value, nodes), strict=True):
            if key is not None:
                found[key] = value
            elif isinstance(value, dict):  # It follows `**`.
                self._count(len(value))
                found |= value
        return found

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MOST_STEPS:
            raise ValueError("its dicts repeat without end")
