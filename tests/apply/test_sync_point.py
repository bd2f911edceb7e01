"""A directory and a task have one sync point: rewinding, what has gone, and the way in."""

import pytest

from outlast import File, Local, Manifest, OutlastError
from outlast.client.apply import ApplyHistory
from outlast.client.apply.history import _identity
from outlast.storage.checkpoints.task_store import TaskStore
from tests.apply.conftest import LINES, files_in
from tests.support.checkouts import sh, write_tree

GOOD, BAD = "sed -i '1s/.*/good/' a.txt", "sed -i '2s/.*/bad/' a.txt; echo bug > bug.py"
BETTER = "sed -i '2s/.*/better/' a.txt"


@pytest.mark.parametrize("since", [None, 0])
async def test_a_fork_or_an_earlier_step_takes_back_what_was_abandoned(start, repo, since):
    task = start(repo).does(GOOD).does(BAD)
    await task.apply()
    sh(repo, "echo mine >> a.txt")
    fork = task.fork(1).does(BETTER)

    for applied, step in ((fork, 2), (task, 1), (task, 2), (task, 0)):
        await applied.apply(step=step, since=since)
        wanted = applied.files(step)
        assert files_in(repo) == wanted | {"a.txt": wanted["a.txt"] + "mine\n"}


@pytest.mark.parametrize(
    "taken",
    [
        "git switch -q fix",
        "git merge -q --squash fix; git commit -qm taken",
        "git merge -q fix; sed -i '$s/.*/line 20!/' a.txt",
        "true",
    ],
)
async def test_a_branch_that_was_merged_counts_as_applied(start, repo, taken):
    task = start(repo).does(GOOD).does(BAD)
    await task.apply(branch="fix")
    sh(repo, taken)
    mine = "!" * ("!" in taken)
    assert await task.client.unsynced(task.id) == [repo / "a.txt"] * len(mine)

    for applied in (task.fork(1).does(BETTER), task.does("sed -i s/bad/mended/ a.txt")):
        await applied.apply()
        wanted = applied.files()
        assert files_in(repo) == wanted | {"a.txt": wanted["a.txt"].replace("20", f"20{mine}")}


async def test_a_branch_of_a_step_that_was_merged_long_ago_changes_no_sync_point(start, repo):
    task = start(repo).does(GOOD)
    await task.apply(branch="fix")
    sh(repo, "git merge -q fix")
    await task.does("sed -i s/good/better/ a.txt").apply()
    await task.apply(branch="again", step=1)
    await task.does("sed -i s/better/best/ a.txt").apply()
    assert files_in(repo) == task.files()


async def test_what_the_last_release_applied_still_counts(start, repo):
    task = start(repo).does(GOOD).does(BAD)
    other = task.fork(1).does("echo other > other.py")
    sh(repo, f"{GOOD}; {BAD}; echo other > other.py")
    steps = {_identity(TaskStore(each.client.store, each.id).request()): 2 for each in (task, other)}
    ApplyHistory(task.client.settings.home)._write(("steps", "repo", str(repo)), steps)

    fork = task.fork(1).does(BETTER)
    assert await fork.applied() == {"a.txt": "modified", "bug.py": "removed", "other.py": "removed"}
    assert files_in(repo) == fork.files()


@pytest.mark.parametrize("committed", [False, True])
async def test_applies_that_were_stashed_come_again(start, repo, committed):
    task = start(repo).does(f"{GOOD}; echo first > first.py")
    await task.apply()
    sh(repo, "git add .; git commit -qm first" if committed else "")
    await task.does(f"{BETTER}; echo second > second.py").apply()
    sh(repo, "echo mine >> a.txt; git stash -qu")

    applied = await task.does("echo 'import first, second' > third.py").apply()

    assert files_in(repo) == task.files()
    assert repo / "second.py" in applied.again and not applied.gone


async def test_a_part_that_has_gone_is_named_and_a_moved_file_is_not_gone(start, repo):
    task = start(repo).does(f"{GOOD}; echo first > first.py; echo second > second.py")
    await task.apply()
    sh(repo, "git stash -q; mv second.py mine.py")
    assert (await task.does("touch third.py").apply()).gone == [repo / "a.txt"]
    sh(repo, "mv mine.py second.py")
    assert await task.applied(since=0) == {"a.txt": "modified"}


async def test_what_was_applied_before_a_sync_is_missed_too(start, repo):
    task = start(repo).does(f"{GOOD}; echo first > first.py; echo unwanted > unwanted.py")
    await task.apply()
    sh(repo, "rm unwanted.py")
    task.syncs()
    sh(repo, "git stash -qu")

    assert (await task.does("echo 'import first' > second.py").apply()).gone == [
        repo / "a.txt",
        repo / "first.py",
    ]
    await task.apply(since=0)
    assert files_in(repo) == task.files()


async def test_a_rewind_after_a_commit_can_be_taken_back(start, repo):
    sh(repo, "echo 'my draft' >> src/b.txt")
    task = start(repo).does(f"{BAD}; sed -i s/draft/text/ src/b.txt")
    await task.apply()
    sh(repo, "git add .; git commit -qm taken")
    await task.apply(step=0)
    assert (await task.does(GOOD).apply()).kept == []
    assert files_in(repo) == task.files()


@pytest.mark.parametrize(
    "how",
    [
        "mv repo other",
        "cp -a repo other",
        "git clone -q repo other",
        "git clone -q repo other; rm -rf repo",
        "git -C repo commit -qam taken; git clone -q repo other",
    ],
)
async def test_a_moved_or_cloned_checkout_goes_on_from_what_it_has(start, repo, tmp_path, how):
    task, other = start(repo).does(GOOD), tmp_path / "other"
    await task.apply()
    sh(tmp_path, how)

    await task.does("sed -i s/good/best/ a.txt").apply(other)

    assert files_in(other) == task.files()


