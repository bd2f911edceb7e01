"""A worker dies while the proxy holds a request. Real processes are killed."""

import json

import pytest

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


@pytest.mark.acceptance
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
