"""A small vector language for CPU kernels. A Python function is traced to LLVM IR, and compiled by llvmlite.

    @CpuFunction
    def scale_rows(x: Rows, factor: Float, out: Rows, *, rows: Int, negate: bool) -> None:
        for i in claim(rows):                          # threads take rows in turn
            for start, count in vectors(x.shape[1]):   # whole vectors, then the tail
                y = x.at(i).read(start, count) * factor
                out.at(i).write(start, -y if negate else y, count)

    launch = Launch(scale_rows, device, (x, 2.0, out), work=x.numel(), rows=len(x), negate=False)
    launch(x, 2.0, out)

The body runs on every thread of PyTorch's pool. Python's own `for` and `if` act while tracing: they unroll and
specialise, so a register tile is a list of `Var`s. `loop`, `when` and `branch` emit control flow. `unit()` gives the
lanes and registers by which one source is shaped for AVX-512, AVX2 and NEON.

A parameter's annotation says what is compiled in. Sizes and strides never are, unless they are passed as constants.

    passed at each call    Array    a tensor with any strides; its dtype and rank are compiled in
                           Rows     an Array, compiled also for whether its last dimension is contiguous
                           Indices  int32 or int64, read as i64; one code serves both
                           Floats   floats or None, read and written as f32; one code serves all
                           Float    a number or a one-element tensor, as f32
    bound by keyword       Int      an i64
                           Pointer  memory that a `Scratch` asks for
                           others   constants, which must be hashable and have a `repr` that tells them apart

None may stand for anything that is passed at each call, and is compiled in, except for `Floats`.

Nothing checks an address: a kernel must test each index and length that it reads before it uses them. Floats are never
reordered or fused, so bits follow from the source. They must not depend on the number of threads.
"""

from topkern._vector.arrays import Array, Floats, Indices, Rows, vectors
from topkern._vector.control import Var, branch, loop, repeat, stack, when
from topkern._vector.floats import from_e4m3, from_storage, to_storage
from topkern._vector.kernel import CpuFunction
from topkern._vector.launch import Launch
from topkern._vector.maths import absolute, clamp, exp, fma, fold, log, maximum, minimum, sum_groups, where, zeros
from topkern._vector.scratch import Scratch
from topkern._vector.threads import barrier, claim, share, thread
from topkern._vector.values import Float, Index, Int, Pointer, Value, const, unit

__all__ = [
    "Array", "CpuFunction", "Float", "Floats", "Index", "Indices", "Int", "Launch", "Pointer", "Rows", "Scratch",
    "Value", "Var", "absolute", "barrier", "branch", "claim", "clamp", "const", "exp", "fma", "fold", "from_e4m3",
    "from_storage", "log", "loop", "maximum", "minimum", "repeat", "share", "stack", "sum_groups", "thread",
    "to_storage", "unit", "vectors", "when", "where", "zeros",
]  # fmt: skip
