"""Fixtures for tests that tune."""

import json

import pytest

from topkern._tuning import store


@pytest.fixture(autouse=True)
def nothing_tuned(monkeypatch, tmp_path):
    """Before the test and after it. The usual file is tuning.json in the test's folder."""
    monkeypatch.setenv("TOPKERN_CACHE_DIR", str(tmp_path))
    store.forget()
    yield
    store.forget()


def entries_in(path):
    return json.loads(path.read_text())["entries"]
