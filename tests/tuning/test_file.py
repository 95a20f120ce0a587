"""The tuning file can never stop a run, and is never destroyed."""

import json
import os
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning.bump.api import bump

from support.tuning import entries_in
from topkern import autotune, explain, load_tuning, mla_decode
from topkern._core.device import Device
from topkern._core.settings import override
from topkern._testing.targets import TARGETS
from topkern._tuning import file as tuning_file
from topkern._tuning import keys, store
from topkern._tuning.recording import from_record

VERSION_1 = Path(__file__).with_name("version_1.json")
HEAD = '{"format": "topkern-tuning", "version": '
UNUSABLE = {
    "torn": ('{"a":', "is not valid JSON"),
    "binary": ("\0\x01\x02\udcff", "is not valid JSON"),
    "foreign": ('{"_metadata": {"gpu": "B200"}}', "is not one of topkern's"),
    "list": ("[1, 2]", "is not one of topkern's"),
    "deep": (HEAD + '1, "entries": ' + "[" * 200 + "]" * 200 + "}", "is not one of topkern's"),
    "bottomless": ("[" * 200_000, "is not valid JSON"),
    "newer": (HEAD + '2, "entries": []}', "has format version 2, and this topkern reads version 1"),
    "no entries": (HEAD + "1}", "has no list of entries"),
}


def test_a_file_of_version_1_still_chooses_the_tactic(monkeypatch):
    """The fixture is never rewritten. Its source hash has aged, and nothing else may.

    A key names the kernels that competed, so its entries are those of a CPU that runs only PyTorch's.
    """
    (entry,) = (entry for entry in tuning_file.read(VERSION_1) if entry["key"]["operation"] == "mla_decode")
    monkeypatch.setattr(keys, "source_hash", lambda kernel: entry["source_hash"])
    load_tuning(VERSION_1)
    q, cache = torch.empty(3, 1, 16, 576).bfloat16(), torch.empty(9, 64, 576).bfloat16()
    table, lengths = torch.zeros(3, 15, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    with override(device=Device("cpu", entry["key"]["device"]["name"], 4, 0), backend="torch"):
        choice = explain(mla_decode, q, cache, table, lengths, softmax_scale=1)
    assert choice.source == f"tuned, in {VERSION_1}"
    assert choice.tactic.items() >= entry["tactic"].items()


def test_writing_keeps_all_that_it_does_not_understand(tune, path):
    document = json.loads(VERSION_1.read_text())
    document |= {"note": "mine", "entries": [*document["entries"], 7, {"key": "later"}]}
    path.write_text(json.dumps(document))
    tune()
    written = json.loads(path.read_text())
    assert written["entries"].pop()["key"]["operation"] == "bump"
    assert written == document


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_file_gives_one_warning_and_the_defaults(tune, chosen, path, kind):
    text, reason = UNUSABLE[kind]
    path.write_bytes(data := os.fsencode(text))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert chosen() == "a"
        tune()
        tune(16)
    assert len(caught) == 1 and str(path) in str(caught[0].message)
    assert path.read_bytes() == data
    assert explain(bump, torch.zeros(8, 4)).source == "tuned in this process"


def test_a_read_only_file_is_used_and_warns_only_when_there_is_news(tune, chosen, path):
    tune()
    store.forget()
    path.chmod(0o444)
    before = path.read_bytes()
    with pytest.warns(RuntimeWarning, match="is read-only") as caught:
        tune()
        assert not caught.list and chosen() == "b"
        tune(16, 32)
    assert len(caught) == 1 and path.read_bytes() == before and chosen(16) == "b"


@pytest.mark.parametrize("place", ["folder", "pipe", "under a file", "loop"])
def test_a_path_that_is_no_file_gives_one_warning(tune, chosen, tmp_path, place):
    file = tmp_path / "odd"
    {"folder": file.mkdir, "pipe": lambda: os.mkfifo(file), "loop": lambda: file.symlink_to(file)}.get(
        place, file.touch
    )()
    with pytest.warns(RuntimeWarning, match="the tuning file") as caught:
        tune(file=file / "tuning.json" if place == "under a file" else file)
    assert len(caught) == 1 and chosen() == "b"


def test_a_missing_file_is_a_warning_only_where_it_was_asked_for(tmp_path):
    with pytest.warns(RuntimeWarning, match="does not exist"):
        load_tuning(tmp_path / "absent.json")


def test_a_lock_that_is_never_freed_costs_a_warning(tune, chosen, path, monkeypatch):
    monkeypatch.setattr(tuning_file, "LOCK_SECONDS", 0)
    with FileLock(f"{path}.lock"), pytest.warns(RuntimeWarning, match="cannot be written"):
        tune()
    assert chosen() == "b"


def test_a_full_disk_leaves_the_old_file_whole(tune, path, monkeypatch):
    shutil.copy(VERSION_1, path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        tune()
    assert path.read_bytes() == VERSION_1.read_bytes() and not list(path.parent.glob(".topkern-*"))


def test_a_link_is_followed_and_an_empty_file_is_filled(tune, path, tmp_path):
    (target := tmp_path / "target.json").touch(0o640)
    path.symlink_to(target)
    tune()
    assert path.is_symlink() and len(entries_in(target)) == 1 and target.stat().st_mode & 0o777 == 0o640


def test_a_session_keeps_what_another_wrote_after_it_began(tune, path):
    with autotune(path):
        bump(torch.zeros(2, 4))
        tuning_file.add(path, tuning_file.read(VERSION_1))
    assert len(entries_in(path)) == len(entries_in(VERSION_1)) + 1


def test_writers_at_once_lose_no_entry(path):
    def write(name):
        for i in range(5):
            tuning_file.add(path, [{"key": {"operation": name, "i": i}}])

    writers = [threading.Thread(target=write, args=(name,)) for name in "abcd"]
    for step in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            step(writer)
    assert len(entries_in(path)) == 20


def test_a_recorded_call_never_replaces_a_tuned_one(tune, path):
    tune()
    (entry,) = entries_in(path)
    tuning_file.add(path, [{name: entry[name] for name in ("key", "triton", "call")}])
    assert entries_in(path) == [entry]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_another_tool_rewrote_means_the_same(tune, chosen, path, encoding):
    tune()
    store.forget()
    document = json.loads(path.read_text(), parse_int=float)
    path.write_bytes(json.dumps(document, indent=2, sort_keys=True).replace("\n", "\r\n").encode(encoding))
    assert chosen() == "b"


def test_shipped_tables_are_named_after_their_gpu_and_hold_only_measurements():
    assert store.shipped_file(TARGETS["sm120"]._replace(name="NVIDIA GeForce RTX 5090")).name == (
        "nvidia-geforce-rtx-5090.json"
    )
    for file in store.SHIPPED.glob("*.json"):
        for entry in tuning_file.read(file):
            device = entry["key"]["device"]
            assert store.shipped_file(Device(device["arch"], device["name"], 0, 0)) == file
            assert entry["us"] > 0 and "rejected" not in entry


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.text(max_size=4), parts, max_size=3),
    max_leaves=5,
)


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for name, part in items for place in [(value, name), *places_in(part)]]


