"""Where an MCP server is, and how to speak of it without giving its keys away."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from outlast.core.errors import OutlastError
from outlast.core.text import mask, preview

SHORTEST_SECRET = 4
"""Shorter values are not masked, since masking one such as "1" would garble every message."""
_NAMES_A_KEY = re.compile(r"(key|secret|token|password|credentials?|authorization|cookie)$", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Target:
    url: str
    command: Sequence[str]
    headers: Mapping[str, str]
    env: Mapping[str, str]
    cwd: str | None
    timeout_s: float

    @classmethod
    def checked(
        cls,
        server: str | Sequence[str | os.PathLike[str]],
        headers: Mapping[str, str],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
        timeout_s: float,
    ) -> Self:
        url, command = (server, []) if isinstance(server, str) else ("", [os.fspath(part) for part in server])
        if not command and not re.fullmatch(r"https?://[^\s/?#]+\S*", url):
            raise _invalid('give an http(s) URL, or a command as a list such as ["python", "server.py"]')
        if (command and headers) or (url and (env or cwd)):
            raise _invalid("`headers` go with a URL, and `env` and `cwd` with a command")
        for name, value in [*headers.items(), *env.items()]:
            if not isinstance(value, str):
                raise _invalid(
                    f"the value of {name} is {type(value).__name__}, not text; is a variable unset?"
                )
        headers = {name: value.strip() for name, value in headers.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise _invalid(f"the header {name} holds a character that HTTP does not allow")
        return cls(url, command, headers, dict(env), os.path.abspath(cwd) if cwd else None, timeout_s)

    def __str__(self) -> str:
        """Only the host or the program: a path, a query or an argument may hold a key."""
        name = urlsplit(self.url).netloc.rpartition("@")[2] if self.url else os.path.basename(self.command[0])
        scripts = [
            os.path.basename(a) for a in self.command[1:] if re.fullmatch(r"[\w./-]+\.(py|m?js|ts)", a)
        ]
        return f"MCP server `{preview(' '.join([name, *scripts[:1]]))}`"

    def masked(self, text: str) -> str:
        url = urlsplit(self.url)
        secrets = [
            *(line for value in self.env.values() for line in value.splitlines()),
            *self.headers.values(),
            *(value.rpartition(" ")[2] for value in self.headers.values()),
            *(value for _, value in parse_qsl(url.query)),
            url.password or "",
        ]
        return mask(text, [secret for secret in secrets if len(secret) >= SHORTEST_SECRET])

    def without_keys(self, result: str) -> str:
        """A result may rightly hold a setting such as a path, so only the values of keys are masked in it."""
        given = [*self.env.items(), *self.headers.items(), *parse_qsl(urlsplit(self.url).query)]
        keys = [value.rpartition(" ")[2] for name, value in given if _NAMES_A_KEY.search(name)]
        return mask(result, [key for key in keys if len(key) >= 2 * SHORTEST_SECRET])


def _invalid(problem: str) -> OutlastError:
    return OutlastError("bad_tool", f"MCPServer: {problem}")
