"""Names for a deployment and for a worker, which stay the same across restarts."""

import fcntl
import hashlib
import itertools
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outlast.core.settings import Settings


def deployment_id(store_id: str, namespace: str, task_queue: str) -> str:
    """Workers that share all three share their tasks and sandboxes, and leave all others alone."""
    return _digest(store_id, namespace, task_queue)


@contextmanager
def worker_id(settings: Settings) -> Iterator[str]:
    """The first id of this home that no live worker has.

    A restarted worker gets its predecessor's, and with it the tasks whose sandboxes are in this home.
    """
    directory = settings.home / "workers"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for slot in itertools.count():
        name = _worker_name(settings.home, settings.task_queue, slot)
        with (directory / f"{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield name
            return


def has_worker(home: Path, task_queue: str) -> bool:
    """Whether a worker of this home serves the queue now. Temporal goes on listing one for a minute."""
    for slot in itertools.count():
        try:
            with (home / "workers" / f"{_worker_name(home, task_queue, slot)}.lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            break
    return False


def _worker_name(home: Path, task_queue: str, slot: int) -> str:
    return _digest(socket.gethostname(), str(home), task_queue, str(slot))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
