"""`topkern tune` as a user runs it, in this process."""

import re
import sys

import pytest
import torch
from tuning.bump.api import bump
from tuning.stopwatch import Stopwatch

from support.backends import needs_vectors
from support.tuning import entries_in
from topkern import autotune
from topkern._cli import main
from topkern._core.processor import why_not_vectors
from topkern._tuning import store
from topkern._tuning.session import Session


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the status, the output and the errors of a new process, in which tactic b is twice as fast."""
    monkeypatch.setattr("topkern._measure.machine.find_device", lambda: torch.device("cpu"))
    monkeypatch.setitem(Session.__init__.__kwdefaults__, "make_timer", Stopwatch(b=50))

    def run(*args):
        store.forget()
        status, (out, err) = main(["tune", *map(str, args)]), capsys.readouterr()
        assert re.fullmatch(r"topkern: .+\n" if status else "", err) or sys.stderr.isatty()
        return status, out, err

    return run


@pytest.fixture
def recorded(offer):
    with autotune(minutes=0):
        bump(torch.zeros(8, 4))


@needs_vectors
def test_a_cpu_s_own_case_is_tuned_by_name(run):
    status, out, _ = run("indexer", "--backend", "cpu")
    assert status == 0 and re.search(r"indexer +cpu_indexer +100 us", out) and "reduced" not in out


def test_a_case_is_tuned_once_and_a_stopped_run_goes_on(run, path):
    status, out, _ = run("SD4", "--minutes", 0)
    assert status == 0 and "Time ran out with 1 call left" in out and re.search("SD4-fp8 .* not tuned", out)
    status, out, _ = run("SD4")
    assert status == 0 and re.search(
        rf"SD4-fp8 +{'torch' if why_not_vectors() else 'cpu'}_attend +100 us +100 us +1.00x\n", out
    )
    assert "1 call tuned, 0 already stored" in out and str(path) in out
    assert "0 calls tuned, 1 already stored" in run("sd4-fp8")[1]
    assert len(entries_in(path)) == 1


def test_recorded_calls_are_tuned_later(run, recorded, chosen):
    assert chosen() == "a"
    assert re.search(r"bump x8 +torch_bump +100 us +50.0 us +2.00x\n", run("--recorded")[1])
    assert chosen() == "b"


def test_files_are_merged_and_the_later_one_wins(run, tune, chosen, tmp_path):
    tune(2, 4, file=(first := tmp_path / "first.json"))
    store.forget()
    tune(4, 8, file=(second := tmp_path / "second.json"), timer=Stopwatch(c=50))
    assert "Merged 4 calls" in run("--merge", first, "--merge", second)[1]
    assert [chosen(rows) for rows in (2, 4, 8)] == ["b", "c", "c"]


def test_a_terminal_gets_a_progress_bar(run, recorded, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Tuning" in run("--recorded")[2]


def test_a_wrong_tactic_fails_the_command_and_the_winner_is_kept(run, recorded, offer, chosen):
    offer("a", "half", "b")
    status, out, err = run("--recorded")
    assert status == 1 and "WRONG RESULT" in " ".join(out.split()) and "1 call of 1 had a failure" in err
    assert chosen() == "b"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nothing"], "no case is named 'nothing'"),
        (["--minutes", "-1"], "--minutes must be at least 0"),
        (["--minutes", "soon"], "--minutes"),
        (["SD4", "--recorded"], "--recorded takes no CASE"),
        (["--recorded"], "does not exist"),
        (["--merge", "absent.json"], "absent.json does not exist"),
        (["SD4", "--merge", "absent.json"], "--merge tunes nothing"),
        (["SD4", "--backend", "gluon"], "needs a Hopper GPU"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(run, path, args, message):
    status, _, err = run(*args)
    assert status and message in err and not path.exists()


@pytest.mark.parametrize(("text", "mode", "message"), [('{"a":', 0o644, "not valid JSON"), ("", 0o444, "read-only")])
def test_a_file_that_cannot_take_the_winners_is_refused_before_any_trial(run, tmp_path, text, mode, message):
    (file := tmp_path / "mine.json").write_text(text)
    file.chmod(mode)
    status, out, err = run("SD4", "--cache", file)
    assert (status, out) == (1, "") and message in err and file.read_text() == text
