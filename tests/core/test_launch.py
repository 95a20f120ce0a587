from types import SimpleNamespace

import pytest

from support.backends import needs_triton
from topkern import _ops, explain
from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2, previous_power_of_2
from topkern._core.settings import override
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS


class FakeJit:
    """Launches as Triton does: by keyword through the function, by position through what that returns."""

    arg_names = ("x_ptr", "scale", "n", "BLOCK")

    def __init__(self, compiles=True):
        self.compiles, self.log = compiles, []

    def __getitem__(self, grid):
        log = self.log

        class Compiled:
            function, packed_metadata = "function", "metadata"

            def __getitem__(self, grid):
                return lambda *args: log.append(("hooked", grid, args))

            def run(self, *args):
                assert args[3:9] == ("stream of 2", "function", "metadata", None, None, None)
                log.append(("compiled", args[:3], args[9:]))

        def look_up(*args, **kwargs):
            log.append(("jit", grid, args, kwargs))
            return Compiled() if self.compiles else None

        return look_up


def test_later_calls_skip_the_look_up_and_pass_every_argument_in_order(monkeypatch):
    triton = pytest.importorskip("triton", reason="needs Triton")
    driver = SimpleNamespace(get_current_device=lambda: 2, get_current_stream=lambda device: f"stream of {device}")
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    launch = Launch(kernel := FakeJit(), (5,), BLOCK=64, num_warps=4, n=9)
    launch("a", 0.5), launch("b", 0.25)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    launch("c", 1.0)
    assert kernel.log == [
        ("jit", (5, 1, 1), ("a", 0.5), {"BLOCK": 64, "num_warps": 4, "n": 9, "enable_fp_fusion": True}),
        ("compiled", (5, 1, 1), ("b", 0.25, 9, 64)),
        ("hooked", (5, 1, 1), ("c", 1.0, 9, 64)),
    ]


def test_the_interpreter_has_no_shortcut_and_fusion_can_be_turned_off():
    launch = Launch(kernel := FakeJit(compiles=False), (2, 3, 4), n=9, BLOCK=64, enable_fp_fusion=False)
    launch("a", 0.5), launch("b", 0.5)
    assert [(how, grid, options["enable_fp_fusion"]) for how, grid, _, options in kernel.log] == [
        ("jit", (2, 3, 4), False)
    ] * 2


def test_an_empty_grid_launches_nothing():
    Launch(kernel := FakeJit(), (5, 0), n=9, BLOCK=64)("a", 0.5)
    assert kernel.log == []


@needs_triton
def test_every_real_launch_can_take_the_shortcut(monkeypatch):
    """Only a GPU takes it. It needs each trailing argument by name, and Triton would specialise a leading int."""
    launched = set()

    def inspect(self, *leading):
        assert set(self.kernel.arg_names[len(leading) :]) <= self.fixed.keys()
        assert not any(isinstance(x, int) for x in leading)
        launched.add(kernel)

    monkeypatch.setattr(Launch, "__call__", inspect)
    listed = set()
    for case in _ops.checks():
        inputs = case.inputs(Sampler("meta"))
        for kernel in (kernel for kernel in case.operation.kernels if kernel.backend == "triton"):
            listed.add(kernel)
            with override(kernel=kernel.name, device=TARGETS["sm90"]):
                if explain(case.function, **inputs).kernel:
                    case.function(**inputs)
    assert launched == listed


def test_only_real_gpus_from_sm90_launch_early():
    assert [arch for arch, device in TARGETS.items() if dependent(device)] == ["sm90", "sm100", "sm120"]
    assert dependent(TARGETS["sm90"]._replace(interpreted=True)) == {}


@pytest.mark.parametrize(("n", "want"), [(0, (0, 1, 1)), (1, (1, 1, 1)), (8, (1, 8, 8)), (9, (2, 16, 8))])
def test_integer_helpers(n, want):
    assert (cdiv(n, 8), next_power_of_2(n), previous_power_of_2(n)) == want
