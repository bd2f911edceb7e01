"""The system calls for processes and namespaces that Python lacks. The supervisor imports this."""

from __future__ import annotations

import ctypes
import fcntl
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

SIGKILL, SIGTERM = 9, 15  # The `signal` module is slow to import.

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_RBIND, _MS_RPRIVATE = 0x5000, 0x44000
_TUN = "/dev/net/tun"
_PR_SET_PDEATHSIG = 1
# These are called by number, since some builds of Python, such as conda's, lack them. The numbers are the
# same on every architecture.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_NS_GET_USERNS, _NS_GET_PARENT = 0xB701, 0xB702
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None) -> None:
    if getattr(_libc, function)(*arguments) != 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def listen(address: tuple[str, int]) -> socket.socket:
    import socket

    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    listener = socket.create_server(address, family=family, backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def sockets_inside(network: int, make: Callable[[], list[socket.socket]]) -> list[int]:
    """Call `make` in that network namespace, and return its sockets' descriptors.

    A child process does this, since a process cannot leave the namespace again.
    """
    import socket

    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (child := os.fork()):
                try:
                    enter_network(network)
                    made = make()
                    socket.send_fds(theirs, [b"made"], [each.fileno() for each in made])
                except OSError as error:
                    theirs.send(str(error).encode())
                finally:
                    os._exit(0)
        said, fds, *_ = socket.recv_fds(ours, 1024, 8)
    os.waitpid(child, 0)
    if not fds:
        raise OSError(f"cannot listen in the sandbox: {said.decode()}")
    for fd in fds:
        os.set_inheritable(fd, False)
    return fds


def die_with_parent(signal: int) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal, 0, 0, 0)


def unshare_users_and_mounts() -> None:
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)


def owner_of(namespace: int) -> int:
    """The user namespace that owns this namespace."""
    return fcntl.ioctl(namespace, _NS_GET_USERNS)


def enter_parent_of(user_namespace: int) -> None:
    _call("setns", fcntl.ioctl(user_namespace, _NS_GET_PARENT), _CLONE_NEWUSER)


def enter_network(network: int) -> None:
    """Join a network namespace, with the capabilities of the user namespace that owns it."""
    _call("setns", owner_of(network), _CLONE_NEWUSER)
    _call("setns", network, _CLONE_NEWNET)


def pidfd(pid: int) -> int:
    if (fd := int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))) < 0:
        raise OSError(f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    return fd


def send_signal(process: int, number: int) -> None:
    """A process that has ended already is no error."""
    _libc.syscall(_SYS_PIDFD_SEND_SIGNAL, process, number, None, 0)


def become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def map_every_id(pid: int) -> None:
    """Map each id to itself. In such a user namespace root may mount, even inside a container."""
    for name in ("uid_map", "gid_map"):
        ranges = [line.split() for line in read(f"/proc/self/{name}").splitlines()]
        with open(f"/proc/{pid}/{name}", "wb") as file:
            file.write(b"".join(b"%s %s %s\n" % (first, first, count) for first, _, count in ranges))


def make_reachable(paths: list[str]) -> None:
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


def make_tun_reachable() -> None:
    """Give this process its own node for the tun device, if only root may open it, as without udev."""
    tun = os.stat(_TUN)
    if tun.st_mode & 0o006 != 0o006:
        _call("unshare", _CLONE_NEWNS)
        _call("mount", None, b"/", None, _MS_RPRIVATE, None)
        _call("mount", b"tmpfs", b"/dev/net", b"tmpfs", 0, b"mode=755")
        os.mknod(_TUN, tun.st_mode, tun.st_rdev)
        os.chmod(_TUN, 0o666)
