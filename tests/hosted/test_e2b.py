import gc
import os
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes import open_provider
from outlast.sandboxes.provider import BucketMount, SandboxLost
from tests.hosted.support import connected, read, shell, spec
from tests.support.stand_in import Machine
from tests.support.waiting import until_async

e2b = pytest.importorskip("e2b")
CUBE_CLIENT = "2.29.5"


@pytest.fixture
def kind():
    return "e2b"


async def test_by_default_nothing_goes_out_or_comes_in(server, provider):
    await provider.create(spec())
    (asked,) = server.created
    assert asked["templateID"] == "base"
    assert asked["allow_internet_access"] is False
    assert asked["network"] == {"allowPublicTraffic": False}


async def test_template_and_domains_are_asked_for(server, provider):
    await provider.create(spec(image="tools", network=("example.com",)))
    (asked,) = server.created
    assert asked["templateID"] == "tools"
    assert (asked["network"]["allowOut"], asked["network"]["denyOut"]) == (["example.com"], ["0.0.0.0/0"])


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"mounts": (BucketMount("data", "bucket", "", True, None, None, {}),)}, "cannot mount"),
        ({"cpu": 8}, "only 2 CPUs"),
        ({"memory_mb": 8192}, "2048 MB"),
    ],
)
async def test_what_it_cannot_hold_is_refused(server, provider, config, says):
    with pytest.raises(OutlastError, match=says):
        await provider.create(spec(**config))
    assert server.running() == []


async def test_a_size_that_the_template_covers_is_accepted(server, provider):
    await provider.create(spec(cpu=1))
    await provider.create(spec("small", memory_mb=512))
    assert server.running() == ["box", "small"]


async def test_processes_survive_a_release(server, provider, new_provider, relay):
    await provider.create(spec())
    pid = await shell(provider, relay, "sleep 600 >/dev/null & echo $!")
    for _ in range(2):
        await provider.release("box")
    assert [each.paused for each in await provider.list()] == [True]

    assert await shell(new_provider(), relay, f"cat /proc/{pid.strip()}/comm") == "sleep\n"
    assert [each.paused for each in await provider.list()] == [False]
    assert len(server.created) == 1


async def test_a_failed_pause_destroys(server, provider):
    await provider.create(spec())
    server.refuse.add("pause")
    await provider.release("box")
    assert server.running() == []


async def test_a_failed_resume_is_a_loss_and_creating_replaces_it(server, provider):
    await provider.create(spec())
    await provider.release("box")
    server.refuse.add("resume")
    with pytest.raises(SandboxLost, match="could not resume"):
        await provider.connect("box")

    await provider.create(spec())
    assert [each.paused for each in await provider.list()] == [False]


async def test_one_that_can_be_neither_resumed_nor_deleted_is_named(server, provider):
    await provider.create(spec())
    await provider.release("box")
    server.refuse |= {"resume", "delete"}
    (sandbox_id,) = server.machines
    with pytest.raises(Outage, match=f"could not delete sandbox {sandbox_id}"):
        await provider.destroy("box")


async def test_a_sandbox_lasts_while_it_is_used_and_no_longer(server, new_provider, relay, monkeypatch):
    monkeypatch.setenv("OUTLAST_E2B_TIMEOUT_S", "2")
    provider, asked = new_provider(), []
    with monkeypatch.context() as patch:
        # The deadlines are only noted, since on a slow machine one could pass before the next is asked for.
        patch.setattr(Machine, "end_in", lambda _, seconds: asked.append((time.monotonic(), seconds)))
        await provider.create(spec())
        relay("cat")
        async with connected(provider) as channel:
            await until_async(lambda: server.requests["set_timeout"] > 3)
            await channel.send(b"alive\n")
            assert await read(channel, 6) == b"alive\n"
    assert {seconds for _, seconds in asked} == {2}
    assert min(later - earlier for (earlier, _), (later, _) in pairwise(asked[2:])) < 1
    server.expire("box", in_s=2)
    await until_async(lambda: not server.running())


async def test_output_does_not_pile_up_in_the_client(provider, relay):
    size = 14 * 2**20
    relay("sh", "-c", f"head -c {size} /dev/zero; cat")
    await provider.create(spec())
    gc.collect()
    async with connected(provider) as channel:
        assert len(await read(channel, size)) == size
        gc.collect()
        handles = [each for each in gc.get_objects() if type(each) is e2b.AsyncCommandHandle]
        assert 0 < sum(len(handle.stdout) for handle in handles) < 5 * 2**20


async def test_what_a_login_shell_prints_stays_out_of_the_channel(provider, relay):
    await provider.create(spec())
    await shell(provider, relay, "echo 'printf Welcome' > ~/.profile")
    assert await shell(provider, relay, "echo clean") == "clean\n"


async def test_a_missing_key_names_the_fix(provider, monkeypatch):
    monkeypatch.delenv("E2B_API_KEY")
    with pytest.raises(OutlastError, match="set E2B_API_KEY"):
        await provider.check()


def test_a_gpu_is_refused_before_any_request(provider):
    with pytest.raises(OutlastError, match="no GPUs"):
        provider.validate(spec(gpu="T4").config)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "e2b", None)
    monkeypatch.delitem(sys.modules, "outlast.sandboxes.providers.e2b", raising=False)
    with pytest.raises(OutlastError, match="pip install e2b"):
        open_provider("e2b", Settings(), "ours")


async def test_cube_works_with_its_client_and_names_it_to_others(server, provider, relay):
    server.cube = True
    if version("e2b") == CUBE_CLIENT:
        await provider.create(spec())
        await provider.release("box")
        assert await shell(provider, relay, "echo cube") == "cube\n"
    else:
        with pytest.raises(OutlastError, match=f"pip install e2b=={CUBE_CLIENT}"):
            await provider.create(spec())


async def test_a_newer_client_that_cannot_read_cubes_list_names_the_older(server, provider):
    await provider.create(spec())
    server.cube = True
    if version("e2b") == CUBE_CLIENT:
        assert len(await provider.list()) == 1
    else:
        with pytest.raises(OutlastError, match=f"pip install e2b=={CUBE_CLIENT}"):
            await provider.check()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_all_of_this_passes_with_cubes_client(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, f"e2b=={CUBE_CLIENT}"]
    subprocess.run(install, check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    where = subprocess.check_output(
        [sys.executable, "-c", "import e2b; print(e2b.__file__)"], env=env, text=True
    )
    assert where.startswith(str(tmp_path))
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "e2b", Path(__file__).parent]
    subprocess.run(tests, env=env, check=True)
