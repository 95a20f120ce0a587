"""Running one grid: its arguments as CUDA would pass them, and what the machine found."""

import ctypes
import functools
import struct
from array import array

from support.executor.native import SOURCES, build
from support.executor.program import PARAMETER_STEP
from topkern._core.memory import span

SCALARS = {"i1": "B", "u1": "B", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f"}
LAUNCH = struct.Struct("5P13I")  # follows interface.h, as does the next
TENSOR_MAP = struct.Struct("6Q13I28x")
MOST_STEPS = 500_000_000  # of one block, before it counts as hung


class Finding(AssertionError):
    """A GPU would fault or hang here, or could give another result."""


@functools.cache
def machine():
    library = build('#include "machine.cpp"', sorted(path.name for path in SOURCES.iterdir()))
    library.run.restype = ctypes.c_char_p
    return library


def _tensor_map(descriptor, facts):
    def inner_first(values):
        return [*reversed(values), *[0] * (5 - len(values))]

    size, box, swizzle = facts["elem_size"], facts["block_size"], [0, 32, 64, 128][facts["swizzle"]]
    base, strides, row = descriptor.base.data_ptr(), [stride * size for stride in descriptor.strides], box[-1] * size
    if descriptor.padding != "zero" or facts["fp4_padded"] or row < swizzle:
        raise NotImplementedError("the executor does not know this kind of tensor map")
    if any(x % 16 for x in (base, *strides[:-1], row)) or 0 < swizzle < row:
        raise Finding("CUDA would refuse this tensor map")
    sizes = *inner_first(descriptor.shape), *inner_first(box)
    return TENSOR_MAP.pack(base, *inner_first(strides), *sizes, len(box), size, swizzle)


class Arguments:
    """`parameters` holds the bytes of each, and `tensors` all that they point into."""

    def __init__(self, signature, values, metadata):
        self.parameters, self.tensors = [], []
        self._maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        self._add(tuple(signature.values()), values)
        self.parameters += [bytes(8)] * 2  # Triton's two scratch buffers

    def _add(self, kind, value):
        if isinstance(kind, tuple):
            for part, item in zip(kind, value, strict=True):
                self._add(part, item)
        elif kind.startswith("tensordesc"):
            self.tensors.append(value.base)
            self.parameters.append(_tensor_map(value, next(self._maps)))
            self.parameters += [struct.pack("i", size) for size in value.shape]
            self.parameters += [struct.pack("q", stride) for stride in value.strides]
        elif kind.startswith("*"):
            self.tensors.append(getattr(value, "base", value))
            self.parameters.append(struct.pack("Q", value.data_ptr()))
        elif kind != "constexpr":
            self.parameters.append(struct.pack(SCALARS[kind], value))


def run_grid(program, grid, arguments, metadata, seed):
    """Returns the findings, each of which begins with its kind and a colon."""
    if metadata.global_scratch_size or metadata.num_ctas != 1:
        raise NotImplementedError("the executor has no clusters and no global scratch")
    if grid[0] >= 2**31 or max(grid[1:]) > 65535:
        raise Finding(f"CUDA cannot launch a grid of {grid}")
    if [len(value) for value in arguments.parameters] != program.parameter_sizes:
        raise Finding(f"{program.name}'s parameters are not those that its signature gives")
    parameters = array("B", b"".join(value.ljust(PARAMETER_STEP) for value in arguments.parameters))
    spans = array("Q", [end for x in arguments.tensors for end in (x.data_ptr(), x.data_ptr() + span(x))])
    launch = LAUNCH.pack(
        *(x.buffer_info()[0] for x in (program.code, program.operands, program.constants, spans, parameters)),
        len(program.constants) // 2, len(spans) // 2, len(parameters), program.register_count, program.most_registers,
        program.threads, metadata.shared, *grid, metadata.launch_pdl, seed, MOST_STEPS,
    )  # fmt: skip
    return machine().run(launch).decode().split("\f")[:-1]
