"""The compose file is valid and safe, and its own commands work. No image is pulled."""

import asyncio
import re
import socket
import ssl
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import pairwise

import httpx2
import pytest

from outlast.client.maintenance import check, gc
from outlast.core.errors import OutlastError
from outlast.storage.stores import open_store
from outlast.temporal import embedded
from outlast.testing import call, say
from tests.operations.compose import FILLED_IN, Service, config, s3_server, services, temporal_settings
from tests.stores import test_contract
from tests.support.deployment import ROOT
from tests.support.servers import free_port

JOBS = {"temporal-schema", "temporal-namespace", "s3-bucket"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("seaweedfs")) as swaps:
        yield swaps


@pytest.fixture
def store(s3, monkeypatch, tmp_path):
    env = Service(services()["s3-bucket"], s3, tmp_path).env
    for name in filter(re.compile("AWS_").match, env):
        monkeypatch.setenv(name, env[name])
    return open_store(f"s3://outlast/{uuid.uuid4().hex}")


# SeaweedFS keeps folders as things of their own. Outlast reads no folder as an object, and relies on the
# order of a listing only among numbered keys in one folder: the test after the contract holds that much.
DIFFERS = {
    "test_objects_are_written_replaced_and_deleted": "SeaweedFS answers GET on a folder with an empty object",
    "test_lists_are_in_order_of_key": "SeaweedFS lists a/b before a-b",
}


def held_to(name, test):
    if name not in DIFFERS:
        return staticmethod(test)

    @pytest.mark.xfail(reason=DIFFERS[name], raises=AssertionError, strict=True)
    def differs(store):
        test(store)

    return staticmethod(differs)


TestStoreContract = type(
    "TestStoreContract",
    (),
    {name: held_to(name, test) for name, test in vars(test_contract).items() if name.startswith("test_")},
)
pytest.mark.acceptance(TestStoreContract)


def test_one_folder_lists_in_order_and_its_objects_are_replaced_and_deleted(store):
    keys = [f"t/steps/{number:010d}" for number in (8, 9, 10, 11)]
    for key in [*reversed(keys), keys[0], "t/steps-beside"]:
        store.put(key, key.encode())
    assert [found.key for found in store.list("t/steps/")] == keys
    assert [(found.key, found.size) for found in store.list("t/steps/", limit=1)] == [(keys[0], len(keys[0]))]
    store.put(keys[0], b"")
    store.delete([*keys[1:], "never/there"])
    assert [store.get(key) for key in keys] == [b"", None, None, None]


def test_the_store_asks_for_its_key(store, monkeypatch):
    assert httpx2.get(f"{store.client.meta.endpoint_url}/outlast/store/outlast.json").status_code == 403
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(OutlastError, match="refused"):
        open_store(store.url).get("outlast.json")


def test_the_stores_grpc_port_serves_nobody_and_no_sandbox_may_be_given_the_store(s3):
    address, tls = ("127.0.0.1", int(s3["18333"])), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.set_alpn_protocols(["h2"])
    with socket.create_connection(address, timeout=30) as plain, suppress(ConnectionResetError):
        plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert plain.recv(100) == b"", "a gRPC server answers with its settings"
    with socket.create_connection(address, timeout=1) as connection, pytest.raises(OSError):
        tls.wrap_socket(connection)

    reserved = services()["worker"]["environment"]["OUTLAST_RESERVED_HOSTS"].split(",")
    on_its_network = {name for name, service in services().items() if "default" in service["networks"]}
    assert set(reserved) == on_its_network - JOBS - {"worker"}


def test_temporal_has_the_embedded_servers_settings_and_fairness(tmp_path):
    command = embedded.command(tmp_path / "temporal.db", 1, 2)
    tuned = dict(value.split("=") for flag, value in pairwise(command) if flag == "--dynamic-config-value")
    assert temporal_settings() == tuned | {"matching.enableFairness": "true"}


@pytest.mark.parametrize("unset", sorted(FILLED_IN.keys() - {"OPENAI_API_KEY"}))
def test_no_secret_has_a_default(unset):
    done = config(**{name: value for name, value in FILLED_IN.items() if name != unset})
    assert done.returncode and unset in done.stderr


def test_one_model_key_is_enough_and_the_other_stays_empty():
    variables = services(OPENAI_API_KEY="", ANTHROPIC_API_KEY="sk-made-up")["worker"]["environment"]
    assert (variables["OPENAI_API_KEY"], variables["ANTHROPIC_API_KEY"]) == ("", "sk-made-up")


def test_images_are_pinned_ports_are_on_loopback_and_nothing_is_privileged():
    assert re.search(r"(?m)^ARG BASE=python:\d+\.\d+\.\d+", (ROOT / "Dockerfile").read_text())
    for name, service in services().items():
        assert "build" in service or re.fullmatch(r".+:\d+(\.\d+)+", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert ("healthcheck" in service) == (name not in JOBS)
        assert not {"privileged", "cap_add", "network_mode", "pid"} & service.keys()
        assert all(volume["type"] == "volume" or volume["read_only"] for volume in service.get("volumes", ()))
        assert "docker.sock" not in str(service)
    assert not {"ports", "container_name", "hostname"} & services()["worker"].keys(), "it could not be scaled"


@pytest.mark.acceptance
async def test_our_services_run_a_task_with_their_own_commands(deployment, s3, tmp_path):
    (tmp_path / "agents.py").write_text("from outlast import Agent\n\nmine = Agent('mine')\n")
    port = deployment.temporal.port
    probe = f"echo made > out.txt; (: > /dev/tcp/127.0.0.1/{port}) 2>/dev/null || echo no Temporal"
    model = deployment.script([call("shell", command=f"bash -c '{probe}'"), say("Done.")])
    defined, desk = services(OUTLAST_APP="agents.py"), free_port()
    swaps = {**s3, "temporal:7233": deployment.temporal.address, "https://api.openai.com/v1": model.url}

    def service(name):
        return Service(defined[name], {**swaps, "9464": str(free_port()), "8765": str(desk)}, tmp_path)

    # Each job runs again at every start.
    for job in ("temporal-namespace", "temporal-namespace", "s3-bucket"):
        await asyncio.to_thread(service(job).run)
    with ExitStack() as stack:
        worker, _ = [stack.enter_context(service(name).up()) for name in ("worker", "desk")]
        token = FILLED_IN["OUTLAST_TOKENS"].partition(":")[2]
        headers = {"Authorization": f"Bearer {token}"}
        deployment.setenv(**service("desk").env, OUTLAST_TASK_QUEUE="outlast")

        status = await deployment.client.run("Make a file.")
        assert (status.state, status.agent) == ("completed", "mine")
        assert "no Temporal" in model.requests[-1].last_result
        assert await deployment.text(status.id, "out.txt") == "made\n"
        shown = httpx2.get(f"http://127.0.0.1:{desk}/api/task?id={status.id}", headers=headers, timeout=30)
        assert shown.json()["result"] == "Done."
        assert (await check(deployment.client)).problems == []
        assert (await gc(deployment.client, timedelta(0), dry_run=False)).tasks == [status.id]
        assert list(deployment.client.store.list("tasks/")) == []
        worker.terminate()
        assert worker.wait(40) == 0
