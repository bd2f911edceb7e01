"""Tools, agents and apps as plain Python: no Temporal, no sandbox."""

import sys
from collections.abc import Callable
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from outlast import (
    Agent,
    CodeConversation,
    MCPServer,
    Model,
    OutlastError,
    Prices,
    ToolContext,
    WebSearch,
    shell,
    tool,
)
from outlast.agents.app import App
from outlast.agents.tools.builtin import handoff
from outlast.core.markdown import one_line
from outlast.core.text import preview

PRICED = Model(prices=Prices(input=1, output=1))


class Owner(BaseModel):
    name: str


@tool
def book(
    ctx: ToolContext,
    day: date,
    owner: Owner,
    schema: Literal["a", "b"] = "a",
    seats: Annotated[int, Field(gt=0)] = 1,
    note: str = Field("", description="For the host."),
) -> str:
    """Book a room.

    Args:
        day: When it is needed.
    """
    ctx.files.write_text("bookings/last.txt", f"{day} {owner.name}")
    return "booked"


def test_the_schema_comes_from_the_signature_and_docstring():
    properties = book.parameters["properties"]

    assert (book.name, book.description, book.parameters["required"]) == (
        "book",
        "Book a room.",
        ["day", "owner"],
    )
    assert list(properties) == ["day", "owner", "schema", "seats", "note"]
    assert properties["day"] == {"type": "string", "format": "date", "description": "When it is needed."}
    assert (properties["seats"]["exclusiveMinimum"], properties["note"]["description"]) == (
        0,
        "For the host.",
    )


def test_arguments_arrive_as_their_declared_types():
    arguments = book.validate({"day": "2030-01-02", "owner": {"name": "ops"}, "schema": "b"})

    assert arguments == {
        "day": date(2030, 1, 2),
        "owner": Owner(name="ops"),
        "schema": "b",
        "seats": 1,
        "note": "",
    }


