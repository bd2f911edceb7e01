"""What counts as a change to an agent."""

from outlast import Agent, Model, Sandbox, tool
from outlast.agents.app import App
from outlast.agents.fingerprint import fingerprint
from outlast.core.settings import Settings


def of(default_model="a", **options):
    helper = Agent("helper", options.pop("helper", ""))
    app = App([Agent("coder", subagents=[helper], **options)])
    return fingerprint(app, "coder", Settings(model=default_model))


def one() -> int:
    return 1


def two() -> int:
    return 2


def test_each_part_of_the_definition_counts():
    variants = [
        {},
        {"default_model": "b"},
        {"instructions": "Be brief."},
        {"instructions": lambda: "Be brief."},
        {"helper": "Be brief."},
        {"model": Model(options={"temperature": 0})},
        {"sandbox": Sandbox(setup=["make"])},
        {"tools": [tool(one, name="count")]},
        {"tools": [tool(two, name="count")]},
        {"verify": "true"},
    ]
    found = [of(**each) for each in variants]
    assert len(set(found)) == len(variants)
    assert found == [of(**each) for each in variants]


def test_keys_and_dependencies_do_not_count():
    assert of(model=Model(headers={"key": "1"}), deps=1) == of(
        model=Model(headers={"key": "2"}), deps=object()
    )
