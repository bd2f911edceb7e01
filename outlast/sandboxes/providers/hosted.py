"""What the hosted providers share."""

from collections.abc import Iterator

from outlast.core.errors import OutlastError
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import Policy

PYTHON_PROBE = "python3 -c 'import sys; sys.exit(127 * (sys.version_info < (3, 8)))'"
NO_PYTHON_CODES = (126, 127)
"""The probe's exit codes if there is no usable Python. Any other failure may be temporary."""

_PIECE_BYTES = 2**20


def no_python(source: str) -> OutlastError:
    return OutlastError(
        "bad_image", f"The {source} has no python3 of version 3.8 or later: install Python in it"
    )


def require_domains(service: str, policy: Policy) -> None:
    """Refuse a policy that the service cannot express.

    Its rules take only public domain names, and only one value for each header.
    """
    for_secrets = [Host.parse(host) for each in policy.credentials for host in each.secret.hosts]
    for host in (*policy.hosts, *for_secrets):
        if host.address or host.is_private or host.port not in (None, 443):
            raise OutlastError(
                "unsupported",
                f"{service} cannot allow {host}: list public names with no port, or use local or docker",
            )
    headers_by_domain(policy)


def headers_by_domain(policy: Policy) -> dict[str, dict[str, str]]:
    """The headers that hold secrets, for each allowed domain. A narrower domain comes before a wider one."""
    named = [Host.parse(host) for each in policy.credentials for host in each.secret.hosts]
    found: dict[str, dict[str, str]] = {}
    for domain in sorted(
        {host.name for host in (*named, *policy.hosts)}, key=lambda name: (-len(name), name)
    ):
        target = Host(domain, 443)
        if not any(entry.allows(target) for entry in policy.hosts):
            continue
        for credential in policy.credentials_for(target):
            header, value = credential.header_for(domain)
            headers = found.setdefault(domain, {})
            if header.lower() in map(str.lower, headers):
                problem = f"two secrets set the header {header} for {domain}: give one another `header`"
                raise OutlastError("unsupported", problem)
            headers[header] = value
    return found


def pieces(data: bytes) -> Iterator[bytes]:
    """`data` cut to fit a request. Awaiting each piece holds the sender to the guest's pace."""
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
