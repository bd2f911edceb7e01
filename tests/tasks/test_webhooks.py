"""Webhooks are signed and durable, and never hold a task up."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from outlast import Agent, OutlastError, tool
from outlast.testing import call
from tests.support.waiting import until_async

SECRET = "whsec_" + base64.b64encode(b"a secret for these tests only").decode()
deploy = tool(lambda: "shipped", name="deploy", needs_approval=True)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        event = Webhook(SECRET).verify(
            self.rfile.read(int(self.headers["content-length"])), dict(self.headers)
        )
        events, status = (self.server.taken, 204) if self.server.up else (self.server.refused, 503)
        events[self.headers["webhook-id"]] = event
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(deployment):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.up, server.taken, server.refused = True, {}, {}
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        deployment.configure(webhook_url=f"http://127.0.0.1:{server.server_port}/", webhook_secret=SECRET)
        yield server
        server.shutdown()


async def events(receiver, count):
    await until_async(lambda: len(receiver.taken) >= count)
    assert len(receiver.taken) == count
    return {event["type"]: event for event in receiver.taken.values()}


@pytest.mark.parametrize("max_history_events", [10, 2000])
async def test_a_dead_receiver_holds_nothing_up_and_gets_each_event_later(
    deployment, receiver, max_history_events
):
    receiver.up = False
    deployment.configure(max_history_events=max_history_events)
    deployment.script([call("handoff", agent="b"), call("deploy"), "Done."])
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b", tools=[deploy]))
    task = await deployment.client.start("Ship it.")

    await until_async(lambda: receiver.refused)
    [opened] = receiver.refused.values()
    await deployment.client.approve(opened["task"], opened["approval"]["id"], by="ops")
    assert (await deployment.client.wait(task)).state == "completed"
    receiver.up = True

    got = await events(receiver, 3)
    assert got["approval.opened"] == opened and receiver.refused.keys() <= receiver.taken.keys()
    assert got["approval.closed"]["decision"]["by"] == "ops"
    assert got["task.ended"]["status"]["result"] == "Done."
    await deployment.replay(task)


async def test_a_cancel_closes_the_approval_without_a_decision(deployment, receiver):
    deployment.script([call("deploy")])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await deployment.client.start("Ship it.")
    await deployment.approvals(task)

    await deployment.client.cancel(task)

    got = await events(receiver, 3)
    assert (got["approval.closed"]["decision"], got["task.ended"]["status"]["state"]) == (None, "cancelled")


async def test_a_task_that_cannot_begin_is_announced_too(deployment, receiver):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))

    await deployment.client.run("Work.", agent="nobody")

    assert (await events(receiver, 1))["task.ended"]["status"]["error"]["kind"] == "unknown_agent"


async def test_a_worker_refuses_to_send_unsigned_webhooks(deployment):
    deployment.script("Done.")
    deployment.configure(webhook_url="http://127.0.0.1:9/")

    with pytest.raises(OutlastError, match="OUTLAST_WEBHOOK_SECRET"):
        await deployment.serve(Agent("coder"))
