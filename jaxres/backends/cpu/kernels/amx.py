"""The product of bfloat16 pairs on Intel's AMX, whose eight registers each hold up to 16 rows of one vector.

Four of them sum a block of 32 x 32 results, two hold the left factor, and two the right.
"""

import itertools

from jaxres.backends.cpu.kernels import machine
from jaxres.backends.cpu.kernels.code import Code, Int, Pointer, Truth, Variable, transpose

SIDE, BLOCK = 16, 32
_LEFT, _RIGHT = 4, 6
_SUMS = list(enumerate(itertools.product(range(2), repeat=2)))
_DEPTH = 256
"""The depth of a left factor that is transposed at a time."""


def takes(bfloat16: bool) -> bool:
    """Whether a product runs here."""
    return bfloat16 and machine.has_amx()


def multiply(
    code: Code,
    sizes: tuple[Int, Int, Int],
    left: tuple[Pointer, Int, Int],
    right: tuple[Pointer, Int, Int],
    result: tuple[Pointer, Int, Int],
    needed: tuple[tuple[Pointer, Int], ...],
    width: int,
) -> None:
    """As `product.multiply`. `width` is that of the right factor's panels."""
    (rows, columns, depth), (a, a_row, a_step) = sizes, left
    (b, b_panel, b_step), (out, out_row, add) = right, result
    steps = columns.parts(BLOCK) * rows.parts(BLOCK) * depth.parts(SIDE)
    ahead = [(code.variable(start), count.parts(steps * SIDE).at_most(BLOCK)) for start, count in needed]
    turned, shape = code.words(BLOCK * (_DEPTH + SIDE) // 2), code.variable(code.integer(0))
    k = code.variable(code.integer(0))
    with code.loop(lambda: k.value < depth):
        rest = (a_step > 1).choose((depth - k.value).at_most(_DEPTH), depth - k.value)
        # What is no whole step takes a pass of its own.
        deep = (rest > SIDE).choose(rest - rest % SIDE, rest)
        for row, high in code.blocks(rows, BLOCK):
            own, own_row = code.variable(a + (row * a_row + k.value * a_step)), code.variable(a_row)
            with code.when(a_step > 1):
                _turn(code, own.value, a_step, high, deep, turned)
                own.value, own_row.value = turned, code.integer(_DEPTH + SIDE)
            _configure(code, high, deep.at_most(SIDE), shape)
            for column, wide in code.blocks(columns, BLOCK):
                _block(
                    code,
                    (high, wide, deep),
                    (own.value, own_row.value),
                    (b + (column // width * b_panel + column % width + k.value * b_step), b_step),
                    (out + (row * out_row + column), out_row),
                    add + k.value > 0,
                    ahead,
                )
        k.value += deep
    code.call("void", "llvm.x86.tilerelease")  # Or each switch of threads would save the registers.


def _turn(code: Code, a: Pointer, a_step: Int, rows: Int, depth: Int, out: Pointer) -> None:
    """Copies a left factor whose rows lie side by side. It reads them in whole vectors."""
    for k in code.across(depth):
        lines = [a + (k + j).at_most(depth - 1) * a_step for j in range(SIDE)]
        for i in code.across(rows):
            for j, line in enumerate(transpose([own[i] for own in lines])):
                out[(i + j) * (_DEPTH + SIDE) + k] = line


def _configure(code: Code, rows: Int, depth: Int, current: Variable[Int]) -> None:
    """Shapes the registers for blocks of so many rows and steps of this depth, unless they are so already."""
    wanted = rows * BLOCK + depth
    with code.when(~wanted.equals(current.value)):
        high, full = [rows.at_most(SIDE), (rows > SIDE).choose(rows - SIDE, rows)], code.integer(SIDE)
        heights = [*(high[i] for _, (i, _) in _SUMS), *high, depth, depth]
        sizes = [4 * wide for wide in (*[full] * 4, depth, depth, full, full)]
        config = code.words(8)
        config.write([1, 0, _packed(sizes[:4]), _packed(sizes[4:]), 0, 0, _packed(heights), 0])
        code.call("void", "llvm.x86.ldtilecfg", config)
        current.value = wanted


def _packed(fields: list[Int]) -> Int:
    """A word of equal fields, the lowest first."""
    return sum((field * 2 ** (64 // len(fields) * i) for i, field in enumerate(fields[1:], 1)), fields[0])


def _block(
    code: Code,
    sizes: tuple[Int, Int, Int],
    left: tuple[Pointer, Int],
    right: tuple[Pointer, Int],
    out: tuple[Pointer, Int],
    add: Truth,
    ahead: list[tuple[Variable[Pointer], Int]],
) -> None:
    """Where the block is only one register high or wide, the second register repeats the first."""
    down, across = ((size > SIDE).choose(code.integer(SIDE), code.integer(0)) for size in sizes[:2])

    def move(name: str, register: int, matrix: tuple[Pointer, Int], row: Int, column: Int) -> None:
        start, step = matrix
        code.call("void", f"llvm.x86.{name}", f"i8 {register}", start + (row * step + column), step * 4)

    for register, _ in _SUMS:
        code.call("void", "llvm.x86.tilezero", f"i8 {register}")
    with code.when(add):
        for register, (i, j) in _SUMS:
            move("tileloadd64", register, out, down * i, across * j)
    for k in code.range(sizes[2], SIDE):
        for register, (i, j) in _SUMS:
            if not j:
                move("tileloadd64", _LEFT + i, left, down * i, k)
            if not i:  # This load leaves the left factor in the first cache.
                move("tileloaddt164", _RIGHT + j, right, k, across * j)
            code.call("void", "llvm.x86.tdpbf16ps", f"i8 {register}", f"i8 {_LEFT + i}", f"i8 {_RIGHT + j}")
        for pointer, lines in ahead:
            for _ in code.range(lines):
                pointer.value.prefetch()
                pointer.value += SIDE
    for register, (i, j) in _SUMS:
        move("tilestored64", register, out, down * i, across * j)
