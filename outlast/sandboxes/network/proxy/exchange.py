"""One HTTP request and its response, on their way through the proxy."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import h11

from outlast.guest.secrets import Masker, spellings
from outlast.sandboxes.network.proxy.streams import Peer, tunnel
from outlast.sandboxes.network.secrets import Credential, reveal

Headers = list[tuple[bytes, bytes]]

# They concern one connection, and h11 adds what the next one needs.
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"expect", b"te"}
# Queries that are sent as POST: a git fetch, and the audit that npm makes with every install.
_READING_POST = re.compile(rb"[^?]*(/git-upload-pack|/-/npm/v1/security/(advisories/bulk|audits(/quick)?))")
_MAKES_A_WRITE = {b"upgrade", b"x-http-method-override", b"x-http-method", b"x-method-override"}


def only_reads(request: h11.Request) -> bool:
    if any(name in _MAKES_A_WRITE for name, _ in request.headers):
        return False
    if request.method == b"POST":
        return bool(_READING_POST.fullmatch(request.target))
    return request.method in (b"GET", b"HEAD", b"OPTIONS")


class ProxiedExchange:
    def __init__(self, client: Peer, server: Peer, before_write: Callable[[], None]) -> None:
        self._client, self._server, self._before_write = client, server, before_write
        self._revealed: list[str] = []
        """What the server is told and the sandbox must not see, should the server send it back."""

    def relay(
        self, request: h11.Request, target: bytes, own_headers: Headers, credentials: Sequence[Credential]
    ) -> None:
        """`own_headers` replace those of the same name."""
        headers = self._with_secrets(_forwarded(request), credentials)
        if self._revealed:
            own_headers = [*own_headers, (b"Accept-Encoding", b"identity")]  # Or it could not be masked.
        headers = [*own_headers, *_without(headers, *(name.lower() for name, _ in own_headers))]
        self._server.send(h11.Request(method=request.method, target=target, headers=headers))
        self._send_body()
        self._relay_response(has_body=request.method != b"HEAD")

    def _with_secrets(self, headers: Headers, credentials: Sequence[Credential]) -> Headers:
        if not credentials:
            return headers
        sent = [(name, reveal(value, credentials)) for name, value in headers]
        if changed := [value for name, value in sent if (name, value) not in headers]:
            self._revealed += [
                value.split()[-1].decode() for value in changed if value[:6].lower() == b"basic "
            ]
            self._revealed += [each for credential in credentials for each in spellings(credential.value)]
        return sent

    def _send_body(self) -> None:
        if self._client.http.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := self._client.receive(), h11.Data):
            try:
                self._server.send(event)
            except OSError:
                return  # A server may answer and hang up before it has read the whole body.
        with suppress(OSError):
            self._server.send(h11.EndOfMessage())

    def _relay_response(self, has_body: bool) -> None:
        while isinstance(response := self._server.receive(), h11.InformationalResponse):
            if response.status_code == 101:
                return self._switch_protocols(response)
        if not isinstance(response, h11.Response):
            raise ConnectionError("it hung up without an answer")
        headers = self._masked(_forwarded(response))
        if self._revealed and has_body:
            headers = _without(headers, b"content-length")
        reason = self._mask(response.reason)
        self._client.send(h11.Response(status_code=response.status_code, reason=reason, headers=headers))
        masker = Masker(self._revealed)
        while isinstance(event := self._server.receive(), h11.Data):
            self._send_data(masker.feed(event.data))
        self._send_data(masker.flush())
        return self._client.send(h11.EndOfMessage())

    def _switch_protocols(self, response: h11.InformationalResponse) -> None:
        headers = self._masked(_forwarded(response))
        self._client.send(h11.InformationalResponse(status_code=101, headers=headers))
        tunnel(
            self._client.socket,
            self._server.socket,
            self._before_write,
            from_client=self._client.http.trailing_data[0],
            from_server=self._server.http.trailing_data[0],
        )

    def _send_data(self, data: bytes) -> None:
        if data:
            self._client.send(h11.Data(data=data))

    def _masked(self, headers: Headers) -> Headers:
        return [(name, self._mask(value)) for name, value in headers] if self._revealed else headers

    def _mask(self, text: bytes) -> bytes:
        masker = Masker(self._revealed)
        return masker.feed(text) + masker.flush()


def _forwarded(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    names = {name for name, _ in message.headers}
    headers = _without(message.headers.raw_items(), *_HOP_BY_HOP)
    if b"transfer-encoding" in names:  # With both, the two ends could disagree on where the message ends.
        headers = _without(headers, b"content-length")
    if b"upgrade" in names:
        headers.append((b"Connection", b"Upgrade"))
    return headers


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]
