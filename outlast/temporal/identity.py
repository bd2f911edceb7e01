"""Names for a deployment and for a worker, which stay the same across restarts."""

import fcntl
import itertools
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outlast.core.settings import Settings
from outlast.core.text import digest


def deployment_id(store_id: str, namespace: str, task_queue: str) -> str:
    """Workers that share all three share their sandboxes, and leave all others alone."""
    return _id_of(store_id, namespace, task_queue)


@dataclass(frozen=True)
class Identity:
    """What a worker calls itself to Temporal, which lists it among a queue's pollers."""

    process: str
    worker: str
    start: str
    """Random, to tell the worker from its predecessor."""
    store: str
    project: str | None

    def __str__(self) -> str:
        return f"{self.process} outlast:{self.worker}.{self.start}:{self.store}:{self.project or ''}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(r"(?s)(.*) outlast:(\w+)\.(\w+):(\w+):([\w-]*)", text)
        return cls(found[1], found[2], found[3], found[4], found[5] or None) if found else None


@contextmanager
def claim_identity(settings: Settings, server: str, store: str, process: str) -> Iterator[Identity]:
    """With the first worker id of this home that no live worker has.

    A restarted worker gets its predecessor's id, and with it the tasks whose sandboxes are in this home.
    The kernel drops the lock when its holder dies, so having it proves that the predecessor is gone.
    """
    host = socket.gethostname()
    (settings.home / "workers").mkdir(mode=0o700, parents=True, exist_ok=True)
    for slot in itertools.count():
        worker = _id_of(host, str(settings.home), server, settings.project_queue, str(slot))
        with _lock_file(settings.home, worker).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            identity = Identity(process, worker, secrets.token_hex(3), store, settings.project)
            lock.truncate(0)
            print(identity, end="", file=lock, flush=True)
            yield identity
            return


def is_known_dead(identity: Identity, home: Path) -> bool:
    """Temporal lists a dead worker for minutes. If it was of this home, its lock says so at once."""
    try:
        with _lock_file(home, identity.worker).open() as lock:
            if lock.read() == str(identity):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # The lock is held, or is in another home.
        return False
    return True


def _lock_file(home: Path, worker: str) -> Path:
    return home / "workers" / f"{worker}.lock"


def _id_of(*parts: str) -> str:
    return digest(os.fsencode("\0".join(parts)), 12)
