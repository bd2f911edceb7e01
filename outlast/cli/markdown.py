"""A model's reply as Markdown. None of its text is dropped, and none can act on the terminal."""

from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown as elements
from rich.console import Console, ConsoleOptions, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from outlast.cli.terminal import prose

# Rich would leave out HTML, such as the type in `List<String>`, and the definitions of unused links.
# Beyond its deepest nesting, the parser drops text.
_PARSER = (
    MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
    .enable(["strikethrough", "table"])
    .disable(["image", "reference", "entity"])
)
# These colours suit a light background as well as a dark one.
_THEME = Theme(
    {"markdown.code": "cyan", "markdown.code_block": "none", "markdown.block_quote": "green"}
    | {f"markdown.h{level}": "bold" for level in range(1, 7)}
)
_CELLS_PER_LEVEL = 4
_CELLS_PER_COLUMN = 6


class _Heading(elements.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(elements.CodeBlock):
    """A code block with no background or padding, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_light", word_wrap=True)


class _Table(elements.TableElement):
    """A table that wraps the cells that do not fit, where Rich's own would cut them."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                table.show_edge = False
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Markdown(elements.Markdown):
    elements: ClassVar = elements.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows its address.
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # A model that begins a new line means one.
                token.type = "hardbreak"

    def narrowest(self) -> int:
        """The width below which the deepest list or the widest table would have no room for its text."""
        needed = columns = 0
        for token in self.parsed:
            columns = 0 if token.type == "tr_open" else columns + (token.type == "th_open")
            needed = max(needed, token.level // 2 * _CELLS_PER_LEVEL + 8, columns * _CELLS_PER_COLUMN)
        return needed


def markdown(console: Console, text: str, width: int) -> Iterator[Text]:
    document = _Markdown(prose(text))
    if document.narrowest() > width:
        yield from Text(prose(text)).wrap(console, width)
        return
    with console.use_theme(_THEME):
        rows = console.render_lines(document, console.options.update(width=width), pad=False)
    # The parser decodes the escapes in a link, so its text is made harmless once more.
    lines = [Text.assemble(*((prose(piece.text), piece.style or "") for piece in row)) for row in rows]
    for each in lines:
        each.rstrip()
    filled = [place for place, each in enumerate(lines) if each]
    yield from lines[filled[0] : filled[-1] + 1] if filled else Text(prose(text)).wrap(console, width)
