"""Keeps secrets in the sandbox: masked in output, and replaced by placeholders in stored files."""

from __future__ import annotations

import json
import os
import re
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Container, Iterable, Iterator

MASK = b"[secret]"
SECRET_LINE_CHARACTERS = 16
TEXT_PROBE_BYTES = 8192
UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
SHORTEST_IN_FILES = 6
"""A shorter value, such as `1` or `true`, is found by chance in any file."""
SHORTEST_IN_BINARIES = 12
"""A shorter value, such as `postgres`, is found by chance in programs, and has no room for a placeholder."""


def as_text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")


def is_text(start: bytes) -> bool:
    return b"\0" not in start[:TEXT_PROBE_BYTES] and not start.startswith(UTF16_MARKS)


def spellings(secret: str) -> list[str]:
    """The ways in which programs commonly print a value: quoted, escaped, in a URL, or line by line."""
    return sorted(set(_named_spellings(secret).values()))


def _named_spellings(secret: str) -> dict[str, str]:
    """Each spelling of a secret, by name. The names are stored in placeholders, so they must never change."""
    secret = in_url = secret.strip()
    if not re.fullmatch(r"[\w.~-]*", secret, re.ASCII):
        from urllib.parse import quote  # Slow to import, and most tokens need no quoting.

        in_url = quote(secret, safe="", errors="surrogateescape")
    lines = enumerate(map(str.strip, secret.splitlines()), 1)
    return {
        "": secret,
        "/json": json.dumps(secret)[1:-1],
        "/python": repr(secret)[1:-1],
        "/url": in_url,
        "/double-quoted": re.sub(r'(["$`\\])', r"\\\1", secret),
        "/single-quoted": secret.replace("'", "'\\''"),
        **{f"/line-{number}": line for number, line in lines if len(line) >= SECRET_LINE_CHARACTERS},
    }


class Replacer:
    """Replaces strings in a stream, holding back whatever may turn out to be the start of one."""

    def __init__(self, replacements: dict[bytes, bytes]) -> None:
        self._replacements = replacements
        # The longest string comes first, since one may contain another.
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
        self._held = b""
        self.count = 0

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def feed(self, data: bytes) -> bytes:
        if not self._replacements:
            return data
        data = self._held + data
        undecided = self._undecided(data, 0)
        parts, position = [], 0
        # Most data has none of the strings, and `in` finds that out many times faster than a pattern does.
        has_any = any(wanted in data for wanted in self._replacements)
        for match in self._pattern.finditer(data) if has_any else ():
            if match.start() >= undecided:
                break
            parts += [data[position : match.start()], self._replace(match)]
            position = match.end()
            if position > undecided:
                undecided = self._undecided(data, position)
        self._held = data[undecided:]
        return b"".join(parts) + data[position:undecided]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(self._replace, held) if held else b""

    def stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        yield from map(self.feed, chunks)
        yield self.flush()

    def _replace(self, match: re.Match[bytes]) -> bytes:
        self.count += 1
        return self._replacements[match[0]]

    def _undecided(self, data: bytes, start: int) -> int:
        """The offset of the longest tail of `data` that more bytes could turn into a wanted string."""
        earliest = len(data)
        for wanted in self._replacements:
            at = data.find(wanted[:1], max(start, len(data) - len(wanted) + 1), earliest)
            while at >= 0 and not wanted.startswith(data[at:]):
                at = data.find(wanted[:1], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest


class Masker(Replacer):
    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__({os.fsencode(secret): MASK for secret in secrets if secret})

    def mask(self, text: str) -> str:
        data = text.encode(errors="replace")
        return as_text(self._pattern.sub(MASK, data) if self._replacements else data)


class Secrets:
    """Every secret that the sandbox has been given. Earlier values count too, since files may hold them."""

    def __init__(self) -> None:
        # The tag is part of each placeholder, so that text from elsewhere cannot ask to be filled with a
        # secret.
        self.tag = ""
        self._masked: set[str] = set()
        self._placeholders: dict[bytes, bytes] = {}
        self._values: dict[bytes, bytes] = {}
        self._binary_placeholders: dict[bytes, bytes] = {}
        self._binary_values: dict[bytes, bytes] = {}

    def __bool__(self) -> bool:
        return bool(self._masked)

    def add(self, secrets: dict[str, str]) -> None:
        for name, secret in secrets.items():
            for form, spelling in _named_spellings(secret).items():
                value, placeholder = os.fsencode(spelling), f"[secret:{name}{form}:{self.tag}]".encode()
                self._masked.add(spelling)
                self._values[placeholder] = value
                if len(value) >= SHORTEST_IN_FILES:
                    self._placeholders.setdefault(value, placeholder)
                if len(value) >= SHORTEST_IN_BINARIES:
                    same_size = _binary_placeholder(placeholder, len(value))
                    self._binary_values[same_size] = value
                    self._binary_placeholders.setdefault(value, same_size)
                for encoding in ("utf-16-le", "utf-16-be"):
                    self._add_utf16(spelling, encoding, placeholder)

    def _add_utf16(self, spelling: str, encoding: str, placeholder: bytes) -> None:
        """Add a UTF-16 spelling, as Windows and .NET tools write it. Such files count as binary."""
        value = spelling.encode(encoding, "surrogatepass")
        self._masked.add(os.fsdecode(value))
        if len(spelling) >= SHORTEST_IN_BINARIES:
            same_size = _binary_placeholder(placeholder + encoding.encode(), len(value))
            self._binary_placeholders.setdefault(value, same_size)
            # If the value had the file's only NUL bytes, the stored file looks like text.
            self._binary_values[same_size] = self._values[same_size] = value

    def masker(self) -> Masker:
        return Masker(self._masked)

    def found_in(self, data: bytes, binary: bool = False) -> set[bytes]:
        return {
            value for value in (self._binary_placeholders if binary else self._placeholders) if value in data
        }

    def any_in(self, chunks: Iterable[bytes], but: Container[bytes], binary: bool = False) -> bool:
        redactor = self.redactor(but, binary)
        return bool(redactor) and any(redactor.count for _ in redactor.stream(chunks))

    def redactor(self, but: Container[bytes], binary: bool = False) -> Replacer:
        """Turns values into placeholders."""
        placeholders = self._binary_placeholders if binary else self._placeholders
        return Replacer({value: name for value, name in placeholders.items() if value not in but})

    def filler(self, binary: bool = False) -> Replacer:
        """Turns placeholders into today's values."""
        return Replacer(self._binary_values if binary else self._values)


def _binary_placeholder(placeholder: bytes, size: int) -> bytes:
    """A placeholder as long as the value, so that every offset in a database or an archive stays right."""
    check = b"%08x" % zlib.crc32(b"%d%s" % (size, placeholder))
    return (b"[secret#" + check)[:size].ljust(size, b"#")
