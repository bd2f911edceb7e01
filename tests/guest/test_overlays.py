"""The home and the temporary directories, from one sandbox to the next."""

import pytest

from outlast.core.errors import OutlastError
from outlast.sandboxes.guest_client import HOME, TEMPORARY
from outlast.sandboxes.operations import Sync
from tests.guest.harness import Box, tree_on_disk

SETUP = (
    "cd; mkdir -m 700 tool; mkdir tool/old; seq 9 > tool/a; touch tool/b tool/old/{c,d}; ln tool/a tool/hard",
)


def without_times(root):
    return {path: (*entry[:2], *entry[3:]) for path, entry in tree_on_disk(root).items()}


async def test_the_home_holds_only_what_differs_from_a_new_sandbox(fresh):
    box = await fresh.load(setup=SETUP)
    await box.run("mkdir -p ~/.cache/pip; touch ~/.cache/pip/wheel; mkdir x")
    assert not box.overlays
    for script in [
        "echo more >> tool/old/c",
        "rm tool/b .gitconfig; mkdir -p .local/bin; touch .local/bin/{1..150}",
        "rm -r tool/old",
        "mkdir tool/old; touch tool/old/new; echo 1 > .local/bin/1",
        "mv tool moved; rm -r .cache",
    ]:
        await box.run(f"cd; {script}")
        async with Box() as other:
            await other.load(overlays=box.overlays, setup=SETUP)
            assert without_times(other.home) == {
                path: entry for path, entry in without_times(box.home).items() if ".cache" not in path
            }
            assert not (await other.attempt("true")).overlays
    assert not box.snapshot.changed


async def test_temporary_files_are_reported_and_saved_on_request(box):
    assert not (await box.run("touch ../tmp/gone; rm ../tmp/gone")).temporary_files
    assert (await box.run("mkdir ../tmp/build; echo 1 > ../tmp/build/page; sleep 0.03")).temporary_files
    assert not box.overlays
    assert not (await box.run(Sync(), overlays=(HOME, *TEMPORARY))).temporary_files
    assert not (await box.run("true")).temporary_files
    async with Box() as other:
        await other.load(overlays=box.overlays)
        assert tree_on_disk(other.base / "tmp") == tree_on_disk(box.base / "tmp")
    assert (await box.run("rm ../tmp/build/page")).temporary_files


async def test_the_limits_hold_for_the_home_but_not_for_its_base(fresh):
    box = await fresh.load(max_files=10, setup=("touch ~/{1..50}",))
    await box.run("touch ~/a{1..10}")
    with pytest.raises(OutlastError, match="The home holds more"):
        await box.run("touch ~/b")
