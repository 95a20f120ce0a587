"""Every CPU kernel compiles for every CPU, and once for all sizes; and what a machine without them gets."""

import re

import pytest
import torch

import topkern
from support.backends import device_for, needs_vectors
from support.processes import printed_by
from topkern import _ops
from topkern._core import processor
from topkern._core.memo import Memo
from topkern._core.operation import OPERATIONS
from topkern._core.settings import override
from topkern._measure.machine import call_of
from topkern._testing.case import Sampler
from topkern._testing.outline import Outline
from topkern._tuning.keys import is_tunable, tuning_of
from topkern._vector import compiler

pytestmark = needs_vectors

NAMES = [name for name, operation in OPERATIONS.items() if any(k.backend == "cpu" for k in operation.kernels)]
CASES = {name: [case for case in _ops.checks() if case.operation.name == name] for name in NAMES}
PRODUCTS = "fused_moe", "fp8_linear", "mla_decode", "dsa_decode_topk", "quest_decode"


@pytest.fixture
def wanted(monkeypatch):
    """Notes what calls on meta tensors would compile."""
    noted = set()
    monkeypatch.setattr(compiler, "entry_of", lambda *key: noted.add(key))
    for operation in OPERATIONS.values():
        monkeypatch.setattr(operation, "plans", Memo())
    return noted


def test_every_public_operation_has_a_cpu_kernel():
    assert {name for name in OPERATIONS if not name.startswith("_")} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("unit", "product"), [("neon", r"fmla\s+v\d+\.4s"), ("avx512", r"vfmadd\w+ps.*%zmm")])
def test_cross_compiled_code_is_vectorised_and_needs_only_openmp(wanted, name, unit, product):
    case = CASES[name][0]
    with override(backend="cpu", device=device_for("cpu")._replace(vectors=processor.UNITS[unit])):
        case.function(**case.inputs(Sampler("meta")))
    code = "".join(compiler.assembly(*key) for key in wanted)
    called = set(re.findall(r"^\s+(?:bl|b|callq|jmp)\s+([A-Za-z_]\w*)", code, re.MULTILINE))
    assert "body" in called <= {"body", *(f"topkern_{function}" for function in processor.OPENMP_FUNCTIONS)}
    assert name not in PRODUCTS or re.search(product, code)


@pytest.mark.parametrize(("unit", "instruction"), [("neon", r"tbl\s"), ("avx512", r"vpdpbusd.*%zmm")])
def test_four_bit_weights_cross_compile(wanted, unit, instruction):
    case = next(case for case in CASES["fused_moe"] if case.name == "moe-nvfp4")
    with override(backend="cpu", device=device_for("cpu")._replace(vectors=processor.UNITS[unit])):
        case.function(**case.inputs(Sampler("meta")))
    assert re.search(instruction, compiler.assembly(*wanted.pop()))


@pytest.mark.parametrize(
    ("operation", "name", "instruction"),
    [("mla_decode", "decode-wide-bf16", "vdpbf16ps"), ("fused_moe", "moe-nvfp4", "vpermb")],
)
def test_zen_4_gets_its_own_instructions(wanted, operation, name, instruction):
    case = next(case for case in CASES[operation] if case.name == name)
    zen = processor.UNITS["avx512"]._replace(cpu="znver4", features="+avx512bw,+avx512vnni,+avx512vbmi,+avx512bf16")
    with override(backend="cpu", device=device_for("cpu")._replace(vectors=zen)):
        case.function(**case.inputs(Sampler("meta")))
    assert instruction in compiler.assembly(*wanted.pop())


@pytest.mark.parametrize("name", list(filter(is_tunable, NAMES)))
def test_other_batches_and_lengths_compile_nothing(wanted, name):
    for case in CASES[name]:
        call = call_of(case, device_for("cpu"), backend="cpu")
        wanted.clear()
        call.run()
        warm, outline = set(wanted), Outline.of(call)
        if not warm or not all(x.is_contiguous() for x in call.args if isinstance(x, torch.Tensor)):
            continue  # at size 1, a scattered dimension counts as contiguous
        for batch, length in ((1, 1), (1, 5000), (17, 64), (3000, 700)):
            outline.call_at(tuning_of(name).axes, {"batch": batch, "length": length, "pages": length}).run()
        assert wanted == warm, case.name


def test_the_default_for_cpu_tensors():
    assert topkern.explain(topkern.topk_indices, torch.zeros(2, 9), 3).backend == "cpu"


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("openmp_addresses", {}, "OpenMP"),
        ("host_unit", processor.UNITS["avx2"]._replace(cpu="nehalem", features="+sse4.2"), "AVX2.*nehalem"),
    ],
)
def test_an_unsupported_machine_gets_the_pytorch_kernel_and_the_reason(monkeypatch, request, name, value, reason):
    monkeypatch.setattr(processor, name, lambda: value)
    monkeypatch.setattr(OPERATIONS["topk_indices"], "plans", Memo())
    processor.why_not_vectors.cache_clear()
    request.addfinalizer(processor.why_not_vectors.cache_clear)
    scores = torch.arange(9.0)[None]
    choice = topkern.explain(topkern.topk_indices, scores, 2)
    assert choice.backend == "torch" and re.search(reason, choice.declined["cpu_topk"])
    assert topkern.topk_indices(scores, 2).tolist() == [[7, 8]]
    with topkern.use_backend("cpu"), pytest.raises(topkern.UnsupportedError, match=reason):
        topkern.topk_indices(scores, 2)


def test_code_loads_however_scattered_the_free_addresses_are():
    """As in a server that has mapped a large checkpoint."""
    assert printed_by("-m", "vector.scattered_memory") == "7\n"
