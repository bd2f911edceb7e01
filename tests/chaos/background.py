"""Git and SQLite at work in the background. Both survive a power cut, so they must survive a checkpoint."""

import shlex
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from tests.recovery.outcome import BACKGROUND

ACCOUNTS = 300
SECONDS = 3

_CREATE = f"""
import sqlite3
with sqlite3.connect("db") as db:
    db.execute("create table accounts (id integer primary key, balance integer, filler blob)")
    db.execute("create index by_balance on accounts (balance)")
    db.executemany("insert into accounts values (?, 0, zeroblob(1000))", zip(range({ACCOUNTS})))
"""
_TRANSFER = f"""
import random, sqlite3, time
db = sqlite3.connect("db")
db.execute("pragma synchronous = off")
db.execute("pragma cache_size = 1")  # So that the file changes all through a transaction.
while True:
    for change in (1, -1):
        accounts = random.sample(range({ACCOUNTS}), 10)
        db.executemany(f"update accounts set balance = balance + {{change}} where id = ?", zip(accounts))
        time.sleep(0.01)
    db.commit()
"""
_COMMIT = """
find .git -name '*.lock' -delete  # As one does after a power cut.
while :; do echo $RANDOM >> file; git add file; git commit -qm more; git repack -adq; sleep 0.1; done
"""


def _in_background(name, command):
    return f"timeout {SECONDS} flock -n /tmp/{name}.lock {command} >/dev/null 2>&1 &"


SET_UP = f"mkdir {BACKGROUND}; cd {BACKGROUND}; git init -q --template=; python3 -Sc {shlex.quote(_CREATE)}"
WRITE = " ".join(
    [
        f"cd {BACKGROUND};",
        _in_background("sqlite", f"python3 -Sc {shlex.quote(_TRANSFER)}"),
        _in_background("git", f"bash -c {shlex.quote(_COMMIT)}"),
    ]
)


def states(snapshots, checkpoints):
    """Those of the checkpoints in which the writers' folder has changed."""
    last = None
    for checkpoint in checkpoints:
        if last and any(map(_is_theirs, snapshots.changed_paths(last.workspace, checkpoint.workspace))):
            yield checkpoint
        last = checkpoint


def damage_in(snapshots, checkpoint):
    with tempfile.TemporaryDirectory() as directory:
        snapshots.export(checkpoint.workspace, Path(directory), only=_is_theirs)
        return list(damage(Path(directory, BACKGROUND)))


def damage(folder):
    """Recovers the database in place, as whoever opened it next would."""
    git = [shutil.which("git"), "--git-dir", folder / ".git", "fsck", "--full", "--no-dangling"]
    if (fsck := subprocess.run(git, capture_output=True, text=True, env={})).returncode:
        yield f"git fsck: {fsck.stdout + fsck.stderr!r:.300}"
    try:
        with closing(sqlite3.connect(folder / "db")) as db:
            if (found := db.execute("pragma integrity_check").fetchall()) != [("ok",)]:
                yield f"SQLite: {found!r:.300}"
            elif db.execute("select count(*), sum(balance) from accounts").fetchone() != (ACCOUNTS, 0):
                yield "SQLite: half of a transaction is there"
    except sqlite3.DatabaseError as error:
        yield f"SQLite: {error}"


def _is_theirs(path):
    return path.startswith(f"{BACKGROUND}/")
