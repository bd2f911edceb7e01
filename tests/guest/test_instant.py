"""A checkpoint holds a state that the disk really had, whatever runs in the background."""

import asyncio
import sqlite3
import subprocess
import threading
from contextlib import closing

import psutil

from outlast.sandboxes.operations import Sync
from tests.guest.harness import PYTHON, until

COMMITTER = """
import os, random, sqlite3, threading, time
def commit_for_ever():
    db = sqlite3.connect("db")
    db.execute("pragma synchronous = off")
    db.execute("create table rows (id integer primary key, data blob)")
    db.execute("create index by_data on rows (substr(data, 1, 40))")
    db.executemany("insert into rows values (?, randomblob(4000))", zip(range(4200)))
    while True:
        ids = zip(random.sample(range(4200), 40))
        db.executemany("update rows set data = randomblob(4000) where id = ?", ids)
        db.commit()
        open("../committed", "w").close()
        time.sleep(0.01)
threading.Thread(target=commit_for_ever).start()
"""


async def test_a_database_that_is_being_written_is_sound_in_every_checkpoint(box, tmp_path):
    (box.base / "committer.py").write_text(COMMITTER)
    await box.run(f"{PYTHON} ../committer.py >/dev/null 2>&1 &")
    for number in range(8):
        # Twice, since the first mark may be for a commit that the last checkpoint holds already.
        await box.run("rm -f ../committed; until [ -e ../committed ]; do sleep 0.01; done\n" * 2)
        assert "db" in box.snapshot.changed and box.snapshot.entries["db"].size > 17_000_000
        for name in box.snapshot.entries:
            (tmp_path / f"{number}{name}").write_bytes(box.snapshot.read(name))
        with closing(sqlite3.connect(tmp_path / f"{number}db")) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]


async def test_the_workspace_and_the_home_are_of_the_same_instant(box):
    await box.run("touch a ~/b; (while :; do echo >> a; echo >> ~/b; done) >/dev/null 2>&1 &")
    for _ in range(10):
        await box.run(Sync())
        assert box.snapshot.entries["a"].size - box.overlays["home"].entries["b"].size in (0, 1)


async def test_a_stalled_worker_leaves_nothing_stopped(box):
    stalled, go_on = threading.Event(), threading.Event()

    def stall(changes):
        stalled.set()
        go_on.wait()

    script = "sleep 100 >/dev/null 2>&1 & head -c 40000000 /dev/zero > big"
    attempt = asyncio.create_task(box.attempt(script, store=stall))
    try:
        await until(stalled.is_set)
        [job] = psutil.Process(box.process.pid).children()
        assert job.status() != psutil.STATUS_STOPPED
    finally:
        go_on.set()
        await attempt


async def test_a_pause_goes_unnoticed_and_touches_nothing_else(box):
    with subprocess.Popen(["sleep", "100"]) as outsider:
        try:
            psutil.Process(outsider.pid).suspend()
            stopped = int((await box.run("sleep 100 & kill -STOP $!; echo $!")).text.split()[0])
            # With job control, a shell goes on to its next command if it sees its child stop.
            await box.run("bash -c 'set -m; touch began; sleep 100; touch noticed' >/dev/null 2>&1 &")
            for _ in range(5):
                await box.run("until [ -e began ]; do sleep 0.01; done")
            assert list(box.snapshot.entries) == ["began"]
            processes = [
                psutil.Process(outsider.pid),
                *psutil.Process(box.process.pid).children(recursive=True),
            ]
            assert {each.pid for each in processes if each.status() == "stopped"} == {stopped, outsider.pid}
        finally:
            outsider.kill()
