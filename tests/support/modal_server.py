"""A stand-in for Modal behind the real client: its control plane and command router, over gRPC."""

import asyncio
import base64
import json
import re
import secrets
import time
from contextlib import contextmanager
from types import SimpleNamespace

from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from outlast.sandboxes.config import Sandbox
from tests.support.stand_in import MISSING, Machine, StandIn, live_variables

TOKEN_ID, TOKEN_SECRET = "ak-stand-in", "as-stand-in"
UNSTARTABLE = "cannot-start"
"""An image that builds, and whose sandbox fails to start."""
_MAX_MESSAGE = 4 * 2**20
_TAG = re.compile(r"[\w.-]{1,63}", re.ASCII)


@contextmanager
def provider_environment(tmp_path, live):
    if live:
        yield live_variables("MODAL_", "MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET"), Sandbox(provider="modal")
        return
    with ModalServer() as server:
        yield server.variables(tmp_path), Sandbox(provider="modal")


def _jwt():
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + 86400}).encode()).decode()
    return f"e30.{claims.rstrip('=')}.unsigned"


class Output:
    """A process's stream, which can be read again from any offset."""

    def __init__(self, reader):
        self._reader = reader
        self._data = bytearray()
        self._filling = asyncio.Lock()

    async def read(self, offset):
        async with self._filling:
            if offset == len(self._data):
                self._data += await self._reader.read(2**18)
        return bytes(self._data[offset : offset + 2**18])


