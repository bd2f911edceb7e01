"""Turns a program's output into the text that a terminal would be left with."""

from __future__ import annotations

import codecs
import re

ROWS = 100
"""How far up the cursor can go. The lines above are final."""
COLUMNS = 2**16
"""A longer line is final too, so that memory stays bounded."""

CONTROL = re.compile(
    r"[\r\b]"
    r"|\x1b\[([0-?]{0,64})[ -/]?([@-~])"  # Colours, erasing and moves of the cursor.
    r"|\x1b\][^\a\x1b\n]{0,2048}(?:\a|\x1b\\)"  # Titles and links.
    r"|\x1b[()][0-B]|\x1b[78=>]"
)
UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\a\x1b\n]{0,2048}\x1b?|[()])?\Z")


class Screen:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._held = ""
        self._lines = [""]
        self._row = self._column = 0
        self._final: list[str] = []

    def feed(self, data: bytes) -> bytes:
        """Returns the text that can no longer be overwritten."""
        text, self._held = self._held + self._decoder.decode(data), ""
        if "\x1b" in text and (unfinished := UNFINISHED.search(text)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        position = 0
        for control in CONTROL.finditer(text) if any(each in text for each in "\r\b\x1b") else ():
            self._write(text[position : control.start()])
            self._obey(control[2] or control[0], control[1])
            position = control.end()
        self._write(text[position:])
        return self._take()

    def flush(self) -> bytes:
        self._write(self._held + self._decoder.decode(b"", final=True))
        self._scroll(keep=0)
        return self._take()

    def _write(self, text: str) -> None:
        while text:
            part, newline, text = text.partition("\n")
            if part:
                line, end = self._lines[self._row].ljust(self._column), self._column + len(part)
                self._lines[self._row], self._column = line[: self._column] + part + line[end:], end
            # This is the usual case: the cursor is on the last line, so the rest of the text is appended.
            if newline and self._row == len(self._lines) - 1:
                self._lines += text.rsplit("\n", ROWS)
                self._row, self._column, text = len(self._lines) - 1, len(self._lines[-1]), ""
            elif newline:
                self._row, self._column = self._row + 1, 0
        if self._column > COLUMNS:
            self._scroll(keep=0)
        elif len(self._lines) > ROWS:
            self._scroll(keep=ROWS)

    def _obey(self, command: str, argument: str | None) -> None:
        number = int(argument) if argument and argument.isdigit() else 0
        count, line = number or 1, self._lines[self._row]
        if command in "AF":
            self._row = max(self._row - count, 0)
        elif command in "BE":
            self._row = min(self._row + count, len(self._lines) - 1)
        elif command in "\bD":
            self._column = max(self._column - count, 0)
        elif command in "CG":
            self._column = min(self._column + count if command == "C" else count - 1, max(len(line), 500))
        elif command in "JK":
            self._lines[self._row] = {
                0: line[: self._column],
                1: " " * self._column + line[self._column :],
            }.get(number, "")
            if command == "J" and not number:
                del self._lines[self._row + 1 :]
        if command in "\rEF":
            self._column = 0

    def _scroll(self, keep: int) -> None:
        cut = len(self._lines) - keep
        self._final += ["\n".join(self._lines[:cut]), "\n" if keep else ""]
        self._lines, self._row = self._lines[cut:] or [""], max(self._row - cut, 0) if keep else 0
        self._column = self._column if keep else 0

    def _take(self) -> bytes:
        final, self._final = "".join(self._final), []
        return final.encode(errors="surrogateescape")
