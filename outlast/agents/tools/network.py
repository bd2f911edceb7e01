"""`request_network`: how a model asks a person to let its sandbox reach more hosts."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from outlast.agents.tools.definition import tool
from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host
from outlast.sandboxes.network.protocol import Delay

DELAYED = (
    "Outlast held back requests while it waited to save the task's state. If that made a command time out, "
    "neither the command nor the server is at fault."
)
_OUTCOMES = {
    "dropped": "Its client gave up, so it was never sent, and never will be. It is safe to send it again.",
    "abandoned": "It was then sent, but its client gave up on the answer. Check before you send it again.",
    "sent": "It was then sent. Check before you send it again.",
}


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


def delayed(delays: list[Delay]) -> str:
    lines = [f"- {each.request}: held for {each.seconds:g} s. {_OUTCOMES[each.outcome]}" for each in delays]
    return "\n".join([DELAYED, *lines])


def refused(refusals: list[str], may_request: bool) -> str:
    advice = "Ask for what you need with request_network." if may_request else "You cannot change this."
    return "\n".join(["The sandbox's network refused:", *(f"- {line}" for line in refusals), advice])
