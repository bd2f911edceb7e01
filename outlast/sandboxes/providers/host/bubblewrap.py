"""What a local sandbox sees of this machine, as arguments to bubblewrap."""

import os
import re
import stat
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from outlast.sandboxes.launch import bundle
from outlast.sandboxes.network.protocol import RESOLVER_ADDRESS
from outlast.sandboxes.provider import SHOWN_PROGRAMS, WORKSPACE, SandboxSpec
from outlast.sandboxes.providers.host import buckets
from outlast.sandboxes.providers.host.toolchains import (
    SYSTEM_PATH,
    SYSTEM_SETTINGS,
    Toolchains,
    find_toolchains,
)

GUEST_STATE = "/run/outlast"
GUEST_BUNDLE = "/opt/outlast/guest"
RESOLVER = "10.0.2.3"
"""Where slirp4netns answers for DNS."""
_HOME = "/home/agent"
_USER_ID = 1000
_PROGRAMS = "/opt/outlast/bin"
_OWN_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_SYSTEM_PYTHONS = ("/usr/local/bin/python3", "/usr/bin/python3")

WRITABLE = {"workspace": WORKSPACE, "state": GUEST_STATE, "home": _HOME, "tmp": "/tmp", "var-tmp": "/var/tmp"}
"""Where each directory of the sandbox appears. All are on disk, so that filling one takes no memory."""

_NO_TOOLCHAIN = ("/usr/src", "/usr/local/src", "/usr/etc", "/usr/local/etc", "/usr/local/var", "/usr/home")
_TOOLCHAIN = re.compile(r"/usr(/local)?(/(s?bin|lib\w*|share|include))?|.*/(site|dist)-packages")


@dataclass
class View:
    python: str
    opened: ExitStack
    """Closes the files in `fds`, once the sandbox has started."""
    arguments: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    fds: list[int] = field(default_factory=list)

    def bind(self, source: Path, target: str | Path, *, writable: bool = False) -> None:
        real = os.path.realpath(source)
        self.arguments += ["--bind" if writable else "--ro-bind", real, str(target)]
        self.sources.append(real)

    def copy(self, source: IO[bytes], target: str, mode: int = 0o644) -> None:
        """Copying a small file is quicker than binding it: bubblewrap lists all mounts after each new one."""
        self.fds.append(self.opened.enter_context(source).fileno())
        self.arguments += ["--perms", f"{mode:o}", "--file", str(self.fds[-1]), target]

    def hide(self, path: Path) -> None:
        self.arguments += ["--tmpfs", str(path), "--remount-ro", str(path)]


