import errno
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.storage.stores import open_store


def create_all(url, writer):
    store = open_store(url)
    return [n for n in range(20) if store.create(f"t/{n}/x", bytes([writer]))]


def test_each_key_is_created_once_across_processes(tmp_path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("forkserver")) as pool:
        won = list(pool.map(create_all, [str(tmp_path)] * 3, range(3)))
    assert sorted(n for numbers in won for n in numbers) == list(range(20))
    store = open_store(str(tmp_path))
    assert all(
        store.get(f"t/{n}/x") == bytes([writer]) for writer, numbers in enumerate(won) for n in numbers
    )


def test_only_the_owner_can_read_it(tmp_path):
    root = tmp_path / "store"
    open_store(str(root)).put("a/b/c", b"x")
    assert {path.stat().st_mode & 0o777 for path in [root, *root.rglob("*")]} == {0o700, 0o600}


def test_a_full_disk_is_an_outage_that_keeps_the_old_object(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = open_store(str(tmp_path))
    store.put("a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Outage, match="No space"):
        store.put("a", b"new")
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"old"]


def test_a_file_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(str(tmp_path / "file"))
    for use in (store.get, lambda key: store.put(key, b"")):
        with pytest.raises(OutlastError, match="OUTLAST_STORE"):
            use("a")


@pytest.mark.parametrize("url", ["", "r2://bucket", "s3://", "s3:///prefix"])
def test_an_unknown_url_is_not_taken_for_a_directory(url):
    with pytest.raises(OutlastError, match="s3://bucket/prefix"):
        open_store(url)
