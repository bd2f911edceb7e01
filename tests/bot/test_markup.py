"""Text on its way from a forge to the model, and back."""

import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from outlast.bot.markup import closing_nothing, mentions, quoted, visible_text

TAGS = "".join(chr(0xE0000 + ord(letter)) for letter in "HIDDEN")


@pytest.mark.parametrize(
    "hidden",
    [
        "<!-- HIDDEN -->",
        "<!--\n\nHIDDEN\n\n-->",
        "<!-- never closed\n\nHIDDEN",
        "<!-- a > b HIDDEN -->",
        "<?HIDDEN ?>",
        "<![CDATA[HIDDEN]]>",
        "<div><![HIDDEN]></div>",
        "[//]: # (HIDDEN)",
        "[^1]: HIDDEN words",
        "![HIDDEN](https://example.com/HIDDEN.png)",
        '[](https://example.com/HIDDEN "HIDDEN")',
        '<img alt="HIDDEN" src="x"><a title="HIDDEN"></a>',
        "<div hidden><div>a</div>HIDDEN</div>",
        '<span style="display:none">HIDDEN</span>',
        "<script>HIDDEN</script><style>HIDDEN</style>",
        "```python HIDDEN\n```",
        "| a |\n|---|\n| b | HIDDEN |",
        r"$\phantom{HIDDEN}$",
        "```mermaid\ngraph TD\n%% HIDDEN\n```",
        f"{TAGS}\u200b\u202e&#xE0048;&#8203;\ufe0f",
    ],
)
def test_what_the_page_hides_is_left_out(hidden):
    text = visible_text(f"Shown.\r\n\r\n{hidden}")

    assert text.startswith("Shown.") and "HIDDEN" not in text and text.isascii()


def test_what_the_page_shows_is_kept():
    body = (
        "## Steps\r\n\r\n1. Call `f(<T>)` in __init__.py\r\n"
        "2. See https://example.com/a_b & [the docs](x)\r\n\r\n"
        "> Größe ist 5 $\r\n\r\n```html\r\n<!-- code -->\r\n\r\n  <b>\r\n```\r\n"
        "<details><summary>Log</summary>\r\n\r\nboom\r\n</details>"
    )

    assert visible_text(body) == (
        "Steps\n\n- Call `f(<T>)` in __init__.py\n- See https://example.com/a_b & the docs\n\n"
        "> Größe ist 5 $\n```\n<!-- code -->\n\n  <b>\n```\n\nLog\n\nboom"
    )


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("@Robot, please", True),
        ("Over to @robot.", True),
        ("@robots @robot-2 @robot/team ann@robot", False),
        ("> @robot", False),
        ("`@robot`\n\n```\n@robot\n```", False),
    ],
)
def test_mentions(text, counts):
    assert mentions(text, ["robot"]) == counts


PIECES = [
    "@ann",
    "closes #12",
    "![x](http://a/b)",
    "<!--",
    "<img src=x>",
    "&#64;ann",
    "`",
    "``",
    "```",
    "\n",
    "\\",
]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, " ", "    ", "> ", "- ", "~~~", "|", "a", "\r"])).map("".join))
def test_a_models_words_do_nothing_on_the_page(text):
    page = MarkdownIt().render(f"{quoted(text)}\n\nFooter")
    outside_code = re.sub(r"(?s)<code.*?</code>", "", page)

    assert page.endswith("</blockquote>\n<p>Footer</p>\n")
    assert not re.search(r"<img|<!--", outside_code) and not re.search(r"@ann|#12", unescape(outside_code))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fixes #2, closes: #3", "Fixes issue #2, closes: issue #3"),
        ("fixed acme/shop#2 (RESOLVE\nGH-3)", "fixed issue acme/shop#2 (RESOLVE issue GH-3)"),
        ("Reopens https://a.test/b/c/issues/3", "Reopens issue https://a.test/b/c/issues/3"),
        ("Fix the prefix #2 of fixtures #3", "Fix the prefix #2 of fixtures #3"),
    ],
)
def test_a_commit_message_closes_no_issue(text, expected):
    assert closing_nothing(text) == expected


def test_code_in_a_report_stays_as_it_is():
    assert quoted("Use `@cache`:\n```\n#1 <a>\n```") == "> Use `@cache`:\n> ```\n> #1 <a>\n> ```"
