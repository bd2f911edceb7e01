"""A stand-in for E2B behind the real client: its REST API, and the daemon that runs a sandbox's commands."""

import asyncio
import json
import secrets
import struct
from base64 import b64decode, b64encode
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

import pytest
from aiohttp import web

from outlast.sandboxes.config import Sandbox
from tests.support.stand_in import MISSING, Machine, StandIn, live_variables

API_KEY = "e2b_" + "0" * 40


@contextmanager
def provider_environment(tmp_path, live):
    pytest.importorskip("e2b")
    if live:
        yield live_variables("E2B_", "E2B_API_KEY"), Sandbox(provider="e2b")
        return
    with E2BServer() as server:
        yield server.variables(tmp_path), Sandbox(provider="e2b")


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.response = web.json_response({"code": code or status, "message": message}, status=status)


def _envelope(message, flags=0):
    data = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(data)) + data


class Command:
    """As on E2B, a command outlives its streams, and output that nobody listens to is dropped."""

    def __init__(self, process):
        self.process = process
        self.listeners = set()
        self.ended = asyncio.create_task(self._run())

    async def _run(self):
        await asyncio.gather(self._forward("stdout"), self._forward("stderr"))
        self.publish({"end": {"exitCode": max(await self.process.exit_code, -1), "exited": True}})

    async def _forward(self, name):
        while data := await getattr(self.process, name).read(32768):
            self.publish({"data": {name: b64encode(data).decode()}})

    def publish(self, event):
        for listener in self.listeners:
            listener.put_nowait(event)


