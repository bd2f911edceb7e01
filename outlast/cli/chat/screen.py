"""The bottom of the terminal: the step under way, the open question, and what the person is typing.

All else is printed above it, so the terminal's own scrolling, searching and copying work as usual.
"""

import asyncio
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Protocol

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, Dimension, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor, TabsProcessor
from prompt_toolkit.output.vt100 import Vt100_Output
from rich.console import Console
from rich.text import Text

from outlast.cli.conversation import MARGIN, PERSON
from outlast.cli.terminal import err, line

FRAME_S = 0.1
READ_FIRST_S = 0.4
"""A menu takes keys only after this long with no typing, so that the rest of a word cannot answer it."""
ALONE_S = 0.5
"""A key answers only if no other follows within this time, since a sentence may begin with it."""
WORDS = {"yes": "y", "no": "n", "always": "a"}
MAX_DRAFT_LINES = 10


Menu = Mapping[str, tuple[str, Callable[[], None]]]
"""The keys that answer while nothing is typed, each with its action and any label to show."""


class Owner(Protocol):
    """Gives the screen its content, and handles the keys that do more than edit the draft."""

    def menu(self) -> Menu | None: ...

    def lines_above(self, width: int, height: int) -> Iterable[Text]: ...

    def lines_below(self, draft: str) -> Iterable[Text]: ...

    def placeholder(self, takes_keys: bool) -> str: ...

    def completed(self, draft: str) -> str: ...

    def on_enter(self, text: str) -> None: ...

    def on_escape(self) -> bool:
        """Returns whether there was anything to stop."""


