"""What commands find around them: their variables, their home, and a few programs."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from .trust import JAVA_OPTIONS, trust
from .wire import TEMPORARY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .wire import Message

DEFAULTS = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # Debian's pip would refuse even an install in the home.
}
UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",
}
# A global install goes to the home, which is writable and is kept for the task's next sandbox.
INSTALL_ROOTS = {
    "NPM_CONFIG_PREFIX": ".local",
    "CARGO_INSTALL_ROOT": ".cargo",
    "PNPM_HOME": ".local/share/pnpm",
}
HOME_PATH = (".local/bin", ".cargo/bin", ".local/share/pnpm", "go/bin", ".bun/bin", ".deno/bin")
COREPACK_IN_HOME = (
    'case $1 in enable | disable) verb=$1; shift; set -- "$verb" --install-directory ~/.local/bin "$@";; esac'
)
"""Corepack has no variable for its install directory, and by default writes beside its own program."""
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
GIT_IDENTITY = b"[user]\nname = Agent\nemail = agent@sandbox.invalid\n"


class Environment:
    def __init__(self, workspace: str, state_dir: str, guest_command: list[str]) -> None:
        self.workspace = workspace
        self.state_dir = state_dir
        self.variables: dict[str, str] = {}
        self._guest_command = guest_command
        # `top` is `/` in a sandbox. A guest that runs elsewhere stays out of that machine's home and /tmp.
        self.top = os.path.dirname(workspace)
        home = os.path.realpath(os.environ.get("HOME", "/"))
        taken = home in (self.top, *(os.path.join(self.top, name) for name in TEMPORARY))
        usable = _is_within(home, self.top) and not (taken or _is_within(home, workspace))
        self.home = home if usable and os.access(home, os.W_OK) else os.path.join(state_dir, "home")
        self._programs = os.path.join(state_dir, "bin")
        self._own_path = [*(os.path.join(self.home, each) for each in HOME_PATH), self._programs]

    def configure(self, settings: Message) -> None:
        os.makedirs(self.home, exist_ok=True)
        variables = {**DEFAULTS, **os.environ, **UNATTENDED, "HOME": self.home, "PWD": self.workspace}
        java_option = ""
        if settings["ca_certificates"]:
            bundles, java_option = trust(settings["ca_certificates"], self.state_dir)
            variables.update(bundles)
        self._prepare_for_installs(variables)
        for name, value in settings["variables"].items():
            variables[name] = _expand(value, {name: "", **variables})
        if java_option:  # The agent's own options come last, so that they win.
            variables[JAVA_OPTIONS] = f"{java_option} {variables.get(JAVA_OPTIONS, '')}".strip()
        self.variables = variables
        if self._programs not in variables["PATH"].split(":"):  # The agent has set a PATH of its own.
            variables["PATH"] += f":{self._programs}"
        self._provide_programs(self._programs)
        if not _is_within(variables["HOME"], self.workspace):
            with suppress(OSError), open(os.path.join(variables["HOME"], ".gitconfig"), "xb") as config:
                config.write(GIT_IDENTITY)

    def find(self, program: str, *, or_installed: bool = False) -> str | None:
        """Find a program of the image. With `or_installed`, fall back on one that is in the home."""
        directories = f"{self.variables['PATH']}:{DEFAULTS['PATH']}".split(":")
        directories = [each for each in directories if each not in self._own_path]
        directories += self._own_path if or_installed else []
        paths = (os.path.join(self.workspace, directory, program) for directory in directories)
        return next((path for path in paths if os.access(path, os.X_OK)), None)

    def with_machine_first(self) -> dict[str, str]:
        """Variables whose PATH has the image's programs before any that an earlier command installed."""
        # A command may have changed the guest's own scripts, so they are written again to a new directory.
        programs = f"{self._programs}-{os.urandom(8).hex()}"
        self._provide_programs(programs)
        path = sorted(self.variables["PATH"].split(":"), key=self._own_path.__contains__)
        return {**self.variables, "PATH": ":".join([programs, *path])}

    def _prepare_for_installs(self, variables: dict[str, str]) -> None:
        for name, root in INSTALL_ROOTS.items():
            variables.setdefault(name, os.path.join(self.home, root))
        variables["PATH"] = ":".join([*self._own_path, variables["PATH"]])
        for name in ("bin", "lib"):  # Corepack and npx fail if these are missing.
            with suppress(OSError):
                os.makedirs(os.path.join(self.home, ".local", name))

    def _provide_programs(self, directory: str) -> None:
        """Models take for granted that `python` and `apply_patch` are commands."""
        scripts = {"apply_patch": "exec " + " ".join(map(quote, [*self._guest_command, "apply_patch"]))}
        if corepack := self.find("corepack"):
            scripts["corepack"] = f"{COREPACK_IN_HOME}\nexec {quote(corepack)}"
        with suppress(OSError):  # They are there already, or the disk is full.
            os.makedirs(directory)
            for name, command in scripts.items():
                with open(os.path.join(directory, name), "x") as script:
                    script.write(f'#!/bin/sh\n{command} "$@"\n')
                    os.fchmod(script.fileno(), 0o755)
            if python3 := None if self.find("python") else self.find("python3"):
                os.symlink(python3, os.path.join(directory, "python"))


def resolve(path: str, directory: str, variables: dict[str, str]) -> str:
    """Resolve a path as a shell in `directory` would.

    A variable is expanded only if it is the whole first component, since `$id.tsx` is a valid file name.
    """
    first, slash, rest = path.partition("/")
    if first == "~":
        first = variables.get("HOME", first)
    elif first.startswith("~"):
        first = os.path.expanduser(first)
    elif VARIABLE.fullmatch(first) and (value := _expand(first, variables)).startswith("/"):
        first = value
    return os.path.join(directory, first + slash + rest)


def quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


def _expand(text: str, variables: dict[str, str]) -> str:
    """Unlike a shell, this leaves an unknown name as it is, since a password may hold a `$`."""
    return VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)


def _is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(os.path.join(directory, ""))
