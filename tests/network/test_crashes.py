"""A worker dies, or a server stalls, while the proxy holds a request. The processes are real."""

import json
from contextlib import ExitStack, suppress

import pytest

from outlast import Agent, Sandbox
from outlast.agents.tools.network import DELAYED
from outlast.testing import call
from tests.support.waiting import until_async

pytestmark = pytest.mark.acceptance


async def crash_and_go_on(deployment, web, fault):
    app = json.dumps({"network": [web.host]})
    worker = await deployment.spawn(app, OUTLAST_FAULT=fault)
    task = await deployment.client.start("Work.")
    await until_async(lambda: not worker.alive, 60)
    assert not [each for each in web.received if each.method == "POST"]
    await deployment.spawn(app)
    status = await deployment.client.wait(task)
    assert (status.state, status.warnings) == ("completed", [])
    return (await deployment.results(task))[-1]


@pytest.mark.parametrize("fault", ["call.before_mark", "call.marked"])
async def test_a_held_write_is_sent_once_by_the_next_worker(deployment, new_server, fault):
    web = new_server()
    deployment.script([call("shell", command=f"curl -sS -X POST {web.url}/order"), "Done."])
    result = await crash_and_go_on(deployment, web, fault)
    assert (result.text, web.requests) == ("hello", ["POST /order"])


async def test_only_the_command_of_the_reply_that_is_stored_reaches_out(deployment, new_server):
    web, paths = new_server(), iter(["first", "second"])
    deployment.script(
        [
            call("shell", command="true"),
            lambda _: call("shell", command=f"curl -sS {web.url}/{next(paths)}"),
            "Done.",
        ]
    )
    result = await crash_and_go_on(deployment, web, "command.sent@4")
    # The worker dies before or after the reply's commit, so either reply may be the one that stands.
    stands = "first" if next(paths, None) else "second"
    assert (result.text, web.requests) == ("hello", [f"GET /{stands}"])


def has_dropped_a_request(home):
    """On a slow machine the proxy also records requests that it only held, so the file alone says nothing."""
    with suppress(FileNotFoundError):  # The worker renames the file when it reads it.
        return any("dropped" in file.read_text() for file in home.glob("sandboxes/*/delayed*"))


@pytest.mark.parametrize("stalling", ["store", "temporal"])
@pytest.mark.parametrize(
    ("command", "limit"), [("curl -sS -m 2", {}), ("curl -sS", {"timeout_s": 5})], ids=["client", "command"]
)
async def test_a_request_that_timed_out_in_a_stall_is_never_sent(
    deployment, minio, s3_url, new_server, stalling, command, limit
):
    server = minio if stalling == "store" else deployment.temporal
    deployment.configure(store=s3_url)
    with ExitStack() as stall:

        def respond(request):
            if request.method == "GET":
                stall.enter_context(server.stalled())
            return b"hello"

        web = new_server(respond)
        read, order = f"curl -sS {web.url}", f"{command} -d x {web.url}/first"
        # A write waits for the store within its command. The next command waits for Temporal.
        if stalling == "store":
            calls = call("shell", command=f"{read}; {order}", **limit)
        else:
            calls = call("shell", command=read) + call("shell", command=order, **limit)
        deployment.script([calls, call("shell", command=f"curl -sS -d x {web.url}/second"), "Done."])
        await deployment.serve(Agent("coder", sandbox=Sandbox(network=[web.host])))
        task = await deployment.client.start("Work.")
        await until_async(lambda: has_dropped_a_request(deployment.home), 60)
    await deployment.client.wait(task)

    *_, first, second = await deployment.results(task)
    [notice] = first.notices
    assert notice.startswith(DELAYED) and f" {web.host}: held for" in notice and "never sent" in notice
    assert (second.text, web.requests) == ("hello", ["GET /", "POST /second"])
