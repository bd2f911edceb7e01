"""Keeps a request back until its permit allows it, and drops it if its client gives up meanwhile."""

import select
import time
from collections.abc import Callable

from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.protocol import Delay
from outlast.sandboxes.network.proxy.client import Client, ClientGone
from outlast.sandboxes.network.proxy.permits import Permits
from outlast.sandboxes.network.proxy.streams import wait_for

_AT_ONCE_S = 0.1
"""A client that closes its side this soon has not timed out. It has finished sending, as `nc` does."""
_LONG_S = 1.0
"""After a hold this long, even such a client may have given up unseen, and a command may have timed out."""


class Hold:
    """The waits of one connection. They add up until `finish`, since one request may wait several times."""

    def __init__(self, client: Client, permits: Permits, record: Callable[[Delay], None]) -> None:
        self._client, self._permits, self._record = client, permits, record
        self._request = ""
        self._began = self._held_s = 0.0

    def wait(self, request: str, *, write: bool) -> Policy:
        """Raises `ClientGone` if the request is dropped. `request` names it for the model."""
        self._request = request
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
                patience_s = _LONG_S - self._held_s if self._client.ended_at else None
                wait_for((alarm, select.POLLIN), *filter(None, [more]), timeout_s=patience_s)

    def check(self) -> None:
        """Call this just before the request is sent, since the client's time may have run out since."""
        if self._held_s > _AT_ONCE_S:
            self._client.read_ahead()
            self._drop_if_given_up()

    def finish(self, *, abandoned: bool = False) -> None:
        """The request has been sent. It is `abandoned` if the client did not wait for the whole answer."""
        if self._held_s >= (_AT_ONCE_S if abandoned else _LONG_S):
            self._record(Delay(self._request, self._held_s, "abandoned" if abandoned else "sent"))
        self._began = self._held_s = 0.0

    def _drop_if_given_up(self) -> None:
        ended_at = self._client.ended_at
        if ended_at and (ended_at - self._began > _AT_ONCE_S or self._held_s >= _LONG_S):
            self._record(Delay(self._request, self._held_s, "dropped"))
            self._began = self._held_s = 0.0
            raise ClientGone
