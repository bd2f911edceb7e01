"""The patch format that coding models are trained on: reading it, and applying it to a file's text.

*** Begin Patch
*** Add File: new.py
+each line
*** Delete File: old.py
*** Update File: app.py
*** Move to: main.py
@@ def a line above the change():
 context
-removed
+added
*** End Patch
"""

from __future__ import annotations

import re
from contextlib import suppress

from .text_files import Mistake

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence

BEGIN, END, END_OF_FILE, MOVE = "*** Begin Patch", "*** End Patch", "*** End of File", "*** Move to:"
HEADER = re.compile(r"\*\*\* (Add|Delete|Update) File:(.*)")
NUMBERS = re.compile(r"-(\d{1,9})(,\d+)? \+[\d,]+ @@")
NOT_THERE = "these lines are not there, or not below the hunk before them"
OTHER_INDENTATION = (
    "these lines have another indentation in the file; give every line of the hunk its real one"
)
BOM = "\ufeff"
# Models often type the ASCII look-alike of a dash, a quote or a space.
LOOK_ALIKES = str.maketrans(
    "\u2010\u2011\u2012\u2013\u2014\u2212\u2018\u2019\u201c\u201d\u00a0", "------''\"\" "
)
COMPARISONS: tuple[Callable[[str], str], ...] = (
    str,
    str.rstrip,
    str.strip,
    lambda line: line.translate(LOOK_ALIKES).strip(),
)


class Hunk:
    def __init__(self) -> None:
        self.anchors: list[str] = []
        self.lines: list[str] = []  # Each begins with a space, `-` or `+`.
        self.at_end = False
        self.near: int | None = None  # The index of its first line, if its header has line numbers.
        self.note = ""  # What the model should check, once the hunk is applied.

    def side(self, without: str) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != without]


class FilePatch:
    def __init__(self, action: str, path: str) -> None:
        self.action = action
        self.path = self.new_path = path
        self.hunks: list[Hunk] = []

    def take(self, line: str) -> bool:
        """Read the next line below the header. Returns False if the line is not allowed there."""
        if self.action == "Update" and not self.hunks and line.startswith(MOVE):
            self.new_path = line[len(MOVE) :].strip()
            return bool(self.new_path)
        if self.action == "Delete":
            return not line.strip()
        if not self.hunks or (line.startswith("@@") and self.hunks[-1].lines):
            self.hunks.append(Hunk())
        hunk = self.hunks[-1]
        if self.action == "Add":
            hunk.lines.append(line or "+")
            return line[:1] in "+"
        if line.startswith("@@"):
            anchor = line[3:] if line.startswith("@@ ") else line[2:]
            if numbers := NUMBERS.match(anchor):
                # A header with no old lines names the line above the new ones.
                hunk.near = int(numbers[1]) - (numbers[2] != ",0")
            elif anchor.strip():
                hunk.anchors.append(anchor)
        elif line.strip() == END_OF_FILE:
            hunk.at_end = True
        else:
            hunk.lines.append(line or " ")
            return line[:1] in " -+"
        return True


class NoMatch(Exception):
    """Its arguments are the problem, and the text that a hunk expects and the file lacks."""


def parse(patch: str) -> list[FilePatch]:
    lines = re.split(r"\r?\n", patch.lstrip(BOM).strip())
    # The patch was typed as a shell command, with a here-document.
    if re.search(r"<<\s*['\"]?\w+['\"]?$", lines[0]):
        lines = lines[1:-1]
    if len(lines) < 2 or (lines[0].strip(), lines[-1].strip()) != (BEGIN, END):
        raise Mistake(f"a patch must begin with the line `{BEGIN}` and end with `{END}`")
    files: list[FilePatch] = []
    for number, line in enumerate(lines[1:-1], 2):
        header = HEADER.fullmatch(line)
        if header and header[2].strip():
            files.append(FilePatch(header[1], header[2].strip()))
        elif not (files[-1].take(line) if files else not line.strip()):
            raise Mistake(
                f"line {number} of the patch is out of place: {line[:200]!r}",
                "A file begins with `*** Add File: `, `*** Delete File: ` or `*** Update File: `. The lines "
                "of a new file begin with `+`, and those of an update with `@@`, a space, `-` or `+`.",
            )
    if not files:
        raise Mistake("the patch names no file")
    return files


def apply_hunks(text: str, hunks: list[Hunk]) -> str:
    """The BOM, each line's ending, and the lack of a last newline stay as they are."""
    bom = BOM if text.startswith(BOM) else ""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text[len(bom) :])
    unterminated = bool(lines) and not lines[-1].endswith("\n")
    if unterminated:
        lines[-1] += _ending(lines, len(lines) - 2)
    bare = [line.rstrip("\r\n") for line in lines]
    result, position = [bom], 0
    for hunk in hunks:
        start = _locate(hunk, bare, position)
        if start < position:
            raise NoMatch(NOT_THERE, hunk.anchors[-1])
        _check_indentation(hunk, bare, start)
        result += lines[position:start]
        position = start
        for line in hunk.lines:
            if line[0] == "+":
                result.append(line[1:] + _ending(lines, max(position - 1, start)))
            else:
                result += lines[position : position + 1] if line[0] == " " else []
                position += 1
    patched = "".join(result + lines[position:])
    return re.sub(r"\r?\n\Z", "", patched) if unterminated else patched


