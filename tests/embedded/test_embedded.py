import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from temporalio.client import Client

from outlast.core.errors import OutlastError
from outlast.temporal import embedded
from tests.support.servers import free_port
from tests.support.waiting import until

USER = """
import pathlib, sys
from outlast.temporal import embedded
embedded.DEFAULT_PORTS = int(sys.argv[2]), int(sys.argv[3])
with embedded.shared(pathlib.Path(sys.argv[1])) as server:
    print(server.pid, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_ports(home, monkeypatch):
    monkeypatch.setattr(embedded, "DEFAULT_PORTS", (free_port(), free_port()))
    yield
    embedded.stop(home)


def user(home):
    command = [sys.executable, "-c", USER, home, *map(str, embedded.DEFAULT_PORTS)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


async def test_a_killed_server_comes_back_with_its_ports_and_its_tasks(home):
    taken = embedded.DEFAULT_PORTS[0]
    with socket.create_server(("127.0.0.1", taken)), ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(embedded.ensure, [home] * 3))
    assert first.port != taken
    assert first.ui_port == embedded.DEFAULT_PORTS[1]
    assert embedded.running(home) == first
    process = psutil.Process(first.pid)
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    client = await Client.connect(first.address)
    await client.start_workflow("Nothing", id="kept", task_queue="nobody")

    process.kill()
    until(lambda: not process.is_running())
    assert embedded.running(home) is None

    second = embedded.ensure(home)
    assert (second.address, second.ui_url) == (first.address, first.ui_url)
    client = await Client.connect(second.address)
    assert (await client.get_workflow_handle("kept").describe()).workflow_type == "Nothing"

    with embedded.shared(home) as server:
        assert server == second
    assert embedded.running(home) == second
    embedded.stop(home)
    assert embedded.running(home) is None


def test_the_last_user_stops_the_server_though_another_was_killed(home):
    with user(home) as leaves, user(home) as dies:
        (pid,) = {int(each.stdout.readline()) for each in (leaves, dies)}
        process = psutil.Process(pid)
        with embedded.shared(home) as server:
            assert server.pid == pid
            leaves.communicate()
            dies.kill()
            dies.wait()
            assert embedded.running(home) == server
    assert embedded.running(home) is None
    with suppress(psutil.NoSuchProcess):
        until(lambda: process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    "record", ["", "{", f'{{"pid": {os.getpid()}, "port": 1, "ui_port": 2}}'], ids=range(3)
)
def test_a_stale_record_is_not_trusted_and_its_process_is_left_alone(home, record):
    (home / "temporal").mkdir()
    (home / "temporal" / "server.json").write_text(record)
    (home / "temporal" / "server.log").write_text(embedded.READY_BANNER)
    assert embedded.running(home) is None
    embedded.stop(home)


def test_a_damaged_database_is_named_and_kept(home):
    database = home / "temporal" / "temporal.db"
    database.parent.mkdir()
    database.write_text("not a database" * 100)
    with pytest.raises(OutlastError, match=r"did not start.*not a database.*server\.log"):
        embedded.ensure(home)
    assert database.read_text() == "not a database" * 100
