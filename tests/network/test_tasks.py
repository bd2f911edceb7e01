"""The network through whole tasks, against servers on loopback."""

import os
import shutil
import threading

import pytest

from outlast import Agent, OutlastError, Sandbox, Secret, request_network
from outlast.agents.prompts import OUTCOME_UNKNOWN
from outlast.sandboxes.network.control import Proxy
from outlast.sandboxes.network.reserved import reserving_desk
from outlast.testing import call
from tests.support import docker
from tests.support.waiting import until, until_async

VALUE = "ghp_0123456789abcdefSECRET"
WITH_TOKEN = '-H "Authorization: Bearer $TOKEN"'


def shell(command):
    return call("shell", command=command)


def fetch(server, options=""):
    return f"curl -sS {options} {server.url}/; echo"


def told(result):
    return "\n".join([result.text, *result.notices])


def marks(deployment):
    return [*deployment.directory.glob("store/**/calls/*.mark")]


async def test_a_list_a_secret_and_a_grant(deployment, provider, new_server):
    api = new_server(lambda request: request.headers["Authorization"].encode(), tls=True)
    own_loopback, unlisted = new_server(address="127.0.0.1"), new_server(address="127.0.0.3")
    deployment.setenv(TOKEN=VALUE + "\n")
    deployment.script(
        [
            shell(f"{fetch(api, WITH_TOKEN)}; {fetch(own_loopback)}; env"),
            shell(f"sleep 600 >/dev/null 2>&1 & echo $! >/dev/shm/pid; {fetch(unlisted)}"),
            call("request_network", hosts=[deployment.temporal.address], reason="To approve."),
            call("request_network", hosts=[unlisted.host], reason="To install."),
            shell(f"kill -0 $(cat /dev/shm/pid) && {fetch(unlisted)}"),
            call("request_network", hosts=["127.0.0.4:81"], reason="To wait."),
            shell(f"{fetch(unlisted)}; {fetch(own_loopback)}") + call("handoff", agent="sealed"),
            shell(f"{fetch(unlisted)}"),
            "Done.",
        ]
    )
    coder = Agent(
        "coder",
        tools=[request_network],
        sandbox=Sandbox(network=[api.host, own_loopback.host], ca_certificates=[api.ca]),
        secrets=[Secret("TOKEN", hosts=[api.host])],
        handoffs=["sealed"],
    )
    await deployment.serve(coder, Agent("sealed"))
    client = deployment.client
    task = await client.start("Work.")
    [approval] = await deployment.approvals(task)
    assert approval.arguments["hosts"] == [unlisted.host]
    await client.approve(task, approval.id)
    status = await deployment.until(task, lambda now: now.approvals and now.approvals[0].id != approval.id)
    await deployment.destroy_sandboxes()
    if provider == "docker":
        docker.engine().containers.get(f"outlast-{status.sandbox.name}").kill()
    await client.reject(task, status.approvals[0].id)
    assert (await client.wait(task)).state == "completed"

    first, refused, never, _, granted, _, restored, _, sealed = map(told, await deployment.results(task))
    assert first.startswith("Bearer [secret]\nhello\n") and "TOKEN=outlast-placeholder" in first
    assert api.received[0].headers["Authorization"] == f"Bearer {VALUE}"
    assert f"- {unlisted.host}: it is not listed" in refused and "request_network" in refused
    assert "cannot be granted" in never and "Temporal" in never
    assert granted == "hello\n" and restored.startswith("hello\nhello\n") and "new sandbox" in restored
    assert "hello" not in sealed and len(unlisted.received) == 2
    for root in (deployment.home, deployment.directory):
        assert not [
            path for path in root.rglob("*") if path.is_file() and VALUE.encode() in path.read_bytes()
        ]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_an_interrupted_command_runs_again_only_if_it_only_read(deployment, new_server, method):
    marked_on_arrival, go = [], threading.Event()

    def respond(request):
        marked_on_arrival.append(bool(marks(deployment)))
        return go.wait(60) and b"answered"

    web = new_server(respond, tls=True)
    deployment.script([shell("echo no host"), shell(fetch(web, f"-X {method}")), "Done."])
    await deployment.serve(Agent("coder", sandbox=Sandbox(network=[web.host], ca_certificates=[web.ca])))
    task = await deployment.client.start("Work.")
    await until_async(lambda: marked_on_arrival)
    await deployment.destroy_sandboxes()
    go.set()
    status = await deployment.client.wait(task)

    _, result = await deployment.results(task)
    if method == "GET":
        assert (result.text, marked_on_arrival, status.warnings) == ("answered\n", [False, False], [])
    else:
        assert (result.text, marked_on_arrival) == (OUTCOME_UNKNOWN, [True])


