import os
import subprocess
import sys
import types

import pytest
import torch
from core.toy import OutOfResources, Tactic, toy

from support.backends import needs_triton, needs_vectors
from topkern import UnsupportedError, _ops, explain, merge_attention, use_backend
from topkern._core import backends, dispatch
from topkern._core.device import Device, describe_device
from topkern._core.settings import override
from topkern._measure.machine import explain_case
from topkern._testing.targets import TARGETS

X = torch.ones(2, 4)
MERGE_KERNELS = ["triton_merge", "cpu_merge", "torch_merge"]
CPU = Device("cpu", "a CPU", 4, 0)


@pytest.mark.parametrize(
    ("device", "kernel", "reasons"),
    [
        (TARGETS["sm90"], "gluon_toy", []),
        (TARGETS["sm100"], "triton_toy", ["needs a Hopper GPU (sm90), not sm100"]),
        (TARGETS["gfx942"], "triton_toy", ["not gfx942"]),
        (Device("sm75", "T4", 40, 65536), "torch_toy", ["not sm75", "needs sm80 or later, not sm75"]),
        (Device("mps", "mps", 4, 0), "torch_toy", ["not mps", "needs an NVIDIA or AMD GPU, not mps"]),
        (CPU, "torch_toy", ["not cpu", "TRITON_INTERPRET=1"]),
        (CPU._replace(interpreted=True), "torch_toy", ["not cpu", "the interpreter is for tests"]),
    ],
    ids=lambda value: getattr(value, "arch", ""),
)
def test_the_first_taker_wins_and_those_before_it_say_why(kernels, device, kernel, reasons):
    with override(device=device):
        choice = explain(toy, X)
    assert (choice.kernel, choice.backend) == (kernel, kernel.removesuffix("_toy"))
    assert all(part in reason for part, reason in zip(reasons, choice.declined.values(), strict=True))


def test_gluon_is_the_default_on_hopper_alone_and_leaves_what_it_cannot_take(kernels):
    for arch, device in TARGETS.items():
        with override(device=device):
            assert explain(toy, X).kernel == ("gluon_toy" if arch == "sm90" else "triton_toy")
    kernels.gluon.reason = "rows are too long"
    with override(device=TARGETS["sm90"]):
        assert explain(toy, X).kernel == "triton_toy"


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        ("gluon", [1, 1, 0]),
        ("gluon_toy", [1, 1, 0]),
        ("gluon_toy,triton", [1, 0, 1]),
        (" triton_toy, gluon ,", [1, 0, 1]),
        ("gluon_wide", [2, 0, 0]),
        ("", [2, 0, 0]),
    ],
)
def test_what_is_avoided_is_passed_over_from_the_next_call_on(kernels, monkeypatch, names, runs):
    with override(device=TARGETS["sm90"]):
        toy(X)
        monkeypatch.setenv("TOPKERN_AVOID", names)
        toy(X)
    assert [len(kernel.runs) for kernel in (kernels.gluon, kernels.triton, kernels.torch)] == runs


def test_an_avoided_kernel_stays_out_of_a_forced_back_end_but_can_be_checked(kernels, monkeypatch):
    monkeypatch.setenv("TOPKERN_AVOID", "gluon_toy")
    with override(device=TARGETS["sm90"]):
        with use_backend("gluon"), pytest.raises(UnsupportedError, match="gluon_toy   declined: TOPKERN_AVOID"):
            toy(X)
        with override(kernel="gluon_toy"):
            assert explain(toy, X).kernel == "gluon_toy"


@needs_triton
def test_hopper_s_attention_and_indexer_cases_get_gluon():
    kernels = {case.name: explain_case(case, TARGETS["sm90"]).kernel for case in _ops.benchmarks(full=True)}
    assert all(kernel.startswith("gluon") for name, kernel in kernels.items() if name[:2] in ("SP", "DD", "SD", "IX"))
    assert (kernels["SP1-fp8"], kernels["MA-1-fp8"]) == ("gluon_wide_fp8", "triton_gemv")


def test_no_real_call_on_sm120_gets_a_hopper_kernel():
    for case in _ops.checks():
        forced = explain_case(case, TARGETS["sm120"], backend="gluon")
        assert forced.kernel is None
        assert all("not sm120" in why for name, why in forced.declined.items() if name.startswith("gluon"))


@needs_vectors
def test_a_cpu_gets_its_own_kernels_even_with_the_interpreter_on(monkeypatch):
    with override(device=describe_device(X.device)._replace(interpreted=True)):
        assert explain(merge_attention, X, X[:, 0]).backend == "cpu"
    monkeypatch.setenv("TOPKERN_BACKEND", "cpu")
    assert explain(merge_attention, X, X[:, 0]).kernel == "cpu_merge"
    with override(device=TARGETS["sm90"]), pytest.raises(UnsupportedError, match="needs a CPU, not sm90"):
        merge_attention(X, X[:, 0])


def test_an_unsupported_cpu_says_why_and_gets_pytorch(monkeypatch):
    monkeypatch.setattr(backends.processor, "why_not_vectors", lambda: "needs AVX2")
    choice = explain(merge_attention, X, X[:, 0])
    assert (choice.kernel, choice.declined["cpu_merge"]) == ("torch_merge", "needs AVX2")


