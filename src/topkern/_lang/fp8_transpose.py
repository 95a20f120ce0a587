"""Transposing an FP8 tile on Hopper, on its way from shared memory to a wgmma's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from topkern._lang.hopper import reinterpret


@gluon.constexpr_function
def _pairs_layout(pairs: int):
    """[pair of columns, row] as ldmatrix.trans delivers it. Bases are listed for registers, lanes and warps."""
    registers = [[0, 1], [0, 8], [0, 16], [0, 32], *([1 << bit, 0] for bit in range(5, pairs.bit_length() - 1))]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [pairs, 64])


@gluon.jit
def load_fp8_pairs(tile: gl.shared_memory_descriptor, START: gl.constexpr, WIDTH: gl.constexpr):
    """The first half of an FP8 transpose: WIDTH columns of a 64-row tile as [WIDTH / 2 pairs of bytes, 64].

    FP8 wgmma cannot read a transposed operand from shared memory, and ldmatrix.trans moves only 16-bit elements.
    """
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    words = reinterpret(tile, gl.float16, [64, tile.shape[1] // 2], swizzled)
    if tile.shape[1] > WIDTH:
        words_in_range = words.slice(START // 2, WIDTH // 2, 1)
    else:
        words_in_range = words
    return words_in_range.permute([1, 0]).load(_pairs_layout(WIDTH // 2))


@gluon.jit
def split_fp8_pairs(pairs: gl.tensor, layout: gl.constexpr):
    """The second half: a wgmma operand [WIDTH, 64], at one PRMT for each register.

    Both axes come out permuted in groups of 16. The tile's columns run 0 2 .. 14 1 3 .. 15, and its rows
    0 1 8 9 2 3 10 11 and so on, which is the order in which a thread holds the columns of an accumulator.
    """
    WIDTH: gl.constexpr = 2 * pairs.shape[0]
    even, odd = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;", "=&r,=r,r,r", [pairs],
        (gl.float8e4nv, gl.float8e4nv), is_pure=True, pack=4,
    )  # fmt: skip
    groups = gl.join(even, odd).reshape([WIDTH // 16, 8, 4, 2, 4, 2, 2]).permute([0, 6, 1, 2, 4, 3, 5])
    return gl.convert_layout(groups.reshape([WIDTH, 64]), gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
