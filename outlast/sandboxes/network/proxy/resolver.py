"""Just enough of DNS to give a sandbox's programs an address for a name. No query leaves the proxy."""

import struct
from collections.abc import Callable
from ipaddress import IPv4Address

_HEADER = struct.Struct(">HHHHHH")
"""A message's id and flags, and its numbers of questions, answers, authorities and additions."""
_IS_ANSWER = 0x8580
_NO_ERROR, _NO_SUCH_NAME = 0, 3
_ADDRESS_QUESTION = b"\0\1\0\1"
_THE_NAME_ASKED_FOR = b"\xc0\x0c"
_TIME_TO_LIVE_S = 1


def answer(query: bytes, resolve: Callable[[str], IPv4Address | None]) -> bytes:
    """The reply to `query`, or no bytes if it is malformed. Only IPv4 addresses are given."""
    try:
        query_id = _HEADER.unpack_from(query)[0]
        labels, position = [], _HEADER.size
        while length := query[position]:
            labels.append(query[position + 1 : position + 1 + length].decode("ascii"))
            position += 1 + length
    except (struct.error, IndexError, UnicodeError):
        return b""
    question, record, code = query[_HEADER.size : position + 5], b"", _NO_ERROR
    if question.endswith(_ADDRESS_QUESTION):
        if address := resolve(".".join(labels)):
            record = _THE_NAME_ASKED_FOR + _ADDRESS_QUESTION + struct.pack(">IH", _TIME_TO_LIVE_S, 4)
            record += address.packed
        else:
            code = _NO_SUCH_NAME
    return _HEADER.pack(query_id, _IS_ANSWER | code, 1, bool(record), 0, 0) + question + record
