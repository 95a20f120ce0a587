import sys
import types

import pytest
from core.toy import TOY, ToyKernel

from topkern._core import backends
from topkern._core.memo import Memo


@pytest.fixture
def kernels(monkeypatch):
    """Fresh kernels for the toy operation, by back end. They need no Triton."""
    made = {kernel.backend: ToyKernel() for kernel in TOY.kernels}
    for kernel in TOY.kernels:
        monkeypatch.setitem(sys.modules, f"{kernel.package}.{kernel.name}", made[kernel.backend])
    monkeypatch.setattr(TOY, "plans", Memo())
    monkeypatch.setattr(backends, "why_not_triton", lambda: None)
    for name in ("BACKEND", "BATCH_INVARIANT", "DEBUG", "ALLOW"):
        monkeypatch.delenv(f"TOPKERN_{name}", raising=False)
    return types.SimpleNamespace(**made)
