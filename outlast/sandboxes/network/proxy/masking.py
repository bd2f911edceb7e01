"""Keeps a secret's value out of all that its host sends back."""

import base64
import gzip
import math
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

from outlast.guest.secrets import SHORTEST_IN_FILES, Masker, spellings
from outlast.sandboxes.network.proxy.streams import CHUNK_BYTES
from outlast.sandboxes.network.secrets import Credential

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_RECOGNISABLE_BYTES = 12


def secret_texts(credentials: Sequence[Credential], *, were_sent: bool) -> list[str]:
    """The texts to mask in a response.

    A short value is found by chance in any download, so it counts only if this request sent it.
    """
    values = [credential.value for credential in credentials if credential.value]
    texts = {text for value in values for text in (*spellings(value), value.replace("/", "\\/"))}
    encoded = {text for value in values for text in _in_base64(value.encode())}
    long_enough = {text for text in texts | encoded if len(text) >= SHORTEST_IN_FILES}
    return sorted(long_enough | texts if were_sent else long_enough)


def _in_base64(value: bytes) -> Iterator[str]:
    """The forms that a value takes in Basic authentication, after a user name of any length.

    A character stands for six bits. Each form leaves out the characters that hold bits of the text around it.
    """
    for before in range(3):
        first, last = math.ceil(before * 8 / 6), (before + len(value)) * 8 // 6
        yield base64.b64encode(bytes(before) + value).decode()[first:last]


def masked(text: bytes, secrets: Sequence[str]) -> bytes:
    masker = Masker(secrets)
    return masker.feed(text) + masker.flush()


class Blanker:
    """Masks a WebSocket, whose frames must keep their length and cannot wait for later bytes.

    So if a secret arrives in two pieces, a first piece that is too short to recognise is not masked.
    """

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = [secret.encode() for secret in secrets]
        self._longest = max(map(len, self._secrets), default=0)
        self._earlier = b""

    def feed(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        seen = self._earlier + data
        shown = bytearray(seen)
        for secret in self._secrets:
            beginning = secret[:_RECOGNISABLE_BYTES]
            at = seen.find(beginning)
            while at >= 0:
                if secret.startswith(found := seen[at : at + len(secret)]):
                    shown[at : at + len(found)] = b"*" * len(found)
                at = seen.find(beginning, at + 1)
        start, self._earlier = len(self._earlier), seen[-self._longest :]
        return bytes(shown[start:])


def is_compressed(content_encoding: bytes) -> bool:
    """Raises `ConnectionError` for a kind of compression that the proxy cannot undo."""
    if content_encoding in (b"gzip", b"x-gzip", b"deflate"):
        return True
    if re.search(rb"br|zstd|zip|deflate|compress", content_encoding):
        raise ConnectionError("its answer is compressed in a way that cannot be checked for a secret")
    return False  # Some servers put a character set in this header.


class Inflater:
    """Decompresses a body in pieces of bounded size."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._is_whole = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while (piece := self._stream.decompress(data, CHUNK_BYTES)) or data:
                yield piece
                self._is_whole, data = self._stream.eof, self._stream.unconsumed_tail
                if self._is_whole:  # Another gzip member may follow.
                    data, self._stream = self._stream.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
        except zlib.error:
            raise ConnectionError("its compressed answer cannot be checked for a secret") from None

    def finish(self) -> None:
        if not self._is_whole:
            raise ConnectionError("its compressed answer is cut short")


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(4 * CHUNK_BYTES, dir=".")


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, CHUNK_BYTES), b"")


def recompress_masked(body: IO[bytes], secrets: Sequence[str], sink: IO[bytes]) -> bool:
    """If the compressed `body` holds a secret, write it to `sink` as gzip with the secret masked."""

    def inflated() -> Iterator[bytes]:
        inflater = Inflater()
        for chunk in chunks(body):
            yield from inflater.feed(chunk)
        inflater.finish()

    masker = Masker(secrets)
    if not any(masker.count for _ in masker.stream(inflated())):
        return False
    with gzip.GzipFile("", "wb", 1, sink) as compressed:
        compressed.writelines(Masker(secrets).stream(inflated()))
    return True