def test_a_tool_is_still_a_plain_function():
    ctx = ToolContext()

    assert book(ctx, date(2030, 1, 2), Owner(name="ops")) == "booked"
    assert ctx.files.list() == ["bookings/last.txt"]
    assert ctx.files.read_text("/workspace/bookings/../bookings/last.txt") == "2030-01-02 ops"


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("../up", PermissionError),
        ("/etc/passwd", PermissionError),
        ("a/file/below", NotADirectoryError),
        ("a", IsADirectoryError),
        (".", IsADirectoryError),
    ],
)
def test_files_stay_inside_the_workspace(path, error):
    files = ToolContext().files
    files.write_text("a/file", "")

    with pytest.raises(error):
        files.write_text(path, "x")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: book.with_options(needs_approval=lambda dya: True), "takes `dya`"),
        (lambda: tool(lambda tool: None, name="use", needs_approval=lambda tool: True), "also an argument"),
        (lambda: book.with_options(name="two words"), "1 to 64"),
        (lambda: tool(lambda *things: None, name="any"), "cannot be passed by name"),
        (lambda: Agent("a", tools=[print]), "put @tool on it"),
        (lambda: Agent("a", tools=[book, book]), "two tools"),
        (lambda: Agent("a", handoffs="reviewer"), "takes a list"),
        (lambda: Agent("a", tools=book), "`tools` takes a list"),
        (lambda: Agent("a", tools=[WebSearch]), "call it"),
        (lambda: Agent("a", tools=[Agent("b")]), "not an Agent"),
        (lambda: Agent("a", tools=(each for each in [book])), "not a generator"),
        (lambda: Agent("a", ["Be brief."]), "`instructions` takes text or a function, not a list"),
        (lambda: Agent("a", lambda wrapper: ""), "can only be given: agent, ctx"),
        (lambda: Agent("a", input_guardrails=[lambda tool: None]), "can only be given: ctx, text"),
        (lambda: Agent("a", guardrails=lambda: None), "`guardrails` takes a list"),
        (lambda: Agent("a", guardrails=["No refunds."]), "a function"),
        (lambda: Agent("a", before_tool=lambda tool, /: None), "by name"),
        (lambda: Agent("a", output=list[str]), "a subclass of BaseModel"),
        (lambda: Agent("a", output=Owner(name="ops")), "a subclass of BaseModel"),
        (lambda: Agent("a", output=create_model("Odd", run=(Callable, ...))), "no JSON schema"),
        (lambda: Agent("a", model=object()), "`model` takes a Model or text"),
        (lambda: Agent("a", manifest={"a.txt": "text"}), "a Manifest"),
        (lambda: Agent("a", handoffs=[book]), "text or an Agent"),
        (lambda: Agent("a", secrets=[None]), "not None"),
        (lambda: Agent("a", verify=["make", "test"]), "`verify` takes text"),
        (lambda: Agent("a", verify_rounds=0), "above 0"),
        (lambda: Agent("a", approval_timeout_s=float("inf")), "finite"),
        (lambda: Agent("a", verify=" "), "always pass"),
        (lambda: Agent("a", mountable=["data/"]), "s3://"),
        (lambda: Agent("a", secrets=["sk-live-1234"]), "^(?!.*1234).*not their values"),
        (lambda: Agent("a", tools=[handoff]), "needs `handoffs`"),
        (lambda: Agent("a", code=CodeConversation(stop_word=None)), "`stop_word` takes text"),
        (lambda: Agent("a", code=True), "a CodeConversation"),
        (lambda: Agent("a", code=CodeConversation(), sandbox_tools=False), "needs the shell"),
        (lambda: Agent("a", sandbox_tools="no"), "True or False"),
        (lambda: Agent("a", human_input="ALWAYS"), "'always'"),
        (lambda: Agent(None), "`name` takes text"),
        (lambda: book.with_options(needs_approval="never"), "True or False or a function"),
        (lambda: book.with_options(guardrails=[None]), "a function"),
        (lambda: MCPServer(["server"], after="redact"), "`after` takes a function"),
        (lambda: Agent("a", max_turns=0), "greater than 0"),
        (lambda: App([Agent("a", max_cost=5, model="mine")]), "prices"),
        (lambda: Agent("a", sandbox=object()), "Provider"),
        (lambda: Agent("a", code=CodeConversation(), handoffs=["b"]), "hand off"),
        (lambda: App([Agent("a", handoffs=["b"])]), "No agent is named 'b'"),
        (lambda: App([Agent("a"), Agent("a")]), "Two agents"),
        (
            lambda: App([Agent("a", max_cost=1, model=PRICED, handoffs=[Agent("b", model="mine")])]),
            "b's model needs prices",
        ),
        (lambda: App.load("absent.py"), "no file absent.py"),
        (lambda: App.load("absent.module"), "importable"),
    ],
)
def test_a_mistake_in_an_app_is_named_when_it_loads(make, words):
    with pytest.raises(OutlastError, match=words):
        make()


async def test_a_renamed_built_in_tool_is_gone_under_its_old_name():
    app = App([Agent("a", tools=[shell.with_options(name="bash", needs_approval=True)])])

    names = [spec.name for spec in await app.registry("a").offered(ToolContext())]

    assert "bash" in names and "shell" not in names


def test_an_app_serves_its_module_level_agents_first_one_first(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    source = (
        "from outlast import Agent\r\nz = Agent('z', handoffs=[Agent('inner')])\r\na = alias = Agent('a')\r\n"
    )
    (tmp_path / "my app.py").write_text(source, encoding="utf-8-sig")

    app = App.load(str(tmp_path / "my app.py"))

    assert (list(app.agents), app.agent(None).name) == (["z", "a", "inner"], "z")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("shell: pytest -x tests/test_a.py", "shell: pytest -x tests/test_a.py"),
        ("shell: make && echo ok >> *.log", "shell: make && echo ok >> *.log"),
        ("shell: rm *.py *.txt", "shell: `rm *.py *.txt`"),
        ("shell: echo `id` [a](http://b)", "shell: `` echo `id` [a](http://b) ``"),
        ("<b>: x", "`<b>: x`"),
    ],
)
def test_a_summary_stays_text_in_markdown(text, shown):
    assert one_line(text) == shown


def test_a_preview_is_one_short_printable_line():
    assert preview("a\x1b[2J\nb\u202e\ud800") == "a [2J b"
    assert len(preview("é" * 1000).encode()) <= 80
