"""`topkern` as a user runs it, in this process."""

import collections
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from measure import small_layers, troubles

import topkern
from support.backends import needs_triton, needs_vectors
from topkern import _ops, explain, merge_attention, use_backend
from topkern._cli import bench, info, main
from topkern._cli.output import count
from topkern._core.device import describe_device
from topkern._core.operation import OPERATIONS
from topkern._core.processor import why_not_vectors
from topkern._measure import machine
from topkern._measure.bench import Bench, Row, Runner, Side
from topkern._measure.roofline import Ceilings
from topkern._ops.merge import torch_merge
from topkern._storage import files
from topkern._testing.targets import TARGETS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "find_device", lambda: CPU)
    monkeypatch.setattr(
        "topkern._cli.check.describe_device", lambda _: describe_device(CPU)._replace(interpreted=False)
    )


@pytest.fixture
def run(capsys):
    """Returns the status, the output, and the errors. Output must fit 80 columns, and an error one line."""

    def run(*args):
        status, (out, err) = main(args), capsys.readouterr()
        assert all(len(line) <= 80 for line in out.splitlines()) and "\x1b" not in out + err
        assert re.fullmatch(r"topkern: .+\n" if status else "", err)
        return status, out, err

    return run


@pytest.fixture
def troubled(monkeypatch):
    """Tiny cases, some faulty, in place of the real ones."""
    monkeypatch.setattr(Bench, "ceilings", lambda self: Ceilings(1, None, 1))

    def use(*names):
        cases = troubles.named(*names)
        monkeypatch.setattr(_ops, "benchmarks", lambda full: cases)
        monkeypatch.setattr(_ops, "checks", lambda: cases)
        return names

    return use


