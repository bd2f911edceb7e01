import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic import TypeAdapter

from outlast.core.conversation import Message, ToolResult, UserMessage
from outlast.models.base import CompletionRequest, ToolSpec
from outlast.models.config import Model

SHELL = ToolSpec(
    "shell",
    "Run a command.",
    {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
)
PROMPT = UserMessage(text="Fix the bug.", source="prompt")
_MESSAGES = TypeAdapter(list[Message])


def request(messages=(PROMPT,)):
    return CompletionRequest("Be brief.", messages, [SHELL], "task-1")


def served_by(server, api, name="small", **fields):
    return Model(name, api=api, base_url=server.url, **fields)


async def ask(models, model, messages=(PROMPT,), on_text=lambda text: None, budget=None, **fields):
    return await models.complete(model, replace(request(messages), **fields), on_text, budget)


async def step(models, model, messages, result="ok"):
    """`messages` with the model's reply and an answer to it."""
    reply = (await ask(models, model, messages)).reply
    answers = [ToolResult(call_id=call.id, text=result) for call in reply.calls]
    return [*messages, reply, *(answers or [UserMessage(text="Go on.")])]


def stored(messages):
    """As a restarted worker would read them from a store that sorts keys."""
    return _MESSAGES.validate_json(json.dumps(json.loads(_MESSAGES.dump_json(messages)), sort_keys=True))


def events(*payloads):
    return "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


@contextmanager
def canned(body, status=200, content_type="text/event-stream", name="canned"):
    """A server that always sends `body`: for the quirks of servers that the scripted model does not have."""
    with answering(lambda request: (status, content_type, body), name) as server:
        yield server


@contextmanager
def picky(objection, stream):
    """A server that answers 400 with `objection(request)`, or with `stream` if it has none."""

    def answer(request):
        error = objection(request)
        return (400, "application/json", error) if error else (200, "text/event-stream", stream)

    with answering(answer) as server:
        yield server


@contextmanager
def answering(answer, name="canned"):
    """`answer` goes from a request's body to a status, a content type and a body."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            server.clients.add(self.client_address)
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, content_type, body = answer(server.bodies[-1])
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Server", name)
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.clients = f"http://127.0.0.1:{server.server_port}/v1", [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
