"""The scripted model's HTTP side: a thread for each connection, so that scripts may block."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from itertools import repeat
from typing import Any

from outlast.testing.answers import Answer, Event
from outlast.testing.turns import HttpError, Turn

Respond = Callable[[str, dict[str, str], bytes], tuple[Turn, Answer | None]]
"""From a path, headers and a body to a turn and, unless that is an error, its answer."""

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    529: "overloaded_error",
}


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, port: int, respond: Respond) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.respond = respond
        self.accepted = 0
        self._open: set[socket.socket] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="scripted-model", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while not self._stopping.is_set():
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.accepted += 1
        self._open.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._open.discard(request)
        super().close_request(request)

    def wait(self, until: float | threading.Event) -> None:
        if isinstance(until, threading.Event):
            while not until.wait(0.5) and not self._stopping.is_set():
                pass
        elif until:
            self._stopping.wait(until)

    def stop(self) -> None:
        self._stopping.set()
        socket.create_connection(self.socket.getsockname()).close()  # Wakes the accepting thread.
        self._thread.join()
        self.server_close()
        for connection in self._open.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 64 * 1024
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # Tests kill clients on purpose.
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError):
            super().finish()

    def do_GET(self) -> None:
        self._send_json(200, {"object": "list", "data": []}, {})

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items()}
        turn, answer = self.server.respond(path := self.path.partition("?")[0], headers, raw)
        self.server.wait(turn.wait)
        if turn.error:
            self._send_error(turn.error, is_anthropic=path.endswith("/messages"))
        elif answer and answer.request.body.get("stream"):
            self._stream(answer)
        elif answer and turn.drop_after is None:
            self._send_json(200, answer.body(), {})
        else:
            self.close_connection = True

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, status: int, body: object, headers: dict[str, str]) -> None:
        data = json.dumps(body).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": str(len(data)), **headers})
        self.wfile.write(data)

    def _send_error(self, error: HttpError, *, is_anthropic: bool) -> None:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        body: dict[str, Any]
        if is_anthropic:
            kind = error.code or _ANTHROPIC_ERRORS.get(error.status, kind)
            body = {"type": "error", "error": {"type": kind, "message": error.message}}
        else:
            body = {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}
        self._send_json(error.status, body, dict(error.headers))

    def _stream(self, answer: Answer) -> None:
        turn, sent = answer.turn, 0
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        pending: list[str] = []
        for event, is_text in _without_end(answer) if turn.is_endless else answer.events():
            name = f"event: {event['type']}\n" if "type" in event else ""
            pending.append(f"{name}data: {json.dumps(event)}\n\n")
            sent += is_text
            if turn.drop_after is not None and sent >= min(turn.drop_after, len(turn.chunks)):
                self._send_events(pending)
                self.close_connection = True
                return
            if is_text and (turn.pause or turn.is_endless):
                self._send_events(pending)
                self.wfile.flush()
                self.server.wait(turn.pause)
        if answer.request.api == "chat":
            pending.append("data: [DONE]\n\n")
        self._send_events(pending)
        self.wfile.write(b"0\r\n\r\n")

    def _send_events(self, pending: list[str]) -> None:
        data = "".join(pending).encode()
        pending.clear()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _without_end(answer: Answer) -> Iterator[Event]:
    events = list(answer.events())
    last_text = max((index for index, (_, is_text) in enumerate(events) if is_text), default=0)
    yield from events[:last_text]
    yield from repeat((events[last_text][0], True))
