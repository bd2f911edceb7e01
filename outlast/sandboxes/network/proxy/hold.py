"""Keeps a request back until its permit allows it, and drops it if its client gives up meanwhile."""

import select
import time
from collections.abc import Callable

from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.protocol import Delay
from outlast.sandboxes.network.proxy.client import ClientGone, ClientPeer
from outlast.sandboxes.network.proxy.permits import Permits
from outlast.sandboxes.network.proxy.streams import wait_for

_AT_ONCE_S = 0.1
"""A client that closes its side this soon has not timed out. It has finished sending, as `nc` does."""
_PROBE_S = 0.3
"""The proxy learns within this time whether such a client still reads, even in a container."""
_RECHECK_S = 0.02
_LONG_S = 1.0
"""A hold this long is reported, since the client may have given up unseen, or its command timed out."""


class Hold:
    """Times the waits of one connection. They add up until `finish`, since a request may wait repeatedly."""

    def __init__(self, client: ClientPeer, permits: Permits, record: Callable[[Delay], None]) -> None:
        self._client, self._permits, self._record = client, permits, record
        self._request = ""
        self._began = self._held_s = 0.0
        self._is_http = False
        self._closed_at_once = False

    def wait(self, request: str, *, write: bool, is_http: bool = False) -> Policy:
        """Wait until the permit allows the request, and return the policy that applies.

        Raises `ClientGone` if the request is dropped. `request` describes it for the model.
        """
        self._request, self._is_http = request, is_http
        if policy := self._permits.admit(write=write):
            return policy
        began, earlier_s = time.monotonic(), self._held_s
        self._began = self._began or began
        while True:
            with self._permits.alarm() as alarm:
                policy = self._permits.admit(write=write)
                more = self._client.read_ahead()
                self._held_s = earlier_s + time.monotonic() - began
                self._drop_if_given_up()
                if policy:
                    return policy
                is_in_doubt = self._client.ended_at and not self._is_one_way
                patience_s = _RECHECK_S if is_in_doubt else None
                wait_for((alarm, select.POLLIN), *filter(None, [more]), timeout_s=patience_s)

    def check(self) -> None:
        """Call this just before sending a request, since the client may have given up after `wait`."""
        if self._held_s > _AT_ONCE_S:
            self._client.read_ahead()
            self._drop_if_given_up()

    def finish(self, *, abandoned: bool = False) -> None:
        """The request has been sent. It is `abandoned` if the client did not wait for the whole answer."""
        if self._held_s >= (_AT_ONCE_S if abandoned else _LONG_S) and not self._is_one_way:
            self._record(Delay(self._request, self._held_s, "abandoned" if abandoned else "sent"))
        self._began = self._held_s = 0.0

    @property
    def _is_one_way(self) -> bool:
        """Whether the client wants no answer, like a logger. It counts on delivery and will not retry."""
        return self._closed_at_once and not self._is_http

    def _drop_if_given_up(self) -> None:
        if not (ended_at := self._client.ended_at):
            return
        ended_at_once = ended_at - self._began <= _AT_ONCE_S
        if ended_at_once and self._held_s < _PROBE_S and self._client.has_closed():
            self._closed_at_once = True
        if not self._is_one_way and (not ended_at_once or self._held_s >= _LONG_S):
            self._record(Delay(self._request, self._held_s, "dropped"))
            self._began = self._held_s = 0.0
            # A reset keeps a client that still reads from taking the close for an empty answer.
            self._client.reset()
            raise ClientGone
