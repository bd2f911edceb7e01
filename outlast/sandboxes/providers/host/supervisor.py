"""The supervisor: a detached process that starts a sandbox's parts, and ends them all when one of them ends.

It runs as a script in the sandbox's directory, with its plan on standard input. It prints `ready`, or the
part that failed. Every sandbox waits for it to start, so it imports little and nothing of Outlast.
"""

from __future__ import annotations

import ctypes
import fcntl
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypedDict

    from outlast.sandboxes.providers.host import limits as host_limits

    class Mount(TypedDict):
        argv: list[str]
        env: dict[str, str]
        point: str

    class Proxy(TypedDict):
        argv: list[str]
        env: dict[str, str]
        control_fd: int
        address: tuple[str, int]

    class DirectRoute(TypedDict):
        slirp: list[str]
        firewall: list[str]

    class Jail(TypedDict):
        bwrap: str
        arguments: list[str]
        listen_fd: int
        sources: list[str]
        """Paths that bubblewrap must reach."""
        user: int | None
        """Whom to run as, when the worker is root."""
        memory_bytes: int
        disk_bytes: int
        writable: list[str]
        """The directories that count towards `disk_bytes`."""
        disk_mark: str
        max_processes: int
        proxy: Proxy | None
        direct_route: DirectRoute | None

    class Plan(TypedDict):
        mounts: list[Mount]
        jail: Jail | None
        needs: list[str]
        """Names in the directory, without which the sandbox is lost."""


LIVENESS_PIPE = "leash"
READY = "ready"
JAIL, NETWORK, PROXY, MOUNT = "jail", "network", "proxy", "mount"

