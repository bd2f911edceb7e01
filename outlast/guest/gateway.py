"""The loopback server that a harness takes for its model's API, and for the MCP server of the agent's tools.

It answers nothing by itself. A model request waits until the worker has brought a reply. The agent's tools
have already run on the worker by the time that the harness calls them, so their results are only looked up.
"""

from __future__ import annotations

import json
import os
import queue
import socket
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from .wire import MAX_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .wire import Message

MCP_VERSION = "2025-06-18"
NO_RESULT = {"content": [{"type": "text", "text": "Only the model can call this tool."}], "isError": True}


class WaitingRequest:
    def __init__(self, peer: socket.socket, headers: dict[str, str], body: bytes) -> None:
        self.headers, self.body = headers, body
        self.answers: queue.SimpleQueue[tuple[int, str, str]] = queue.SimpleQueue()
        self._peer = peer

    def answer(self, status: int, content_type: str, body: str) -> None:
        self.answers.put((status, content_type, body))

    def is_abandoned(self) -> bool:
        try:
            return self._peer.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
        except OSError as error:
            return not isinstance(error, BlockingIOError)


class Gateway(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.model_path = ""
        self.tools: list[Message] = []
        self.results: list[Message] = []
        """Tool results for the last reply's calls. Each has the call's `id`, a `name` and a `result`."""
        self.waiting: deque[WaitingRequest] = deque()
        self.arrived, self._arriving = os.pipe()  # `arrived` becomes readable when a request arrives.
        threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def add(self, request: WaitingRequest) -> None:
        self.waiting.append(request)
        os.write(self._arriving, b".")

    def refuse_waiting(self) -> None:
        while self.waiting:
            self.waiting.popleft().answer(503, "application/json", _error("The harness has ended."))

    def answer_mcp(self, method: str, params: Message) -> Message:
        if method == "initialize":
            about = {"name": "outlast", "version": "1"}
            return {
                "result": {"protocolVersion": MCP_VERSION, "capabilities": {"tools": {}}, "serverInfo": about}
            }
        if method == "tools/list":
            return {"result": {"tools": self.tools}}
        if method == "tools/call":
            return {"result": self._result(params)}
        return (
            {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "No such method"}}
        )

    def _result(self, call: Message) -> Message:
        """Take the result of a tool call.

        Each harness puts the call's id in `_meta` under a different key. With no id, the tool's first result
        is taken.
        """
        candidates = [each for each in self.results if each["name"] == call.get("name")]
        named = [each for each in candidates if each["id"] in (call.get("_meta") or {}).values()]
        if not candidates:
            return NO_RESULT
        found = (named or candidates)[0]
        self.results.remove(found)
        return dict(found["result"])

    def handle_error(self, *_: object) -> None:
        """Print nothing. Any command can send nonsense to this server, or hang up on it."""


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    server: Gateway

    def do_GET(self) -> None:
        self._send(405 if self.path == "/mcp" else 404, "application/json", _error("Send a POST request."))

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if not length.isdigit() or int(length) > MAX_REQUEST_BYTES:
            problem = f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES:,}."
            return self._send(413, "application/json", _error(problem))
        body, path = self.rfile.read(int(length)), self.path.partition("?")[0]
        if path == "/mcp":
            return self._serve_mcp(json.loads(body))
        if path != self.server.model_path:
            return self._send(404, "application/json", _error(f"Only {self.server.model_path} is served."))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.add(request := WaitingRequest(self.connection, headers, body))
        return self._send(*request.answers.get())

    def _serve_mcp(self, message: Message) -> None:
        if "id" not in message:
            return self._send(202, "application/json", "")
        answer = self.server.answer_mcp(message["method"], message.get("params") or {})
        return self._send(
            200, "application/json", json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer})
        )

    def _send(self, status: int, content_type: str, body: str) -> None:
        data = body.encode(errors="replace")
        with suppress(OSError):
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


def _error(message: str) -> str:
    return json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": message}})
