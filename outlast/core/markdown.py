"""Temporal's UI renders Markdown. Text from models and users must stay text there."""

import re

_MARKUP = re.compile(
    r"""
    [\\`] | \*.*\* | ~.*~ | (?<!\w)_.*_(?!\w)  # escapes, code and emphasis
    | \][(\[] | :// | www\. | \w@\w            # links
    | <[A-Za-z/!?] | &\#?\w+;                  # HTML
    | ^(?:[-+*>\#]|\d+[.)])                    # blocks
    """,
    re.VERBOSE,
)


def one_line(text: str) -> str:
    """Plain text as it is, and anything else as a code span."""
    text = " ".join(text.split())
    if not _MARKUP.search(text):
        return text
    label, colon, rest = text.partition(": ")
    return f"{label}: {code(rest)}" if colon and not _MARKUP.search(label) else code(text)


def code(text: str) -> str:
    fence = "`" * (_longest_backtick_run(text) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def block(text: str) -> str:
    fence = "`" * max(3, _longest_backtick_run(text) + 1)
    return f"{fence}\n{text}\n{fence}"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