_START_TIMEOUT_S = 60
_ROUND_S = 0.5
_SIGKILL, _SIGTERM = 9, 15
_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_RBIND, _MS_RPRIVATE = 0x5000, 0x44000
_TUN = "/dev/net/tun"
_PR_SET_PDEATHSIG = 1
# By number, which is the same on every architecture: some builds of Python, such as conda's, lack both.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_NS_GET_USERNS, _NS_GET_PARENT = 0xB701, 0xB702
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None) -> None:
    if getattr(_libc, function)(*arguments) != 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class Supervisor:
    def __init__(self, liveness_pipe: int) -> None:
        self.liveness_pipe = liveness_pipe
        self.part = ""
        self.deadline = time.monotonic() + _START_TIMEOUT_S
        self.children: dict[int, int] = {}
        """Signals that end them, by pidfd, in the order in which they started."""
        self.processes: str | None = None
        """The sandbox's own /proc."""
        self.proxy_fds: tuple[int, ...] = ()
        """The proxy's two listening sockets and the sandbox's network namespace, until the proxy starts."""

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str] | None = None,
        fds: tuple[int, ...] = (),
        prepare: Callable[[], None] | None = None,
        ends_by: int = _SIGKILL,
    ) -> int:
        pid = os.fork()
        if pid:
            self.children[_pidfd(pid)] = ends_by
            return pid
        try:
            log = os.open(f"{self.part}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(log, 1)
            os.dup2(log, 2)
            if prepare:
                prepare()
            for fd in fds:
                os.set_inheritable(fd, True)
            _call("prctl", _PR_SET_PDEATHSIG, ends_by, 0, 0, 0)
            os.execve(argv[0], argv, env or {})
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(1)

    def wait(self, timeout_s: float, *fds: int) -> list[int]:
        """Those of the descriptors, the children and the liveness pipe that have something to tell."""
        events = select.poll()
        for fd in (*fds, *self.children, self.liveness_pipe):
            events.register(fd, select.POLLIN)
        return [fd for fd, _ in events.poll(max(0, timeout_s) * 1000)]

    def expect(self, fd: int) -> bytes:
        if fd in self.wait(self.deadline - time.monotonic(), fd) and (data := os.read(fd, 4096)):
            return data
        raise ChildProcessError

    def start_mount(self, mount: Mount) -> None:
        self.spawn(mount["argv"], mount["env"], ends_by=_SIGTERM)
        while not os.path.ismount(mount["point"]):
            if self.wait(0.01) or time.monotonic() > self.deadline:
                raise ChildProcessError

    def start_jail(self, jail: Jail) -> None:
        """The jail's command prints a line once it is shut in, and reads one before it goes on."""
        self.part = JAIL
        (hear, jail_says), (jail_hears, say), (info, jail_info) = os.pipe(), os.pipe(), os.pipe()

        def prepare() -> None:
            os.dup2(jail_hears, 0)
            os.dup2(jail_says, 1)
            os.umask(0o022)
            if jail["user"] is not None:
                _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
                os.write(1, b"\n")
                os.read(0, 1)
                _open_ways_to(jail["sources"])
                _become(jail["user"])
            os.chdir("/")

        argv = [jail["bwrap"], "--info-fd", str(jail_info), *jail["arguments"]]
        bwrap = self.spawn(argv, fds=(jail_info, jail["listen_fd"]), prepare=prepare)
        for fd in (jail_says, jail_hears, jail_info, jail["listen_fd"]):
            os.close(fd)
        if jail["user"] is not None:
            self.expect(hear)
            _map_every_id(bwrap)
            os.write(say, b"\n")
        self.expect(hear)
        guest = int(self.expect(info).split(b'"child-pid":')[1].split(b",")[0].split()[0])
        self.children[_pidfd(guest)] = _SIGKILL
        self.processes = f"/proc/{guest}/root/proc"
        # Set from inside its user namespace, the process limit counts this sandbox alone. The data limit,
        # unlike one on address space, lets runtimes reserve what they never touch.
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
            self.proxy_fds = (proxy["control_fd"], listen_inside(network, proxy["address"]), network)
            if jail["direct_route"]:
                self.start_direct_route(network, jail["direct_route"], jail["user"])
        os.write(say, b"\n")

    def start_proxy(self, proxy: Proxy) -> None:
        """It starts at the first connection, since most sandboxes never make one."""
        self.part = PROXY
        fds, self.proxy_fds = self.proxy_fds, ()
        self.spawn([*proxy["argv"], *map(str, fds)], proxy["env"], fds)

    def start_direct_route(self, network: int, route: DirectRoute, user: int | None) -> None:
        self.part = NETWORK
        owner = fcntl.ioctl(network, _NS_GET_USERNS)
        ready, slirp_ready = os.pipe()
        where = [f"--userns-path=/proc/self/fd/{owner}", "--netns-type=path", f"/proc/self/fd/{network}"]

        def drop_root() -> None:
            if user is not None:
                _open_way_to_tun()
                # The user has rights over the sandbox's network only from where bubblewrap was started.
                _call("setns", fcntl.ioctl(owner, _NS_GET_PARENT), _CLONE_NEWUSER)
                _become(user)

        self.spawn(
            [*route["slirp"], f"--ready-fd={slirp_ready}", *where, "tap0"],
            fds=(network, owner, slirp_ready),
            prepare=drop_root,
        )
        self.expect(ready)

        def run_firewall() -> None:
            _enter(network)
            # Not a new program, which would lose the capabilities that entering gave.
            sys.argv = route["firewall"]
            exec(_read(sys.argv[0]), {"__name__": "__main__"})
            os._exit(0)

        firewall = self.spawn(route["firewall"], prepare=run_firewall)
        self.children.popitem()
        if os.waitpid(firewall, 0)[1]:
            raise ChildProcessError

    def watch(self, plan: Plan) -> None:
        jail = plan["jail"]
        limits = _limits(self.processes, jail) if self.processes and jail else None
        while all(map(os.path.exists, [LIVENESS_PIPE, READY, *plan["needs"]])):
            listeners = self.proxy_fds[:2]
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
            for attempt, patience_s in ((signal, 5), (_SIGKILL, None)):
                _signal(child, attempt)
                if select.select([child], [], [], patience_s)[0]:
                    break


def listen_inside(network: int, address: tuple[str, int]) -> int:
    """A socket that listens in that network namespace. A child makes it, since there is no way back out."""
    import socket

    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (child := os.fork()):
                try:
                    _enter(network)
                    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
                    listener = socket.create_server(address, family=family, backlog=1024)
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    socket.send_fds(theirs, [b"listening"], [listener.fileno()])
                except OSError as error:
                    theirs.send(str(error).encode())
                finally:
                    os._exit(0)
        said, fds, *_ = socket.recv_fds(ours, 1024, 1)
    os.waitpid(child, 0)
    if not fds:
        raise OSError(f"cannot listen in the sandbox: {said.decode()}")
    os.set_inheritable(fds[0], False)
    return fds[0]


def _enter(network: int) -> None:
    """Join a network namespace, with the capabilities of the user namespace that owns it."""
    _call("setns", fcntl.ioctl(network, _NS_GET_USERNS), _CLONE_NEWUSER)
    _call("setns", network, _CLONE_NEWNET)


def _pidfd(pid: int) -> int:
    if (fd := int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))) < 0:
        raise OSError(f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    return fd


def _signal(process: int, number: int) -> None:
    """A process that has ended already is no error."""
    _libc.syscall(_SYS_PIDFD_SEND_SIGNAL, process, number, None, 0)


def _become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _map_every_id(pid: int) -> None:
    """A user namespace in which everyone is who they were lets root mount, even in a container."""
    for name in ("uid_map", "gid_map"):
        ranges = [line.split() for line in _read(f"/proc/self/{name}").splitlines()]
        with open(f"/proc/{pid}/{name}", "wb") as file:
            file.write(b"".join(b"%s %s %s\n" % (first, first, count) for first, _, count in ranges))


def _open_ways_to(paths: list[str]) -> None:
    """In this mount namespace, swap each private directory above `paths` for one that holds only them."""
    sources = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, source in sources.items():
        parts = path.split("/")
        for above in ("/".join(parts[:depth]) for depth in range(2, len(parts))):
            if os.path.exists(above) and not os.stat(above).st_mode & 0o001:
                _call("mount", b"tmpfs", os.fsencode(above), b"tmpfs", 0, b"mode=755")
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isdir(source):
                os.mkdir(path)
            else:
                os.close(os.open(path, os.O_CREAT))
            _call("mount", b"/proc/self/fd/%d" % source, os.fsencode(path), None, _MS_RBIND, None)


def _open_way_to_tun() -> None:
    """Without udev the device is root's alone. This process then gets a node of its own for it."""
    tun = os.stat(_TUN)
    if tun.st_mode & 0o006 != 0o006:
        _call("unshare", _CLONE_NEWNS)
        _call("mount", None, b"/", None, _MS_RPRIVATE, None)
        _call("mount", b"tmpfs", b"/dev/net", b"tmpfs", 0, b"mode=755")
        os.mknod(_TUN, tun.st_mode, tun.st_rdev)
        os.chmod(_TUN, 0o666)


def _limits(proc: str, jail: Jail) -> host_limits.Limits:
    """Imported only now, when nobody waits for it."""
    sys.path.append(os.path.dirname(__file__))
    limits: host_limits.Limits = __import__("limits").Limits(proc, jail, lambda fd: _signal(fd, _SIGKILL))
    return limits


def main() -> None:
    plan: Plan = marshal.loads(sys.stdin.buffer.read())
    if os.fork():
        os._exit(0)
    supervisor = Supervisor(int(sys.argv[1]))
    for inherited in sys.argv[1:]:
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


if __name__ == "__main__":
    main()
