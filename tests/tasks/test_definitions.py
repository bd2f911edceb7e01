"""Tools, agents and apps as plain Python: no Temporal, no sandbox."""

import sys
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from outlast import Agent, CodeConversation, Model, OutlastError, Prices, ToolContext, shell, tool
from outlast.agents.app import App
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
        (lambda: Agent("a", max_turns=0), "greater than 0"),
        (lambda: App([Agent("a", max_cost=5, model="mine")]), "prices"),
        (lambda: Agent("a", sandbox=object()), "provider"),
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
