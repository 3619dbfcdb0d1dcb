"""AVX-512's bfloat16 instructions in integer arithmetic, for testing the kernels on processors without them."""

import types

from jaxres.backends.cpu import lowering
from jaxres.backends.cpu.kernels import machine, pairs
from jaxres.backends.cpu.kernels.code import Vector


def _words(code):
    return f"<{code.lanes} x i32>"


def _apply(code, instruction, bits, other):
    operand = f"splat (i32 {other})" if isinstance(other, int) else other
    return code.get(f"{instruction} {_words(code)} {bits}, {operand}")


def _bits(vector):
    return vector.code.get(f"bitcast {vector} to {_words(vector.code)}")


def _floats(code, bits):
    return Vector(code, code.get(f"bitcast {_words(code)} {bits} to {code.vector}"))


def _rounded(vector):
    """The nearest bfloat16, ties to even, in the low half of each word."""
    code, bits = vector.code, _bits(vector)
    odd = _apply(code, "and", _apply(code, "lshr", bits, 16), 1)
    return _apply(code, "lshr", _apply(code, "add", _apply(code, "add", bits, 0x7FFF), odd), 16)


def _times_plus(a, b, total):
    code = total.code
    for instruction, operand in (("and", -0x10000), ("shl", 16)):
        left, right = (_floats(code, _apply(code, instruction, _bits(pair), operand)) for pair in (a, b))
        total = left.times_plus(right, total)
    return total


def _paired(first, second):
    code = first.code
    return _floats(code, _apply(code, "or", _rounded(first), _apply(code, "shl", _rounded(second), 16)))


def _store(target, place, value, bfloat16):
    if not bfloat16:
        target[place] = value
        return
    code, kind = target.code, f"<{target.code.lanes} x i16>"
    short = code.get(f"trunc {_words(code)} {_rounded(value)} to {kind}")
    code.do(f"store {kind} {short}, {target.step('i16', place)}, align 2")


def emulate(monkeypatch):
    for name, stand_in in (("times_plus", _times_plus), ("paired", _paired), ("store", _store)):
        monkeypatch.setattr(pairs, name, stand_in)
    # Only the lowering is told: the compiler must keep to the real processor.
    told = types.SimpleNamespace(gains_from_bfloat16=machine.gains_from_bfloat16, has_bfloat16=lambda: True)
    monkeypatch.setattr(lowering, "machine", told)
