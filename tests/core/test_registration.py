"""Every operation as PyTorch sees it, through the first of its check cases. A new one is picked up by itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from core.toy import TOY, toy
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import topkern
from support.backends import DEVICE, same_bits
from topkern import _ops
from topkern._core.operation import OPERATIONS
from topkern._testing.case import Sampler

FIRST_CASES = {case.operation.name: case for case in reversed(_ops.checks())}
every_operation = pytest.mark.parametrize("name", sorted(OPERATIONS))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "topkern":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def inputs_of(name):
    return FIRST_CASES[name].inputs(Sampler(DEVICE))


def test_every_operation_is_public_unless_its_name_says_otherwise():
    public = {name for name in OPERATIONS if not name.startswith("_")}
    assert public <= set(topkern.__all__)
    assert all(getattr(topkern, name) is FIRST_CASES[name].function for name in public)


def test_annotations_give_the_schema():
    assert str(TOY.operator._schema) == (
        "topkern::toy(Tensor x, Tensor? bias, Tensor? scale, float? scale_value, SymInt shift, float gain, "
        "Tensor? decay, float? decay_value, bool flag, str? kind, Tensor(a8!)? out) -> ()"
    )


@every_operation
def test_a_profile_shows_the_name_once(name):
    case, inputs = FIRST_CASES[name], inputs_of(name)
    case.function(**inputs_of(name))  # a cached plan must not hide it
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = case.function(**inputs)
    case.verify(inputs, result)
    assert [event.name for event in profile.events()].count(f"topkern::{name}") == 1


@every_operation
@pytest.mark.thorough
def test_opcheck(name, monkeypatch):
    allclose = torch.allclose  # opcheck compares with it, and it does not take FP8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    with Watch() as watch:
        FIRST_CASES[name].function(**inputs_of(name))
    [(operator, args)] = watch.calls
    assert operator is OPERATIONS[name].operator
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def effect(name, inputs):
    """A call's results, and what it changed in place."""
    case = FIRST_CASES[name]
    return case.function(**inputs), tuple(inputs[x] for x in case.operation.writes if x in inputs)


@every_operation
def test_inference_mode_and_gradients_change_nothing(name):
    want = effect(name, inputs_of(name))
    with torch.inference_mode():
        made_inside = inputs_of(name)
        assert same_bits(effect(name, inputs_of(name)), want)
    assert same_bits(effect(name, made_inside), want)
    tracked = inputs_of(name)
    for x in tracked.values():
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x.requires_grad_()
    with torch.autocast(DEVICE.type):
        assert same_bits(effect(name, tracked), want)


@every_operation
def test_two_threads_at_once(name):
    case, start = FIRST_CASES[name], threading.Barrier(2)

    def call(seed):
        inputs = case.inputs(Sampler(DEVICE, seed))
        start.wait(60)
        return effect(name, inputs)

    want = [effect(name, case.inputs(Sampler(DEVICE, seed))) for seed in range(6)]
    case.operation.plans.clear()  # so that both make the plan too
    with ThreadPoolExecutor(2) as threads:
        assert same_bits(tuple(threads.map(call, range(6))), tuple(want))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_operation
def test_a_gpu_that_is_not_the_current_one(name):
    for _ in range(2):  # the second call takes the short way
        FIRST_CASES[name].run(torch.device("cuda", 1))  # raises WrongResult past the case's limits
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("scale", [0.5, np.float32(0.5), torch.tensor([0.5])], ids=["float", "numpy", "tensor"])
def test_a_traced_call_takes_any_scale_and_writes_out(kernels, scale):
    torch.compiler.reset()
    out = torch.zeros(2, 4)
    torch.compile(toy, fullgraph=True, backend="aot_eager")(torch.ones(2, 4), scale=scale, out=out)
    assert out.tolist() == [[0.5] * 4] * 2


@pytest.mark.parametrize("name", ["quest_update", "mla_decode"])
def test_a_traced_call_takes_numpy_counts(name):
    torch.compiler.reset()
    function, eager, traced = FIRST_CASES[name].function, inputs_of(name), inputs_of(name)
    if name == "mla_decode":
        count, written = {"d_v": 512}, "out"
        eager["out"], traced["out"] = (torch.zeros_like(function(**eager)[0]) for _ in range(2))
    else:
        count, written = {"new_lens": 1}, "summaries"
    function(**eager | count)
    torch.compile(function, fullgraph=True, backend="aot_eager")(**traced | {k: np.int64(n) for k, n in count.items()})
    assert same_bits(traced[written], eager[written])


def test_new_sizes_do_not_trace_again(kernels):
    torch.compiler.reset()
    graphs = []
    traced = torch.compile(toy, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [traced(torch.ones(rows, 4)).sum().item() for rows in (3, 5, 9)] == [12, 20, 36]
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["scale", "decay"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_number_that_changes_is_traced_at_most_twice(kernels, name, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    traced = torch.compile(lambda x, value: toy(x, **{name: value}), fullgraph=True, backend=counter)
    values = [1 + i / 8 for i in range(12)]
    assert [traced(torch.ones(2, 4), value)[0, 0].item() for value in values] == values
    assert counter.frame_count <= 2 and len(kernels.torch.prepared) <= 2


@pytest.mark.parametrize("transform", [lambda f, x: torch.vmap(f)(x[None]), torch.jit.trace], ids=["vmap", "trace"])
@pytest.mark.filterwarnings("ignore")
def test_a_transform_that_cannot_see_a_kernel_is_refused(kernels, transform):
    toy(x := torch.ones(2, 4))
    with pytest.raises(NotImplementedError, match=r"toy cannot run under torch\.func or torch\.jit\.trace"):
        transform(lambda x: toy(x), x)