def lay_out(
    directory: Path, spec: SandboxSpec, private: Sequence[Path], owner: int | None, opened: ExitStack
) -> View:
    """Make the sandbox's files in `directory`, and return its view, which hides the `private` paths."""
    system_python = _system_python()
    view = View(system_python or os.path.realpath(sys.executable), opened)
    view.arguments += ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    view.arguments += ["--uid", str(_USER_ID), "--gid", str(_USER_ID), "--hostname", "sandbox"]
    view.arguments += ["--new-session", "--die-with-parent", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
    memory = spec.config.memory_mb * 2**20
    view.arguments += ["--size", str(memory // 4), "--tmpfs", "/dev/shm"]
    _show_system(view, private)

    for name, target in WRITABLE.items():
        (directory / name).mkdir(mode=0o700, exist_ok=True)  # The workspace may be a kept one.
        if owner is not None:
            os.chown(directory / name, owner, owner)
        view.bind(directory / name, target, writable=True)
    for index, mount in enumerate(spec.mounts):
        view.bind(buckets.point(directory, index), f"{WORKSPACE}/{mount.path}", writable=not mount.read_only)
    for name, text in _made_up_files(spec).items():
        view.copy(_file_with(text.encode(), directory), f"/etc/{name}")

    for program in spec.programs:
        view.bind(program, f"{SHOWN_PROGRAMS}/{program.name}")
    guest = bundle(compiled=Path(view.python).resolve().name == _OWN_PYTHON)
    view.copy(_file_with(guest, directory), GUEST_BUNDLE)

    toolchains = find_toolchains()
    path = _show_toolchains(view, toolchains)
    if not system_python and Path(view.python).parent not in toolchains.path:
        _show_own_python(view)
        path.insert(0, os.path.dirname(view.python))
    variables = {"PATH": ":".join(path), "HOME": _HOME, "USER": "agent", "LANG": "C.UTF-8"}
    variables |= toolchains.variables
    # The JVM starts with a heap of a 64th of the machine's memory, which may be more than the limit.
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 64 > memory // 2:
        variables["JAVA_TOOL_OPTIONS"] = f"-XX:MaxRAM={memory}"
    view.arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE, "--clearenv"]
    for name, value in variables.items():
        view.arguments += ["--setenv", name, value]
    return view


def _show_system(view: View, private: Sequence[Path]) -> None:
    view.arguments += ["--ro-bind", "/usr", "/usr"]
    for top in map(Path, ("/bin", "/sbin", "/lib", "/lib32", "/lib64")):
        if top.is_symlink():
            view.arguments += ["--symlink", os.readlink(top), str(top)]
        elif top.exists():
            view.arguments += ["--ro-bind", str(top), str(top)]
    for pattern in SYSTEM_SETTINGS:
        for setting in glob(f"/etc/{pattern}"):
            _show_setting(view, setting)
    standard_library = sysconfig.get_path("stdlib")
    imported = [path for path in map(Path, sys.path) if not path.is_relative_to(standard_library)]
    environment = [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []
    for path in _below_usr(
        [*private, *imported, *environment, Path(), Path.home(), *map(Path, _NO_TOOLCHAIN)]
    ):
        view.hide(path)


def _show_setting(view: View, path: str) -> None:
    """Show a path of /etc. Only a world-readable file is copied, since the sandbox's user owns a copy."""
    with suppress(FileNotFoundError, PermissionError):
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode) and mode & stat.S_IROTH:
            view.copy(open(path, "rb", buffering=0), path, mode & 0o755)  # noqa: SIM115
        else:
            view.arguments += ["--ro-bind-try", path, path]


def _file_with(content: bytes, directory: Path) -> IO[bytes]:
    file = TemporaryFile(dir=directory)  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _show_toolchains(view: View, toolchains: Toolchains) -> list[str]:
    """Returns the sandbox's PATH."""
    for path in toolchains.shown:
        view.bind(path, path)
    for name, program in toolchains.programs.items():
        view.bind(program, f"{_PROGRAMS}/{name}")
    return [*map(str, toolchains.path), *SYSTEM_PATH, _PROGRAMS]


def _below_usr(paths: Iterable[Path]) -> list[Path]:
    """The fewest directories to hide, so that none of `paths` shows through /usr."""
    hidden: list[Path] = []
    for path in sorted(Path(os.path.realpath(path)) for path in paths):
        if not path.is_relative_to("/usr") or not os.path.isdir(path) or _TOOLCHAIN.fullmatch(str(path)):
            continue
        # Nothing can be mounted below a directory that the sandbox's user may not enter.
        path = next((above for above in reversed(path.parents) if not above.stat().st_mode & 0o001), path)
        if not any(map(path.is_relative_to, hidden)):
            hidden.append(path)
    return hidden


def _system_python() -> str | None:
    for python in _SYSTEM_PYTHONS:
        version = re.fullmatch(r"/usr/.*/python3\.(\d+)", os.path.realpath(python))
        if version and int(version[1]) >= 8 and os.path.exists(python):
            return python
    return None


def _show_own_python(view: View) -> None:
    """The worker's interpreter and standard library, without the packages installed beside them."""
    python, prefix = Path(view.python), Path(sys.base_prefix).resolve()
    view.bind(python, python)
    view.bind(prefix / sys.platlibdir, prefix / sys.platlibdir)
    for alias in {"python", "python3"} - {python.name}:
        view.arguments += ["--symlink", python.name, str(python.with_name(alias))]
    for packages in (prefix / sys.platlibdir).glob("python3*/site-packages"):
        view.hide(packages)


def _made_up_files(spec: SandboxSpec) -> dict[str, str]:
    resolver = RESOLVER if spec.is_open else RESOLVER_ADDRESS[0]
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"  # Codex runs its commands with this.
    return {
        "passwd": f"agent:x:{_USER_ID}:{_USER_ID}::{_HOME}:{shell}\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"agent:x:{_USER_ID}:\nnogroup:x:65534:\n",
        "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "nsswitch.conf": "hosts: files dns\n",
        "resolv.conf": f"nameserver {resolver}\n" if spec.policy else "",
    }