class ModalServer(StandIn):
    """Methods named as RPCs serve them. A bucket mount is recorded, and shows as an empty directory."""

    def __init__(self):
        super().__init__()
        self.images = {}
        self.secrets = {}
        self.policies = []
        """Each request to change a running sandbox's network."""
        self.delays_answer = False
        """While set, a sandbox is made but its creator does not hear of it."""
        self._definitions = {}
        self._execs = {}

    def variables(self, directory):
        return {
            "MODAL_SERVER_URL": self.url,
            "MODAL_TOKEN_ID": TOKEN_ID,
            "MODAL_TOKEN_SECRET": TOKEN_SECRET,
            "MODAL_DISABLE_API_PROXY": "1",
            "MODAL_CONFIG_PATH": str(directory / "absent.toml"),
        }

    async def listen(self, sock):
        server = Server([self])
        await server.start(sock=sock)

        async def stop():
            server.close()

        return stop

    def __mapping__(self):
        services = [*api.DESCRIPTOR.services_by_name.values(), *router.DESCRIPTOR.services_by_name.values()]
        return {
            f"/{service.full_name}/{method.name}": self._handler(method, service.file is api.DESCRIPTOR)
            for service in services
            for method in service.methods
            if hasattr(self, method.name)
        }

    def _handler(self, method, needs_token):
        serve, reply = getattr(self, method.name), GetMessageClass(method.output_type)

        async def handle(stream):
            request = await stream.recv_message()
            await self.arrive(method.name)
            if needs_token and stream.metadata.get("x-modal-token-secret") != TOKEN_SECRET:
                raise GRPCError(Status.UNAUTHENTICATED, "Token not found")
            if request.ByteSize() > _MAX_MESSAGE:
                raise GRPCError(Status.RESOURCE_EXHAUSTED, "Message too large")
            if method.server_streaming:
                async for fields in serve(request):
                    await stream.send_message(reply(**fields))
            else:
                await stream.send_message(reply(**await serve(request) or {}))

        cardinality = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
        return Handler(handle, cardinality, GetMessageClass(method.input_type), reply)

    async def AuthTokenGet(self, request):
        return {"token": _jwt()}

    async def AppGetOrCreate(self, request):
        return {"app_id": f"ap-{request.app_name}"}

    async def EnvironmentGetOrCreate(self, request):
        settings = {"image_builder_version": "2025.06"}
        return {"environment_id": "en-main", "metadata": {"name": "main", "settings": settings}}

    async def ImageGetOrCreate(self, request):
        image_id = f"im-{len(self.images)}"
        self.images[image_id] = list(request.image.dockerfile_commands)
        if self._image(image_id) == MISSING:
            result = {"status": api.GenericResult.GENERIC_STATUS_FAILURE, "exception": "manifest\nunknown"}
            return {"image_id": image_id, "result": result}
        return {"image_id": image_id, "result": {"status": api.GenericResult.GENERIC_STATUS_SUCCESS}}

    async def SecretGetOrCreate(self, request):
        secret_id = f"st-{len(self.secrets)}"
        self.secrets[secret_id] = dict(request.env_dict)
        return {"secret_id": secret_id}

    async def SandboxCreate(self, request):
        if request.definition.resources.gpu_config.gpu_type not in ("", "T4", "A100", "H100"):
            raise GRPCError(Status.INVALID_ARGUMENT, "Unknown GPU type")
        # The client tells the older kind of sandbox, which alone has GPUs, by the shape of its id.
        return {"sandbox_id": self._create(request, f"sb-{secrets.token_hex(11)}")}

    async def SandboxCreateV2(self, request):
        sandbox_id = self._create(request, f"sb-01{secrets.token_hex(12).upper()}")
        while self.delays_answer:
            await asyncio.sleep(0.01)
        access = await self.TaskGetCommandRouterAccess(request)
        return {"sandbox_id": sandbox_id, "task_id": sandbox_id, "command_router_access": access}

    def _create(self, request, sandbox_id):
        definition = request.definition
        if "create" in self.refuse:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "No capacity")
        if definition.name in self.running():
            raise GRPCError(Status.ALREADY_EXISTS, "A running sandbox has that name")
        if not all(_TAG.fullmatch(tag.tag_name) and _TAG.fullmatch(tag.tag_value) for tag in request.tags):
            raise GRPCError(Status.INVALID_ARGUMENT, "Invalid tag")
        layout = ["--dir", definition.workdir, "--chdir", definition.workdir]
        for mount in definition.cloud_bucket_mounts:
            layout += ["--tmpfs", mount.mount_path, *["--remount-ro", mount.mount_path] * mount.read_only]
        variables = {
            name: value for each in definition.secret_ids for name, value in self.secrets[each].items()
        }
        machine = Machine(definition.name, self._image(definition.image_id), layout, variables)
        machine.end_in(definition.timeout_secs)
        if self._image(definition.image_id) == UNSTARTABLE:
            machine.kill()
        self.machines[sandbox_id], self._definitions[sandbox_id] = machine, request
        self.created.append(request)
        return sandbox_id

    async def SandboxGetByName(self, request):
        return {"sandbox": {"sandbox": {"id": self._id_of(request.app_name, request.name)}}}

    async def SandboxGetFromName(self, request):
        return {"sandbox_id": self._id_of(request.app_name, request.sandbox_name)}

    async def SandboxListPage(self, request):
        found = [
            {"sandbox": {"id": sandbox_id}}
            for sandbox_id, made in self._live(request.app_id)
            if all(tag in made.tags for tag in request.tags)
        ]
        end = int(request.page_token or 0) + 2
        return {"sandboxes": found[end - 2 : end], "next_page_token": str(end) if found[end:] else ""}

    async def SandboxSetOutboundPolicyV2(self, request):
        definition = self._definitions[request.sandbox_id].definition
        if definition.network_access.network_access_type == api.NetworkAccess.BLOCKED:
            raise GRPCError(Status.INVALID_ARGUMENT, "The sandbox was created with block_network")
        if request.outbound_policy.tls_decryption != definition.outbound_policy.tls_decryption:
            raise GRPCError(Status.INVALID_ARGUMENT, "TLS decryption is fixed at creation")
        self.policies.append(request)

    async def SandboxTagsGet(self, request):
        return {"tags": self._definitions[request.sandbox_id].tags}

    async def SandboxGetTaskId(self, request):
        return {"task_id": request.sandbox_id}

    async def TaskGetCommandRouterAccess(self, request):
        return {"url": self.url, "jwt": _jwt()}

    async def SandboxGetStatus(self, request):
        status = api.SandboxStatus
        if self.machines[request.sandbox_id].alive:
            return {"status": {"state": status.STATE_READY}}
        failed = self._image(self._definitions[request.sandbox_id].definition.image_id) == UNSTARTABLE
        reason = status.TERMINATION_REASON_START_FAILED if failed else status.TERMINATION_REASON_PREEMPTED
        return {"status": {"state": status.STATE_TERMINATED, "termination_reason": reason}}

    async def SandboxTerminate(self, request):
        if "delete" in self.refuse:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "Try again later")
        self.machines[request.sandbox_id].kill()

    async def SandboxWait(self, request):
        if not self.machines[request.sandbox_id].alive:
            return {"result": {"status": api.GenericResult.GENERIC_STATUS_TERMINATED}}
        return None

    SandboxTagsGetV2 = SandboxTagsGet
    SandboxGetTaskIdV2 = SandboxGetTaskId
    SandboxGetCommandRouterAccess = TaskGetCommandRouterAccess
    SandboxTerminateV2 = SandboxTerminate
    SandboxWaitV2 = SandboxWait

    async def TaskExecStart(self, request):
        process = await self._machine(request).run(request.command_args)
        outputs = {
            router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT: Output(process.stdout),
            router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDERR: Output(process.stderr),
        }
        self._execs[request.exec_id] = SimpleNamespace(process=process, outputs=outputs, written=0)

    async def TaskExecStdinWrite(self, request):
        self._machine(request)
        run = self._execs[request.exec_id]
        fresh = request.data[run.written - request.offset :]
        run.written += len(fresh)
        try:
            await run.process.write(fresh)
        except OSError:
            raise GRPCError(Status.FAILED_PRECONDITION, "Stdin is closed") from None
        if request.eof:
            run.process.stdin.close()

    async def TaskExecStdioRead(self, request):
        output, offset = self._execs[request.exec_id].outputs[request.file_descriptor], request.offset
        while data := await output.read(offset):
            offset += len(data)
            yield {"data": data}
        self._machine(request)

    async def TaskExecWait(self, request):
        code = await asyncio.shield(self._execs[request.exec_id].process.exit_code)
        return {"code": code} if code >= 0 else {"signal": -code}

    def _image(self, image_id):
        return self.images[image_id][0].removeprefix("FROM ")

    def _live(self, app_id):
        definitions = self._definitions.items()
        return [
            (key, made) for key, made in definitions if made.app_id == app_id and self.machines[key].alive
        ]

    def _id_of(self, app_name, name):
        for sandbox_id, made in self._live(f"ap-{app_name}"):
            if made.definition.name == name:
                return sandbox_id
        raise GRPCError(Status.NOT_FOUND, "No running sandbox has that name")

    def _machine(self, request):
        if not self.machines[request.task_id].alive:
            raise GRPCError(Status.NOT_FOUND, "The sandbox has finished")
        return self.machines[request.task_id]
