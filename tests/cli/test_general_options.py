"""The options that configure the general agent."""

from outlast import Sandbox
from outlast.agents.app import App
from outlast.cli.options import GeneralOptions
from tests.cli.support import refusal


def test_they_reach_the_agent():
    source = GeneralOptions(
        model="small", network=["b.example, a.example", "127.0.0.2:80"], setup=["make deps"], image="python:3"
    ).app_source(None)
    agent = App.load(source).agent(None)

    assert agent.model_config.name == "small"
    hosts = ["127.0.0.2:80", "a.example", "b.example"]
    assert agent.sandbox_config == Sandbox(network=hosts, setup=["make deps"], image="python:3")
    assert (
        App.load(GeneralOptions(network=["on"]).app_source(None)).agent(None).sandbox_config.network is True
    )


async def test_they_are_refused_where_they_could_have_no_effect(deployment):
    deployment.script([])  # The worker checks its key first.
    assert "--model is for the general agent" in await refusal("worker", "app.py", "--model", "small")
    assert "--setup is for the general agent" in await refusal("run", "Go", "--app", "a.py", "--setup", "ls")
    assert "`outlast worker`" in await refusal("run", "Go", "--network", "a.example")
    assert "not both" in await refusal("dev", "--network", "off", "--network", "a.example")
    assert "cannot have an image" in await refusal("worker", "--image", "python:3")
