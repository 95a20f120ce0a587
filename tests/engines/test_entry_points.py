"""The entry points on fake engines, whose functions have the real ones' signatures and do nothing."""

import os
import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from engines import calls

from support.backends import DEVICE
from support.peer_signatures import SGLANG, VLLM

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
MODULES, VERSIONS = {"vllm": VLLM, "sglang": SGLANG}, {"vllm": "0.35.0", "sglang": "1.0.1"}
each_engine = pytest.mark.parametrize("engine", GROUPS)


def register(engine):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    target = re.search(rf'entry-points\."{GROUPS[engine]}"\]\ntopkern = "(.+)"', project)[1]
    pkgutil.resolve_name(target)()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes an engine, each module through `edit`. `ENGINE.backend` imports all its functions by name."""

    def install(engine, version=None, edit=lambda source: source):
        for module, functions in MODULES[engine].items():
            source = "import torch\n" + "".join(f"def {name}{text}: pass\n" for name, text in functions.items())
            path = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(edit(source))
        (tmp_path / engine / "__init__.py").touch()
        (tmp_path / engine / "backend.py").write_text("".join(f"from {name} import *\n" for name in MODULES[engine]))
        (metadata := tmp_path / f"{engine}-0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {engine}\nVersion: {version or VERSIONS[engine]}\n")
        monkeypatch.syspath_prepend(tmp_path)

    for name in ("TOPKERN_ENGINE", "TOPKERN_BATCH_INVARIANT", "VLLM_BATCH_INVARIANT"):
        monkeypatch.setenv(name, "")  # so that each is restored, whoever sets it
        monkeypatch.delenv(name)
    monkeypatch.setenv("TOPKERN_ENGINE", "1")
    yield install
    for name in loaded("vllm") + loaded("sglang"):
        del sys.modules[name]


def loaded(engine):
    return [name for name in sys.modules if name.partition(".")[0] == engine]


def ours(engine):
    """Each name under which the engine's modules now hold a function of topkern's."""
    return {
        f"{module}.{name}"
        for module in loaded(engine)
        for name, value in vars(sys.modules[module]).items()
        if getattr(value, "__module__", "").startswith("topkern.")
    }


@each_engine
@pytest.mark.parametrize("value", [None, "0", "yes"])
def test_nothing_is_imported_unless_asked_for(engine, value, install, monkeypatch, caplog):
    install(engine)
    monkeypatch.delenv("TOPKERN_ENGINE")
    if value:
        monkeypatch.setenv("TOPKERN_ENGINE", value)
    register(engine)
    assert loaded(engine) == []
    assert caplog.messages == ["topkern changed nothing: TOPKERN_ENGINE must be 0 or 1, got 'yes'"] * (value == "yes")


@pytest.mark.parametrize(
    ("engine", "call", "operations"),
    [("vllm", calls.call_vllm, calls.VLLM_OPERATIONS), ("sglang", calls.call_sglang, calls.SGLANG_OPERATIONS)],
)
def test_calls_through_the_engine_reach_our_kernels(engine, call, operations, install, caplog):
    install(engine, f"{VERSIONS[engine]}+cu130")
    register(engine)
    with torch.device(DEVICE):
        assert calls.operations_of(call) == operations + calls.LOGITS_OPERATIONS
        call()
    first_calls = [message.removeprefix("topkern got its first call of ") for message in caplog.messages[1:]]
    assert sorted(first_calls) == sorted(ours(engine))


@each_engine
def test_any_version_with_the_same_signatures_is_served(engine, install, caplog):
    install(engine, "9.9")
    register(engine)
    assert ours(engine) and caplog.messages[0].startswith(f"topkern took over in {engine} 9.9: ")


@each_engine
def test_earlier_imports_follow_and_the_log_names_each_function_once(engine, install, caplog):
    install(engine)
    import_module(f"{engine}.backend")
    register(engine)
    register(engine)
    wanted = {f"{module}.{name}" for module, names in MODULES[engine].items() for name in names if "is_" not in name}
    assert ours(engine) == wanted | {f"{engine}.backend.{name.rpartition('.')[2]}" for name in wanted}
    [message] = caplog.messages
    head, _, names = message.partition(": ")
    assert (head, set(names.split(", "))) == (f"topkern took over in {engine} {VERSIONS[engine]}", wanted)


@each_engine
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("d_v=512", "d_v=256", r"flash_mla_sparse_fwd must take \(.*d_v=512.*\), but takes \(.*d_v=256"),
        ("q, k_cache", "k_cache, q", "flash_mla_with_kvcache must take"),
        ("paged_mqa_logits", "renamed", "has no attribute '.*paged_mqa_logits"),
        ("import torch", "raise OSError('no libcuda')", "no libcuda"),
    ],
    ids=["default", "order", "last-function-missing", "import-fails"],
)
def test_one_mismatch_changes_nothing(engine, old, new, reason, install, monkeypatch, caplog):
    install(engine, edit=lambda source: source.replace(old, new))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    register(engine)
    assert ours(engine) == set() and "TOPKERN_BATCH_INVARIANT" not in os.environ
    [message] = caplog.messages
    assert re.match(f"topkern changed nothing in {engine}: .*{reason}", message)


def test_vllm_s_one_placeholder_for_unbuilt_kernels_is_replaced_name_by_name(install):
    unbuilt = (
        "def _raise_flashmla_unavailable(*_args, **_kwargs): pass\n"
        "get_mla_metadata = flash_mla_with_kvcache = flash_mla_sparse_fwd = _raise_flashmla_unavailable\n"
        "flash_attn_varlen_func = _raise_flashmla_unavailable\n"
    )
    install("vllm", edit=lambda source: source + unbuilt * ("flash_mla" in source))
    backend = import_module("vllm.backend")
    register("vllm")
    assert backend.flash_attn_varlen_func.__name__ == "_raise_flashmla_unavailable"
    for name in ("get_mla_metadata", "flash_mla_with_kvcache", "flash_mla_sparse_fwd"):
        assert getattr(backend, name).__name__ == name and f"vllm.backend.{name}" in ours("vllm")


@pytest.mark.parametrize(("theirs", "wanted"), [("1", "1"), ("0", None)])
def test_vllm_s_batch_invariance_turns_ours_on(theirs, wanted, install, monkeypatch):
    install("vllm")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", theirs)
    register("vllm")
    assert os.environ.get("TOPKERN_BATCH_INVARIANT") == wanted
