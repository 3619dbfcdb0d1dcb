"""Factors in bfloat16. Two that follow each other in a product's depth share the room of one float32.

So a product of such pairs is an ordinary product of half the depth. Sums, and all that is stored, stay float32.
"""

from jaxres.backends.cpu.kernels.code import Code, Int, Pointer, Value, Vector
from jaxres.backends.cpu.kernels.kernel import routine


class _Pairs(Value):
    type = "<32 x bfloat>"


def times_plus(a: Vector, b: Vector, total: Vector) -> Vector:
    """Adds the two products of each lane's pairs to its total."""
    code = total.code
    factors = [_Pairs(code, code.get(f"bitcast {factor} to {_Pairs.type}")) for factor in (a, b)]
    return Vector(code, code.call(code.vector, "llvm.x86.avx512bf16.dpbf16ps.512", total, *factors))


def paired(first: Vector, second: Vector) -> Vector:
    """In each lane, the pair of the two vectors' values."""
    code = first.code
    both = code.call(_Pairs.type, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", second, first)
    words = code.get(f"bitcast {_Pairs.type} {both} to <32 x i16>")
    order = ", ".join(f"i32 {i // 2 + i % 2 * 16}" for i in range(32))
    mixed = code.get(f"shufflevector <32 x i16> {words}, <32 x i16> poison, <32 x i32> <{order}>")
    return Vector(code, code.get(f"bitcast <32 x i16> {mixed} to {code.vector}"))


def store(target: Pointer, place: Int, value: Vector, bfloat16: bool) -> None:
    """Writes a vector at this place of a row: as it is, or with `bfloat16` as pairs of neighbours."""
    if not bfloat16:
        target[place] = value
        return
    rounded = target.code.call("<16 x bfloat>", "llvm.x86.avx512bf16.cvtneps2bf16.512", value)
    target.code.do(f"store <16 x bfloat> {rounded}, {target.step('i16', place)}, align 2")


@routine
def pair_rows(
    code: Code, source: Pointer, source_row: Int, rows: Int, columns: Int, target: Pointer, target_row: Int
) -> None:
    """Makes one row of every two, also in place. A last row that is alone is paired with zeros."""
    for row in code.range(rows.parts(2)):
        first, whole = source + 2 * row * source_row, 2 * row + 1 < rows
        second = whole.choose(first + source_row, first)
        for k in code.across(columns):
            target[row * target_row + k] = paired(first[k], whole.choose(second[k], code.floats(0)))
