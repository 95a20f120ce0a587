import threading

import pytest
import torch
from core.toy import toy

from topkern import UnsupportedError, batch_invariant, use_backend
from topkern._core import settings
from topkern._testing.targets import TARGETS

pytestmark = pytest.mark.usefixtures("kernels")
X = torch.ones(2, 4)


def test_blocks_nest_and_end_even_on_an_error():
    with use_backend("triton"), batch_invariant():
        with pytest.raises(KeyError), use_backend("torch"):
            assert settings.current()[:2] == ("torch", True)
            raise KeyError
        assert settings.current()[:2] == ("triton", True)
    assert settings.current() == settings.Settings()


def test_a_wrong_back_end_is_refused_at_once():
    with pytest.raises(ValueError, match="backend must be 'torch', 'cpu', 'triton' or 'gluon', got 'cuda'"):
        use_backend("cuda")
    with pytest.raises(TypeError, match="backend must be a str, got NoneType"):
        use_backend(None)


def test_the_environment_is_read_at_each_call_and_a_block_overrides_it(kernels, monkeypatch):
    with settings.override(device=TARGETS["sm90"]):
        toy(X)
        monkeypatch.setenv("TOPKERN_BACKEND", "torch")
        toy(X)
        with use_backend("triton"):
            toy(X)
        monkeypatch.setenv("TOPKERN_BACKEND", "")
        toy(X)
    assert [len(kernel.runs) for kernel in (kernels.gluon, kernels.triton, kernels.torch)] == [2, 1, 1]


@pytest.mark.parametrize(("text", "value"), [("1", True), ("TRUE", True), ("0", False), ("false", False), ("", False)])
def test_batch_invariance_reaches_the_kernel_after_a_plain_call(kernels, monkeypatch, text, value):
    toy(X)
    monkeypatch.setenv("TOPKERN_BATCH_INVARIANT", text)
    toy(X)
    with batch_invariant():
        toy(X)
    assert [problem.batch_invariant for problem, _ in kernels.torch.prepared] == [False, value, True]


@pytest.mark.parametrize("name", ["TOPKERN_BACKEND", "TOPKERN_BATCH_INVARIANT", "TOPKERN_DEBUG", "TOPKERN_AVOID"])
def test_a_wrong_variable_is_named_even_after_a_good_call(monkeypatch, name):
    toy(X)
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name} must be .*, got 'maybe'"):
        toy(X)


def test_debug_names_the_first_wrong_value_on_every_call_before_writing(monkeypatch):
    wrong, out = torch.tensor([[0.0, 1.0], [-3.0, -4.0]]), torch.zeros(2, 2)
    assert torch.equal(toy(wrong), wrong)
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    toy(torch.zeros(2, 2), out=out)
    with pytest.raises(ValueError, match=r"x\[1, 0\] must be at least 0, got -3"):
        toy(wrong, out=out)
    assert not out.any()


def test_a_block_binds_only_its_own_thread():
    inside, done, refused = threading.Event(), threading.Event(), []

    def forced():
        with use_backend("gluon"):
            inside.set()
            done.wait(30)
            with pytest.raises(UnsupportedError) as raised:
                toy(X)
            refused.append(raised.type)

    thread = threading.Thread(target=forced)
    thread.start()
    try:
        assert inside.wait(30) and torch.equal(toy(X), X)
    finally:
        done.set()
        thread.join()
    assert refused == [UnsupportedError]
