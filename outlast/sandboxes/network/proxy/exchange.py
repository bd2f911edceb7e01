"""One HTTP request and its response, on their way through the proxy."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from inspect import GEN_CLOSED, getgeneratorstate

import h11

from outlast.guest.secrets import Masker
from outlast.sandboxes.network.proxy import masking
from outlast.sandboxes.network.proxy.client import ClientPeer, tunnel
from outlast.sandboxes.network.proxy.streams import Flow, Peer, race
from outlast.sandboxes.network.secrets import Credential, reveal

Headers = list[tuple[bytes, bytes]]

# These headers concern only one connection. h11 adds the ones that the next connection needs.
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
    def __init__(self, client: ClientPeer, server: Peer, before_write: Callable[[], object]) -> None:
        self._client, self._server, self._before_write = client, server, before_write
        self._secrets: list[str] = []
        """The texts to mask in the response: the server may know them, and the sandbox must not see them."""

    def relay(
        self, request: h11.Request, target: bytes, own_headers: Headers, credentials: Sequence[Credential]
    ) -> None:
        """Send the request on and the response back. `own_headers` replace headers of the same name."""
        headers = _forwarded(request)
        if credentials:
            revealed = [(name, reveal(value, credentials)) for name, value in headers]
            self._secrets = masking.secret_texts(credentials, were_sent=revealed != headers)
            # Turn off compression, in WebSockets and in HTTP, since it would hide a secret in the answer.
            headers = _without(revealed, b"sec-websocket-extensions")
            own_headers = [*own_headers, (b"Accept-Encoding", b"identity")]
        headers = [*own_headers, *_without(headers, *(name.lower() for name, _ in own_headers))]
        if self._client.http.they_are_waiting_for_100_continue:
            race(self._client.send(h11.InformationalResponse(status_code=100, headers=[])))

        upload = self._upload(h11.Request(method=request.method, target=target, headers=headers))
        download = self._download(is_head=request.method == b"HEAD")
        race(upload, download)
        if getgeneratorstate(upload) == GEN_CLOSED:
            race(download, self._client.watch())
        else:
            race(upload)
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            tunnel(self._client, self._server, self._before_write, masking.Blanker(self._secrets).feed)

    def _upload(self, request: h11.Request) -> Flow[None]:
        yield from self._server.send(request)
        while isinstance(event := (yield from self._client.receive()), h11.Data):
            try:
                yield from self._server.send(event)
            except OSError:
                return  # A server may answer and hang up before it has read the whole body.
        with suppress(OSError):
            yield from self._server.send(h11.EndOfMessage())

    def _download(self, is_head: bool) -> Flow[None]:
        while isinstance(response := (yield from self._next_head()), h11.InformationalResponse):
            if response.status_code == 101:
                switching = h11.InformationalResponse(
                    status_code=101, reason=b"Switching Protocols", headers=self._headers_of(response)
                )
                yield from self._client.send(switching)
                return
        headers, fields = self._headers_of(response), dict(response.headers)
        encoding = b",".join(value for name, value in response.headers if name == b"content-encoding").lower()
        if not self._secrets or is_head or response.status_code in (204, 304):
            yield from self._stream(response, headers)
        elif not masking.is_compressed(encoding):
            yield from self._stream(response, _without(headers, b"content-length"))
        elif b"content-length" in fields:
            yield from self._send_compressed(response, headers)
        else:
            yield from self._stream(response, _without(headers, b"content-encoding"), masking.Inflater())
        yield from self._client.send(h11.EndOfMessage())

    def _next_head(self) -> Flow[h11.Response | h11.InformationalResponse]:
        head = None
        try:
            head = yield from self._server.receive()
        except h11.RemoteProtocolError:  # To h11, a hang-up in place of a response is a protocol error too.
            if self._server.has_spoken:
                raise
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise ConnectionError("it hung up without an answer")
        return head

    def _stream(
        self, response: h11.Response, headers: Headers, inflater: masking.Inflater | None = None
    ) -> Flow[None]:
        yield from self._send_head(response, headers)
        masker = Masker(self._secrets)
        while isinstance(event := (yield from self._server.receive()), h11.Data):
            yield from self._send_body(
                map(masker.feed, inflater.feed(event.data) if inflater else [event.data])
            )
        if inflater:
            inflater.finish()
        yield from self._send_body([masker.flush()])

    def _send_compressed(self, response: h11.Response, headers: Headers) -> Flow[None]:
        """Pass a compressed body on. Its checksum may matter, so it changes only if it holds a secret."""
        with masking.spool() as original, masking.spool() as masked:
            while isinstance(event := (yield from self._server.receive()), h11.Data):
                original.write(event.data)
            if has_secret := masking.recompress_masked(original, self._secrets, masked):
                headers = _without(headers, b"content-length", b"content-encoding")
                headers += [(b"Content-Length", b"%d" % masked.tell()), (b"Content-Encoding", b"gzip")]
            yield from self._send_head(response, headers)
            yield from self._send_body(masking.chunks(masked if has_secret else original))

    def _send_head(self, response: h11.Response, headers: Headers) -> Flow[None]:
        reason = masking.masked(response.reason, self._secrets)
        return self._client.send(
            h11.Response(status_code=response.status_code, reason=reason, headers=headers)
        )

    def _send_body(self, pieces: Iterable[bytes]) -> Flow[None]:
        for piece in filter(None, pieces):
            yield from self._client.send(h11.Data(data=piece))

    def _headers_of(self, response: h11.Response | h11.InformationalResponse) -> Headers:
        headers = _forwarded(response)
        if not self._secrets:
            return headers
        return [(name, masking.masked(value, self._secrets)) for name, value in headers]


def _forwarded(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    names = {name for name, _ in message.headers}
    headers = _without(message.headers.raw_items(), *_HOP_BY_HOP)
    # With both headers, the two ends could disagree on where the message ends.
    if b"transfer-encoding" in names:
        headers = _without(headers, b"content-length")
    if b"upgrade" in names:
        headers.append((b"Connection", b"Upgrade"))
    return headers


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]