async def test_a_moved_checkout_is_named_once(start, repo, tmp_path):
    task = start(repo).does(GOOD)
    await task.apply()
    other = repo.rename(tmp_path / "other")
    with pytest.raises(OutlastError, match="no directory"):
        await task.apply(undo=True)
    with pytest.raises(OutlastError, match="If it has moved"):
        task.syncs()

    await task.apply(other)
    sh(other, "echo mine >> a.txt")
    task.syncs()
    await task.does(BETTER).apply()
    assert files_in(other) == task.files()

    other.rename(repo)
    await task.does("sed -i s/better/best/ a.txt").apply(repo)
    sh(repo, "echo more >> a.txt")
    task.syncs()
    assert files_in(repo) == task.files()


@pytest.mark.parametrize("script", [r"sed -i 's/\r//' a.txt; echo last >> a.txt", "echo last >> a.txt"])
async def test_line_endings_that_git_converts_make_no_conflict(start, repo, script):
    sh(repo, "git config core.autocrlf true; rm a.txt; git checkout -q a.txt")
    task = start(repo).does(script)
    sh(repo, "sed -i '1s/line/mine/' a.txt")
    await task.apply()
    wanted = LINES.replace("line", "mine", 1) + "last\n"
    assert (repo / "a.txt").read_bytes() == wanted.replace("\n", "\r\n").encode()


async def test_the_steps_that_since_skipped_come_later(start, repo):
    task = start(repo).does(f"{GOOD}; touch first").does("touch second").does("echo third >> a.txt")
    assert await task.applied(since=2) == {"a.txt": "merged"}
    assert await task.applied() == {"a.txt": "modified", "first": "added", "second": "added"}
    assert files_in(repo) == task.files()


async def test_synced_changes_outlast_a_rewind_and_reach_a_fork(start, repo):
    task = start(repo).does(GOOD).does(BAD)
    await task.apply()
    sh(repo, "echo mine >> a.txt; mv src lib; git add -A; git commit -qm mine")
    assert "repo/a.txt, repo/lib/b.txt, repo/src/b.txt" in task.syncs()
    assert task.files() == files_in(repo) and "repo/src" not in await task.client.entries(task.id)
    assert task.syncs() == "" and await task.applied() == {}

    fork = task.fork(1).does(f"{BETTER}; echo more >> src/b.txt")
    assert [path.name for path in await fork.client.unsynced(fork.id)] == ["a.txt", "b.txt", "b.txt"]
    await fork.apply()

    wanted = LINES.replace("line 1\nline 2\n", "good\nbetter\n") + "mine\n"
    assert [files_in(repo).get(name) for name in ("a.txt", "lib/b.txt", "bug.py")] == [
        wanted,
        LINES + "more\n",
        None,
    ]
    fork.syncs()
    assert fork.files() == files_in(repo)


async def test_a_sync_sends_only_what_would_be_attached_and_removes_only_what_was(start, repo):
    manifest = Manifest({"repo": Local(repo), "repo/TASK.md": File("Fix it")})
    task = start(manifest=manifest).does("echo template > prod.env; mkdir out; echo built > out/app")
    await task.apply()
    write_tree(repo, {"prod.env": "secret", ".env": "secret", "debug.log": "1", "new": "new"})
    (repo / "kept.log").unlink()
    before = task.files()

    task.syncs()

    del before["kept.log"]
    assert task.files() == before | {"new": "new"}


async def test_a_task_cannot_get_ignored_files_by_changing_the_rules(start, repo):
    write_tree(repo, {"out/key": "secret", "debug.log": "secret"})
    task = start(repo).does("echo node_modules > .gitignore; mkdir out; echo built > out/app")
    assert (await task.apply()).exposed == [repo / "debug.log", repo / "out/key"]

    for name in ("out/app", "out/new"):
        write_tree(repo, {name: "mine"})
        task.syncs()
        assert task.files()[name] == "mine" and "secret" not in task.files().values()

    sh(repo, "git add debug.log")
    task.syncs()
    assert files_in(repo).keys() - task.files().keys() == {"out/key"}


async def test_a_sync_does_not_remove_what_a_sparse_checkout_hides(start, repo):
    task = start(repo)
    sh(repo, "git sparse-checkout set docs; rm a.txt")
    task.syncs()
    assert task.files(0).keys() - task.files().keys() == {"a.txt"}


async def test_a_conflict_in_a_sync_goes_to_the_model(start, repo):
    task = start(repo).does(GOOD)
    sh(repo, "sed -i '1s/.*/mine/' a.txt")
    assert "Merge conflicts, which you must resolve:\nrepo/a.txt" in task.syncs()
    assert task.last.state.warnings == ("Step 2: merge conflict in repo/a.txt",)
    await task.does("sed -i '1,3d;5d' a.txt; sed -i '1s/$/ and good/' a.txt").apply()
    assert files_in(repo)["a.txt"].startswith("mine and good\nline 2\n")


async def test_markers_that_were_synced_can_be_resolved_by_the_task(start, repo):
    task = start(repo).does("echo theirs >> a.txt")
    sh(repo, "echo mine >> a.txt")
    await task.apply(markers=True)
    task.syncs()
    applied = await task.does("sed -i '/^[<=>]/d' a.txt").apply()
    assert files_in(repo)["a.txt"] == LINES + "mine\ntheirs\n"
    assert applied.kept == applied.overwritten == []


async def test_a_task_with_no_directory_cannot_be_synced(start):
    task = start(manifest=Manifest({"TASK.md": File("Fix it")}))
    assert await task.client.unsynced(task.id) == []
    with pytest.raises(OutlastError, match="none to sync"):
        task.syncs()
