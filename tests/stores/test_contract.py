"""What every store does, on a directory, on MinIO, and on a live bucket such as R2's if one is named."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from outlast.core.errors import OutlastError
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import identify, open_store


@pytest.fixture
def live_url(live_env, monkeypatch):
    if not (url := os.environ.get("OUTLAST_TEST_STORE")):
        pytest.skip("a live store needs OUTLAST_TEST_STORE=s3://bucket/prefix and its AWS variables")
    for name, value in live_env.items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    url = f"{url.rstrip('/')}/{uuid.uuid4().hex}"
    yield url
    store = open_store(url)
    store.delete(keys(store.list("")))


@pytest.fixture(params=["directory", "s3", "live"])
def store(request, tmp_path):
    if request.param == "directory":
        return open_store(str(tmp_path / "store"))
    return open_store(request.getfixturevalue(f"{request.param}_url"))


def keys(found):
    return [item.key for item in found]


def test_objects_are_written_replaced_and_deleted(store):
    key = "a/ü +%2F?&.json"
    assert (store.get(key), store.exists(key), keys(store.list(""))) == (None, False, [])
    store.put(key, b"one")
    store.put(key, b"")
    assert (store.get(key), store.exists(key), keys(store.list(""))) == (b"", True, [key])
    assert (store.get("a"), store.exists("a")) == (None, False)
    store.delete([key, "never/there"])
    store.delete([])
    assert (store.get(key), list(store.folders(""))) == (None, [])


@pytest.mark.parametrize("size", [1, 2**20])
def test_of_racing_creates_exactly_one_stands(store, size):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create("a/b", bytes([n]) * size), range(8)))
    assert sum(won) == 1
    assert store.get("a/b") == bytes([won.index(True)]) * size


def test_lists_are_in_order_of_key(store):
    inside = ["t/a-b", "t/a.b/c", "t/a/b", "t/a/c/d", "t/a0", "t/b"]
    for key in [*reversed(inside), "tt/x", "s"]:
        store.put(key, b"123")
    assert keys(store.list("t/")) == inside
    assert keys(store.list("t/", after="t/a/b", limit=2)) == ["t/a/c/d", "t/a0"]
    assert keys(store.list("t/", limit=0)) == keys(store.list("none/")) == []
    assert list(store.folders("t/")) == ["a.b", "a"]
    [found] = store.list("tt/")
    assert found.size == 3
    assert abs((datetime.now(UTC) - found.modified).total_seconds()) < 300


def test_lists_and_deletes_go_past_one_page(store, monkeypatch):
    monkeypatch.setattr("outlast.storage.stores.s3.PAGE", 2)
    written = [f"t/{n}/x" for n in range(5)]
    for key in written:
        store.put(key, b"")
    assert keys(store.list("t/")) == written
    assert list(store.folders("t/")) == list("01234")
    store.delete(iter(written))
    assert keys(store.list("")) == []


def test_keys_that_could_leave_the_store_are_refused(store):
    for key in ["../x", "/x", "a/../../x", "a//b", "a/", "", ".", "a\0", "a\\b", "a\udcff", "x" * 256]:
        for use in (store.get, store.exists, lambda k: store.put(k, b""), lambda k: store.delete([k])):
            with pytest.raises(OutlastError) as refusal:
                use(key)
            assert refusal.value.kind == "bad_key"
    for prefix in ["../", "/", "a"]:
        with pytest.raises(OutlastError):
            list(store.list(prefix))


def test_a_store_gets_one_id_and_refuses_a_newer_format(store):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(identify, [store] * 4)) == {identify(open_store(store.url))}
    store.put("outlast.json", json.dumps({"format": 2}).encode())
    with pytest.raises(OutlastError, match=r"format 2.*upgrade"):
        identify(store)
    store.put("outlast.json", b"{")
    with pytest.raises(OutlastError, match=r"outlast\.json"):
        identify(store)


def test_a_flipped_byte_is_caught_and_the_object_named(store):
    snapshot = Snapshots(store).write_files("t", Snapshot(), {"a": bytes(range(256)) * 2000})
    needed = Snapshots(store).objects(snapshot)
    assert len(needed) == 2
    for key in needed:
        sound = store.get(key)
        middle = len(sound) // 2
        store.put(key, sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :])
        with pytest.raises(OutlastError, match=key) as refusal:
            list(Snapshots(store).read(snapshot, "a"))
        assert refusal.value.kind == "corrupt_object"
        store.put(key, sound)
