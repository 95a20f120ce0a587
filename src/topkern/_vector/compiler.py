"""From a kernel's variant to machine code in this process."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from topkern._core.processor import VectorUnit, openmp_addresses
from topkern._vector import cache
from topkern._vector.control import Var, stack
from topkern._vector.kernel import CpuFunction, Variant
from topkern._vector.threads import PREFIX
from topkern._vector.values import ADDRESS, Pointer, Value, call, const, trace, type_of

EntryPoint = Callable[[bytes], None]

_VOID = ir.VoidType()
_WORDS = 8  # where a call's frame holds the address of its words: a cache line past the tickets
_lock = threading.RLock()
_loaded: dict[tuple[CpuFunction, Variant, VectorUnit], tuple[EntryPoint, Any]] = {}  # with the owner of the code

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def entry_of(kernel: CpuFunction, variant: Variant, unit: VectorUnit) -> EntryPoint:
    """The function that runs a call, given its words. It releases the GIL."""
    key = kernel, variant, unit
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(object_code(*key), unit)
    return _loaded[key][0]


def object_code(kernel: CpuFunction, variant: Variant, unit: VectorUnit) -> bytes:
    key = repr((kernel.name, variant, unit, llvmlite.__version__)) + kernel.sources
    if (code := cache.read(kernel.name, key)) is None:
        with _lock:
            code = _machine(unit).emit_object(_optimised(kernel, variant, unit))
        cache.write(kernel.name, key, code)
    return code


def assembly(kernel: CpuFunction, variant: Variant, unit: VectorUnit) -> str:
    with _lock:
        return _machine(unit).emit_assembly(_optimised(kernel, variant, unit))


def _machine(unit: VectorUnit) -> Any:
    # Otherwise LLVM splits VNNI's multiply-add in two, at half the speed.
    features = unit.features + ",+fast-dpwssd" * (unit.has("avx512vnni") or unit.has("avxvnni"))
    target = llvm.Target.from_triple(unit.triple)
    return target.create_target_machine(unit.cpu, features, opt=2, reloc="pic", codemodel="small")


def _load(code: bytes, unit: VectorUnit) -> tuple[EntryPoint, Any]:
    for name, address in openmp_addresses().items():
        llvm.add_symbol(PREFIX + name, address)
    # Code reaches its constants by 32-bit offsets. LLVM's own manager maps them apart, and aborts if that is too far.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(unit), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(engine.get_function_address("entry")), engine


def _optimised(kernel: CpuFunction, variant: Variant, unit: VectorUnit) -> Any:
    machine, traced = _machine(unit), ir.Module()
    traced.triple, traced.data_layout, trace.unit = unit.triple, str(machine.target_data), unit
    _write_functions(traced, functools.partial(kernel.trace, variant))
    for function in traced.functions:
        if function.name.startswith(PREFIX) and unit.is_x86:
            function.attributes.add("nonlazybind")  # called through a table, which `_load` then reserves with the rest
    # The builder has no place for such attributes. They keep calls of memset out, and let AVX-512 be used whole.
    module = llvm.parse_assembly(
        str(traced).replace(" nounwind", ' nounwind "no-builtins" "prefer-vector-width"="512"')
    )
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _write_functions(module: Any, body: Callable[[Pointer], None]) -> None:
    """`entry` starts `worker` on each thread, which runs `body`."""
    with _function(module, "body") as frame:
        trace.tickets, trace.drawn = frame, Var(0)
        body(Pointer.at(frame[_WORDS], "i64"))
    with _function(module, "worker") as frame, _default_arithmetic():
        call("body", _VOID, frame.node)
    with _function(module, "entry") as words:
        frame = stack("i64", _WORDS + 1)
        frame[0], frame[_WORDS] = 0, words.address
        worker = Pointer(module.globals["worker"], "i8").address
        call(PREFIX + "GOMP_parallel", _VOID, worker.node, frame.node, words[0].to("i32").node, const(0, "i32").node)


@contextlib.contextmanager
def _function(module: Any, name: str) -> Iterator[Pointer]:
    function = ir.Function(module, ir.FunctionType(_VOID, [ADDRESS]), name)
    function.linkage = "" if name == "entry" else "internal"
    function.attributes.add("noinline")
    function.attributes.add("nounwind")
    trace.builder = ir.IRBuilder(function.append_basic_block())
    yield Pointer(function.args[0], "i64")
    trace.builder.ret_void()


@contextlib.contextmanager
def _default_arithmetic() -> Iterator[None]:
    """`torch.set_flush_denormal` holds for some threads only, and would make bits depend on who does the work."""
    if trace.unit.is_x86:
        saved, default = stack("i32", 1), stack("i32", 1)
        default.store(0x1F80)
        call("llvm.x86.sse.stmxcsr", _VOID, saved.node)
        call("llvm.x86.sse.ldmxcsr", _VOID, default.node)
        yield
        call("llvm.x86.sse.ldmxcsr", _VOID, saved.node)
    else:
        before = Value(call("llvm.aarch64.get.fpcr", type_of("i64")))
        call("llvm.aarch64.set.fpcr", _VOID, const(0, "i64").node)
        yield
        call("llvm.aarch64.set.fpcr", _VOID, before.node)
