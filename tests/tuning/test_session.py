"""The tuner's logic, on an operation made for it and with times that the tests choose."""

import gc
import itertools
import threading
import weakref

import pytest
import torch
from tuning.bump import cases as bump_cases
from tuning.bump import torch_bump
from tuning.bump.api import bump
from tuning.stopwatch import Stopwatch

from support.tuning import entries_in
from topkern import autotune, batch_invariant, explain, load_tuning
from topkern._core.device import describe_device
from topkern._core.operation import intercepted
from topkern._tuning import session as sessions
from topkern._tuning import store
from topkern._tuning.keys import bucket, buckets_to
from topkern._tuning.session import Session

pytestmark = [pytest.mark.usefixtures("offer"), pytest.mark.filterwarnings("error:topkern")]


def test_tuning_is_invisible_to_the_callers_data_and_generator(path):
    x, state = torch.zeros(8, 4), torch.get_rng_state()
    with autotune():
        out = bump(x, None)
    assert x.unique().tolist() == [1] and out.unique().tolist() == [2]
    assert torch.equal(torch.get_rng_state(), state)
    assert set(torch_bump.runs) == {"a", "b", "c"}
    assert entries_in(path)[0]["key"]["dtypes"] == {"x": "float32"}


def test_the_winner_is_used_and_the_next_block_runs_no_trial(tune, path):
    bump(torch.zeros(8, 4))  # a plan that tuning must replace
    tune()
    for is_a_new_process in (False, True):
        if is_a_new_process:
            store.forget()
        torch_bump.runs.clear()
        with autotune():
            bump(torch.zeros(8, 4))
        bump(torch.zeros(7, 4))
        assert torch_bump.runs == ["b", "b"]
    assert f"with name=b (tuned, in {path})" in str(explain(bump, torch.zeros(8, 4)))


def test_nothing_is_tuned_outside_a_block_or_for_another_thread(path):
    bump(torch.zeros(8, 4))
    with autotune():
        (thread := threading.Thread(target=bump, args=(torch.zeros(9, 4),))).start()
        thread.join()
    assert torch_bump.runs == ["a", "a"] and entries_in(path) == []


def test_a_repeated_call_does_not_consult_the_tables(tune, monkeypatch):
    tune()
    bump(x := torch.zeros(8, 4))
    monkeypatch.setattr(store, "for_device", None)
    bump(x)
    assert torch_bump.runs[-2:] == ["b", "b"]


@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(9, 4),),
        (torch.zeros(4, 4),),
        (torch.zeros(8, 8),),
        (torch.zeros(8, 4, dtype=torch.float16),),
        (torch.zeros(4, 8).T,),
        (torch.zeros(8, 4), torch.zeros(4)),
    ],
    ids=["larger", "smaller", "wider", "dtype", "layout", "option"],
)
def test_another_bucket_dtype_or_layout_misses(tune, args):
    tune()
    assert explain(bump, *args).tactic == {"name": "a"}
    with Session(None, make_timer=Stopwatch(c=50)).running():
        bump(*args)
    assert explain(bump, *args).tactic == {"name": "c"}


def test_buckets_round_up_and_are_finer_where_tiles_fill():
    assert buckets_to(200) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]
    assert [bucket(n) for n in (3, 33, 49, 3072, 3073, 4097)] == [4, 48, 64, 3072, 4096, 8192]


def test_a_stored_tactic_runs_only_where_its_kernel_offers_it(tune, offer, chosen):
    offer("a", "even")
    tune(timer=Stopwatch(even=50))
    assert (chosen(6), chosen(7)) == ("even", "a")
    assert "its tactic does not suit this call" in explain(bump, torch.zeros(7, 4)).source


@pytest.mark.parametrize(
    ("timer", "winner"),
    [(Stopwatch(b=98), "a"), (Stopwatch(b=95), "b"), (Stopwatch(spread=0.2, b=90), "a"), (Stopwatch(b=70, c=60), "c")],
)
def test_the_default_stays_unless_the_gain_exceeds_the_noise(tune, chosen, path, timer, winner):
    tune(timer=timer)
    (entry,) = entries_in(path)
    assert chosen() == entry["tactic"]["name"] == winner
    assert (entry["us"], entry["default_us"], entry["error"]) == (timer.times.get(winner, 100), 100, 0)


