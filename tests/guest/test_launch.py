import ast
import asyncio
import sys
from importlib.resources import files
from subprocess import PIPE

import psutil

from outlast.core import programs
from outlast.core.text import MASK
from outlast.guest import secrets, wire
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.launch import relay_command, serve_command
from outlast.sandboxes.operations import Shell
from outlast.storage.snapshots.changes import CHUNK_BYTES
from tests.guest.harness import PYTHON, Box, Streams, end_process_tree, environment, until


async def open_relay(base):
    argv = relay_command(PYTHON, workspace=str(base / "workspace"), state_dir=str(base / "state"))
    process = await asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE)
    return process, await Guest.connect(Streams(process.stdout, process.stdin))


async def daemon_pid(guest):
    await guest.load(step=0, workspace_token="s", changes=list, environment=environment())
    operation = Shell(script="echo $PPID", timeout_s=30)
    return int(
        (await guest.run(step=1, holds="s", operation=operation, store=list, on_output=len)).outcome.text
    )


async def test_relays_share_one_daemon_that_outlives_them(tmp_path):
    relays = await asyncio.gather(*(open_relay(tmp_path) for _ in range(4)))
    pid = await daemon_pid(relays[0][1])
    try:
        for process in map(psutil.Process, (pid, relays[0][0].pid)):
            assert "python" not in process.name() + " ".join(process.cmdline())
        for process, guest in relays:
            await guest.close()
            assert await process.wait() == 0
        process, later = await open_relay(tmp_path)
        assert {guest.guest_id for _, guest in relays} == {later.guest_id}
    finally:
        end_process_tree(pid)
    await process.wait()
    await later.close()


async def test_a_relay_reaches_a_daemon_in_the_foreground(tmp_path):
    argv = serve_command(PYTHON, workspace=str(tmp_path / "workspace"), state_dir=str(tmp_path / "state"))
    daemon = await asyncio.create_subprocess_exec(*argv)
    try:
        await until((tmp_path / "state/guest.sock").exists)
        relay, guest = await open_relay(tmp_path)
        assert await daemon_pid(guest) == daemon.pid
        await guest.close()
        await relay.wait()
    finally:
        daemon.kill()
        await daemon.wait()


async def test_as_pid_1_it_reaps_orphans_and_survives_pkill():
    own_pids = ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--dev-bind", "/", "/", "--proc", "/proc"]
    async with Box(wrapper=[str(programs.find("bwrap")), *own_pids]) as box:
        await box.load()
        assert (await box.run("echo $PPID")).text == "1\n"
        await box.check("orphan=$(sleep 0.05 >&- & echo $!); while [ -e /proc/$orphan ]; do sleep 0.02; done")
        # PID 1 would outlive a signal anyway, so see also that nothing matches.
        assert (await box.run("pkill -9 python || pkill -9 -f python")).exit_code == 1


async def test_it_ends_by_itself_once_no_worker_comes_back():
    async with Box(abandoned_after_s=1) as box:
        await box.load()
        await box.check("sleep 1.3")  # A connected worker keeps it alive.
        running = asyncio.create_task(box.attempt("echo started; until [ ! -e ../home ]; do sleep 0.1; done"))
        await until(lambda: box.output)
        running.cancel()
        await box.guest.close()
        await until(lambda: box.process.poll() == 0)


def test_the_bundle_stands_alone():
    assert sum(map(len, serve_command())) < 60_000
    assert (wire.CHUNK_BYTES, secrets.MASK.decode()) == (CHUNK_BYTES, MASK)
    for file in files("outlast.guest").iterdir():
        if file.name.endswith(".py"):
            for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))):
                if isinstance(node, ast.Import):
                    assert {alias.name for alias in node.names} <= sys.stdlib_module_names
                elif isinstance(node, ast.ImportFrom):
                    assert node.level == 1 or node.module.partition(".")[0] in sys.stdlib_module_names
