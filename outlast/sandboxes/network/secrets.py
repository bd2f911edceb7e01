"""Secrets that stay outside the sandbox. Commands send a placeholder, and the value takes its place."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field

from outlast.core.errors import OutlastError
from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host

BEARER = "Authorization: Bearer {}"
GIT_USER = "x-access-token"
"""GitHub wants this name with an app's token. Other forges take any name."""
_ONLY_FOR_GIT = ("github.com", "bitbucket.org")
"""These hosts serve only git. Their APIs are at other hosts."""


@dataclass(frozen=True)
class Secret:
    name: str
    """The worker's variable that holds the value. In the sandbox, it holds a placeholder."""
    hosts: Sequence[str]
    """The only hosts that get the value. The sandbox's `network` must allow them too."""
    _: KW_ONLY
    header: str = BEARER
    """The header that Modal and E2B set, since they cannot replace a placeholder."""

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "hosts", self._checked_hosts())
        except ValueError as error:
            raise OutlastError("bad_secret", f"Secret {self.name!r}: {error}") from None

    def _checked_hosts(self) -> tuple[str, ...]:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError("give the name of a variable, not its value")
        if not re.fullmatch(r"[\w-]+: [ -~]*\{\}[ -~]*", self.header, re.ASCII):
            raise ValueError("write `header` like 'X-Api-Key: {}'")
        if isinstance(self.hosts, str) or not self.hosts:
            raise ValueError("`hosts` takes a list of the hosts that may get the value")
        hosts = [*map(Host.parse, self.hosts)]
        if EVERY_PUBLIC_HOST in hosts:
            raise ValueError("`hosts` cannot be '*', since any server could then collect the value")
        return tuple(map(str, hosts))

    @property
    def placeholder(self) -> str:
        """The value that commands see. It never changes, so a file that holds it works after a restore."""
        return f"outlast-placeholder-{self.name}-end"

    def is_for(self, target: Host) -> bool:
        return any(Host.parse(host).names(target) for host in self.hosts)


@dataclass(frozen=True)
class Credential:
    """A secret with its value."""

    secret: Secret
    value: str = field(repr=False)
    git_hosts: tuple[str, ...] = ()
    """The names from which the agent clones with this secret."""

    def header_for(self, domain: str) -> tuple[str, str]:
        """The header that a hosted provider sets, and its value. Git's servers refuse Bearer."""
        name, _, template = self.secret.header.partition(": ")
        if self.secret.header == BEARER and domain in (*_ONLY_FOR_GIT, *self.git_hosts):
            return name, "Basic " + base64.b64encode(f"{GIT_USER}:{self.value}".encode()).decode()
        return name, template.replace("{}", self.value)


def git_logins(secrets: Sequence[Secret], listed: Sequence[Host]) -> Iterator[tuple[str, str]]:
    """Git settings that log in to a secret's hosts with its placeholder, so that git does not prompt."""
    # Git uses the first login that matches. Secrets with a custom header go last, since they are unlikely to
    # be for git.
    for secret in sorted(secrets, key=lambda secret: secret.header != BEARER):
        helper = f"!f() {{ echo username={GIT_USER}; echo password={secret.placeholder}; }}; f"
        # A secret's host with no port means every port, but git matches URLs by port. So add the listed
        # hosts.
        for host in dict.fromkeys([*map(Host.parse, secret.hosts), *filter(secret.is_for, listed)]):
            for scheme in ("https", "http") if host.is_loopback or host.is_localhost else ("https",):
                yield f"credential.{scheme}://{host}.helper", helper


def reveal(header: bytes, credentials: Sequence[Credential]) -> bytes:
    """A header's value with the placeholders replaced, also inside Basic authentication."""
    scheme, _, encoded = header.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            login = base64.b64decode(encoded, validate=True)
            return b"%s %s" % (scheme, base64.b64encode(_replace(login, credentials)))
    return _replace(header, credentials)


def _replace(text: bytes, credentials: Sequence[Credential]) -> bytes:
    for credential in credentials:
        text = text.replace(credential.secret.placeholder.encode(), credential.value.encode())
    return text
