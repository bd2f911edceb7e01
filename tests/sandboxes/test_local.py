import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.sandboxes.provider import SandboxLost
from outlast.sandboxes.providers.host import bubblewrap, supervisor
from outlast.sandboxes.providers.host.toolchains import Toolchains
from tests.sandboxes import worker
from tests.sandboxes.harness import on
from tests.support.sandboxes import destroy_sandboxes, live_sandboxes
from tests.support.waiting import until_async

pytestmark = on("local")


def needs_root():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "--net", "true"]).returncode:
        pytest.skip("this test makes namespaces or mounts, which takes root")


def supervisor_of(directory):
    psutil.process_iter.cache_clear()  # Or it gives an ended process for a new one with the same id.
    [found] = [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(directory) and supervisor.__file__ in process.info["cmdline"]
    ]
    return found


def processes_of(directory):
    found = supervisor_of(directory)
    return [found, *found.children(recursive=True)]


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
async def test_a_command_outlives_the_workers_process_group(fleet, home, number):
    box = fleet.plan()
    script = """
import os, time
open("log", "a").write("once")
print("started", flush=True)
while not os.path.exists("/tmp/go"):
    time.sleep(0.01)
print(open("log").read())
"""
    with worker.spawn(box, script) as first:
        assert first.stdout.readline() == "started\n"
        assert psutil.Process(first.pid).children() == []
        os.killpg(first.pid, number)

    (home / "sandboxes" / box.name / "tmp/go").touch()
    assert await box.python(script) == "started\nonce"


async def test_racing_processes_share_one_sandbox(fleet):
    box = fleet.plan()
    racers = [worker.spawn(box, None) for _ in range(2)]
    assert {racer.communicate()[0].strip() for racer in racers} == {(await box.guest()).guest_id}


async def test_a_sandbox_that_never_became_ready_is_listed_and_replaced(fleet, home):
    box = await fleet.start()
    directory = home / "sandboxes" / box.name
    await box.output("touch old")
    old = processes_of(directory)
    (directory / supervisor.READY).unlink()

    assert await fleet.names() == [box.name]
    await box.start()
    await until_async(lambda: have_ended(old))
    await box.output("test ! -e old")


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["supervisor", "bubblewrap", "guest"])
async def test_the_death_of_any_part_ends_all(fleet, home, victim):
    box = await fleet.start()
    await box.output("setsid sleep 600 >/dev/null 2>&1 &")
    processes = processes_of(home / "sandboxes" / box.name)
    processes[victim].kill()

    await until_async(lambda: have_ended(processes))
    assert live_sandboxes(home) == []
    assert await fleet.names() == [box.name]
    with pytest.raises(SandboxLost):
        await fleet.provider.connect(box.name)
    await box.start()
    assert live_sandboxes(home) == [box.name]


@pytest.mark.parametrize("deleted", ["workspace", ".", "replaced"])
async def test_deleting_its_files_loses_the_sandbox_instead_of_emptying_it(fleet, home, deleted):
    box = await fleet.start()
    await box.output("touch precious")
    directory = home / "sandboxes" / box.name
    processes = processes_of(directory)
    started = asyncio.Event()
    script = "echo go; while [ -e precious ]; do sleep 0.01; done"
    running = asyncio.create_task(box.run(script, on_output=lambda _: started.set()))
    await started.wait()

    if deleted == "replaced":
        shutil.rmtree(directory / "workspace")
        (directory / "workspace").mkdir()
    else:
        while (directory / deleted).exists():  # The guest and the supervisor change files there meanwhile.
            shutil.rmtree(directory / deleted, ignore_errors=True)
    with pytest.raises(SandboxLost):
        await running
    with pytest.raises(SandboxLost):
        await fleet.provider.connect(box.name)
    await fleet.provider.destroy(box.name)
    await until_async(lambda: have_ended(processes))


AWKWARD_TREE = """
import os
os.chdir("/tmp")
os.symlink({outside!r}, "link")
for _ in range(1100):
    os.mkdir("deep")
    os.chdir("deep")
    os.chmod("..", 0o500)
open("file", "w").close()
os.chmod(".", 0)
print("made")
"""


async def test_destroy_removes_an_awkward_tree_and_follows_no_link(fleet, home, tmp_path):
    (tmp_path / "precious").touch()
    box = await fleet.start()
    await box.python(AWKWARD_TREE.format(outside=str(tmp_path)))
    processes = processes_of(home / "sandboxes" / box.name)

    destroy_sandboxes(home)
    assert have_ended(processes[1:])
    assert os.listdir(home / "sandboxes") == []
    assert (tmp_path / "precious").exists()


