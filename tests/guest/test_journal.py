import asyncio
import threading

import pytest

from outlast.core.errors import OutlastError
from outlast.sandboxes.guest_client import Stale, Superseded
from outlast.sandboxes.operations import Sync
from outlast.storage.snapshots.changes import Change
from tests.guest.harness import SEALED, Box, Snapshot, environment, tree_on_disk, until

WAITING = "echo once >> log; echo early; until [ -e ../go ]; do sleep 0.02; done; echo late"


def file(path, data=b"x"):
    return Change(path, "file", 0o644, 10**18, len(data), content=(data,))


def unwanted():
    raise AssertionError("nothing should be loaded")


def failing(changes):
    next(iter(changes))
    raise ConnectionError("the store is down")


@pytest.fixture
async def patient():
    """A guest that does not take a slow transfer for that of a frozen worker, and so breaks none off."""
    async with Box(f"{SEALED}; from guest import daemon; daemon.LOCK_TIMEOUT_S = 60") as box:
        yield await box.load()


async def test_a_running_command_is_joined(box):
    first = asyncio.create_task(box.attempt(WAITING))
    await until(lambda: box.output)
    first.cancel()
    await box.guest.close()
    box.output.clear()
    guest_id, box.guest = box.guest.guest_id, await box.connect()
    await box.guest.load(
        step=1, workspace_token=box.workspace_token, changes=unwanted, environment=environment()
    )
    second = asyncio.create_task(box.run(WAITING))
    await until(lambda: box.output == ["early\n"])
    (box.base / "go").touch()
    assert (await second).text == "early\nlate\n"
    assert (box.snapshot.read("log"), box.guest.guest_id) == (b"once\n", guest_id)


@pytest.mark.parametrize("winner", [0, 7])
async def test_racing_connections_run_it_once_and_any_may_win(patient, winner):
    box = patient
    guests = [await box.connect() for _ in range(8)]
    results = await asyncio.gather(*(box.attempt("echo once >> log", guest) for guest in guests))
    assert {ran.stored.read("log") for ran in results} == {b"once\n"}
    box.accept(results[winner])
    await box.check("true")


@pytest.mark.parametrize("winner", [0, 1])
async def test_no_change_is_lost_between_two_collections(box, winner):
    await box.check("touch kept removed")
    results = [await box.attempt("echo a > a")]
    (box.root / "kept").write_text("by a background job")
    (box.root / "removed").unlink()
    results.append(await box.attempt("echo a > a"))
    assert (
        results[0].outcome == results[1].outcome and results[0].workspace_token != results[1].workspace_token
    )
    box.accept(results[winner])
    await box.check("true")


async def test_a_collection_that_broke_off_is_repeated(box):
    script = "echo once >> log; head -c 20000000 /dev/urandom > big"
    with pytest.raises(ConnectionError, match="the store is down"):
        await box.attempt(script, store=failing)
    await box.guest.close()
    box.guest = await box.connect()
    await box.check(script)
    assert box.snapshot.read("log") == b"once\n"


async def test_a_frozen_worker_does_not_hold_the_guest(box):
    frozen, thaw = threading.Event(), threading.Event()

    def freeze(changes):
        frozen.set()
        thaw.wait()

    script = "head -c 30000000 /dev/urandom > big"
    zombie = asyncio.create_task(box.attempt(script, await box.connect(), freeze))
    try:
        await until(frozen.is_set)
        await box.check(script)
    finally:
        thaw.set()
        await asyncio.gather(zombie, return_exceptions=True)


async def test_wrong_stamps_and_old_steps_are_refused(fresh):
    with pytest.raises(Stale):
        await fresh.run("touch never")
    box = await fresh.load()
    old = box.workspace_token
    await box.run("true")
    await box.run("true")
    with pytest.raises(Stale):
        await box.guest.load(step=2, workspace_token="other", changes=unwanted, environment=environment())
    box.workspace_token = old
    with pytest.raises(Stale):
        await box.run("touch never")
    box.step = 0
    with pytest.raises(Superseded):
        await box.run("touch never")
    assert not list(box.root.iterdir())


async def test_another_operation_at_the_same_step_is_not_joined(box):
    await box.attempt("echo dropped > log")
    for other in ("echo committed > log", Sync()):
        with pytest.raises(Stale):
            await box.attempt(other, await box.connect())
    assert (box.root / "log").read_text() == "dropped\n"


async def test_a_sync_returns_background_changes_and_keeps_the_old_token_valid(box):
    assert not (await box.run("true")).processes_alive
    assert (await box.run("sleep 60 &")).processes_alive
    assert not (await box.attempt(Sync())).stored.changed
    await box.check("touch a")

    (box.root / "late").touch()
    dropped = await box.attempt(Sync())
    assert dropped.stored.changed == ["late"] and dropped.outcome.processes_alive
    await box.check("touch b")

    (box.root / "later").touch()
    await box.run(Sync())
    await box.check("true")
    assert not box.snapshot.changed


async def test_a_half_finished_load_is_wiped(fresh):
    def half():
        yield Change("locked", "dir", 0o000)
        yield file("locked/half", bytes(2**21))
        raise ConnectionError("the store is down")

    with pytest.raises(ConnectionError):
        await fresh.guest.load(
            step=0, workspace_token=fresh.workspace_token, changes=half, environment=environment()
        )
    await fresh.guest.close()
    await until((fresh.root / "locked").exists)
    fresh.guest = await fresh.connect()
    with pytest.raises(Stale):
        await fresh.run("true")
    await fresh.load([file("whole")])
    assert list(tree_on_disk(fresh.root)) == ["whole"]


async def test_load_over_applies_changes_on_top(box):
    await box.check(
        "mkdir -p ro old/sub; touch ro/a old/sub/b; echo x > one; ln one two; ln -s .. l; chmod 555 ro"
    )
    three = box.snapshot.entries["one"]._replace(path="three")
    changes = [
        file("old"),
        Change("ro/a", "gone"),
        file("ro/b"),
        Change("l", "dir", 0o700),
        file("l/in"),
        three,
    ]
    request = {"step": 2, "workspace_token": "next", "changes": lambda: changes, "environment": environment()}
    with pytest.raises(Stale):
        await box.guest.load(**request, over="other")
    await box.guest.load(**request, over=box.workspace_token)
    box.workspace_token, box.snapshot = "next", box.snapshot.after(changes)
    await box.check("true")
    assert not box.snapshot.changed and not (box.base / "in").exists()


async def test_load_refuses_what_does_not_belong(fresh):
    for changes, kind in [([file("../out")], "restore_failed"), ([file("a"), file("b")], "workspace_limit")]:
        guest = await fresh.connect()
        with pytest.raises(OutlastError) as caught:
            await guest.load(
                step=0, workspace_token="s", changes=changes.copy, environment=environment(max_files=1)
            )
        assert caught.value.kind == kind
        await guest.close()


async def test_many_stores_block_at_once(patient):
    box, everyone = patient, threading.Barrier(64)

    def store(changes):
        everyone.wait(30)
        return Snapshot().after(changes)

    guests = [await box.connect() for _ in range(everyone.parties)]
    results = await asyncio.gather(*(box.attempt("touch a", guest, store) for guest in guests))
    assert [ran.stored.changed for ran in results] == [["a"]] * everyone.parties
