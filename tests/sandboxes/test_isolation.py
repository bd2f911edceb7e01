"""What the two providers on the worker's machine keep from a sandbox."""

import socket

import pytest

from outlast.core.errors import OutlastError
from tests.sandboxes.harness import on

pytestmark = on("local", "docker")

REACHES = """
import socket
def reaches(host, port):
    try:
        socket.create_connection((host, port), 2).close()
    except OSError:
        return False
    return True
"""


async def test_a_sandbox_has_no_privileges_and_nothing_of_the_worker(fleet, monkeypatch, tmp_path, home):
    monkeypatch.setenv("OPENAI_API_KEY", "the-workers-key")
    (tmp_path / "private").touch()
    box = await fleet.start()

    status = dict(line.split(":", 1) for line in (await box.output("cat /proc/self/status")).splitlines())
    assert "0" not in status["Uid"].split()
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
    assert status["NoNewPrivs"].strip() == "1"
    assert "the-workers-key" not in await box.output("env; cat /proc/[0-9]*/environ 2>/dev/null; true")

    unseen = [str(tmp_path / "private"), str(home), __file__, "/etc/shadow", "/var/run/docker.sock"]
    assert await box.python(f"import os; print([p for p in {unseen} if os.path.exists(p)])") == "[]"
    unwritable = ["/", "/usr/bin", "/etc", "/dev", "/proc/sys/kernel/core_pattern"]
    assert await box.python(f"import os; print([p for p in {unwritable} if os.access(p, os.W_OK)])") == "[]"
    await box.output("touch /tmp/file ~/file /dev/shm/file")

    new_user_namespace = "import ctypes; print(ctypes.CDLL(None).unshare(0x10000000))"
    assert await box.python(new_user_namespace) == "-1"
    assert await box.python("import socket; print(socket.if_nameindex())") == "[(1, 'lo')]"
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert await box.python(f"{REACHES}print(reaches(*{server.getsockname()}))") == "False"


async def test_limits_end_the_command_and_spare_the_sandbox(fleet):
    box = await fleet.start(memory_mb=200, max_processes=30)
    assert not (await box.run("data = b'x' * 300 * 2**20", language="python")).ok

    hold = "python3 -c 'import time; data = b\"x\" * 120 * 2**20; time.sleep(600)'"
    assert await box.output(f"({hold} & {hold} & wait -n; echo $?; kill $(jobs -p)) 2>/dev/null") == "137"

    started = await box.python("""
import subprocess
children = []
try:
    while len(children) < 60:
        children.append(subprocess.Popen(["sleep", "600"]))
except BlockingIOError:
    print(len(children))
for child in children:
    child.kill()
    child.wait()
""")
    assert 15 < int(started) < 30
    assert await box.output("echo alive") == "alive"


async def test_all_that_a_command_forks_goes_before_the_guest_when_memory_runs_out(fleet):
    box = await fleet.start()
    for _ in range(30):
        assert await box.output('(read -r score < /proc/self/oom_score_adj; echo "$score")') == "1000"
    lowered = "until [ $(< /proc/$PPID/oom_score_adj) -lt 1000 ]; do sleep 0.01; done; echo lowered"
    assert await box.output(lowered) == "lowered"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"gpu": "A100"}, "GPU"), ({"name": "../up"}, "name")],
)
async def test_what_cannot_be_held_is_refused(fleet, options, cause):
    with pytest.raises(OutlastError, match=cause):
        await fleet.start(**options)
    assert await fleet.names() == []
