"""vLLM 0.35.0's build of FlashMLA, whose 16-bit sparse prefill takes 8, 16 and 32 heads without padding."""

import functools
import importlib
from pathlib import Path
from typing import Any

import torch

from peer_adapters.common import Prefill, installed, prefill_judge
from topkern._measure.peers import Rival
from topkern._testing.case import Case, Inputs

NAME = "vLLM"
FILES = {"vllm_flashmla.so.xz": "_flashmla_C.abi3.so"}
BUILD = "vllm"


@functools.cache
def load(bundle: Path) -> Any:
    with installed(bundle, FILES):
        importlib.import_module("_flashmla_C")
    return torch.ops._flashmla_C


def prepare(case: Case, inputs: Inputs, bundle: Path) -> Rival:
    arguments = Prefill.of(inputs, head_multiple=1 if inputs["q"].shape[1] in (8, 16, 32) else 64)
    out = None  # the operator allocates it
    return Rival(functools.partial(load(bundle).sparse_prefill_fwd, *arguments, out), prefill_judge(case, inputs))
