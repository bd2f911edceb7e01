"""Replies and edits, as a terminal shows them."""

import re

import pytest
from rich.console import Console

from outlast.cli import views
from outlast.cli.markdown import markdown
from outlast.storage.snapshots import FileDiff
from tests.cli.test_tasks import HOSTILE


def drawn(text, width=60):
    return [each.plain for each in markdown(Console(force_terminal=True), text, width)]


def test_marks_are_drawn_and_lines_stay():
    text = "# Title\n\nOne **bold** `word`\nand [a link](http://a.example)\n\n- item\n\n```py\nx = 1\n```"
    assert drawn(text) == [
        *("Title", "", "One bold word", "and a link (http://a.example)", ""),
        *(" • item", "", "x = 1"),
    ]


@pytest.mark.parametrize("width", [20, 35, 100])
@pytest.mark.parametrize(
    "text",
    [
        "Use List<String> here.\n\n<div>\nhidden\n</div>\n\n<!-- note -->",
        "[unused]: http://a.example/page\n\n![chart](plot.png)",
        "| Test | Result |\n|---|---|\n| test_a_name_that_is_longer_than_the_window | passed |",
        "|" + "ab|" * 30 + "\n|" + "-|" * 30 + "\n|" + "cd|" * 30,
        "".join(f"{'  ' * depth}- level\n" for depth in range(60)),
        "> " * 200 + "deep",
        f"```\n{'long ' * 40}\n```",
    ],
    ids=["html", "links", "table", "columns", "list", "quote", "code"],
)
def test_no_letter_is_dropped_at_any_width(text, width):
    lines = drawn(text, width)
    assert sorted(re.findall("[a-zA-Z]", "".join(lines))) == sorted(re.findall("[a-zA-Z]", text))
    assert max(map(len, lines)) <= width


def test_a_reply_cannot_act_on_the_terminal():
    text = f"{HOSTILE} &#x202e; &#27;[2J [x](http://a.example/&#x202e;) <http://a.example/%1b%5b2J%E2%80%AE>"
    assert all(each.isprintable() for each in drawn(f"{text}\n\n```\n{HOSTILE}\n```"))


def test_edits_have_the_numbers_of_their_lines():
    patch = (
        "diff --git a/a b/a\nold mode 100644\nnew mode 100755\n--- a/a\n+++ b/a\n"
        "@@ -9,2 +9,3 @@\n same\r\n--- old\n+new\x1b[2J\n+more\n@@ -40 +41 @@\n-x\n+y\n"
    )
    changes = [FileDiff(path="a", change="modified", patch=patch)]
    assert [each.plain.strip() for each in views.edits(Console(), changes, 8)] == [
        "modified a  +3 -2",
        "│ old mode 100644",
        "│ new mode 100755",
        "9 │  same",
        "10 │ --- old",
        "10 │ +new\\x1b[2J",
        "11 │ +more",
        "│ ⋮",
        "40 │ -x",
        "… 1 more line",
    ]
