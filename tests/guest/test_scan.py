import asyncio
import contextlib
import os
import shutil
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.errors import OutlastError
from outlast.sandboxes.operations import Read
from outlast.storage.snapshots.changes import CHUNK_BYTES
from tests.guest.harness import NO_INOTIFY, PYTHON, SEALED, Box, tree_on_disk, until

OUT_OF_WATCHES = f"{SEALED}; linux.libc.inotify_add_watch = lambda *_: -1; linux.errno = lambda: 28"
NO_FILE_WATCHES = f"{SEALED}; linux.watch_quota = lambda: 0"
NOTHING = Read(path="missing")

either_way = pytest.mark.parametrize("prelude", [SEALED, NO_INOTIFY], ids=["inotify", "walking"])
every_way = pytest.mark.parametrize(
    "prelude", [SEALED, NO_FILE_WATCHES, NO_INOTIFY], ids=["inotify", "directories only", "walking"]
)

ODD_TREE = r"""
mkdir -p empty readonly/sub locked; echo a > readonly/sub/a; echo b > locked/b; echo c > secret
touch $'new\nline' $'\xff\xfe' ' -x\' é; echo h > hard; ln hard readonly/twin; mkfifo -m 640 fifo
ln -s /etc/passwd absolute; ln -s nowhere dangling; ln -s readonly dirlink
touch -h -d '1960-01-01 00:00:00.123456789' dangling empty
chmod 4755 é; chmod 555 readonly; chmod 0 secret locked
"""


async def assert_restores(snapshot):
    async with Box() as other:
        await other.load(snapshot.changes())
        assert tree_on_disk(other.root) == snapshot.tree()
        await other.check("mkdir ../x; mv ../x x; rmdir x")  # A new directory makes it check every file.
        assert not other.snapshot.changed


@either_way
async def test_an_odd_tree_comes_back_exactly(prelude):
    async with Box(prelude) as box:
        await box.load()
        assert not (await box.check(ODD_TREE)).skipped_paths
        assert box.snapshot.changed == sorted(box.snapshot.changed, key=lambda path: path.split("/"))
        await box.check("chmod 700 locked; echo more >> locked/b; chmod 0 locked")
        assert box.snapshot.changed == ["locked/b"]
        await assert_restores(box.snapshot)


@pytest.mark.parametrize(
    "prelude", [SEALED, NO_INOTIFY, OUT_OF_WATCHES], ids=["inotify", "walking", "no watches"]
)
async def test_same_size_with_the_mtime_put_back(prelude):
    async with Box(prelude) as box:
        await box.load()
        for number in range(30):
            (box.root / "file").write_text(f"{number:02}")
            os.utime(box.root / "file", ns=(1, 1))
            await box.run(NOTHING)
            assert box.snapshot.read("file") == b"%02d" % number


async def test_changes_that_leave_no_event_of_their_own(box):
    await box.check("mkdir -p a/b c; echo 1 > a/b/file; echo 1 > c/file")
    for script in [
        "ln c/file link; echo 2 >> link; rm link",
        "ln c/file link; echo 3 >> link; mv link moved; mv moved ..; rm ../moved",
        "mkdir new; ln c/file new/link; chmod 600 new/link; rm -r new",
        "ln c/file link",
        "echo 4 >> link",
        "echo 5 >> link; rm link",
        "mv a swap; mv c a; mv swap c",
        "echo 6 >> c/b/file",
        "mv c ../outside; echo 7 >> ../outside/b/file",
        "mv ../outside back",
        "echo 8 >> back/b/file",
        'cd /; rm -r "$OLDPWD"; mkdir "$OLDPWD"',
        "touch reborn",
    ]:
        await box.check(script)


@every_way
@pytest.mark.parametrize("move", ["true", "mv c d; mv d c", "cp c/file copy; mv copy c/file"])
async def test_a_write_through_a_link_that_is_gone_again(prelude, move):
    async with Box(prelude) as box:
        await box.load()
        await box.check("mkdir c; echo 1 > c/file; sleep 0.03")
        for number in range(3):
            await box.check("mkdir x; rmdir x; sleep 0.03")  # Gives the file a watch, if it may have one.
            await box.check(f"{move}; sleep 0.03")
            script = (
                f"mkdir n{number}; ln c/file n{number}/link; echo more >> n{number}/link; rm n{number}/link"
            )
            await box.attempt(script)  # Its result is lost, so the changes are collected twice.
            await box.check(script)


