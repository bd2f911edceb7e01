"""Running git on this machine."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from outlast.core import programs
from outlast.core.error_kinds import GIT_FAILED
from outlast.core.errors import OutlastError
from outlast.core.text import preview

RUN_NOTHING = {"core.hooksPath": os.devnull, "core.fsmonitor": "false"}
INHERITED = (
    "GIT_SSH",
    "GIT_SSL_",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_EXEC_PATH",
)
"""Git's other variables are dropped: they could point it at another repository, or trace a token."""
NO_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
}


def command_line(config: Mapping[str, str]) -> list[str]:
    options = (
        word for name, value in {**RUN_NOTHING, **config}.items() for word in ("-c", f"{name}={value}")
    )
    return [str(programs.find("git")), *options]


def environment() -> dict[str, str]:
    own = os.environ.items()
    kept = {name: value for name, value in own if not name.startswith("GIT_") or name.startswith(INHERITED)}
    return kept | {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "LC_ALL": "C"}


def nul_joined(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


@dataclass(frozen=True)
class GitCommand:
    """Git in one directory, with no hooks and no network."""

    directory: Path
    variables: Mapping[str, str | Path] = field(default_factory=dict)
    config: Mapping[str, str] = field(default_factory=dict)

    def run(self, *arguments: str | Path, input: bytes | IO[bytes] = b"") -> bytes:
        done = subprocess.run(
            [*command_line(self.config), *arguments],
            cwd=self.directory,
            env={**environment(), "GIT_ALLOW_PROTOCOL": "", "GIT_OPTIONAL_LOCKS": "0", **self.variables},
            capture_output=True,
            input=input if isinstance(input, bytes) else None,
            stdin=None if isinstance(input, bytes) else input,
        )
        if done.returncode:
            cause = preview(os.fsdecode(done.stderr), 400)
            raise OutlastError(GIT_FAILED, f"git {arguments[0]} failed in {self.directory}: {cause}")
        return done.stdout

    def text(self, *arguments: str | Path, input: bytes = b"") -> str:
        return os.fsdecode(self.run(*arguments, input=input)).removesuffix("\n")

    def names(self, *arguments: str | Path, input: bytes = b"") -> list[str]:
        """The output of a command that was given `-z`."""
        return os.fsdecode(self.run(*arguments, input=input)).split("\0")[:-1]

    def ask(self, *arguments: str | Path) -> str | None:
        """The output of a command that answers "no" by failing, or None."""
        output = self.ask_bytes(*arguments)
        return None if output is None else os.fsdecode(output).removesuffix("\n")

    def ask_bytes(self, *arguments: str | Path) -> bytes | None:
        try:
            return self.run(*arguments)
        except OutlastError as error:
            if error.kind != GIT_FAILED:
                raise
            return None

    def commit_id(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}")
