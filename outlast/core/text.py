"""Shortening, masking and hashing text."""

import hashlib
from collections.abc import Iterable

MASK = "[secret]"


def preview(text: str, limit: int = 80) -> str:
    """One printable line of at most `limit` bytes."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: limit * 4]).split())
    if len(line.encode()) <= limit and len(text) <= limit * 4:
        return line
    return line.encode()[: limit - 3].decode(errors="ignore") + "…"


def warning_line(text: str) -> str:
    """`text` as a warning of a task. Every step's result carries the warnings, so they are short."""
    return preview(text, 160)


def clip(text: str, limit: int) -> str:
    """The start and the end of `text`, about `limit` characters in all."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"


def digest(data: str | bytes, length: int = 64) -> str:
    """The first `length` hex digits of the SHA-256. Stored keys and names are made of these."""
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:length]


def mask(text: str, secrets: Iterable[str]) -> str:
    # Longest first, since one secret may contain another.
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def well_formed(text: str) -> str:
    """`text` without lone surrogates, which JSON and file names can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
