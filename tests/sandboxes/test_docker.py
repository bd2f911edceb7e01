import os

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.provider import SandboxLost, SandboxSpec
from outlast.sandboxes.providers.docker import DockerProvider
from tests.sandboxes.harness import on
from tests.support import docker


@on("docker")
async def test_a_container_needs_no_host_path_and_a_dead_one_is_replaced(fleet, home):
    box = await fleet.start(image=None, cpu=0.9)
    container = docker.engine().containers.get(f"outlast-{box.name}")
    assert container.attrs["Config"]["Image"] == os.environ["OUTLAST_DOCKER_IMAGE"]
    assert container.attrs["HostConfig"]["NanoCpus"] == 9 * 10**8
    assert container.attrs["HostConfig"]["CapDrop"] == ["ALL"]
    assert container.attrs["Mounts"] == []
    assert os.listdir(home / "containers") == []

    container.kill()
    container.wait()
    with pytest.raises(SandboxLost):
        await fleet.provider.connect(box.name)
    assert await fleet.names() == [box.name]
    await box.start()
    assert await box.output("echo new") == "new"


@on("docker")
async def test_a_half_built_container_is_not_used_until_it_is_finished(fleet):
    box = fleet.plan()
    await fleet.provider.create(box.spec)
    container = docker.engine().containers.get(f"outlast-{box.name}")
    container.rename(f"outlast-{box.name}.starting")

    with pytest.raises(SandboxLost):
        await fleet.provider.connect(box.name)
    assert await fleet.names() == [box.name]
    await box.start()
    assert docker.engine().containers.get(f"outlast-{box.name}").id == container.id


@on("docker")
async def test_an_image_without_python_is_named(fleet):
    with pytest.raises(OutlastError, match="outlast-test:bare has no `python3`"):
        await fleet.start(image=docker.image(python=False))
    with pytest.raises(OutlastError, match="reference format"):
        await fleet.start(image="Not An Image")
    assert await fleet.names() == []


async def test_a_missing_engine_fails_the_check_but_is_an_outage_to_a_task(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    provider = DockerProvider(Settings(), "test")
    with pytest.raises(OutlastError, match="DOCKER_HOST"):
        await provider.check()
    with pytest.raises(Outage, match="cannot reach Docker"):
        await provider.create(SandboxSpec("box", "task", Sandbox()))
