"""`request_network`: how a model asks a person to let its sandbox reach more hosts."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from outlast.agents.tools.definition import tool
from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host


@dataclass(frozen=True)
class Grant:
    hosts: tuple[str, ...]


def _as_entry(text: str) -> str:
    if (host := Host.parse(text)) == EVERY_PUBLIC_HOST:
        raise ValueError("name the hosts that you need")
    return str(host)


Hosts = Annotated[list[Annotated[str, AfterValidator(_as_entry)]], Field(min_length=1, max_length=20)]


@tool(needs_approval=True, idempotent=True, parallel=False)
def request_network(hosts: Hosts, reason: str) -> Grant:
    """Ask a person to let commands reach these hosts, for the rest of the task.

    Ask once for all that the job needs. A package index often serves its files from a second host.

    Args:
        hosts: Such as example.com or *.example.com for HTTP and HTTPS, or example.com:8080 for another port.
        reason: One line, for the person who decides.
    """
    return Grant(tuple(hosts))


def granted(grant: Grant) -> str:
    return f"Commands can now reach {', '.join(grant.hosts)}."


def refused(refusals: list[str], may_request: bool) -> str:
    advice = "Ask for what you need with request_network." if may_request else "You cannot change this."
    return "\n".join(["The sandbox's network refused:", *(f"- {line}" for line in refusals), advice])
