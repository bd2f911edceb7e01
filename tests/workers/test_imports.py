"""A tool may import a native module at any moment. Those write to `sys.modules` as a plain dict."""

import sys

from outlast import Agent
from outlast.workflows import publisher


async def test_a_workflow_task_leaves_the_table_of_modules_alone(deployment, monkeypatch):
    seen = set()
    monkeypatch.setattr(publisher, "show", lambda status: seen.add(type(sys.modules)))
    deployment.script(["Done."])
    await deployment.serve(Agent("talker"))

    await deployment.client.run("Go")

    assert seen == {dict}
