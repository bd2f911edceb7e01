"""Markdown on its way in from a forge, and on its way out to one."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from html import escape
from html.parser import HTMLParser
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from outlast.core.markdown import block, code

_UNSHOWN_ELEMENTS = {
    *("audio", "canvas", "iframe", "math", "noembed", "noframes", "noscript", "object", "rp", "script"),
    *("style", "svg", "template", "title", "video"),
}
_EMPTY_ELEMENTS = {"area", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "wbr"}
_BLOCK_ELEMENTS = {"details", "div", "ol", "p", "summary", "table", "ul", *(f"h{n}" for n in range(1, 7))}
_BLANK_LETTERS = re.compile(
    "[\u034f\u115f\u1160\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_DRAWN = ("geojson", "math", "mermaid", "stl", "topojson")
"""A forge shows a picture in place of a code block in these languages."""
_UNSHOWN_MATH = re.compile(r"\$[^$`]*\\(?:[hv]?phantom|(?:text)?color)[^$`]*\$")
_FOOTNOTE = re.compile(r"^\[\^[^\]\n]+\]:.*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)
"""A forge shows a footnote only if the text refers to it."""
_ACTIVE = re.compile(
    r"""
    (?P<kept> \\[\\`] | (?<!`)(?P<ticks>`+)(?!`) [^|]*? (?<!`)(?P=ticks)(?!`) )  # an escape, or a code span
    | @(?=\w) | \#(?=\d) | !(?=[\[\d]) | <(?=[A-Za-z!/?]) | \](?=:) | GH-(?=\d) | /(?=(?:issues|pulls?)/\d)
    | &(?=\#|\w+;) | `
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CLOSING_KEYWORD = re.compile(
    r"""
    \b (?: close[sd]? | fix(?:e[sd])? | resolve[sd]? | reopen(?:s|ed)? ) \b :? \s*+
    (?= \S{0,300}? (?: [#!] | GH- | /issues/ | /pulls?/ ) \d )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WORD_JOINER = "&#8288;"


def visible_text(markdown: str) -> str:
    """The text that a person sees on the forge's page.

    It has no HTML comment, tag or attribute, no link's target, no image, and no invisible character.
    """
    reader = _TextReader()
    # The reader is not closed, since that would turn a comment or a tag that never ends into text.
    reader.feed(_MARKDOWN.render(markdown) + "<br>")
    return without_invisible(_UNSHOWN_MATH.sub("", _FOOTNOTE.sub("", reader.text()))).strip()


def without_invisible(text: str) -> str:
    shown = (c for c in text if c in "\n\t" or not unicodedata.category(c).startswith("C"))
    return _BLANK_LETTERS.sub("", "".join(shown))


def mentions(markdown: str, names: Sequence[str]) -> bool:
    """Whether the author addresses one of the names. Quotes and code do not count."""
    own_words = re.sub(r"(?ms)^>.*?$|(`+).*?\1", "", visible_text(markdown))
    return any(re.search(rf"(?<![\w@/.-])@{re.escape(name)}(?![\w/-])", own_words, re.I) for name in names)


def quoted(markdown: str) -> str:
    """A model's text as a quote that notifies nobody, closes no issue, loads no image and hides nothing."""
    lines = re.split(r"\r\n?|\n", markdown.expandtabs(4))
    fences = (token.map for token in _MARKDOWN.parse("\n".join(lines)) if token.type == "fence" and token.map)
    in_code = {number for first, end in fences for number in range(first, end)}
    return "\n".join(
        f"> {line if number in in_code else _ACTIVE.sub(_defused, line)}" for number, line in enumerate(lines)
    )


def closing_nothing(text: str) -> str:
    """A title or a commit message that closes no issue: `fixes #2` becomes `fixes issue #2`."""
    return _CLOSING_KEYWORD.sub(lambda found: f"{found[0].rstrip()} issue ", text)


def _defused(found: re.Match[str]) -> str:
    """The match, made inert. A forge ignores a sign such as `@` if a zero-width character follows it."""
    if found["kept"]:
        return found[0]
    return {"<": "&lt;", "&": "&amp;", "`": "&#96;"}.get(found[0], found[0] + _WORD_JOINER)


def _as_written(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """Keep emphasis marks, since a name such as `__init__` is often written outside backticks."""
    return tokens[index].markup


def _inline_code(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    return escape(code(tokens[index].content))


def _code_block(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """A code block without the words after its fence, which a forge hides. Only `suggestion` is told."""
    token = tokens[index]
    if token.info.strip().partition(" ")[0].lower() in _DRAWN:
        return "<p>[drawing]</p>"
    label = "Suggested change:\n" if token.info.strip() == "suggestion" else ""
    return f"<pre>{label}{escape(block(token.content.removesuffix(chr(10))))}</pre>\n"


_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
for _rule in ("em_open", "em_close", "strong_open", "strong_close", "s_open", "s_close"):
    _MARKDOWN.add_render_rule(_rule, _as_written)
_MARKDOWN.add_render_rule("code_inline", _inline_code)
_MARKDOWN.add_render_rule("code_block", _code_block)
_MARKDOWN.add_render_rule("fence", _code_block)


class _TextReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._parts = [""]
        """The text so far, and that of each quote or list item that is still open."""
        self._unshown: list[str] = []
        """The element whose content is hidden, once for each level of it that is open."""
        self._in_code = False

    def text(self) -> str:
        return "".join(self._parts)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._unshown:
            self._unshown += [tag] if tag == self._unshown[0] else []
        elif tag in _EMPTY_ELEMENTS:
            self._parts[-1] += {"br": "\n", "img": "[image]"}.get(tag, "")
        elif tag in _UNSHOWN_ELEMENTS or any(name in ("hidden", "style") for name, _ in attrs):
            self._unshown.append(tag)
        elif tag in ("blockquote", "li"):
            self._parts.append("")
        elif tag == "pre":
            self._in_code = True

    def handle_endtag(self, tag: str) -> None:
        if self._unshown:
            self._unshown = self._unshown[1:] if tag == self._unshown[0] else self._unshown
        elif tag in ("blockquote", "li") and len(self._parts) > 1:
            inner = self._parts.pop().strip()
            item = "- " + textwrap.indent(inner, "  ").lstrip()
            self._parts[-1] += textwrap.indent(inner, "> ") + "\n" if tag == "blockquote" else item
            self._end_lines(1)
        elif tag in ("td", "th"):
            self._parts[-1] += " | "
        elif tag in _BLOCK_ELEMENTS or tag in ("pre", "tr"):
            self._in_code = False
            self._end_lines(1 if tag == "tr" else 2)

    def handle_data(self, data: str) -> None:
        is_layout = not self._in_code and data == "\n" and self._parts[-1].endswith(("\n", " | "))
        if not (self._unshown or is_layout):
            self._parts[-1] += data

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """A browser reads `<![…>` as a comment. Some versions of Python raise instead."""
        return self.parse_bogus_comment(i)

    def _end_lines(self, count: int) -> None:
        self._parts[-1] = self._parts[-1].rstrip("\n") + "\n" * count
