"""What the hosted providers share."""

from collections.abc import Iterator

from outlast.core.errors import OutlastError

PYTHON_PROBE = "python3 -c 'import sys; sys.exit(127 * (sys.version_info < (3, 8)))'"
NO_PYTHON_CODES = (126, 127)
"""How the probe ends without a usable Python. Any other failure is the sandbox's, and may pass."""

_PIECE_BYTES = 2**20


def no_python(source: str) -> OutlastError:
    return OutlastError(
        "bad_image", f"The {source} has no python3 of version 3.8 or later: install Python in it"
    )


def pieces(data: bytes) -> Iterator[bytes]:
    """`data` cut to fit a request. Awaiting each piece holds the sender to the guest's pace."""
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