def _locate(hunk: Hunk, lines: list[str], start: int) -> int:
    """Where the hunk's old lines begin. That is above `start` if its anchor shows it to be out of order."""
    after = above = start
    for anchor in hunk.anchors:
        found = _find([anchor], lines, range(after, len(lines)))
        if found is None:  # The anchor may be only part of a line, or repeat the previous hunk's anchor.
            places = (*range(after, len(lines)), *reversed(range(above)))
            found = next((at for at in places if anchor.strip() in lines[at]), None)
        if found is None:
            raise NoMatch(NOT_THERE, anchor)
        start, after, above = found, found + 1, 0
    while old := hunk.side(without="+"):
        last = len(lines) - len(old)
        # The first line of context may repeat the anchor's line.
        places = (*range(after, last + 1), *range(start, min(after, last + 1)))
        if (found := _find(old, lines, _likeliest_first(hunk, places))) is not None:
            if not hunk.at_end:
                _note_twin(hunk, lines, found)
            return found
        if hunk.lines[-1] != " ":
            raise NoMatch(NOT_THERE, "\n".join(old))
        hunk.lines.pop()  # A blank last line may be a separator between hunks, and not context.
    if hunk.at_end:
        return len(lines)
    if hunk.anchors:
        _note_twin(hunk, lines, start)
        return after
    if hunk.near is None:
        return len(lines)
    found = min(max(hunk.near, start), len(lines))
    hunk.note = f"a hunk with no context was put after line {found}, as its header says."
    return found


def _likeliest_first(hunk: Hunk, places: Sequence[int]) -> Sequence[int]:
    """Order the places to try. Models miscount, so a line number only chooses among places that match."""
    if hunk.at_end:
        return places[::-1]
    near = hunk.near
    return places if near is None else sorted(places, key=lambda at: abs(at - near))


def _note_twin(hunk: Hunk, lines: list[str], found: int) -> None:
    """Add a note if the hunk also fits elsewhere, since the model may have meant that place."""
    matched = lines[found : found + (len(hunk.side(without="+")) or 1)]
    twin = found + 1 if hunk.near is None else 0
    for anchor in hunk.anchors:  # The other place counts only if it is below the same anchors.
        twin = next((at for at in range(twin, len(lines)) if anchor.strip() in lines[at]), len(lines))
    with suppress(ValueError):
        twin = lines.index(matched[0], twin)
        while twin == found or lines[twin : twin + len(matched)] != matched:
            twin = lines.index(matched[0], twin + 1)
        hunk.note = f"a hunk was applied at line {found + 1}, but its lines were also at line {twin + 1}."


def _check_indentation(hunk: Hunk, lines: list[str], start: int) -> None:
    """Refuse a hunk whose new lines would get the wrong indentation.

    A hunk is found even if its indentation differs from the file's, but its new lines are written as they
    are. They are not shifted to fit, since they are right if the model only left out the space that marks
    context.
    """
    added = [line[1:] for line in hunk.lines if line[0] == "+" and line[1:].strip()]
    old = [line for line in hunk.lines if line[0] != "+"]
    pairs = [(given, real) for given, real in zip(old, lines[start : start + len(old)]) if real.strip()]
    # The lines that are replaced say most about how the new ones are indented.
    telling = [(given, real) for given, real in pairs if given[0] == "-"] or pairs
    if added and any(_indentation(given[1:]) != _indentation(real) for given, real in telling):
        raise NoMatch(OTHER_INDENTATION, "\n".join(hunk.side(without="+")))
    if added and hunk.anchors and not (old or hunk.at_end):
        real = _indentation(lines[start - 1])
        is_too_shallow = len(_indentation(added[0])) < len(real) + lines[start - 1].rstrip().endswith(":")
        if is_too_shallow and _indentation(hunk.anchors[-1]) != real:
            raise NoMatch(OTHER_INDENTATION, hunk.anchors[-1])


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())].translate(LOOK_ALIKES)


def _find(wanted: list[str], lines: list[str], places: Sequence[int]) -> int | None:
    """The first of `places` where the lines match. An exact match anywhere is better than a looser one."""
    for normal in COMPARISONS:
        first, *rest = map(normal, wanted)
        for at in places:
            if normal(lines[at]) == first and list(map(normal, lines[at + 1 : at + len(wanted)])) == rest:
                return at
    return None


def _ending(lines: list[str], near: int) -> str:
    return "\r\n" if lines and lines[min(near, len(lines) - 1)].endswith("\r\n") else "\n"
