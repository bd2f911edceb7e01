"""The part of a git configuration that may be copied: no logins, and no commands."""

import re
from collections.abc import Iterator
from pathlib import Path

from outlast.manifests.git.command import NO_USER_CONFIG, GitCommand

Config = list[tuple[str, str]]
"""Keys and values in git's order. Of two values for one key, the later counts."""

FORMAT_KEYS = ("core.repositoryformatversion", "extensions.objectformat")
_PORTABLE = re.compile(
    r"""core\.(repositoryformatversion|filemode|symlinks|autocrlf|eol|sparsecheckout|sparsecheckoutcone)
    | extensions\.(objectformat|partialclone)
    | remote\..+\.(url|fetch|promisor|partialclonefilter)
    | branch\..+\.(remote|merge)
    | submodule\.(.+\.url|(.+\.)?active)""",
    re.VERBOSE,
)
_LOGINS = (
    # An SSH address keeps a bare user name, which SSH needs and which is no secret.
    r"(?<=ssh://)[^/@:]*:[^/]*@",
    r"(?<!ssh://)(?<=://)[^?#]*@",
    r"^[^/@:]*:[^/]*@",
)


def parse(text: bytes) -> Config:
    """Parse one configuration file, without the files that it includes."""
    return list_config(GitCommand(Path("/"), NO_USER_CONFIG), "--file=-", "--no-includes", input=text)


def list_config(git: GitCommand, *options: str, input: bytes = b"") -> Config:
    """Reading a configuration runs nothing that it names. A key with no value is true."""
    rows = (row.partition("\n") for row in git.names("config", *options, "--list", "-z", input=input))
    return [(key, value if has_value else "true") for key, has_value, value in rows]


def is_true(config: Config, key: str) -> bool:
    return dict(config).get(key, "").lower() in ("true", "yes", "on", "1")


def portable(config: Config) -> Config:
    return list(_portable(config))


def render(config: Config) -> str:
    lines = []
    for key, value in config:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        header = f"[{section} {_quoted(subsection)}]" if subsection else f"[{section}]"
        lines.append(f"{header}\n\t{name} = {value if value.isalnum() else _quoted(value)}\n")
    return "".join(lines)


def without_login(address: str) -> str:
    for login in _LOGINS:
        address = re.sub(login, "", address)
    return re.sub(r"[?#].*", "", address) if "://" in address else address


def _portable(config: Config) -> Iterator[tuple[str, str]]:
    for key, value in config:
        # A remote that is named by its address has the login in its key, and `helper::…` runs a program.
        if _PORTABLE.fullmatch(key) and "://" not in key and not re.match(r"[\w+.-]+::", value):
            yield key, without_login(value)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