def test_version_and_help(run):
    assert run("--version") == (0, f"topkern {topkern.__version__}\n", "")
    status, out, _ = run()
    assert status == 0 and all(f"\n  {name} " in out for name in ("bench", "check", "generate", "info"))
    assert "--peers DIR" in run("bench", "-h")[1]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("frobnicate", 2, "No such command 'frobnicate'"),
        ("bench --fast", 2, "No such option"),
        ("bench --json", 2, "requires an argument"),
        ("bench --backend cuda", 2, "--backend"),
        ("bench --threads 0", 2, "--threads"),
        ("bench --backend gluon", 1, "no kernel takes moe-small-1: "),
        ("check --jobs -1", 2, "--jobs"),
        ("generate", 2, "Missing option '--file'"),
        ("info more", 2, "unexpected extra argument"),
        ("bench SP1 SP99", 1, "no case is named 'SP99'; the cases are IX1-fp8, IX2-fp8, SP1-bf16"),
        ("bench SP1 --backend gluon", 1, "no kernel takes SP1-bf16: "),
        ("bench --json no/such.json", 1, "--json cannot write no/such.json: there is no folder"),
        ("bench --json .", 1, "--json must name a regular file"),
        ("bench --plot figure.txt", 1, "--plot must end in .png or .svg or .pdf, got figure.txt"),
        ("bench --plot a.png --json ./a.png", 1, "must be two files"),
        ("bench --peers nowhere", 1, "--peers must be a folder"),
        ("bench --peers .", 1, "--peers needs a Hopper GPU (sm90), and this is cpu"),
        ("check gluon", 1, "nothing that runs here begins with 'gluon'; the operations and kernels are dsa_"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(run, args, status, message):
    got, out, err = run(*args.split())
    assert (got, out, os.listdir()) == (status, "", [])
    assert message in err


@pytest.mark.parametrize("command", ["bench", "check", "info"])
def test_a_wrong_variable_is_named(run, monkeypatch, command):
    monkeypatch.setenv("TOPKERN_BACKEND", "cuda")
    assert run(command) == (1, "", "topkern: TOPKERN_BACKEND must be 'torch', 'cpu', 'triton' or 'gluon', got 'cuda'\n")


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (RuntimeError("CUDA error:\nno device"), 1, "RuntimeError: CUDA error: no device"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_the_unexpected_gets_no_traceback(capsys, monkeypatch, error, status, line):
    def find_device():
        raise error

    monkeypatch.setattr(machine, "find_device", find_device)
    assert (main(["info"]), capsys.readouterr().err.strip()) == (status, f"topkern: {line}")


def test_a_plot_without_matplotlib_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run("bench", "--plot", "a.png") == (1, "", "topkern: --plot needs matplotlib: pip install matplotlib\n")


def test_bench_prints_and_writes_the_same_figures(run, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = run("bench", "dd1", "Q2-bf16", "--json", "a.json", "--plot", "a.PNG")
    record = json.loads((tmp_path / "a.json").read_text())
    assert status == 0 and "* Sizes are reduced for a CPU" in out and record["full_size"] is False
    assert [row["case"] for row in record["rows"]] == ["DD1-bf16", "DD1-fp8", "Q2-bf16"]
    for row in record["rows"]:
        time, unit = re.search(rf"{row['case']}\* +{row['ours']['name']} +(\S+) (.s) .+/s .+%", out).groups()
        assert float(time) * {"us": 1, "ms": 1e3}[unit] == pytest.approx(row["ours"]["us"], rel=0.01)
        assert row["roofline"] == row["floor_us"] / row["ours"]["us"] and row["ours"]["error"] < 4e-3
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir()) == ["a.PNG", "a.json"]


@needs_vectors
def test_with_no_name_a_cpu_runs_its_own_cases_beside_the_peers(run, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(bench, "workloads", small_layers.two_workloads)
    before = torch.get_num_threads()
    status, out, _ = run("bench", "--quick", "--threads", "3", "--json", "a.json", "--plot", "a.svg")
    record = json.loads((tmp_path / "a.json").read_text())
    assert (status, record["threads"], record["full_size"], torch.get_num_threads()) == (0, 3, True, before)
    assert "reduced" not in out and "3 threads" in out and "MoE, 1 token" in (tmp_path / "a.svg").read_text()
    assert [(row["case"], bool(row["read_us"])) for row in record["rows"]] == [("moe-1", True), ("mla-4", False)]
    for row in record["rows"]:
        lines, peer = out.partition(f"{row['title']} ({row['case']})\n")[2].splitlines(), row["peer"]
        assert row["ours"]["name"].startswith("cpu_") and lines[0].split()[:2] == ["topkern", row["ours"]["name"]]
        assert "PyTorch" in [side["name"] for side in row["peers"]]
        assert peer["us"] == min(side["us"] for side in row["peers"]) and row["ratio"] == peer["us"] / row["ours"]["us"]
        time, error, ratio = re.fullmatch(
            rf"  {peer['name']} +{peer['route']} +(\S+) ms +(\S+) +(\S+)x \*", lines[1]
        ).groups()
        assert [float(time), float(error), float(ratio)] == pytest.approx(
            [peer["us"] / 1e3, peer["error"], row["ratio"]], rel=0.06, abs=0.006
        )


def test_a_quick_run_leaves_out_only_slow_cases_that_were_not_named():
    def chosen(*names):
        shapes, layers = bench._choose(list(names), full=False, quick=True)
        return [case.name for case in shapes] + [layer.case.name for layer in layers]

    assert chosen() == [
        "moe-small-1",
        "moe-small-16",
        "mla-16",
        "sparse-decode-16",
        "sparse-prefill-16",
        "indexer",
        "quest",
    ]
    assert chosen("mla-128", "moe-large-1", "Q2") == ["Q2-bf16", "moe-large-1", "mla-128"]


def test_failing_cases_do_not_lose_the_others(run, troubled, tmp_path):
    names = troubled("WRONG-fp32", "RAISE-fp32", "OK1-fp32")
    status, out, err = run("bench", *names, "--backend", "torch", "--json", "a.json")
    assert (status, err) == (1, "topkern: 2 of 3 rows failed: WRONG-fp32, RAISE-fp32\n")
    assert "FAILED RAISE-fp32, torch_merge: RuntimeError: CUDA error: out of luck" in out
    wrong, raised, right = (row["ours"] for row in json.loads((tmp_path / "a.json").read_text())["rows"])
    assert wrong["us"] is None and "Traceback" in raised["details"] and right["us"] > 0


@needs_triton
@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--peers", "."], 1)])
def test_the_table_on_hopper(run, monkeypatch, flags, status):
    """With the measurements made up. A peer fails the command only if peers were asked for."""

    def measure(self, entry, ceilings):
        peer = entry.peer and Side("FlashMLA", us=2500, failure="wrong" if entry.case == "Q1-bf16" else None)
        return Row(entry.case, entry.forced, Side(entry.kernel, us=2000), peer, {}, 2e12, 0, 1250, "compute")

    monkeypatch.setattr(machine, "find_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(machine, "_memory", lambda device: 80 << 30)
    for module in (machine, bench):
        monkeypatch.setattr(module, "describe_device", lambda device: TARGETS["sm90"])
    monkeypatch.setattr(bench, "check_bundle", lambda *args: None)
    monkeypatch.setattr(Runner, "compile", lambda self, entries: iter(entries))
    monkeypatch.setattr(Runner, "ceilings", lambda self: Ceilings(800, 1600, 3000))
    monkeypatch.setattr(Runner, "measure", measure)
    got, out, _ = run("bench", *flags)
    assert got == status and "reduced" not in out
    assert out.startswith("topkern on H100 (sm90, 132 processors, 80 GiB)\n")
    assert "800 TFLOP/s, 1600 TFLOP/s in FP8, 3.00 TB/s read" in out
    assert re.search(rf"SP1-fp8 +\w+ +2000 us +1000 TFLOP/s +62% +{'1.25x FlashMLA' if flags else '-'}\n", out)
    assert "peer failed" in out and "FAILED Q1-bf16, FlashMLA: wrong (it took 2500 us)" in out


def test_check_passes_every_operation(run):
    status, out, _ = run("check", "torch")
    assert status == 0 and f"{len(_ops.checks())} checks passed" in out
    assert all(re.search(rf"^{name} +torch_\w+ +(\d+)/\1 +\S+ +ok$", out, re.MULTILINE) for name in OPERATIONS)


@needs_vectors
def test_check_runs_the_cpu_s_kernels_and_compiles_each_once(run, monkeypatch):
    from topkern._vector import compiler

    loaded, load = [], compiler.object_code
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setattr(compiler, "object_code", lambda *key: loaded.append(key) or load(*key))
    status, out, _ = run("check", "merge-two", "--soak", "5")
    assert status == 0 and re.search(r"merge_attention +cpu_merge +1/1 +\S+ +ok", out) and len(loaded) == 1


def test_check_can_be_narrowed_and_run_in_a_child(run):
    status, out, _ = run("check", "Merge-Two", "--jobs", "1")
    assert status == 0 and f"{count(1 if why_not_vectors() else 2, 'check')} passed" in out


def test_debug_is_refused_by_check_and_shown_by_bench(run, troubled, monkeypatch):
    troubled("OK1-fp32")
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    assert "TOPKERN_DEBUG must be off for check" in run("check")[2]
    assert re.search("^Settings: .*TOPKERN_DEBUG=1", run("bench", "OK1")[1], re.MULTILINE)


def test_check_names_each_failure(run, troubled):
    troubled("OK1-fp32", "RACE-fp32", "RAISE-fp32")
    status, out, err = run("check", "torch")
    assert (status, err) == (1, "topkern: 2 of 3 checks failed\n")
    assert re.search(r"merge_attention +torch_merge +1/3 +\S+ +FAILED", out)
    assert "FAILED torch_merge on RACE-fp32: the same call gave other bits" in out


def test_a_failed_check_prints_a_line_that_keeps_its_kernel_and_earlier_ones_out(run, troubled, monkeypatch):
    troubled("RACE-fp32")
    monkeypatch.setenv("TOPKERN_AVOID", "gluon")
    line = run("check", "torch")[1].splitlines()[-1]
    assert line == "export TOPKERN_AVOID=gluon,torch_merge"
    monkeypatch.setenv(*line.split()[1].split("="))
    with use_backend("torch"):
        assert explain(merge_attention, torch.ones(2, 4), torch.ones(2)).kernel is None


def test_check_reaches_the_other_tactics_and_names_the_one_that_fails(run, troubled, monkeypatch):
    troubled("OK1-fp32")
    tactic, prepare = collections.namedtuple("Tactic", "rows"), torch_merge.prepare
    monkeypatch.setattr(torch_merge, "tactics", lambda problem: [tactic(1), tactic(2), tactic(0)], raising=False)
    monkeypatch.setattr(torch_merge, "prepare", lambda *call: 1 / call[1].rows and prepare(*call))
    assert run("check", "torch")[0] == 0
    status, out, err = run("check", "torch", "--tactics")
    assert (status, err) == (1, "topkern: 1 of 3 checks failed\n")
    assert "FAILED torch_merge on OK1-fp32 rows=0: ZeroDivisionError" in out


def test_info_gives_versions_and_a_kernel_for_every_operation(run, monkeypatch):
    monkeypatch.setenv("TOPKERN_BACKEND", "torch")
    status, out, _ = run("info", "--all")
    assert status == 0 and torch.__version__ in out and "TOPKERN_BACKEND=torch" in out
    sections = {text.split()[0]: text for text in out.split("\n\n")[1:]}
    assert sections.keys() == OPERATIONS.keys() and all(" chosen" in text for text in sections.values())
    assert re.search("triton_merge +declined: the torch back end is forced", sections["merge_attention"])


@needs_triton
def test_info_on_a_gpu_shows_what_is_not_needed(run, monkeypatch):
    monkeypatch.setattr(info, "describe_device", lambda device: TARGETS["sm120"])
    assert re.search(
        "triton_merge +chosen\n +cpu_merge +not needed.*\n +torch_merge +not needed", run("info", "--all")[1]
    )


@needs_vectors
def test_info_on_a_cpu_fits_a_screen_and_gives_every_public_operation_a_vectorised_kernel(run, monkeypatch):
    for variable in machine.variables():
        monkeypatch.delenv(variable.partition("=")[0])
    out = run("info")[1]
    assert "llvmlite" in out and len(out.splitlines()) <= 24
    listed = dict(re.findall(r"^  (\w+) +(cpu)_\w+$", out, re.MULTILINE))
    assert listed.keys() == OPERATIONS.keys() & topkern.__all__


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_while_pytorch_loads_prints_nothing():
    process = subprocess.Popen(
        [sys.executable, "-m", "topkern", "info"], stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    while "libtorch_python" not in Path(f"/proc/{process.pid}/maps").read_text():
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", -signal.SIGINT)


def test_a_closed_pipe_prints_nothing(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([sys.executable, "-m", "topkern", "--version"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.stderr, done.returncode) == (b"", 1)


def test_control_characters_in_an_error_are_spelt_out(run):
    assert "/no\\x1b[2Jwhere" in run("tune", "--recorded", "--cache", "/no\x1b[2Jwhere")[2]


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    files.write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o640)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"cannot write .*a\.json: No space left"):
        files.write_atomically(path, b"new")
    assert (path.read_text(), os.listdir()) == ("old", ["a.json"])