@st.composite
def damaged(draw, data):
    """Bytes are cut out or put in; or one value, anywhere, is replaced or dropped."""
    if draw(st.integers(0, 3)) == 0:
        start, end = sorted(draw(st.integers(0, len(data))) for _ in range(2))
        return data[:start] + draw(st.binary(max_size=3)) + data[end:]
    document = json.loads(data)
    places = places_in(document)
    owner, name = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.integers(0, 3)) == 0:
        del owner[name]
    else:
        owner[name] = draw(JSON)
    return json.dumps(document).encode()


def test_no_damage_stops_a_call_or_tuning_or_the_command(tune, path, monkeypatch, capsys):
    from topkern._cli import main

    monkeypatch.setattr("topkern._measure.machine.find_device", lambda: torch.device("cpu"))
    tune()

    @settings(max_examples=150)
    @given(damaged(path.read_bytes()))
    def survives(data):
        path.write_bytes(data)
        store.forget()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert bump(torch.zeros(8, 4)).unique().tolist() == [2]
            status = main(["tune", "--recorded", "--minutes", "0"])
            tune(8, 2)
        assert len(caught) == status <= 1
        if caught:
            assert path.read_bytes() == data and "It is left as it is" in capsys.readouterr().err
        else:
            assert any(entry["key"].get("buckets") == {"rows": 2} for entry in tuning_file.read(path))

    survives()


@pytest.mark.skipif(os.geteuid() != 0, reason="only the superuser can give a file away")
def test_the_file_and_its_lock_stay_their_owners(path):
    path.touch(0o600)
    os.chown(path, 12345, 23456)
    tuning_file.add(path, [{"key": {"operation": "a"}}])
    assert {(file.stat().st_uid, file.stat().st_gid) for file in path.parent.iterdir()} == {(12345, 23456)}
    assert path.stat().st_mode & 0o777 == 0o600 and len(entries_in(path)) == 1


def test_a_write_that_would_make_the_file_too_large_to_read_is_refused(path, monkeypatch):
    monkeypatch.setattr(tuning_file, "MOST_BYTES", 1000)
    first, second = ({"key": {"operation": name}, "note": "x" * 600} for name in "ab")
    tuning_file.add(path, [first])
    with pytest.raises(tuning_file.UnusableFile, match="would grow past"):
        tuning_file.add(path, [second])
    assert tuning_file.read(path) == [first]


def test_a_killed_writers_draft_is_removed_and_another_files_is_not(path, monkeypatch):
    other = path.with_name("other.json")
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        tuning_file.add(other, [{"key": {"operation": "a"}}])
        others_draft = list(path.parent.glob(".topkern-*"))
        tuning_file.add(path, [{"key": {"operation": "a"}}])
    assert len(list(path.parent.glob(".topkern-*"))) == 2
    tuning_file.add(path, [{"key": {"operation": "b"}}])
    assert list(path.parent.glob(".topkern-*")) == others_draft


def test_every_recorded_call_of_version_1_can_be_tuned_again():
    for entry in tuning_file.read(VERSION_1):
        facts = Device("cpu", entry["key"]["device"]["name"], 4, 0)
        call = entry["call"] | {"backend": "torch"}
        outline = from_record(entry["key"]["operation"], call, facts, torch.device("cpu"))
        assert keys.key_of(outline) == entry["key"]
