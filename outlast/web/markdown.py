"""Parses a model's Markdown into a tree of plain data, so that the desk never has to parse HTML."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pydantic import BaseModel

MAX_CHARACTERS = 50_000
MAX_DEPTH = 24
_SCHEMES = ("https://", "http://", "mailto:")

_parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


class Element(BaseModel):
    tag: str
    children: list["Element | str"] = []
    attributes: dict[str, str] = {}


def parse(text: str) -> list[Element | str] | None:
    """The text as a tree, or None if it is longer than `MAX_CHARACTERS`."""
    if len(text) > MAX_CHARACTERS:
        return None
    root = Element(tag="")
    _add(_parser.parse(text), [root])
    return root.children


def _add(tokens: Sequence[Token], parents: list[Element]) -> None:
    for token in tokens:
        parent = parents[-1]
        if token.hidden:  # The paragraphs of a tight list.
            continue
        if token.nesting < 0:
            parents.pop()
        elif token.nesting > 0 and len(parents) > MAX_DEPTH:
            parents.append(parent)
        elif token.nesting > 0:
            parents.append(_opened(token))
            parent.children.append(parents[-1])
        elif token.type == "inline":
            _add(token.children or (), parents)
        else:
            parent.children.append(_leaf(token))


def _opened(token: Token) -> Element:
    if token.type == "link_open":
        return _link(str(token.attrs["href"]))
    attributes = {}
    if "start" in token.attrs:
        attributes["start"] = str(token.attrs["start"])
    if "style" in token.attrs:
        attributes["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return Element(tag=token.tag, attributes=attributes)


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return Element(tag="pre", children=[token.content.rstrip("\n")])
        case "code_inline":
            return Element(tag="code", children=[token.content])
        # Show a link, since loading the image would send its host whatever the model put in the address.
        case "image":
            link = _link(str(token.attrs["src"]))
            link.children.append(f"[image: {token.content}]" if token.content else "[image]")
            return link
        case "softbreak" | "hardbreak" | "hr":
            return Element(tag=token.tag)
    return token.content


def _link(address: str) -> Element:
    """A link, or plain text for any other scheme, which could run code or lead into the desk itself."""
    if address.lower().startswith(_SCHEMES):
        return Element(tag="a", attributes={"href": address})
    return Element(tag="span", attributes={"title": address})
