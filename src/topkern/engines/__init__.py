"""Entry points that vLLM and SGLang call in each of their processes. They do nothing unless TOPKERN_ENGINE=1."""

import os

from topkern.engines import _takeover

__all__: list[str] = []


def _register_vllm() -> None:
    if _is_asked_for():
        from topkern.engines import _vllm

        # vLLM gets batch invariance from a schedule of its own making, which our kernels do not read.
        is_ours = _takeover.take_over("vllm", _vllm.ROUTES)
        if is_ours and os.environ.get("VLLM_BATCH_INVARIANT") == "1":
            os.environ.setdefault("TOPKERN_BATCH_INVARIANT", "1")


def _register_sglang() -> None:
    if _is_asked_for():
        from topkern.engines import _sglang

        _takeover.take_over("sglang", _sglang.ROUTES)


def _is_asked_for() -> bool:
    text = os.environ.get("TOPKERN_ENGINE", "")
    if text.lower() not in ("", "0", "false", "1", "true"):  # an exception here would stop vLLM's server
        _takeover.logger.warning("topkern changed nothing: TOPKERN_ENGINE must be 0 or 1, got %r", text)
    return text.lower() in ("1", "true")
