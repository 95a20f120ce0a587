"""Two ways of writing a kernel that Triton compiles wrongly for some sizes only, so that a run may not show them."""

import ast
from pathlib import Path

import topkern
from support.backends import needs_triton
from topkern import _ops
from topkern._core.launch import Launch
from topkern._core.memo import Memo
from topkern._core.settings import override
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

WAITS = {"wait_for_producer", "gdc_wait"}


def called_in(node):
    return {ast.unparse(x.func).rpartition(".")[2] for x in ast.walk(node) if isinstance(x, ast.Call)}


def triton_functions():
    """Gluon has no pipeliner."""
    for path in Path(topkern.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(x) for x in node.decorator_list):
                yield node


def test_no_loop_around_a_wait_for_the_producer_can_be_pipelined():
    functions, waits = list(triton_functions()), set(WAITS)
    while callers := {function.name for function in functions if called_in(function) & waits} - waits:
        waits |= callers
    loops = [x for function in functions for x in ast.walk(function) if isinstance(x, ast.For) and called_in(x) & waits]
    headers = [ast.unparse(loop.iter) for loop in loops]
    assert headers and [x for x in headers if not (x.endswith("num_stages=1)") or "static_range" in x)] == []


@needs_triton
def test_no_kernel_takes_a_tuple_within_a_tuple(monkeypatch):
    """Triton 3.6 can lose the inner one's constants, such as a stride of 1."""
    tuples = []

    def note_tuples(launch, *leading):
        given = dict(zip(launch.kernel.arg_names, leading, strict=False)) | launch.fixed
        is_constant = {name for name, kind in launch.kernel.fn.__annotations__.items() if "constexpr" in str(kind)}
        tuples.extend(x for name, x in given.items() if isinstance(x, tuple) and name not in is_constant)

    from topkern._measure.offline import tactics_of

    monkeypatch.setattr(Launch, "__call__", note_tuples)
    for case in _ops.checks():
        monkeypatch.setattr(case.operation, "plans", Memo())
        for kernel in case.operation.kernels:
            if kernel.traits.is_for_gpus and tactics_of(case, kernel, TARGETS["sm90"]):
                with override(kernel=kernel.name, device=TARGETS["sm90"]):
                    case.function(**case.inputs(Sampler("meta")))
    assert tuples and [x for x in tuples if any(isinstance(item, tuple) for item in x)] == []