class E2BServer(StandIn):
    """With `cube`, it lacks the routes and fields that CubeSandbox lacks, and so needs the older client."""

    def __init__(self, cube=False):
        super().__init__()
        self.cube = cube
        self.policies = []
        """Each request to change a running sandbox's network."""
        self._records = {}
        self._commands = {}

    def variables(self, directory):
        return {
            "E2B_API_KEY": API_KEY,
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_DOMAIN": "localhost",
            "E2B_DEBUG": "false",
            "NO_PROXY": "127.0.0.1,localhost",
        }

    async def listen(self, sock):
        @web.middleware
        async def gate(request, handler):
            await self.arrive(request.match_info.handler.__name__)
            try:
                if "/process.Process/" not in request.path and request.headers.get("X-API-Key") != API_KEY:
                    raise Refusal(401, "Invalid API key")
                if self.cube and request.method == "POST" and request.path.startswith("/v2/"):
                    return web.Response(status=405)
                return await handler(request)
            except Refusal as refusal:
                return refusal.response

        app = web.Application(middlewares=[gate], client_max_size=4 * 2**20)
        for version in ("", "/v2"):
            app.router.add_post(f"{version}/sandboxes", self.create)
            app.router.add_post(f"{version}/sandboxes/{{id}}/connect", self.connect)
        app.router.add_get("/v2/sandboxes", self.list)
        app.router.add_get("/sandboxes/{id}", self.describe)
        app.router.add_delete("/sandboxes/{id}", self.delete)
        app.router.add_post("/sandboxes/{id}/pause", self.pause)
        app.router.add_post("/sandboxes/{id}/timeout", self.set_timeout)
        app.router.add_put("/sandboxes/{id}/network", self.update_network)
        app.router.add_post("/process.Process/Start", self.start)
        app.router.add_post("/process.Process/Connect", self.follow)
        app.router.add_post("/process.Process/SendInput", self.send_input)
        app.router.add_post("/process.Process/SendSignal", self.send_signal)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, sock).start()
        return runner.cleanup

    async def create(self, request):
        body = await request.json()
        self._unless_refused("create", 429)
        if body["templateID"] == MISSING:
            raise Refusal(404, f"template '{MISSING}' not found")
        sandbox_id, now = secrets.token_hex(10), datetime.now(UTC).isoformat()
        machine = Machine(body["metadata"].get("name"), body["templateID"], variables=body.get("envVars"))
        machine.end_in(body["timeout"])
        self.machines[sandbox_id] = machine
        self._records[sandbox_id] = {
            "sandboxID": sandbox_id,
            "templateID": body["templateID"],
            "clientID": "stand-in",
            "envdVersion": "0.6.4",
            "envdAccessToken": secrets.token_hex(8),
            "metadata": body["metadata"],
            "state": "running",
            "startedAt": now,
            "endAt": now,
            "cpuCount": 2,
            "memoryMB": 2048,
            "diskSizeMB": 1024,
        }
        self.created.append(body)
        return web.json_response(self._records[sandbox_id], status=201)

    async def list(self, request):
        wanted = {unquote(key): unquote(value) for key, value in parse_qsl(request.query.get("metadata", ""))}
        found = [
            self._shown(record)
            for key, record in self._records.items()
            if self.machines[key].alive and wanted.items() <= record["metadata"].items()
        ]
        end = int(request.query.get("nextToken", 0)) + 2
        return web.json_response(
            found[end - 2 : end], headers={"x-next-token": str(end)} if found[end:] else {}
        )

    async def update_network(self, request):
        self.policies.append(await request.json())
        return web.Response(status=204)

    async def describe(self, request):
        return web.json_response(self._shown(self._sandbox(request)[1]))

    async def connect(self, request):
        machine, record = self._sandbox(request)
        if record["state"] == "paused":
            self._unless_refused("resume", 500)
            machine.freeze(False)
            record |= {"state": "running", "startedAt": datetime.now(UTC).isoformat()}
        machine.end_in((await request.json())["timeout"])
        return web.json_response(record)

    async def pause(self, request):
        machine, record = self._sandbox(request)
        self._unless_refused("pause", 500)
        if record["state"] == "paused":
            raise Refusal(409, "already paused")
        record["state"] = "paused"
        machine.freeze(True)
        machine.end_in(None)
        for (sandbox_id, _), command in self._commands.items():
            if sandbox_id == record["sandboxID"]:
                command.publish(None)
        return web.Response(status=204)

    async def set_timeout(self, request):
        machine, record = self._sandbox(request)
        if record["state"] == "paused":
            raise Refusal(404, "sandbox not found")
        machine.end_in((await request.json())["timeout"])
        return web.Response(status=204)

    async def delete(self, request):
        machine, _ = self._sandbox(request)
        self._unless_refused("delete", 500)
        machine.kill()
        return web.Response(status=204)

    async def start(self, request):
        body, sandbox_id = json.loads((await request.read())[5:]), self._addressed(request)
        process = await self.machines[sandbox_id].run([body["process"]["cmd"], *body["process"]["args"]])
        if not body.get("stdin"):
            process.stdin.close()
        command = self._commands[sandbox_id, process.pid] = Command(process)
        return await self._stream(request, command)

    async def follow(self, request):
        return await self._stream(request, self._command(request, json.loads((await request.read())[5:])))

    async def send_input(self, request):
        body = await request.json()
        try:
            await self._command(request, body).process.write(b64decode(body["input"]["stdin"]))
        except OSError:
            raise Refusal(500, "error writing to stdin", "internal") from None
        return web.json_response({})

    async def send_signal(self, request):
        pid = self._command(request, await request.json()).process.pid
        killer = await self.machines[self._addressed(request)].run(["sh", "-c", f"kill -9 {pid}"])
        await killer.exit_code
        return web.json_response({})

    async def _stream(self, request, command):
        events = asyncio.Queue()
        events.put_nowait({"start": {"pid": command.process.pid}})
        command.listeners.add(events)
        response = web.StreamResponse(headers={"Content-Type": "application/connect+json"})
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while event := await events.get():
                    await response.write(_envelope({"event": event}))
                    if "end" in event:
                        break
                ending = {} if event else {"error": {"code": "canceled", "message": "sandbox paused"}}
                await response.write(_envelope(ending, flags=2))
        finally:
            command.listeners.remove(events)
        return response

    def _shown(self, record):
        return record if self.cube else record | {"pausedRetentionSeconds": None, "expiresAt": None}

    def _unless_refused(self, action, status):
        if action in self.refuse:
            raise Refusal(status, f"failed to {action} sandbox")

    def _sandbox(self, request):
        machine = self.machines.get(request.match_info["id"])
        if not (machine and machine.alive):
            raise Refusal(404, "sandbox not found")
        return machine, self._records[request.match_info["id"]]

    def _addressed(self, request):
        sandbox_id = request.headers["E2b-Sandbox-Id"]
        if not self.machines[sandbox_id].alive or self._records[sandbox_id]["state"] != "running":
            raise Refusal(502, "The sandbox was not found")
        if request.headers.get("X-Access-Token") != self._records[sandbox_id]["envdAccessToken"]:
            raise Refusal(401, "invalid access token", "unauthenticated")
        return sandbox_id

    def _command(self, request, body):
        command = self._commands.get((self._addressed(request), body["process"]["pid"]))
        if not command or command.ended.done():
            raise Refusal(404, "process not found", "not_found")
        return command
