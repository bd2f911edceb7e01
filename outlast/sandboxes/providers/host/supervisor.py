"""The supervisor: a detached process that starts a sandbox's parts, and ends them all when one of them ends.

It runs in the sandbox's directory, with its plan on standard input. It prints `ready`, or the part that
failed. Every sandbox waits for it to start, so it imports little, and of Outlast only this directory.
"""

from __future__ import annotations

import marshal
import os
import resource
import select
import sys
import time

from . import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .plan import DirectRoute, Jail, MountPlan, Plan, ProxyPlan

LIVENESS_PIPE = "leash"
READY = "ready"
JAIL, NETWORK, PROXY, MOUNT = "jail", "network", "proxy", "mount"

_START_TIMEOUT_S = 60
_ROUND_S = 0.5
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1].rsplit('/', 2)[0]); from host.supervisor import main; main()"
)


def command(liveness_pipe: int, *other_fds: int) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, __file__, *map(str, (liveness_pipe, *other_fds))]


class Supervisor:
    def __init__(self, liveness_pipe: int) -> None:
        self.liveness_pipe = liveness_pipe
        self.part = ""
        self.deadline = time.monotonic() + _START_TIMEOUT_S
        self.children: dict[int, int] = {}
        """For each child's pidfd, the signal that ends it. The children are in the order of their starts."""
        self.processes: str | None = None
        """The sandbox's own /proc."""
        self.proxy_fds: tuple[int, ...] = ()
        """Kept until the proxy starts: its control socket, the network namespace and its sockets."""

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str] | None = None,
        fds: tuple[int, ...] = (),
        prepare: Callable[[], None] | None = None,
        ends_by: int = linux.SIGKILL,
    ) -> int:
        pid = os.fork()
        if pid:
            self.children[linux.pidfd(pid)] = ends_by
            return pid
        try:
            log = os.open(f"{self.part}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(log, 1)
            os.dup2(log, 2)
            if prepare:
                prepare()
            for fd in fds:
                os.set_inheritable(fd, True)
            linux.die_with_parent(ends_by)
            os.execve(argv[0], argv, env or {})
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(1)

    def wait(self, timeout_s: float, *fds: int) -> list[int]:
        """Wait on `fds`, the children and the liveness pipe. Returns the descriptors that are ready."""
        events = select.poll()
        for fd in (*fds, *self.children, self.liveness_pipe):
            events.register(fd, select.POLLIN)
        return [fd for fd, _ in events.poll(max(0, timeout_s) * 1000)]

    def expect(self, fd: int) -> bytes:
        if fd in self.wait(self.deadline - time.monotonic(), fd) and (data := os.read(fd, 4096)):
            return data
        raise ChildProcessError

    def start_mount(self, mount: MountPlan) -> None:
        self.spawn(mount["argv"], mount["env"], ends_by=linux.SIGTERM)
        while not os.path.ismount(mount["point"]):
            if self.wait(0.01) or time.monotonic() > self.deadline:
                raise ChildProcessError

    def start_jail(self, jail: Jail) -> None:
        """The jail's command prints a line once it is isolated, and reads one before it goes on."""
        self.part = JAIL
        (from_jail, jail_stdout), (jail_stdin, to_jail), (info, jail_info) = os.pipe(), os.pipe(), os.pipe()

        def prepare() -> None:
            os.dup2(jail_stdin, 0)
            os.dup2(jail_stdout, 1)
            os.umask(0o022)
            if jail["user"] is not None:
                linux.unshare_users_and_mounts()
                os.write(1, b"\n")
                os.read(0, 1)
                linux.make_reachable(jail["sources"])
                linux.become(jail["user"])
            os.chdir("/")

        argv = [jail["bwrap"], "--info-fd", str(jail_info), *jail["arguments"]]
        bwrap = self.spawn(argv, fds=(jail_info, *jail["fds"]), prepare=prepare)
        for fd in (jail_stdout, jail_stdin, jail_info, *jail["fds"]):
            os.close(fd)
        if jail["user"] is not None:
            self.expect(from_jail)
            linux.map_every_id(bwrap)
            os.write(to_jail, b"\n")
        self.expect(from_jail)
        guest = int(self.expect(info).split(b'"child-pid":')[1].split(b",")[0].split()[0])
        self.children[linux.pidfd(guest)] = linux.SIGKILL
        self.processes = f"/proc/{guest}/root/proc"
        # The process limit applies within the sandbox's user namespace, so it counts this sandbox alone. The
        # data limit, unlike one on address space, lets runtimes reserve memory that they never touch.
        for limit, value in (
            (resource.RLIMIT_NPROC, jail["max_processes"]),
            (resource.RLIMIT_DATA, jail["memory_bytes"]),
            (resource.RLIMIT_CORE, 0),
        ):
            ceiling = resource.getrlimit(limit)[1]
            value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
            resource.prlimit(guest, limit, (value, value))
        if proxy := jail["proxy"]:
            self.part = PROXY
            network = os.open(f"/proc/{guest}/ns/net", os.O_RDONLY)
            self.proxy_fds = (proxy["control_fd"], network, *self.open_proxy_sockets(network, proxy))
            if jail["direct_route"]:
                self.start_direct_route(network, jail["direct_route"], jail["user"])
        os.write(to_jail, b"\n")

    def open_proxy_sockets(self, network: int, proxy: ProxyPlan) -> list[int]:
        from .interception import intercept

        return linux.sockets_inside(
            network, lambda: [linux.listen(proxy["address"]), *intercept(proxy["resolver"])]
        )

    def start_proxy(self, proxy: ProxyPlan) -> None:
        """The proxy is started only at the first connection, since most sandboxes never make one."""
        self.part = PROXY
        fds, self.proxy_fds = self.proxy_fds, ()
        self.spawn([*proxy["argv"], *map(str, fds)], proxy["env"], fds)

    def start_direct_route(self, network: int, route: DirectRoute, user: int | None) -> None:
        self.part = NETWORK
        owner = linux.owner_of(network)
        ready, slirp_ready = os.pipe()
        where = [f"--userns-path=/proc/self/fd/{owner}", "--netns-type=path", f"/proc/self/fd/{network}"]

        def drop_root() -> None:
            if user is not None:
                linux.make_tun_reachable()
                # The user has rights over the sandbox's network only in the namespace where bubblewrap
                # started.
                linux.enter_parent_of(owner)
                linux.become(user)

        self.spawn(
            [*route["slirp"], f"--ready-fd={slirp_ready}", *where, "tap0"],
            fds=(network, owner, slirp_ready),
            prepare=drop_root,
        )
        self.expect(ready)

        def run_firewall() -> None:
            linux.enter_network(network)
            # Run the script in this process, since a new program would lose the capabilities just gained.
            sys.argv = route["firewall"]
            exec(linux.read(sys.argv[0]), {"__name__": "__main__"})
            os._exit(0)

        firewall = self.spawn(route["firewall"], prepare=run_firewall)
        self.children.popitem()
        if os.waitpid(firewall, 0)[1]:
            raise ChildProcessError

    def watch(self, plan: Plan) -> None:
        from .limits import ResourceLimits  # Imported late, so that the sandbox's start does not wait for it.

        jail = plan["jail"]
        limits = ResourceLimits(self.processes, jail) if self.processes and jail else None
        while all(map(os.path.exists, [LIVENESS_PIPE, READY, *plan["needs"]])):
            listeners = self.proxy_fds[:1] + self.proxy_fds[2:]
            ready = self.wait(min(_ROUND_S, limits.safe_wait_s()) if limits else _ROUND_S, *listeners)
            if any(fd not in listeners for fd in ready):
                return
            if ready and jail and jail["proxy"]:
                self.start_proxy(jail["proxy"])
            if limits and not limits.hold():
                with open(f"{JAIL}.log", "a") as log:
                    log.write("it went far over its disk limit\n")
                return

    def end(self) -> None:
        if os.path.exists(READY):
            os.unlink(READY)
        for child, signal in reversed(self.children.items()):
            for attempt, patience_s in ((signal, 5), (linux.SIGKILL, None)):
                linux.send_signal(child, attempt)
                if select.select([child], [], [], patience_s)[0]:
                    break


def main() -> None:
    plan: Plan = marshal.loads(sys.stdin.buffer.read())
    if os.fork():
        os._exit(0)
    supervisor = Supervisor(int(sys.argv[2]))
    for inherited in sys.argv[2:]:
        os.set_inheritable(int(inherited), False)
    try:
        for index, mount in enumerate(plan["mounts"]):
            supervisor.part = f"{MOUNT}{index}"
            supervisor.start_mount(mount)
        if plan["jail"]:
            supervisor.start_jail(plan["jail"])
        os.close(os.open(READY, os.O_CREAT, 0o600))
    except Exception as error:
        supervisor.end()
        os.write(1, supervisor.part.encode())
        sys.exit(str(error))
    try:
        os.write(1, READY.encode())
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(nothing, fd)
        supervisor.watch(plan)
    finally:
        supervisor.end()
