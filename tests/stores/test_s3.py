import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.httpsession import URLLib3Session

from outlast import Agent
from outlast.core.errors import Outage, OutlastError
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import open_store
from outlast.storage.stores.bucket import backoff
from tests.support.r2 import like_r2


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr("outlast.storage.stores.bucket.backoff", lambda _: 0)


@pytest.fixture
def r2(s3_url, minio, monkeypatch):
    with like_r2(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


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


def test_requests_use_neither_multipart_nor_the_newer_checksums(s3_url, monkeypatch):
    store, sent, send = open_store(s3_url), [], URLLib3Session.send
    monkeypatch.setattr(
        URLLib3Session, "send", lambda self, request: sent.append(request) or send(self, request)
    )
    store.put("first", b"x")
    store.put("small", b"x")
    store.create("large", bytes(20 * 2**20))
    assert len(store.get("large")) == 20 * 2**20
    store.delete(["small", "large"])
    assert [request.method for request in sent] == ["PUT", "PUT", "PUT", "GET", "POST"]
    assert [name for request in sent for name in request.headers if "checksum" in name.lower()] == []
    assert ["Expect" in request.headers for request in sent[:3]] == [False, False, True]


def test_a_dropped_connection_that_r2_blames_on_the_client_is_retried(s3_url, r2):
    store = open_store(s3_url)
    r2.failures += [(400, "ClientDisconnect")] * 2
    assert store.create("a", b"1")
    r2.failures += [(400, "ClientDisconnect")] * 4
    with pytest.raises(Outage, match="ClientDisconnect"):
        store.create("b", b"1")


async def test_eight_forks_at_once_all_start_though_a_key_takes_one_write_a_second(
    deployment, s3_url, r2, monkeypatch
):
    monkeypatch.setattr("outlast.storage.stores.bucket.backoff", backoff)
    deployment.configure(store=s3_url)
    deployment.script(lambda _: "Done.")
    await deployment.serve(Agent("coder"))
    task = (await deployment.client.run("Work.")).id
    forks = await asyncio.gather(*(deployment.client.fork(task, 0) for _ in range(8)))
    assert [(await deployment.client.wait(fork)).result for fork in forks] == ["Done."] * 8
    assert r2.throttled