async def test_destroy_never_deletes_through_a_mount(fleet, home, tmp_path):
    needs_root()
    (tmp_path / "precious").touch()
    box = await fleet.start()
    (home / "sandboxes" / box.name / "workspace/mounted").mkdir()
    subprocess.run(
        ["mount", "--bind", tmp_path, home / "sandboxes" / box.name / "workspace/mounted"], check=True
    )
    try:
        with pytest.raises(Outage, match="cannot remove"):
            await fleet.provider.destroy(box.name)
    finally:
        subprocess.run(["umount", *home.glob("sandboxes/*/*/mounted")], check=True)
    assert (tmp_path / "precious").exists()
    assert await fleet.names() == [box.name]


async def test_a_worker_that_is_not_root(fleet, home, tmp_path):
    needs_root()
    script = AWKWARD_TREE.format(outside=str(tmp_path))
    process = worker.spawn(fleet.plan(), script, under=["unshare", "--mount"], user=12345, then_destroy=True)
    assert "result: made" in process.communicate()[0]
    assert process.returncode == 0
    assert os.listdir(home / "sandboxes") == []


async def test_a_long_home_and_a_strict_umask(fleet, home, monkeypatch):
    monkeypatch.setenv("OUTLAST_HOME", str(home / ("a long hôme, " * 15)))
    fleet.provider = fleet.another_worker()
    previous = os.umask(0o077)
    try:
        box = await fleet.start()
    finally:
        os.umask(previous)
    assert await box.output("whoami") == "agent"
    for process in processes_of(fleet.provider.settings.home / "sandboxes" / box.name)[1:]:
        assert 0 not in (*process.uids(), *process.gids())


async def test_the_workers_files_below_usr_are_hidden(fleet, monkeypatch):
    if not os.access("/usr/local/share", os.W_OK):
        pytest.skip("this test writes below /usr")
    with tempfile.TemporaryDirectory(dir="/usr/local/share") as top:
        os.chmod(top, 0o755)
        for name in ("home", "store", "app", "venv", "cwd", "tool", "private/app"):
            Path(top, name).mkdir(parents=True)
            Path(top, name, "file").touch()
        Path(top, "private").chmod(0o700)
        monkeypatch.setenv("OUTLAST_HOME", f"{top}/home")
        monkeypatch.setenv("OUTLAST_STORE", f"{top}/store")
        monkeypatch.syspath_prepend(f"{top}/app")
        monkeypatch.syspath_prepend(f"{top}/private/app")
        monkeypatch.syspath_prepend("/usr/bin")
        monkeypatch.setattr(sys, "prefix", f"{top}/venv")
        monkeypatch.chdir(f"{top}/cwd")
        fleet.provider = fleet.another_worker()
        try:
            box = await fleet.start()
            assert await box.output(f"find {top} -mindepth 2") == f"{top}/tool/file"
        finally:
            await fleet.aclose()


async def test_a_machine_whose_only_python_is_the_workers(fleet, monkeypatch):
    if sys.base_prefix.startswith("/usr"):
        pytest.skip("this Python is in /usr")
    monkeypatch.setattr(bubblewrap, "_SYSTEM_PYTHONS", ())
    monkeypatch.setattr(bubblewrap, "find_toolchains", Toolchains)
    box = await fleet.start()
    assert await box.output("python3 -c 'import ssl, sys; print(sys.version)'") == sys.version
    assert not (await box.run("python3 -c 'import pip'")).ok


@pytest.mark.parametrize(
    ("program", "arguments", "says"),
    [
        ("node", "-p 'new WebAssembly.Memory({initial: 1}).buffer.byteLength'", "65536"),
        ("java", "-version", "Runtime Environment"),
        ("go", "version", "go version"),
    ],
)
async def test_runtimes_that_reserve_much_memory_run_in_little(fleet, program, arguments, says):
    if not (path := shutil.which(program, path="/usr/bin:/usr/local/go/bin")):
        pytest.skip(f"{program} is not in /usr")
    box = await fleet.start(memory_mb=300)
    assert says in await box.output(f"{path} {arguments}")


@pytest.mark.parametrize(
    ("complaint", "fix"),
    [
        ("No permissions to create new namespace", "sysctl"),
        ("Unknown option --disable-userns", "bubblewrap 0.8"),
    ],
)
async def test_without_isolation_it_says_how_to_get_it(fleet, home, tmp_path, monkeypatch, complaint, fix):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(OutlastError, match=f"{complaint}.*{fix}.*OUTLAST_SANDBOX=docker"):
        await fleet.provider.check()
    assert os.listdir(home / "sandboxes") == []


async def test_other_systems_and_images_are_pointed_to_docker(fleet, monkeypatch):
    with pytest.raises(OutlastError, match="image: use docker"):
        await fleet.start(image="python:3.13")
    with monkeypatch.context() as patch, pytest.raises(OutlastError, match="OUTLAST_SANDBOX=docker"):
        patch.setattr(sys, "platform", "darwin")
        await fleet.provider.check()
