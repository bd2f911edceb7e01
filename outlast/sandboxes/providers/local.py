"""Sandboxes on the worker's own machine, isolated by bubblewrap."""

import asyncio
import json
import os
import platform
import shutil
import socket
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from outlast.core import programs
from outlast.core.errors import Outage, OutlastError
from outlast.core.turnstile import Turnstile
from outlast.guest.toolbox import PROGRAMS
from outlast.guest.wire import DISK_LIMIT_MARK
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.launch import serve_command
from outlast.sandboxes.network.control import Proxy, launch_command
from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.protocol import PROXY_ADDRESS, RESOLVER_ADDRESS
from outlast.sandboxes.provider import (
    WORKSPACE,
    Channel,
    KeptTree,
    Listed,
    Provider,
    SandboxLost,
    SandboxSpec,
)
from outlast.sandboxes.providers.host import bubblewrap, buckets, firewall, supervisor
from outlast.sandboxes.providers.host.channel import GuardedChannel
from outlast.sandboxes.providers.host.direct_route import firewall_rules
from outlast.sandboxes.providers.host.directory import (
    SandboxDirectory,
    StartFailed,
    in_thread,
    list_directories,
)
from outlast.sandboxes.providers.host.kept_trees import KeptTrees, described, inventory_of
from outlast.sandboxes.providers.host.plan import Jail
from outlast.sandboxes.providers.host.toolchains import SYSTEM_PATH, find_toolchains
from outlast.sandboxes.sockets import connect_in, listen_in

