"""Sandboxes as containers of a Docker engine."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import docker
from docker.errors import APIError, DockerException, NotFound

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import EnvSettings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.launch import relay_command
from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.control import Proxy, launch_command
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.provider import WORKSPACE, Channel, Listed, Provider, SandboxLost, SandboxSpec
from outlast.sandboxes.providers.host import buckets, container, supervisor
from outlast.sandboxes.providers.host.channel import GuardedChannel
from outlast.sandboxes.providers.host.directory import (
    SandboxDirectory,
    StartFailed,
    in_thread,
    list_directories,
)
from outlast.sandboxes.providers.host.docker_channel import ExecChannel

_DEPLOYMENT, _NAME, _TASK = "outlast.deployment", "outlast.name", "outlast.task"
# A container with one of these labels depends on a process on the worker's machine.
_MOUNTS, _PROXY = "outlast.mounts", "outlast.proxy"
_CONFLICT = 409
_REMOVAL_TIMEOUT_S = 60
_Result = TypeVar("_Result")


class DockerSettings(EnvSettings):
    docker_image: str = "python:3.13"
    """For agents that name no image."""


class DockerProvider(Provider):
    name = "docker"
    has_proxy = True

    def validate(self, config: Sandbox) -> None:
        if config.gpu:
            raise OutlastError("bad_sandbox", "the docker sandbox cannot have a GPU: use modal")

    def validate_policy(self, config: Sandbox, policy: Policy) -> None:
        Proxy.validate(policy)

    async def platform(self, config: Sandbox) -> str:
        def inspect() -> str:
            container.fetch(self._api, image := _image_of(config))
            found = self._api.inspect_image(image)
            return f"{found['Id']} {found['Architecture']}"

        return await self._engine(inspect)

    async def check(self) -> None:
        try:
            await self._engine(lambda: self._api.ping())
        except Outage as outage:
            raise OutlastError("no_docker", outage.message) from None

    async def create(self, spec: SandboxSpec) -> None:
        await self._engine(lambda: self._create(spec))

    async def connect(self, name: str) -> Channel:
        hijacked, mounts = await self._engine(lambda: self._open_relay(name))
        channel = ExecChannel(hijacked)
        if mounts is None:
            return channel
        return GuardedChannel(channel, mounts.is_kept, buckets.writable(mounts.path))

    def proxy(self, name: str) -> Proxy:
        return Proxy(SandboxDirectory(self._parent, name).path)

    async def destroy(self, name: str) -> None:
        await self._engine(lambda: self._destroy(name))

    async def list(self) -> list[Listed]:
        containers = await self._engine(lambda: self._containers(_DEPLOYMENT, self.deployment))
        found = {left.name: left for left in await in_thread(list_directories, self._parent, self.deployment)}
        for each in containers:
            name, task = each["Labels"][_NAME], each["Labels"][_TASK]
            found[name] = Listed(
                name, task, datetime.fromtimestamp(each["Created"], UTC), each["State"] == "paused"
            )
        return [*found.values()]

    @cached_property
    def _api(self) -> docker.APIClient:
        api = docker.from_env(max_pool_size=32).api
        if api.base_url.startswith("http+docker://ssh"):
            raise OutlastError(
                "no_docker", "DOCKER_HOST may not be ssh://: forward the engine's socket, or use TLS"
            )
        engine = api.info()
        if not (engine.get("MemoryLimit") and engine.get("PidsLimit")):
            raise OutlastError(
                "no_isolation",
                "this Docker engine cannot limit memory and processes: give it those cgroup controllers",
            )
        return api

    @property
    def _parent(self) -> Path:
        """The directory that holds each sandbox's lock, mounts and proxy."""
        return self.settings.home / "containers"

    async def _engine(self, work: Callable[[], _Result]) -> _Result:
        try:
            return await in_thread(work)
        except APIError as error:
            cause = " ".join(str(error.explanation).split())
            if error.status_code in (400, 403):
                raise OutlastError("bad_sandbox", f"Docker refuses the sandbox: {cause}") from None
            raise Outage("docker_failed", f"Docker failed: {cause}") from None
        except (DockerException, OSError) as error:
            raise Outage(
                "docker_unreachable",
                f"cannot reach Docker: start it, or set DOCKER_HOST to an engine that you may use ({error})",
            ) from None

    def _containers(self, label: str, value: str) -> Sequence[Any]:
        found: Sequence[Any] = self._api.containers(all=True, filters={"label": f"{label}={value}"})
        return found

    def _live(self, name: str) -> Any:
        """The engine's description of the container, or None unless it, its mounts and its proxy are up."""
        with suppress(NotFound):
            found = self._api.inspect_container(_container_name(name))
            labels = found["Config"]["Labels"]
            has_its_mounts = _MOUNTS not in labels or SandboxDirectory(self._parent, name).is_kept()
            has_its_proxy = _PROXY not in labels or self.proxy(name).is_listening()
            if found["State"]["Running"] and has_its_mounts and has_its_proxy:
                return found
        return None

    def _create(self, spec: SandboxSpec) -> None:
        directory = SandboxDirectory(self._parent, spec.name)
        if self._live(spec.name):
            return
        with directory.locked():
            if not self._live(spec.name):
                self._remove_dead(spec)
                with directory.renewed(self.deployment, spec.task):
                    _mount(directory, spec)
                    self._build(spec, directory)
            if not (directory.is_kept() or self.proxy(spec.name).is_listening()):
                directory.remove()

    def _remove_dead(self, spec: SandboxSpec) -> None:
        """Remove this sandbox's dead containers.

        A half-built one may be another worker's, so it stays, unless it depends on this machine's old mounts
        or proxy.
        """
        for each in self._containers(_NAME, spec.name):
            if each["Labels"].keys() & {_MOUNTS, _PROXY} or each["State"] not in (
                "created",
                "running",
                "paused",
            ):
                self._remove(each["Id"])

    def _build(self, spec: SandboxSpec, directory: SandboxDirectory) -> None:
        """The container gets its name last, so nobody connects to one that has no firewall yet."""
        image = _image_of(spec.config)
        labels = {_DEPLOYMENT: self.deployment, _NAME: spec.name, _TASK: spec.task}
        if spec.mounts:
            labels[_MOUNTS] = str(len(spec.mounts))
        if spec.policy:
            labels[_PROXY] = "yes"
        name = _container_name(spec.name)
        unfinished = f"{name}.starting"
        try:
            container.build(self._api, unfinished, image, spec, labels, directory.path)
            if spec.policy:
                with _starting_proxy(directory, unfinished):
                    container.set_up_network(self._api, unfinished, image, labels, spec.policy)
            self._api.rename(unfinished, name)
        except Exception:
            self._remove(unfinished)
            if not self._live(spec.name):
                raise

    def _open_relay(self, name: str) -> tuple[Any, SandboxDirectory | None]:
        found = self._live(name)
        if not found:
            raise SandboxLost(f"sandbox {name} is gone")
        relay = relay_command(container.PYTHON, workspace=WORKSPACE, state_dir=container.GUEST_STATE)
        try:
            if found["State"]["Paused"]:
                self._api.unpause(found["Id"])
            process = self._api.exec_create(found["Id"], relay, stdin=True, stderr=False)
            hijacked = self._api.exec_start(process, socket=True)
        except APIError as error:
            if error.status_code in (404, _CONFLICT):
                raise SandboxLost(f"sandbox {name} is gone: {error.explanation}") from None
            raise
        has_mounts = _MOUNTS in found["Config"]["Labels"]
        return hijacked, SandboxDirectory(self._parent, name) if has_mounts else None

    def _destroy(self, name: str) -> None:
        directory = SandboxDirectory(self._parent, name)
        with directory.locked():
            try:
                for each in self._containers(_NAME, name):
                    self._remove(each["Id"])
            finally:
                directory.remove()

    def _remove(self, reference: str) -> None:
        give_up = time.monotonic() + _REMOVAL_TIMEOUT_S
        while True:
            try:
                self._api.remove_container(reference, v=True, force=True)
                return
            except NotFound:
                return
            except APIError as error:
                # A conflict means that somebody else is removing it.
                if error.status_code != _CONFLICT or time.monotonic() > give_up:
                    raise
                time.sleep(0.05)


