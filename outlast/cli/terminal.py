"""All that commands print goes through here, so that text from models and sandboxes stays text."""

import json
import re
import shlex
import sys
import termios
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from typing import TextIO

from pydantic_core import to_jsonable_python
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

_MAY_BE_UNPRINTABLE = re.compile(r"[^\t\n -~]")
_PART_OF_PROSE = "\u00a0\u200c\u200d\u202f\u3000"
"""Spaces and joiners, which words and emoji need and which move nothing."""
_results: ContextVar[TextIO] = ContextVar("results")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


out = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def visible(text: str, keep: str = "") -> str:
    """`text` with every control, direction and invisible character escaped, except tabs and newlines."""
    return _MAY_BE_UNPRINTABLE.sub(
        lambda found: found[0] if found[0].isprintable() or found[0] in keep else ascii(found[0])[1:-1], text
    )


def prose(text: str) -> str:
    """Like `visible`, but keeps the spaces and joiners of ordinary text. Not for what a person approves."""
    return visible(text.replace("\r\n", "\n"), keep=_PART_OF_PROSE)


def line(*parts: str | tuple[str, str]) -> Text:
    """One line, from texts and (text, style) pairs."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((prose(text).replace("\n", "\\n"), style) for text, style in styled))


def block(
    console: Console, margin: str, text: str, style: str = "", *, words: bool = False
) -> Iterator[Text]:
    """Lines that all start with `margin`, also where they wrap, so that none can pass for one of ours."""
    width = max(console.width - len(margin), 20) if console.is_terminal else None
    for whole in prose(text).split("\n"):
        if width is None:
            pieces = [whole]
        elif words:
            pieces = [piece.plain for piece in Text(whole).wrap(console, width)]
        else:
            pieces = chop_cells(whole.expandtabs(), width) or [""]
        for piece in pieces:
            yield Text.assemble((margin if piece else margin.rstrip(), "dim"), (piece, style))


def table(console: Console, header: Sequence[str], rows: Iterable[Sequence[Text]]) -> Iterator[Text]:
    """A table's lines. Only the last column is ever cut, so that ids can be copied."""
    cells = [[Text(name, "dim") for name in header], *rows]
    widths = [max(cell_len(row[column].plain) for row in cells) + 2 for column in range(len(header) - 1)]
    for *firsts, last in cells:
        for cell, width in zip(firsts, widths, strict=True):
            cell.truncate(width, pad=True)
        if console.is_terminal:
            last.truncate(max(console.width - sum(widths), 20), overflow="ellipsis")
        yield Text.assemble(*firsts, last)


def show(console: Console, lines: Iterable[Text]) -> None:
    if not console.is_terminal:
        console.file.writelines(f"{text.plain}\n" for text in lines)
        console.file.flush()
    elif texts := list(lines):
        console.print(Text("\n").join(texts))


def stdout() -> TextIO:
    return _results.get(sys.stdout)


@contextmanager
def results_apart() -> Iterator[None]:
    """Send what an app prints to stderr, so that a script which reads stdout gets only our results."""
    if sys.stdout.isatty():
        yield
        return
    token = _results.set(stdout())
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results.reset(token)


def result(text: str) -> None:
    print(prose(text).removesuffix("\n"), file=stdout(), flush=True)


def result_json(value: object, indent: int | None = 2) -> None:
    """Print JSON in ASCII, which is both exact and harmless to a terminal."""
    print(json.dumps(to_jsonable_python(value), indent=indent), file=stdout(), flush=True)


def note(text: str, style: str = "") -> None:
    show(err, [line((text, style))])


def warn(text: str) -> None:
    show(err, [line(("warning: ", "bold yellow"), text)])


def complain(text: str) -> None:
    show(err, [line(("error: ", "bold red"), text)])


def command(name: str, *arguments: str, options: Sequence[str] = ()) -> str:
    """A command that can be pasted into a shell."""
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["outlast", name, *options, "--", *arguments])
    return shlex.join(["outlast", name, *arguments, *options])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def keyboard_mode(change: Callable[[int], object]) -> Iterator[None]:
    """Changes stdin's terminal for a while, with `tty.setraw` or `tty.setcbreak`."""
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    change(keyboard)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have closed.
            termios.tcsetattr(keyboard, termios.TCSADRAIN, before)


def has_a_person() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
