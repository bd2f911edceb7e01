"""A sandbox can neither fill the machine's disk nor run for ever. Every writer here has a bound."""

import pytest

from outlast.sandboxes.provider import SandboxLost
from outlast.sandboxes.providers import local
from tests.sandboxes import worker
from tests.sandboxes.harness import on
from tests.sandboxes.test_local import have_ended, needs_root, processes_of
from tests.support.waiting import until_async

# 600 MB at most, slowly enough to be caught on a busy machine.
WRITER = """
import os, time
file = open("/tmp/log", "wb", 0)
{then}
for _ in range(600):
    file.write(b"y" * 2**20)
    time.sleep(0.005)
print("wrote it all")
"""
# It slows down in the last 20 MB, the small disk's reserve, which it would otherwise fill in 0.1 s.
FILLER = """
import shutil, time
file = open("/tmp/log", "wb", 0)
for _ in range(600):
    file.write(b"y" * 2**20)
    time.sleep(0.005 if shutil.disk_usage("/tmp").free > 20 * 2**20 else 0.3)
"""


@on("local", "docker")
async def test_a_command_that_fills_the_disk_is_stopped_and_all_else_goes_on(fleet):
    box = await fleet.start(disk_mb=30)
    await box.output("(while :; do date >> /tmp/server.log; sleep 0.02; done) >/dev/null & echo $! > server")
    many_files = "for n in {1..600}; do yes | head -c 1000000 > ~/$n; sleep 0.005; done; echo wrote it all"
    for script, language in [
        (WRITER.format(then=""), "python"),
        (WRITER.format(then="os.unlink(file.name)"), "python"),
        (many_files, "shell"),
    ]:
        outcome = await box.run(script, language=language)
        assert outcome.exit_code == 137 and "over its disk limit" in outcome.text, outcome.text
        cleaned = await box.output(
            "echo small > file; rm -f /tmp/log ~/[0-9]*; kill -0 $(cat server); cat file"
        )
        assert cleaned == "small"
    assert await box.output("head -c 20000000 /dev/zero > /tmp/fits; sleep 0.1; echo fits") == "fits"


@on("local")
async def test_the_disk_limit_needs_no_root(fleet):
    needs_root()
    box, script = fleet.plan(disk_mb=30), WRITER.format(then="")
    process = worker.spawn(box, script, under=["unshare", "--mount"], user=12345, then_destroy=True)
    assert "over its disk limit" in process.communicate()[0]


@on("local")
async def test_a_small_disk_is_not_filled_whatever_the_limit(fleet, home):
    needs_root()
    small_disk = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=400m small "$0" && exec "$@"',
        home,
    ]
    process = worker.spawn(fleet.plan(), FILLER, under=small_disk, then_destroy=True)
    output = process.communicate()[0]
    assert "over its disk limit" in output and "No space left" not in output


@on("local")
async def test_a_sandbox_whose_worker_is_gone_for_good_ends_by_itself(fleet, home, monkeypatch):
    monkeypatch.setattr(local.LocalProvider, "_abandoned_after_s", 3)
    box = await fleet.start()
    await box.output("sleep 600 >/dev/null 2>&1 &")
    processes = processes_of(home / "sandboxes" / box.name)
    await box.disconnect()

    await until_async(lambda: have_ended(processes))
    with pytest.raises(SandboxLost, match="no worker came back"):
        await box.guest()