def _container_name(name: str) -> str:
    return f"outlast-{name}"


@contextmanager
def _starting_proxy(directory: SandboxDirectory, container_name: str) -> Iterator[None]:
    """The proxy starts while the block runs. It needs no supervisor, since it ends with its container."""
    with Proxy(directory.path).prepare() as control, open(directory.path / protocol.LOG, "wb") as log:
        argv, env = launch_command("docker", str(control.fileno()), container_name, container.PYTHON)
        # A shell detaches the proxy from the worker, since it is not safe for Python to fork on macOS.
        shell = subprocess.Popen(
            ["/bin/sh", "-c", '"$@" &', "sh", *argv],
            env=env,
            cwd=directory.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[control.fileno()],
            start_new_session=True,
        )
    with shell:
        yield
        is_ready = shell.communicate()[0]
    if not is_ready:
        cause = directory.last_logged(supervisor.PROXY) or "its container ended"
        raise Outage("sandbox_start", f"the sandbox's proxy did not start: {cause}")


def _mount(directory: SandboxDirectory, spec: SandboxSpec) -> None:
    if spec.mounts:
        mounts = buckets.prepare(directory.path, spec.mounts, user=container.USER, shared=True)
        try:
            directory.start_supervisor({"mounts": mounts, "jail": None, "needs": []})
        except StartFailed as failure:
            raise buckets.failure(spec.mounts, failure.part, failure.output) from None


def _image_of(config: Sandbox) -> str:
    return config.image or DockerSettings.load().docker_image
