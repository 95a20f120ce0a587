"""The attention shims' parameter names, order and defaults are their peers'."""

import inspect
import subprocess
import sys

import pytest

from support.peer_signatures import FLASH_MLA, QUEST_ALGORITHM, SGLANG, VLLM, VLLM_OF_OCTOBER_2025
from topkern.compat import flash_mla, sglang, vllm
from topkern.engines._takeover import plain_signature

VLLM_FLASH_MLA = VLLM["vllm.v1.attention.ops.flashmla"]
SGLANG_KERNELS = {name: text for module in SGLANG if ".kernels." in module for name, text in SGLANG[module].items()}
IN_BOTH_VLLMS = VLLM_FLASH_MLA.keys() & VLLM_OF_OCTOBER_2025.keys()
ONE_VLLM = {name: text for name, text in (VLLM_FLASH_MLA | VLLM_OF_OCTOBER_2025).items() if name not in IN_BOTH_VLLMS}
EXACT = {flash_mla: FLASH_MLA, sglang: SGLANG_KERNELS, vllm: ONE_VLLM, sglang.QuestAlgorithm: QUEST_ALGORITHM}


def parameters(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters


@pytest.mark.parametrize("owner", EXACT, ids=lambda owner: owner.__name__)
def test_names_order_and_defaults(owner):
    assert {name: plain_signature(getattr(owner, name)) for name in EXACT[owner]} == EXACT[owner]


@pytest.mark.parametrize("name", sorted(IN_BOTH_VLLMS))
def test_vllm_has_the_order_of_october_2025_and_every_keyword_of_0_35(name):
    ours = inspect.signature(getattr(vllm, name)).parameters
    older, newer = parameters(VLLM_OF_OCTOBER_2025[name]), parameters(VLLM_FLASH_MLA[name])
    assert [p.name for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD] == list(older)
    named = [p for p in (*older.values(), *newer.values()) if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert ours.keys() == {p.name for p in named}
    assert all(ours[p.name].default == p.default for p in named if p.default is not p.empty)


@pytest.mark.parametrize("module", [flash_mla, vllm, sglang], ids=lambda module: module.__name__)
def test_no_public_function_goes_uncompared(module):
    functions = {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}
    assert functions == EXACT[module].keys() | (IN_BOTH_VLLMS if module is vllm else set())


@pytest.mark.thorough
def test_importing_a_shim_imports_no_peer_and_no_triton():
    script = (
        "import sys, topkern.compat.flash_mla, topkern.compat.vllm, topkern.compat.sglang, topkern.engines;"
        "sys.exit(', '.join({'flash_mla', 'vllm', 'sglang', 'sgl_kernel', 'triton'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