class Screen:
    def __init__(self, owner: Owner) -> None:
        self._owner, self._terminal = owner, sys.stderr
        self._buffer = Buffer(multiline=True, on_text_changed=lambda _: self._on_typing())
        self._keys_from = 0.0
        self._typing_at: Menu | None = None
        """The menu that showed when the draft was begun with one of its keys."""
        self._colours = Console(
            file=io.StringIO(),
            force_terminal=True,
            color_system="standard" if err.color_system else None,
            no_color=err.no_color,
        )
        # Asking for the cursor's position would hold up each print, and nothing here needs it.
        self._output = Vt100_Output(self._terminal, self._size, os.environ.get("TERM"), enable_cpr=False)
        self._app: Application[None] = Application(
            self._layout(),
            key_bindings=self._bindings(),
            output=self._output,
            erase_when_done=True,
            max_render_postpone_time=0,
        )
        # Other keys begin with the same byte as Esc, and these are the waits for their other bytes.
        self._app.ttimeoutlen, self._app.timeoutlen = 0.05, 0.05

    @property
    def draft(self) -> str:
        return self._buffer.text

    def put_back(self, text: str) -> None:
        """Gives the person a text to edit, before anything that they have typed since."""
        self._buffer.document = Document("\n".join(filter(None, [text, self.draft])))

    def hold_keys(self) -> None:
        self._keys_from = time.monotonic() + READ_FIRST_S
        self.redraw()

    def redraw(self) -> None:
        self._app.invalidate()

    def leave(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    async def run(self, is_moving: Callable[[], bool]) -> None:
        """Run until the person leaves. While `is_moving`, the screen is drawn ten times a second."""

        async def animate() -> None:
            was_moving = False
            while True:
                await asyncio.sleep(FRAME_S)
                moves = is_moving() or not self._takes_keys()
                if moves or was_moving:
                    self.redraw()
                was_moving = moves

        def begin() -> None:
            self._app.create_background_task(animate())

        with self._printing_above(), suppress(EOFError):  # The terminal has closed.
            await self._app.run_async(begin, set_exception_handler=False, handle_sigint=False)

    @contextmanager
    def _printing_above(self) -> Iterator[None]:
        """Show all that is printed above the screen.

        prompt_toolkit's `patch_stdout` would turn the terminal's echo on for each print, and garble typing.
        """
        loop = asyncio.get_running_loop()
        stream = _Lines(lambda: loop.call_soon_threadsafe(print_lines))

        def print_lines() -> None:
            if not (text := stream.take()):
                return
            with suppress(OSError):
                if self._app.is_running:
                    self._app.renderer.erase()
                    self._output.enable_bracketed_paste()  # Erasing turns it off.
                self._output.write_raw(text)
                self._output.flush()
                self.redraw()

        try:
            with redirect_stdout(stream), redirect_stderr(stream):
                yield
        finally:
            print_lines()

    def _size(self) -> Size:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(self._terminal.fileno())
            if columns and rows:
                return Size(rows, columns)
        return Size(24, 80)

    def _layout(self) -> Layout:
        placeholder = ConditionalProcessor(
            AfterInput(
                lambda: self._drawn([line((self._owner.placeholder(self._takes_keys()), "dim"))], indent=5)
            ),
            Condition(lambda: not self.draft),
        )
        draft = Window(
            BufferControl(self._buffer, input_processors=[TabsProcessor(char1=" ", char2=" "), placeholder]),
            height=Dimension(min=1, max=MAX_DRAFT_LINES),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=lambda row, wrap: [("bold fg:ansicyan", MARGIN if row or wrap else PERSON)],
        )
        above, below = (
            Window(FormattedTextControl(text), dont_extend_height=True) for text in (self._above, self._below)
        )
        return Layout(HSplit([above, draft, below]), focused_element=draft)

    def _above(self) -> ANSI:
        size = self._size()
        lines = [*self._owner.lines_above(size.columns - 1, size.rows), Text()]
        if menu := _menu_lines(self._owner.menu() or {}, size.columns - 1):
            if self.draft and not self._typed_answer():
                menu = [line(("     Send or clear your text to answer by key.", "yellow"))]
            lines += menu if self.draft or self._armed_menu() else [Text() for _ in menu]
        return self._drawn(lines)

    def _below(self) -> ANSI:
        return self._drawn(self._owner.lines_below(self.draft))

    def _drawn(self, lines: Iterable[Text], indent: int = 0) -> ANSI:
        """The lines with their colours, cut before the last column, where the terminal would wrap them."""
        width, cut = self._size().columns - 1 - indent, [each.copy() for each in lines]
        for each in cut:
            each.truncate(max(width, 1), overflow="ellipsis")
        with self._colours.capture() as captured:
            self._colours.print(Text("\n").join(cut), end="", soft_wrap=True)
        return ANSI(captured.get())

    def _armed_menu(self) -> Menu | None:
        return self._owner.menu() if not self.draft and self._takes_keys() else None

    def _on_typing(self) -> None:
        if not self.draft:
            self._typing_at = None
        self.hold_keys()

    def _typed_answer(self) -> Callable[[], None] | None:
        """The action that the whole draft names, if it was typed at the menu that still shows."""
        menu, text = self._typing_at, self.draft.lower()
        if menu and menu is self._owner.menu() and (item := menu.get(WORDS.get(text.strip(), text.strip()))):
            return item[1]
        return None

    def _answer(self) -> bool:
        if action := self._typed_answer():
            self._buffer.reset()
            self._on_typing()
            action()
        return action is not None

    async def _answer_if_alone(self) -> None:
        keys_from = self._keys_from
        await asyncio.sleep(ALONE_S)
        if keys_from == self._keys_from:  # A later key would have changed `_keys_from`.
            self._answer()

    def _takes_keys(self) -> bool:
        return time.monotonic() >= self._keys_from

    def _bindings(self) -> KeyBindings:
        keys, buffer, owner = KeyBindings(), self._buffer, self._owner

        def is_on_menu(key: str) -> bool:
            return (menu := self._armed_menu()) is not None and key.lower() in menu

        def choose(event: KeyPressEvent) -> None:
            buffer.insert_text(event.data)
            self._typing_at = owner.menu()
            self._app.create_background_task(self._answer_if_alone())

        for key in "yYnNaA123456789":
            keys.add(key, filter=Condition(partial(is_on_menu, key)))(choose)

        @keys.add("enter")
        def send(_: KeyPressEvent) -> None:
            if self._answer():
                return
            text, self._typing_at = buffer.text, None
            # An empty line accepts an answer, so one that was typed ahead does not count.
            if text.strip() or self._takes_keys():
                buffer.reset(append_to_history=bool(text.strip()))
                owner.on_enter(text)

        @keys.add("c-j")
        @keys.add("escape", "enter")
        def new_line(_: KeyPressEvent) -> None:
            buffer.insert_text("\n")

        @keys.add("tab")
        def complete(_: KeyPressEvent) -> None:
            if (text := owner.completed(buffer.text)) != buffer.text:
                buffer.document = Document(text)

        @keys.add("escape")
        def interrupt(_: KeyPressEvent) -> None:
            self._typing_at = None
            owner.on_escape()

        @keys.add("c-c")
        def back_out(_: KeyPressEvent) -> None:
            if buffer.text:
                self._typing_at = None
                buffer.reset(append_to_history=True)
            elif not owner.on_escape():
                self.leave()

        @keys.add("c-z")
        def suspend(_: KeyPressEvent) -> None:
            self._app.suspend_to_background()

        @keys.add("c-d", filter=Condition(lambda: not buffer.text))
        def leave(_: KeyPressEvent) -> None:
            self.leave()

        return keys


def _menu_lines(menu: Menu, width: int) -> list[Text]:
    items = [line((key, "bold yellow"), f" {label}") for key, (label, _) in menu.items() if label]
    row = Text("     ") + Text("   ").join(items)
    return [row] if items and row.cell_len <= width else [Text("     ") + item for item in items]


class _Lines(io.StringIO):
    """Stands in for stdout and stderr, and keeps what any thread prints until its line is whole."""

    def __init__(self, on_write: Callable[[], object]) -> None:
        super().__init__()
        self._on_write, self._text, self._lock = on_write, "", threading.Lock()

    def write(self, text: str) -> int:
        with self._lock:
            self._text += text
        self._on_write()
        return len(text)

    def take(self) -> str:
        with self._lock:
            whole, newline, self._text = self._text.rpartition("\n")
        return whole + newline

    def isatty(self) -> bool:
        return True
