"""What it costs to attach a directory again, and that the result is as if it were the first time."""

import os
import random
import shutil
import time

import pytest

from outlast.manifests import Local, Manifest, local, reuse
from outlast.manifests.git import objects
from outlast.manifests.resolve import resolve
from outlast.storage.snapshots import Snapshots, packs
from outlast.storage.snapshots.collect import collect
from outlast.storage.stores import open_store
from outlast.storage.stores.keys import task_prefix
from tests.support.checkouts import repository, sh, write_tree

MB = 2**20


@pytest.fixture
def snapshots(home):
    return Snapshots(open_store(str(home / "store")))


@pytest.fixture
def attach(snapshots):
    def attached(task, directory):
        return resolve(Manifest({"repo": Local(directory)}), task, snapshots, snapshots.store).snapshot

    return attached


@pytest.mark.parametrize("stash", ["", "echo 2 > a; git stash -q;"], ids=["all reachable", "a packed stash"])
def test_one_more_commit_does_not_store_the_history_again(attach, meter, tmp_path, stash):
    files = {".gitignore": ".env", "a": "1", "large": random.Random(0).randbytes(13 * MB)}
    repo = write_tree(tmp_path / "repo", files | {".env": "KEY=1"})
    sh(repo, "git init -q; git config core.compression 0; git add .; git commit -qm first")
    sh(repo, f"git rm -q large; git commit -qm second; {stash} git repack -qad")
    attach("first", repo)
    assert meter["bytes_written"] > 13 * MB

    sh(repo, "echo 3 > a; git commit -qam third")
    meter.clear()
    attach("second", repo)
    assert meter["bytes_written"] < MB / 10


def test_a_history_is_walked_once_and_the_objects_are_always_the_reachable_ones(
    attach, snapshots, tmp_path, monkeypatch
):
    monkeypatch.setattr(objects, "NOTED_FROM", 0)
    listed, among = [], objects._among
    monkeypatch.setattr(objects, "_among", lambda *given: listed.append(given) or among(*given))
    repo = repository(tmp_path / "repo", {"a": ""})
    commit = "echo $N > a; git commit -qam $N"
    moves = [
        "git gc -q",
        commit,
        "echo $N > a; git stash -q; git repack -qd",
        "git tag -am tag first; echo $N > b; git add b; git repack -qd",
        "git rm -qf b",
        "git tag -d first",
        f"git checkout -qb side; {commit}; git repack -qd",
        "git checkout -q main; git branch -qD side",
        f"{commit} --amend",
        "git stash pop -q || git checkout -q HEAD a; git gc -q --prune=now",
        f"echo {'1' * 40} > .git/refs/heads/broken",
    ]
    for number, move in enumerate(moves):
        sh(repo, move, N=str(number))
        listed.clear()
        snapshots.export(attach(f"task-{number}", repo), tmp_path / str(number))
        assert move != commit or not listed
        sent = sh(
            tmp_path / f"{number}/repo", "git cat-file --batch-all-objects --batch-check='%(objectname)'"
        )
        walk = "git rev-list --objects --no-object-names --ignore-missing --branches --tags --indexed-objects"
        assert set(sent.split()) == set(sh(repo, walk).split()), move


@pytest.fixture
def project(tmp_path, monkeypatch):
    """400 files in many packs, which count as settled at once."""
    monkeypatch.setattr(packs, "PACK_MAX_BYTES", 40_000)
    monkeypatch.setattr(reuse, "SETTLED_NS", 0)
    monkeypatch.setattr("outlast.storage.snapshots.writer.INLINE_BYTES", 0)
    files = {f"src/{n // 20}/{n}": random.Random(n).randbytes(2000) for n in range(400)}
    repo = repository(tmp_path / "repo", files | {".gitignore": ""})
    (repo / "src/0/untracked").write_text("hush")
    time.sleep(0.02)  # So that a later change has a later time, on a clock that ticks every few milliseconds.
    return repo


@pytest.fixture
def reads(monkeypatch):
    """The files that are opened for their content."""
    paths, read_path = [], local.read_path

    def counted(place, path, at):
        paths.extend([path] if os.path.isfile(place) else [])
        return read_path(place, path, at)

    monkeypatch.setattr(local, "read_path", counted)
    return paths


def contents(snapshots, snapshot):
    tree = snapshots.tree(snapshot)
    work = {path: entry for path, entry in snapshots.entries(snapshot).items() if "/.git" not in path}
    return {path: (*entry[:-1], tree.content(entry)) for path, entry in work.items()}


CHANGES = {
    "an edit": "echo more >> src/3/60",
    "the same size and time": "cp -p src/3/60 ../old; cat src/3/61 > src/3/60; touch -r ../old src/3/60",
    "swapped folders": "mv src/1 x; mv src/2 src/1; mv x src/2",
    "a mode, a link and a removal": "chmod +x src/0/1; ln -sf 1 src/0/2; ln src/0/3 src/0/hard; rm src/0/4",
    "a file that is now ignored": "echo untracked > .gitignore",
}


@pytest.mark.parametrize("change", CHANGES)
def test_attaching_again_reads_little_and_misses_nothing(attach, snapshots, project, reads, home, change):
    attach("first", project)
    sh(project, CHANGES[change])
    reads.clear()
    again = attach("second", project)
    assert len([path for path in reads if "/.git/" not in path]) < 100

    shutil.rmtree(home / "attached")
    fresh = attach("third", project)
    assert contents(snapshots, again) == contents(snapshots, fresh)
    assert again.model_dump(exclude={"layer"}) == fresh.model_dump(exclude={"layer"})


def test_the_second_task_needs_nothing_of_the_first_and_keeps_nothing_of_it(attach, snapshots, project):
    attach("first", project)
    (project / "src/0/untracked").unlink()
    again = attach("second", project)
    remove("first", snapshots.store)
    snapshots.verify(again)
    reader = Snapshots(snapshots.store)._objects
    assert not any(b"hush" in reader.fetch(key) for key in snapshots.objects(again))


def test_content_that_has_been_collected_is_stored_again(attach, snapshots, project):
    attach("first", project)
    remove("first", snapshots.store)
    snapshots.verify(attach("second", project))


def test_a_file_that_had_just_changed_is_read_again(attach, project, reads, monkeypatch):
    monkeypatch.setattr(reuse, "SETTLED_NS", 3600 * 10**9)
    attach("first", project)
    reads.clear()
    attach("second", project)
    assert len([path for path in reads if "/src/" in path]) == 401


def remove(task, store):
    store.delete([found.key for found in store.list(task_prefix(task))])
    collect(store)
