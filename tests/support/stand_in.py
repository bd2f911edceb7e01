"""What the stand-ins for hosted providers share: a server thread, faults, and sandboxes in bubblewrap.

A sandbox here never has a network, whatever was asked for; the request is recorded instead.
"""

import asyncio
import json
import os
import socket
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from outlast.core import programs
from tests.conftest import SET_ASIDE

INIT = Path(__file__).with_name("machine_init.py").read_text()
NO_PYTHON = "no-python"
"""An image or template that has only a shell."""
MISSING = "no-such-image"


def live_variables(prefix, *keys):
    """A provider's variables as the run was started with them. Skips the test unless `keys` are set."""
    names = [name for name in os.environ if name.startswith(SET_ASIDE + prefix)]
    variables = {name.removeprefix(SET_ASIDE): os.environ[name] for name in names}
    if not all(map(variables.get, keys)):
        pytest.skip(f"a live account needs {' and '.join(keys)}")
    return variables


class Process:
    """A command in a machine. `stdout` and `stderr` are stream readers, `exit_code` a task."""

    async def start(self, control, argv):
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"."], [stdin, stdout, stderr, theirs.fileno()])
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        report, request = await asyncio.open_connection(sock=ours)
        request.write(json.dumps(argv).encode() + b"\n")
        self.pid = int(await report.readline())
        self.stdout, self.stderr = await _reader(out), await _reader(err)
        loop = asyncio.get_running_loop()
        pipe = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(None), os.fdopen(feed, "wb")
        )
        self.stdin = asyncio.StreamWriter(*pipe, None, loop)
        self.exit_code = asyncio.create_task(self._wait(report, request))
        return self

    async def write(self, data):
        """Returns when the process has taken nearly all of it. Raises `OSError` if it has ended."""
        if self.stdin.is_closing():
            raise BrokenPipeError
        self.stdin.write(data)
        await self.stdin.drain()

    async def _wait(self, report, request):
        try:
            return int(await report.readline() or -9)
        finally:
            request.close()
            self.stdin.close()


async def _reader(descriptor):
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(descriptor, "rb"))
    return reader


class Machine:
    """One sandbox, with its own processes and an empty file system around the host's /usr."""

    def __init__(self, name, image, layout=(), variables=None):
        self.name = name
        self._deadline = None
        self._control, theirs = socket.socketpair()
        argv = [programs.find("bwrap"), "--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session"]
        argv += ["--cap-drop", "ALL", "--ro-bind", "/usr", "/usr", "--dev", "/dev", "--dir", "/tmp"]
        argv += ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys", "--dir", "/root"]
        for directory in ("bin", "lib", "lib64"):
            argv += ["--symlink", f"usr/{directory}", f"/{directory}"]
        for path in ("/etc/alternatives", "/etc/ssl/certs", "/etc/passwd", "/etc/group"):
            argv += ["--ro-bind-try", path, path]
        for program in ("sh", "bash", "mkdir"):
            argv += ["--symlink", f"/bin/{program}", f"/bare/{program}"]
        path = "/bare" if image == NO_PYTHON else "/usr/bin:/bin"
        with theirs:
            self._bwrap = psutil.Popen(
                [*argv, *layout, "/usr/bin/python3", "-IS", "-c", INIT],
                stdin=theirs,
                cwd="/",
                stdout=subprocess.DEVNULL,
                env={"PATH": path, "HOME": "/root", **(variables or {})},
            )

    @property
    def alive(self):
        return self._bwrap.poll() is None

    async def run(self, argv):
        return await Process().start(self._control, list(argv))

    def end_in(self, seconds):
        """Set the machine's deadline, or with None lift it."""
        if self._deadline:
            self._deadline.cancel()
        self._deadline = seconds and asyncio.get_running_loop().call_later(seconds, self.kill)

    def freeze(self, frozen):
        for process in self._bwrap.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.suspend() if frozen else process.resume()

    def kill(self):
        if self.alive:
            for init in self._bwrap.children():
                with suppress(psutil.NoSuchProcess):
                    init.kill()
            self._control.close()
            self._bwrap.wait()


class StandIn:
    """A loopback server on its own thread, for use in a `with`. Set the attributes below to cause faults."""

    def __init__(self):
        self.latency_ms = 0
        self.refuse = set()
        """Any of `create`, `delete`, `pause` and `resume`."""
        self.requests = Counter()
        self.created = []
        """The request for each sandbox that was made."""
        self.machines = {}
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each RPC waits 40 ms.
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def running(self):
        return [machine.name for machine in list(self.machines.values()) if machine.alive]

    def kill(self, name):
        """End a sandbox as a failed host does."""
        for machine in self._named(name):
            self._call(asyncio.to_thread(machine.kill))

    def expire(self, name, in_s=0.001):
        """Bring a sandbox's deadline forward, by default to now."""

        async def run_out(machine):
            machine.end_in(in_s)
            await asyncio.sleep(0.002)  # Timers fire in order.

        for machine in self._named(name):
            self._call(run_out(machine))

    async def arrive(self, request):
        self.requests[request] += 1
        await asyncio.sleep(self.latency_ms / 1000)

    async def listen(self, sock):
        """Start serving, and return a coroutine function that stops."""
        raise NotImplementedError

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stop_listening = self._call(self.listen(self._socket))
        return self

    def __exit__(self, *_):
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _stop(self):
        for machine in self.machines.values():
            machine.kill()
        await self._stop_listening()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=5)

    def _named(self, name):
        machines = [
            machine for machine in list(self.machines.values()) if machine.name == name and machine.alive
        ]
        assert machines, f"no sandbox is named {name}"
        return machines

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)