_SOCKET = "guest.sock"
_NEEDED = [_SOCKET, *bubblewrap.WRITABLE]
_RUNTIMES = ("python3", "node", "ruby", "java", "go", "php")
_NOBODY = 65534
_ABANDONED_AFTER_S = 3600
_ASK_AGAIN_S = 0.1
_USE_DOCKER = "set OUTLAST_SANDBOX=docker"
# Holds the guest back until the supervisor has set its limits and its network.
_GATE = ("/bin/sh", "-c", 'echo && read -r _ && exec "$@" </dev/null >&2', "sh")
# Limit how many sandboxes start at once. A start is all CPU, and each of its processes gets as large a share
# as the whole worker does.
_starts = Turnstile(max(1, (os.cpu_count() or 1) // 2))
# The start of a large workspace may copy its files, which keeps one core busy for seconds.
_large_starts = Turnstile(os.cpu_count() or 1, longest_s=5)


class LocalProvider(Provider):
    name = "local"
    has_proxy = True

    def validate(self, config: Sandbox) -> None:
        _refuse_what_cannot_be_held(config)

    def validate_policy(self, config: Sandbox, policy: Policy) -> None:
        Proxy.validate(policy)

    def programs(self, config: Sandbox) -> Sequence[str]:
        return [*filter(find_toolchains().has, PROGRAMS)]

    async def platform(self, config: Sandbox) -> str:
        return await in_thread(_platform)

    async def check(self) -> None:
        self.validate(Sandbox())
        name = f"check-{uuid.uuid4().hex}"
        try:
            await self.create(SandboxSpec(name, task="", config=Sandbox()))
        finally:
            await self.destroy(name)

    async def create(self, spec: SandboxSpec) -> None:
        while True:
            async with (_large_starts if spec.wanted_tree else _starts).turn():
                if await in_thread(self._create, spec):
                    return
            await asyncio.sleep(_ASK_AGAIN_S)

    async def connect(self, name: str) -> Channel:
        directory = self._directory(name)
        connection, writable_mounts = await in_thread(_connect, directory)
        stream = _Stream(*await asyncio.open_unix_connection(sock=connection, limit=2**20))
        return GuardedChannel(stream, lambda: _is_whole(directory), writable_mounts)

    def proxy(self, name: str) -> Proxy:
        return Proxy(self._directory(name).path)

    @property
    def keeps_trees(self) -> bool:
        return self.settings.max_kept_bytes > 0

    def kept_tree(self, name: str) -> KeptTree | None:
        return described(self._directory(name).path)

    async def destroy(self, name: str) -> None:
        await in_thread(self._destroy, self._directory(name))

    async def list(self) -> list[Listed]:
        await in_thread(self._kept_trees.trim)  # Every worker's sweep calls `list`, so trees get trimmed too.
        return await in_thread(list_directories, self.settings.home / "sandboxes", self.deployment)

    @property
    def _abandoned_after_s(self) -> float:
        """How long a sandbox lasts with no worker: much longer than a waiting task would keep it."""
        return max(_ABANDONED_AFTER_S, 2 * (self.settings.release_after_s + self.settings.keep_processes_s))

    @property
    def _kept_trees(self) -> KeptTrees:
        return KeptTrees(self.settings.home, self.settings.max_kept_bytes)

    def _destroy(self, directory: SandboxDirectory) -> None:
        if directory.path.exists():
            with directory.locked():
                directory.stop()
                if task := directory.task():
                    self._kept_trees.keep(directory.path, task)
                directory.remove()

    def _directory(self, name: str) -> SandboxDirectory:
        return SandboxDirectory(self.settings.home / "sandboxes", name)

    def _create(self, spec: SandboxSpec) -> bool:
        """Create the sandbox. Returns False, with nothing done, if it should wait for another's files."""
        directory, wanted = self._directory(spec.name), spec.wanted_tree
        if wanted and not directory.path.exists() and self._kept_trees.is_worth_waiting(wanted):
            return False
        with directory.locked():
            if not _is_whole(directory):
                with directory.renewed(self.deployment, spec.task):
                    self._start(directory, spec)
        return True

    def _start(self, directory: SandboxDirectory, spec: SandboxSpec) -> None:
        user = _NOBODY if os.geteuid() == 0 else None
        mounts = buckets.prepare(directory.path, spec.mounts, user=user or os.geteuid(), shared=bool(user))
        private = [self.settings.home, Path(self.settings.store_url.removeprefix("file://")).expanduser()]
        if spec.wanted_tree:
            self._kept_trees.give(directory.path, spec.wanted_tree)
        with ExitStack() as opened:
            view = bubblewrap.lay_out(directory.path, spec, private, user, opened)
            (directory.path / _workspace_mark(directory)).touch()
            fds = [opened.enter_context(listen_in(directory.path, _SOCKET)).fileno()]
            fds.append(opened.enter_context(inventory_of(directory.path).open("a+b")).fileno())
            jail = _plan_jail(view, spec, fds, user, self._abandoned_after_s)
            fds += view.fds
            if spec.policy:
                fds.append(opened.enter_context(Proxy(directory.path).prepare()).fileno())
                _plan_network(jail, spec.policy, control_fd=fds[-1])
            try:
                directory.start_supervisor({"mounts": mounts, "jail": jail, "needs": _NEEDED}, tuple(fds))
            except StartFailed as failure:
                raise _explain(failure, spec) from None


class _Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def send(self, data: bytes) -> None:
        try:
            self._writer.write(data)
            await self._writer.drain()
        except OSError as error:
            raise SandboxLost(f"the sandbox's guest is gone: {error}") from None

    async def receive(self) -> bytes:
        try:
            return await self._reader.read(2**20)
        except OSError:
            return b""

    async def close(self) -> None:
        self._writer.transport.abort()


def _platform() -> str:
    """Describe the system and the runtimes that a sandbox sees, which packages are built against."""
    path = ":".join(map(str, (*find_toolchains().path, *SYSTEM_PATH)))
    runtimes = [os.path.realpath(found) for name in _RUNTIMES if (found := shutil.which(name, path=path))]
    sizes = {runtime: os.path.getsize(runtime) for runtime in runtimes}
    return repr([platform.machine(), platform.libc_ver(), sizes])


def _refuse_what_cannot_be_held(config: Sandbox) -> None:
    if sys.platform != "linux":
        raise OutlastError("no_isolation", f"the local sandbox needs Linux: {_USE_DOCKER}")
    for option, is_set, fix in (
        ("an image", config.image, "use docker, modal or e2b"),
        ("a GPU", config.gpu, "use modal"),
        ("a CPU limit", config.cpu, "use docker or modal"),
    ):
        if is_set:
            raise OutlastError("bad_sandbox", f"the local sandbox cannot have {option}: {fix}")
    if EVERY_PUBLIC_HOST in config.hosts:
        _slirp()


def _plan_jail(
    view: bubblewrap.View, spec: SandboxSpec, guest_fds: list[int], user: int | None, abandoned_after_s: float
) -> Jail:
    config = spec.config
    listen_fd, inventory_fd = guest_fds
    bwrap = programs.find("bwrap").resolve()
    libraries = bwrap.parent.parent / "lib"  # conda-forge's build loads libcap from there.
    guest = serve_command(
        view.python,
        workspace=WORKSPACE,
        state_dir=bubblewrap.GUEST_STATE,
        listen_fd=listen_fd,
        inventory_fd=inventory_fd,
        abandoned_after_s=abandoned_after_s,
        bundle_file=bubblewrap.GUEST_BUNDLE,
    )
    return {
        "bwrap": str(bwrap),
        "arguments": [*view.arguments, "--", *_GATE, *guest],
        "fds": [*guest_fds, *view.fds],
        "sources": [*view.sources, str(bwrap), *([str(libraries)] if libraries.exists() else [])],
        "user": user,
        "memory_bytes": config.memory_mb * 2**20,
        "disk_bytes": spec.disk_bytes,
        "writable": list(bubblewrap.WRITABLE),
        "disk_mark": f"state/{DISK_LIMIT_MARK}",
        "max_processes": config.max_processes,
        "proxy": None,
        "direct_route": None,
    }


def _plan_network(jail: Jail, policy: Policy, control_fd: int) -> None:
    argv, env = launch_command("local")
    jail["proxy"] = {
        "argv": argv,
        "env": env,
        "control_fd": control_fd,
        "address": PROXY_ADDRESS,
        "resolver": None if policy.is_open else RESOLVER_ADDRESS,
    }
    if policy.is_open:
        rules = firewall_rules(policy, resolvers=bubblewrap.RESOLVER)
        jail["direct_route"] = {
            "slirp": _slirp(),
            "firewall": [firewall.__file__, "apply", json.dumps(rules)],
        }


def _slirp() -> list[str]:
    slirp = shutil.which("slirp4netns")
    if not (slirp and os.access("/dev/net/tun", os.R_OK | os.W_OK)):
        raise OutlastError(
            "no_network",
            "a local sandbox with network=True needs the slirp4netns package, and a /dev/net/tun that the "
            "worker's user may open; a list of hosts needs neither",
        )
    return [slirp, "--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp"]


def _explain(failure: StartFailed, spec: SandboxSpec) -> Exception:
    if failure.part.startswith(supervisor.MOUNT):
        return buckets.failure(spec.mounts, failure.part, failure.output)
    if (
        not failure.output
        or "temporarily unavailable" in failure.output
        or "allocate memory" in failure.output
    ):
        return Outage(
            "sandbox_start", f"the local sandbox did not start: {failure.output or 'it was stopped'}"
        )
    if failure.part == supervisor.NETWORK:
        return OutlastError(
            "no_network",
            f"cannot give a local sandbox network=True ({failure.output}): list the hosts that it needs",
        )
    return OutlastError(
        "no_isolation",
        f"cannot isolate a local sandbox ({failure.output}): {_mend(failure)}, or {_USE_DOCKER}",
    )


def _mend(failure: StartFailed) -> str:
    if "Unknown option" in failure.output:
        return "put bubblewrap 0.8 or later on PATH"
    with suppress(OSError):
        if Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").read_text().strip() == "1":
            return "run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    return (
        "allow user namespaces (sysctl user.max_user_namespaces and kernel.unprivileged_userns_clone; in a "
        "container, --security-opt with seccomp=unconfined, apparmor=unconfined and systempaths=unconfined)"
    )


def _workspace_mark(directory: SandboxDirectory) -> str:
    """The name of a file that tells the guest's workspace from another that was put in its place."""
    return f"workspace-{os.stat(f'{directory.path}/workspace').st_ino}"


def _is_whole(directory: SandboxDirectory) -> bool:
    try:
        return {_workspace_mark(directory), *_NEEDED} <= {*os.listdir(directory.path)} and directory.is_kept()
    except FileNotFoundError:
        return False


def _connect(directory: SandboxDirectory) -> tuple[socket.socket, list[Path]]:
    with suppress(OSError):
        if _is_whole(directory):
            return connect_in(directory.path, _SOCKET), buckets.writable(directory.path)
    last_words = directory.last_logged(supervisor.JAIL) or directory.last_logged(supervisor.PROXY)
    raise SandboxLost(f"sandbox {directory.path.name} is gone" + (f": {last_words}" if last_words else ""))