def test_a_forced_back_end_raises_with_every_reason(kernels):
    kernels.triton.reason = "rows are too long"
    with override(device=TARGETS["sm80"]):
        assert torch.equal(toy(X), X)
        with use_backend("triton"), pytest.raises(NotImplementedError) as raised:
            toy(X)
    assert raised.type is UnsupportedError
    assert str(raised.value).splitlines() == [
        "no kernel takes this call of toy on A100 (sm80)",
        "  gluon_toy   declined: the triton back end is forced",
        "  triton_toy  declined: rows are too long",
        "  torch_toy   declined: the triton back end is forced",
    ]


def test_a_kernel_and_a_tactic_can_be_forced(kernels):
    with override(device=TARGETS["sm90"], kernel="torch_toy", tactic=Tactic(7)):
        toy(X)
        assert explain(toy, X).source == "forced"
    assert [tactic for _, tactic in kernels.torch.prepared] == [Tactic(7)]


def test_what_does_not_fit_gives_way_to_the_next_tactic_then_the_next_kernel(kernels):
    kernels.triton.errors = {128: OutOfResources("shared memory")}
    with override(device=TARGETS["sm86"]):
        toy(X), toy(X)
        assert [tactic.tile for _, tactic in kernels.triton.prepared] == [128, 64]
        kernels.triton.errors[64] = OutOfResources("registers")
        assert torch.equal(toy(X[:1]), X[:1])
        assert (len(kernels.triton.runs), len(kernels.torch.runs)) == (2, 1)
        with use_backend("triton"), pytest.raises(UnsupportedError, match=r"does not fit this GPU \(registers\)"):
            toy(X)


def test_triton_s_own_error_counts_as_not_fitting():
    errors = pytest.importorskip("triton.runtime.errors")
    assert dispatch.did_not_fit(errors.OutOfResources(300_000, 232_448, "shared memory"))


def test_any_other_error_is_not_hidden_by_a_fallback(kernels):
    kernels.triton.errors = {128: ZeroDivisionError()}
    with override(device=TARGETS["sm86"]), pytest.raises(ZeroDivisionError):
        toy(X)
    assert kernels.triton.runs == kernels.torch.runs == []


def test_explain_prints_a_table_and_runs_nothing(kernels):
    out = torch.zeros(2, 4)
    with override(device=TARGETS["sm120"]):
        toy(X, out=torch.zeros(2, 4))
        with torch.profiler.profile():
            choice = explain(toy, X, out=out)
    assert (choice.tactic, len(kernels.triton.prepared), out.any()) == ({"tile": 128}, 1, False)
    assert str(choice).splitlines() == [
        "toy on RTX 5090 (sm120)",
        "  gluon_toy   declined: needs a Hopper GPU (sm90), not sm120",
        "  triton_toy  chosen, with tile=128 (the kernel's rule)",
    ]


def test_explain_checks_arguments_and_answers_an_unsupported_call():
    with pytest.raises(ValueError, match="lses must have shape"):
        explain(merge_attention, X, X)
    with use_backend("gluon"):
        choice = explain(merge_attention, X, lses=X[:, 0])
    assert (choice.kernel, choice.backend, list(choice.declined)) == (None, None, MERGE_KERNELS)


@pytest.mark.parametrize("fn", [pytest.fail, "merge_attention", None])
def test_explain_calls_nothing_but_an_operation(fn):
    with pytest.raises(TypeError, match="fn must be one of topkern's operations"):
        explain(fn)


@pytest.mark.parametrize(
    ("version", "reason"),
    [("3.5.1", "needs Triton 3.6 or later, found 3.5.1"), ("3.6.0", None), ("3.10.0+git1234", None), ("4.0.0", None)],
)
def test_triton_s_version_is_compared_as_numbers(monkeypatch, version, reason):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=version))
    assert backends.why_not_triton.__wrapped__() == reason


@pytest.mark.parametrize(
    ("hip", "facts"), [(None, ("sm120", 101_376, 120, True)), ("7.0", ("gfx942", 65_536, 0, False))]
)
def test_a_card_is_described_from_the_driver_s_facts(monkeypatch, hip, facts):
    card = types.SimpleNamespace(
        name="card", major=12, minor=0, multi_processor_count=9, gcnArchName="gfx942:sramecc+:xnack-",
        shared_memory_per_block=65_536, shared_memory_per_block_optin=101_376,
    )  # fmt: skip
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = describe_device.__wrapped__(torch.device("cuda", 0))
    assert (device.arch, device.shared_bytes, device.capability, device.reads_fp8) == facts


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import topkern
from topkern import _ops
from topkern._cli import main
from topkern._testing.targets import TARGETS
from topkern._core.settings import override

for case in {case.operation.name: case for case in _ops.checks()}.values():
    case.run("cpu")
    with override(device=TARGETS["sm90"]):
        case.run("cpu")
with override(device=TARGETS["sm90"]):
    import torch
    print(topkern.explain(topkern.merge_attention, torch.ones(2, 4), torch.ones(2)))
assert not {"transformers", "matplotlib"} & set(sys.modules)
sys.exit(main(["check", "--help"]))
"""


@pytest.mark.thorough
def test_every_operation_runs_with_triton_absent():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "triton_merge  declined: Triton is not installed" in done.stdout