def test_the_default_and_the_three_fastest_race_together(tune, offer):
    offer(*"abcdef")
    tune(timer=(timer := Stopwatch(f=10, c=20, d=30)))
    assert timer.races == [*map(list, "abcdef"), list("afcd"), list("af")]


def test_one_lucky_race_does_not_replace_the_default(tune, chosen):
    class Lucky(Stopwatch):
        def burst(self, contenders):
            self.times = {"b": 50} if len(contenders) == 3 else {}
            return super().burst(contenders)

    tune(timer=Lucky())
    assert chosen() == "a"


@pytest.mark.parametrize(
    ("name", "message"), [("half", "WRONG RESULT"), ("ragged", "WRONG RESULT"), ("raises", "failed: .*out of luck")]
)
@pytest.mark.parametrize("is_default", [False, True])
def test_a_wrong_candidate_is_reported_and_never_timed(offer, chosen, path, name, message, is_default):
    offer(name, "a") if is_default else offer("a", name)
    timer = Stopwatch(**{name: 1})
    session = Session(path, make_timer=timer)
    with intercepted(lambda call, proceed: call.skip()), session.recording():
        bump(torch.zeros(8, 4))
    with pytest.warns(RuntimeWarning, match=f"torch_bump with {{'name': '{name}'}} .*{message}"):
        ((_, entry, _),) = session.tune()
    assert chosen() == "a" and timer.races == [["a"]]
    assert [item["tactic"] for item in entry["rejected"]] == [{"name": name}]


def test_a_call_with_no_right_candidate_keeps_its_default(tune, offer, path):
    offer("half")
    with pytest.warns(RuntimeWarning) as caught:
        tune()
    assert "not tuned, as no candidate passed" in str(caught[-1].message)
    assert "kernel" not in entries_in(path)[0]


@pytest.mark.thorough
def test_a_child_takes_the_crash_and_the_hang(tune, offer, chosen, monkeypatch):
    offer("a", "crashes", "b", "hangs", "c")
    run = sessions.Worker.run

    def impatient_with_the_hang(worker, job):
        worker.deadline = 0.5 if "hangs" in repr(job) else 120
        return run(worker, job)

    monkeypatch.setattr(sessions.Worker, "run", impatient_with_the_hang)
    with pytest.warns(RuntimeWarning) as caught:
        tune(isolate=True, timer=Stopwatch(b=50, c=1))
    crash, hang = (str(warning.message) for warning in caught)
    assert "the process died" in crash and "no answer in 0.5 s" in hang
    assert torch_bump.runs == ["a"], "no trial ran in this process"
    assert chosen() == "b", "a kernel that has hung gets no more trials"


def test_a_run_is_time_boxed_and_goes_on_where_it_stopped(tune, chosen, path):
    # A call takes six jobs, and the clock ticks once for each.
    assert tune(2, 4, 8, seconds=8, clock=itertools.count().__next__).out_of_time == 2
    assert [chosen(rows) for rows in (2, 4, 8)] == ["b", "a", "a"]
    assert ["kernel" in entry for entry in entries_in(path)] == [True, False, False]
    store.forget()
    tune(2, 4, 8, timer=Stopwatch(c=50))
    assert [entry["tactic"]["name"] for entry in entries_in(path)] == ["b", "c", "c"]


def test_an_interrupt_keeps_what_was_found(tune, path):
    class Interrupted(Stopwatch):
        def burst(self, contenders):
            if len(self.races) == 5:
                raise KeyboardInterrupt
            return super().burst(contenders)

    with pytest.raises(KeyboardInterrupt):
        tune(2, 4, timer=Interrupted())
    assert ["kernel" in entry for entry in entries_in(path)] == [True, False]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_a_block_that_raises_tunes_nothing_and_keeps_its_recording(path, error):
    with pytest.raises(error), autotune():
        bump(torch.zeros(8, 4))
        raise error
    assert torch_bump.runs == ["a"]
    assert [(entry["call"]["arguments"]["x"]["shape"], "kernel" in entry) for entry in entries_in(path)] == [
        ([8, 4], False)
    ]


