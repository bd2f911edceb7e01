import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import open_store


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


def assert_every_use_fails(store, error, match):
    for use in (
        lambda: store.exists("a"),
        lambda: store.get("a"),
        lambda: store.put("a", b""),
        lambda: store.create("a", b""),
        lambda: list(store.list("a/")),
        lambda: store.delete(["a"]),
    ):
        with pytest.raises(error, match=match):
            use()


def test_objects_lie_under_the_prefix(s3_url):
    store = open_store(s3_url + "/deep/")
    store.put("a", b"x")
    assert store.prefix == "store/deep/"
    assert open_store(f"s3://{store.bucket}").get("store/deep/a") == b"x"


def test_a_missing_bucket_is_not_taken_for_an_empty_one(s3_url):
    assert_every_use_fails(open_store("s3://absent/x"), OutlastError, "no bucket absent")


def test_a_wrong_key_is_named(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert_every_use_fails(open_store(s3_url), OutlastError, "refused.*AWS_SECRET_ACCESS_KEY")


def test_a_missing_key_is_named(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_every_use_fails(open_store(s3_url), OutlastError, "no key.*AWS_ACCESS_KEY_ID")


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_or_broken_server_is_an_outage(s3_url, monkeypatch, status):
    class Busy(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_PUT = do_HEAD = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            store = open_store(s3_url)
            assert_every_use_fails(store, Outage, str(status))
            with pytest.raises(Outage) as outage:
                store.get("a")
            assert outage.value.retry_after == 0
        finally:
            server.shutdown()


def test_a_restore_that_loses_the_store_fails_and_works_later(s3_url, minio):
    store, data = open_store(s3_url), os.urandom(2**20)
    snapshot = Snapshots(store).write_files("t", Snapshot(), {"a": data})
    snapshots = Snapshots(store)
    snapshots.entries(snapshot)
    minio.kill()
    try:
        assert_every_use_fails(store, Outage, "cannot be reached")
        for reader in (snapshots, Snapshots(store)):
            with pytest.raises(Outage):
                list(reader.changes(snapshot))
    finally:
        minio.start()
    assert [b"".join(change.content) for change in snapshots.changes(snapshot)] == [data]


def test_requests_use_neither_multipart_nor_the_newer_checksums(s3_url):
    store, sent = open_store(s3_url), []
    store.client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request))
    store.put("small", b"x")
    store.create("large", bytes(20 * 2**20))
    assert len(store.get("large")) == 20 * 2**20
    store.delete(["small", "large"])
    assert [request.method for request in sent] == ["PUT", "PUT", "GET", "POST"]
    assert [name for request in sent for name in request.headers if "checksum" in name.lower()] == []
    assert ["Expect" in request.headers for request in sent[:2]] == [False, True]
