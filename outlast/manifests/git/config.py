"""What may be copied of a git configuration: it describes the repository, with no login or command."""

import re
from collections.abc import Iterable, Iterator

Config = list[tuple[str, str]]
"""Keys and values in git's order. Of two values for one key, the later counts."""

_PORTABLE = re.compile(
    r"""core\.(repositoryformatversion|filemode|symlinks|autocrlf|eol|sparsecheckout|sparsecheckoutcone)
    | extensions\.(objectformat|partialclone)
    | remote\..+\.(url|fetch|promisor|partialclonefilter)
    | branch\..+\.(remote|merge)
    | submodule\.(.+\.url|(.+\.)?active)""",
    re.VERBOSE,
)
_LOGINS = (
    r"(?<=ssh://)[^/@:]*:[^/]*@",  # SSH needs a user's name, and it is no secret.
    r"(?<!ssh://)(?<=://)[^?#]*@",
    r"^[^/@:]*:[^/]*@",
)


def parse(listing: Iterable[str]) -> Config:
    """From the output of `git config --list -z`, where a key with no value is true."""
    return [
        (key, value if given else "true") for key, given, value in (row.partition("\n") for row in listing)
    ]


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