@pytest.mark.parametrize("prelude", ["", "from guest import linux; linux.watch_quota = lambda: 0"])
async def test_a_hard_link_from_outside_the_workspace(prelude):
    async with Box(prelude) as box:
        await box.load()
        await box.check("touch {1..600}; sleep 0.03")
        for name in "123":
            await box.check(f"ln {name} ../link; echo more >> ../link; rm ../link")
            assert box.snapshot.changed == [name]


async def test_a_used_up_quota_costs_only_the_watches_of_files():
    """The fifth watch is one too many."""
    quota = "real = linux.libc.inotify_add_watch; linux.errno = lambda: 28\n"
    quota += "linux.libc.inotify_add_watch = lambda *given: (watch := real(*given)) < 5 and watch or -1"
    async with Box(f"{SEALED}; {quota}") as box:
        await box.load()
        await box.check("mkdir d; touch d/{1..9}; sleep 0.03")
        for name in "123":
            await box.check(f"mkdir x; ln d/{name} x/link; echo more >> x/link; rm -r x")
        [inotify] = [
            text
            for info in Path(f"/proc/{box.process.pid}/fdinfo").iterdir()
            if "inotify" in (text := info.read_text())
        ]
        assert inotify.count("inotify wd") == 2


async def test_an_edit_does_not_walk_the_tree():
    async with Box(
        f"{SEALED}; import os; os.listdir = lambda p, real=os.listdir: note(p) or real(p)\n{NOTE}"
    ) as box:
        await box.load()
        await box.check("mkdir -p a/b; echo 1 > a/b/file")
        (box.base / "listed").unlink()
        await box.check("sed -i s/1/2/ a/b/file; touch a/new")
        assert box.snapshot.changed == ["a", "a/b", "a/b/file", "a/new"]
        assert not (box.base / "listed").exists()


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p new/sub; echo 1 > new/sub/file",
        "mv small moved",
        "rm -r small",
        "echo 1 > draft; rm draft",
        "ln small/file link",
    ],
)
async def test_a_step_looks_only_at_what_it_touched(script):
    spy = "import os; os.lstat = lambda p, real=os.lstat: ('/large/' in p and note(p)) or real(p)"
    async with Box(f"{SEALED}; {spy}\n{NOTE}") as box:
        await box.load()
        await box.check("mkdir -p large/sub small; touch large/sub/{1..20} small/file; sleep 0.03")
        await box.check("mkdir x; rmdir x")
        (box.base / "listed").unlink()
        await box.check(script)
        assert not (box.base / "listed").exists()


NOTE = """
def note(path):
    if "/workspace" in path:
        open(sys.argv[-4] + "/../listed", "w").close()
"""


async def test_more_events_than_inotify_holds(box):
    await box.check("touch a b last")
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for number in range(min(int(limit.read()), 100_000) + 10):
            os.utime(box.root / "ab"[number % 2])
    await box.check("echo 1 > last")


MAPPER = """
import mmap, os, time
with open("db", "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
for value in b"123":
    while not os.path.exists(f"../write-{value:c}"):
        time.sleep(0.01)
    mapped[0] = value
    open(f"../wrote-{value:c}", "w").close()
"""


@either_way
async def test_writes_through_a_mapping(prelude):
    async with Box(prelude) as box:
        await box.load()
        await box.check(f"echo 0 > db; {PYTHON} -c '{MAPPER}' >/dev/null 2>&1 &")
        for value in "123":
            await box.check(
                f"touch ../write-{value}; until [ -e ../wrote-{value} ]; do sleep 0.01; done; sleep 0.05"
            )
            assert box.snapshot.read("db") == f"{value}\n".encode()


async def test_a_socket_is_reported_once(box):
    await box.check("touch socket")
    (box.root / "socket").unlink()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(box.root / "socket"))
    assert (await box.check("true")).skipped_paths == ("socket (a socket)",)
    assert (await box.check("touch socket")).skipped_paths == (await box.check("mkdir d")).skipped_paths == ()


