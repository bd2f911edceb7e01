"""Keeps Python's garbage collector from slowing the work on a large tree of files."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 1_000_000
"""How many objects Python may make between two collections."""


@contextmanager
def rare_collections() -> Iterator[None]:
    """A large tree makes many objects and no garbage, and collecting could take most of the time."""
    threshold = gc.get_threshold()[0]
    is_first = 0 < threshold < _NEW_OBJECTS  # Of several threads, only the first one puts the setting back.
    if is_first:
        gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(threshold)