def test_other_batch_sizes_are_tuned_on_request(path):
    with autotune(batch_sizes=[1, 100, 128]):
        bump(torch.zeros(8, 4))
    assert [entry["key"]["buckets"]["rows"] for entry in entries_in(path)] == [8, 1, 128]


def test_nested_blocks_each_get_their_file(tmp_path):
    with autotune(tmp_path / "outer.json"), autotune(tmp_path / "inner.json"):
        bump(torch.zeros(8, 4))
    assert entries_in(tmp_path / "outer.json") == entries_in(tmp_path / "inner.json") != []


def test_calls_with_nothing_to_measure_are_passed_over(path):
    with autotune():
        assert bump(torch.zeros(0, 4)).shape == (0, 4)
        assert bump(torch.zeros(8, 4, device="meta")).is_meta
    assert torch_bump.runs == [] and entries_in(path) == []


def test_an_operation_with_no_tuning_takes_its_default(tune, chosen, path, monkeypatch):
    tune()
    monkeypatch.setattr(bump_cases, "TUNING", {})
    tune(8, 16)
    assert chosen() == "a" and len(entries_in(path)) == 1


def test_batch_invariant_calls_are_neither_tuned_nor_given_a_winner(tune, chosen, path):
    tune()
    with batch_invariant():
        tune(16)
        assert chosen() == "a"
    assert len(entries_in(path)) == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.profiler.profile])
def test_pytorchs_modes_do_not_disturb_it(tune, chosen, mode):
    with mode():
        tune()
    assert chosen() == "b"


def test_no_tensor_of_the_callers_is_kept():
    with autotune():
        bump(x := torch.zeros(8, 4))
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert alive() is None


def test_tuning_is_refused_during_capture(tune, monkeypatch):
    tune(2)
    with autotune():
        bump(torch.zeros(8, 4))
        with monkeypatch.context() as patch:
            patch.setattr(sessions, "is_capturing", lambda: True)
            bump(torch.zeros(2, 4))  # its choice will not change
            with pytest.raises(RuntimeError, match="cannot tune while a CUDA graph is captured"):
                bump(torch.zeros(8, 4))
            with pytest.raises(RuntimeError, match="cannot tune while"), autotune():
                pass


@pytest.mark.parametrize(
    ("name", "reason"), [("source_hash", "source has changed"), ("triton_version", "another version of Triton")]
)
def test_a_stale_entry_is_explained_and_tuned_again(tune, chosen, monkeypatch, name, reason):
    tune()
    for module in ("topkern._tuning.keys", "topkern._tuning.trials"):
        monkeypatch.setattr(f"{module}.{name}", lambda _: "new")
    assert chosen() == "a" and reason in explain(bump, torch.zeros(8, 4)).source
    tune(timer=Stopwatch(c=50))
    assert chosen() == "c"


def test_a_loaded_file_comes_before_the_users_and_that_before_the_shipped_table(tune, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "tuned")
    shipped = store.shipped_file(describe_device(torch.device("cpu")))
    tune(2, 4, 8, file=shipped)
    store.forget()
    assert chosen() == "b" and "the shipped table" in explain(bump, torch.zeros(8, 4)).source
    tune(4, timer=Stopwatch(), file=tmp_path / "loaded.json")
    store.forget()
    tune(4, 8, timer=Stopwatch(c=50))
    store.forget()
    load_tuning(tmp_path / "loaded.json")
    assert [chosen(rows) for rows in (2, 4, 8, 16)] == ["b", "a", "c", "a"]


def test_the_environment_can_name_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPKERN_TUNING_FILE", str(file := tmp_path / "new folder" / "mine.json"))
    with autotune():
        bump(torch.zeros(8, 4))
    assert len(entries_in(file)) == 1


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cache", 3, TypeError),
        ("cache", "", ValueError),
        ("minutes", "1", TypeError),
        ("minutes", -1, ValueError),
        ("minutes", float("nan"), ValueError),
        ("batch_sizes", 8, TypeError),
        ("batch_sizes", [1.5], TypeError),
        ("batch_sizes", [0], ValueError),
        ("group", "world", TypeError),
    ],
)
def test_a_bad_argument_is_named_before_the_block_runs(name, value, error):
    with pytest.raises(error, match=f"^{name} must"), autotune(**{name: value}):
        pytest.fail("the block ran")
