"""The rules that decide which hosts and addresses a sandbox may reach. Nothing here touches the network."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from outlast.core.errors import OutlastError
from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Address, Host, is_metadata, is_private
from outlast.sandboxes.network.secrets import Credential, Secret

Lookup = Callable[[str], Sequence[Address]]

_METADATA = "it is a cloud's metadata service, which no sandbox may reach"
_RESERVED = "it is this deployment's Temporal or desk, where a sandbox could approve its own calls"


class HostRefused(Exception):
    def __init__(self, target: Host, reason: str) -> None:
        # The host is spelled as the entry that would allow it, so that it can be copied into a request.
        self.entry = str(Host(target.name) if target.port in Host(target.name).ports else target)
        self.reason = reason
        super().__init__(f"{self.entry}: {reason}")


@dataclass(frozen=True)
class Policy:
    hosts: tuple[Host, ...] = ()
    credentials: tuple[Credential, ...] = ()
    reserved: tuple[Host, ...] = ()
    """The deployment's own services. One with no port is reserved on every port."""
    upstream_proxy: str | None = field(default=None, repr=False)
    ca_certificates: str = field(default="", repr=False)
    """PEM text of authorities to trust beside the system's."""

    @property
    def is_open(self) -> bool:
        """Whether it allows every public host, over any protocol."""
        return EVERY_PUBLIC_HOST in self.hosts

    def check(self) -> None:
        """Raise `OutlastError` if a host is one that can never be listed."""
        for entry in self.hosts:
            targets = [Host(entry.name, port) for port in entry.ports]
            covers_reserved = entry != EVERY_PUBLIC_HOST and any(map(entry.allows, self.reserved))
            if entry.is_metadata or covers_reserved or any(map(self._is_reserved, targets)):
                reason = _METADATA if entry.is_metadata else _RESERVED
                raise OutlastError("forbidden_host", f"{entry} cannot be allowed: {reason}")

    def entry_for(self, target: Host) -> Host:
        """The entry that allows `target`. An entry with a port is preferred, and `*` comes last."""
        if target.is_metadata:
            raise HostRefused(target, _METADATA)
        if self._is_reserved(target):
            raise HostRefused(target, _RESERVED)
        if entries := [entry for entry in self.hosts if entry.allows(target)]:
            return min(entries, key=lambda entry: (entry.port is None, entry == EVERY_PUBLIC_HOST))
        raise HostRefused(target, "it is private, and not listed" if self.is_open else "it is not listed")

    def addresses_for(self, target: Host, lookup: Lookup) -> list[Address]:
        """Where to connect for `target`. Its name is not looked up unless it is allowed."""
        entry = self.entry_for(target)
        found = [target.address] if target.address else lookup(target.name)
        objections = {address: self._objection(entry, target, address, lookup) for address in found}
        if objections and all(objections.values()):
            raise HostRefused(target, objections[found[0]])
        return [address for address, objection in objections.items() if not objection]

    def credentials_for(self, target: Host) -> list[Credential]:
        return [credential for credential in self.credentials if credential.secret.is_for(target)]

    def _objection(self, entry: Host, target: Host, address: Address, lookup: Lookup) -> str:
        reached = Host(str(address), target.port)
        if is_metadata(address):
            return _METADATA
        names = {
            own.name
            for own in self.reserved
            if not own.address
            and own.port in (None, target.port)
            and (reached.is_private or not own.is_private)
        }
        if self._is_reserved(reached) or any(address in lookup(name) for name in names):
            return _RESERVED
        is_named = entry.is_private or any(each.address and each.allows(reached) for each in self.hosts)
        if is_private(address) and not is_named:
            return f"it leads to the private address {reached}, which is not listed"
        return ""

    def _is_reserved(self, target: Host) -> bool:
        # A port of this machine also answers at its other private names, such as host.docker.internal.
        return any(
            own.names(target) or (own.is_loopback and target.is_private and own.port == target.port)
            for own in self.reserved
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            hosts=tuple(Host(**host) for host in fields["hosts"]),
            credentials=tuple(Credential(Secret(**c["secret"]), c["value"]) for c in fields["credentials"]),
            reserved=tuple(Host(**host) for host in fields["reserved"]),
            upstream_proxy=fields["upstream_proxy"],
            ca_certificates=fields["ca_certificates"],
        )