async def test_setup_and_background_processes_have_the_network_too(deployment, new_server):
    web = new_server()

    def after_a_write_in_the_background(request):
        [sandbox] = deployment.home.glob("sandboxes/outlast-*")
        (sandbox / "tmp/go").touch()
        until(lambda: "PUT /" in web.requests)
        return "Done."

    background = f"(until [ -e /tmp/go ]; do sleep 0.02; done; {fetch(web, '-X PUT')}) >/dev/null 2>&1 &"
    deployment.script([shell(background), after_a_write_in_the_background])
    await deployment.serve(Agent("coder", sandbox=Sandbox(network=[web.host], setup=[fetch(web, "-X POST")])))
    assert (await deployment.client.run("Work.")).result == "Done."
    assert web.requests == ["POST /", "PUT /"]


async def test_an_open_network_reaches_a_private_address_only_if_it_is_named(
    deployment, provider, new_server
):
    if provider == "local" and not (shutil.which("slirp4netns") and os.access("/dev/net/tun", os.W_OK)):
        pytest.skip("an open network needs slirp4netns and /dev/net/tun")
    named, other = new_server(), new_server()
    raw = f"exec 3<>/dev/tcp/{named.host.replace(':', '/')}; printf 'BREW / HTTP/1.0\\n\\n' >&3; head -1 <&3"
    deployment.script([shell(f"{fetch(named)}; {fetch(other)}; {raw}; cat /proc/net/route"), "Done."])
    await deployment.serve(Agent("coder", sandbox=Sandbox(network=["*", named.host])))
    status = await deployment.client.run("Work.")

    [result] = map(told, await deployment.results(status.id))
    assert result.startswith("hello\n") and f"- {other.host}: it is private" in result
    assert "HTTP/1.1 501" in result, "what is not HTTP reaches the named port"
    assert "\t00000000\t" in result, "there is a default route"
    assert other.received == []


async def test_a_worker_does_not_start_with_a_policy_that_cannot_be_held(deployment):
    deployment.script("Done.")
    desk = "127.0.0.1:9001"
    cases = [
        ({"sandbox": Sandbox(proxy="http://127.0.0.2:3128")}, "`proxy` needs a network"),
        ({"sandbox": Sandbox(network=["127.0.0.2"], proxy="socks5://127.0.0.2")}, "http://"),
        ({"secrets": [Secret("TOKEN", hosts=["127.0.0.2"])]}, "needs a network"),
        ({"sandbox": Sandbox(network=[deployment.temporal.address])}, "Temporal or desk"),
        ({"sandbox": Sandbox(network=[desk])}, "Temporal or desk"),
        ({"sandbox": Sandbox(provider="modal", network=["127.0.0.2:8080"])}, "Modal cannot allow"),
    ]
    with reserving_desk(deployment.home, 9001):
        for options, cause in cases:
            with pytest.raises(OutlastError, match=f"Agent 'coder': .*{cause}"):
                async with deployment.serving(Agent("coder", **options)):
                    pass
    with pytest.raises(OutlastError, match="always needs approval"):
        Agent("coder", tools=[request_network.with_options(needs_approval=False)])


async def test_a_sandbox_that_holds_a_dropped_commands_requests_is_replaced(
    deployment, new_server, monkeypatch
):
    web, open_permit, dropped = new_server(), Proxy.open_permit, []

    async def open_after_another(proxy, step, command, policy):
        if not dropped:  # A worker began another reply's command here, and died before it was stored.
            dropped.append(await open_permit(proxy, step, "another command", policy))
            dropped[0].close()
        return await open_permit(proxy, step, command, policy)

    monkeypatch.setattr(Proxy, "open_permit", open_after_another)
    deployment.script([shell(fetch(web)), "Done."])
    await deployment.serve(Agent("coder", sandbox=Sandbox(network=[web.host])))
    status = await deployment.client.run("Work.")
    assert (status.state, status.warnings, web.requests) == ("completed", [], ["GET /"])