async def test_a_path_too_long_to_open_is_reported(box):
    outcome = await box.run(f"for _ in {{1..18}}; do mkdir {'d' * 250}; cd {'d' * 250}; done")
    assert len(outcome.skipped_paths) == 1 and outcome.skipped_paths[0].endswith("ddd (File name too long)")
    await box.check("rm -r d*")


async def test_a_large_file_sends_only_new_chunks(box):
    await box.check(f"head -c {3 * CHUNK_BYTES + 10} /dev/urandom > big")
    async with Box() as restored:
        await restored.load(box.snapshot.changes())
        for script, sent in [
            ("echo >> big", 11),
            ("printf xyz | dd of=big bs=1 seek=5000000 conv=notrunc", CHUNK_BYTES),
            ("mv big moved", 0),
        ]:
            await restored.check(script)
            assert restored.snapshot.bytes_sent == sent
        await restored.check(": >> moved")
        assert not restored.snapshot.changed


async def test_a_file_that_shrinks_while_it_is_sent(box):
    def store(changes):
        os.truncate(box.root / "big", 5_000_000)
        return box.snapshot.after(changes)

    box.accept(await box.attempt("head -c 40000000 /dev/urandom > big", store=store))
    assert box.snapshot.tree() == tree_on_disk(box.root)


@either_way
async def test_nothing_is_lost_beside_a_busy_background_job(prelude):
    churn = "mkdir -p d/e; seq $RANDOM > d/e/f; date +%N >> log; mv d m; ln -f log l; rm -r m; : > m; rm m"
    async with Box(prelude) as box:
        await box.load()
        await box.run(f"(until [ -e ../stop ]; do {churn}; done; touch ../stopped) >/dev/null 2>&1 &")
        for _ in range(40):
            await box.attempt("true")
            await box.run("true")
        (box.base / "stop").touch()
        await until((box.base / "stopped").exists)
        await box.check("true")


async def test_mounts_are_left_alone(fresh):
    (fresh.root / "data/input").mkdir(parents=True)
    (fresh.root / "data/input/object").touch()
    (fresh.root / "data/stray").touch()
    await fresh.load(mounts=("data/input",))
    assert (await fresh.run("touch data/input data/input/new; ls data data/input")).ok
    assert list(fresh.snapshot.entries) == ["data"]
    assert sorted(tree_on_disk(fresh.root)) == ["data", "data/input", "data/input/new", "data/input/object"]


@pytest.mark.parametrize("script", ["truncate -s 1T sparse", "touch {1..11}", "mkdir d; touch d/{1..10}"])
async def test_a_workspace_past_its_limits_is_refused(fresh, script):
    await fresh.load(max_files=10)
    with pytest.raises(OutlastError) as caught:
        await fresh.run(script)
    assert caught.value.kind == "workspace_limit"


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def write(path, other, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_fifo():
        path.write_bytes(b"%d" % number)


EDITS = {
    "write": write,
    "mkdir": lambda path, other, number: path.mkdir(parents=True),
    "remove": lambda path, other, number: remove(path),
    "rename": lambda path, other, number: path.rename(other),
    "link": lambda path, other, number: os.link(path, other, follow_symlinks=False),
    "symlink": lambda path, other, number: path.symlink_to(other.name),
    "fifo": lambda path, other, number: os.mkfifo(path),
    "chmod": lambda path, other, number: path.chmod(0o700 | number),
    "touch": lambda path, other, number: os.utime(path, ns=(number, number), follow_symlinks=False),
}
paths = st.sampled_from(["a", "b", "\udcff\n", "a/a", "a/b", "b/a", "a/a/a"])
edits = st.tuples(st.sampled_from(["write", "link", *EDITS]), paths, paths, st.integers(0, 63))


@every_way
@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(st.lists(st.lists(edits, min_size=2, max_size=6), min_size=8, max_size=20))
def test_random_edits(prelude, steps):
    async def play():
        async with Box(prelude) as box:
            await box.load()
            for step in steps:
                for name, path, other, number in step:
                    with contextlib.suppress(OSError):
                        EDITS[name](box.root / path, box.root / other, number)
                await box.run(NOTHING)
                assert box.snapshot.tree() == tree_on_disk(box.root)
            await assert_restores(box.snapshot)

    asyncio.run(play())
