import os
import socket

import pytest

from outlast.core.errors import OutlastError
from outlast.storage.snapshots import Snapshot, export
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.disk import read_tree
from tests.snapshots.trees import contents, directory, file, noise, on_disk, symlink


@pytest.fixture
def dest(tmp_path):
    (tmp_path / "dest").mkdir()
    return tmp_path / "dest"


@pytest.fixture
def outside(tmp_path):
    path = tmp_path / "outside"
    path.mkdir()
    (path / "x").write_text("mine")
    before = on_disk(path), path.stat().st_mode
    yield path
    assert (on_disk(path), path.stat().st_mode) == before


def test_an_awkward_tree_comes_back_exactly(snapshots, tmp_path, dest, outside):
    source = tmp_path / "source"
    for name in (".git/refs", "empty", "locked"):
        (source / name).mkdir(parents=True)
    (source / "large").write_bytes(noise(CHUNK_BYTES + 5))
    (source / "locked" / ("x" * 255)).write_bytes(b"long")
    os.link(source / "large", source / ".git/twin")
    os.link(source / "locked" / ("x" * 255), source / "short")
    os.mkfifo(source / "fifo")
    (source / "absolute").symlink_to(outside)
    (source / "dangling").symlink_to("nowhere")
    (source / "locked").chmod(0o555)
    os.utime(source / "short", ns=(0, -5_000_000_001))
    snapshot = snapshots.extend("t", Snapshot(), read_tree(source, "at/source"))
    snapshots.export(snapshot, dest)
    assert on_disk(dest / "at/source") == on_disk(source)
    for overwrite in (False, True):
        snapshots.export(snapshot, dest, overwrite=overwrite)
        assert on_disk(dest / "at/source") == on_disk(source)


def test_a_symlink_given_as_the_source_is_followed(snapshots, tmp_path, outside):
    (tmp_path / "link").symlink_to(outside / "x")
    snapshot = snapshots.extend("t", Snapshot(), read_tree(tmp_path / "link", "link"))
    assert contents(snapshots, snapshot) == {"link": b"mine"}


def test_sockets_are_left_out_and_unreadable_sources_named(dest, monkeypatch):
    monkeypatch.chdir(dest)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert list(read_tree(dest, "")) == []
    for name in ("socket", "absent"):
        with pytest.raises(OutlastError, match=name):
            list(read_tree(dest / name, name))


def test_a_file_that_grows_while_it_is_read_is_refused(dest):
    (dest / "a").write_text("1")
    [change] = read_tree(dest, "")
    (dest / "a").write_text("12")
    with pytest.raises(OutlastError, match="changed while"):
        list(change.content)


def test_export_refuses_before_writing_unless_asked(snapshots, dest):
    snapshot = snapshots.extend("t", Snapshot(), [file("a"), file("d/z", b"new")])
    (dest / "d").mkdir()
    (dest / "d/z").write_text("own")
    (dest / "d/unrelated").write_text("kept")
    before = on_disk(dest)
    with pytest.raises(OutlastError, match="'d/z'"):
        snapshots.export(snapshot, dest)
    assert on_disk(dest) == before
    snapshots.export(snapshot, dest, overwrite=True)
    assert [(dest / name).read_text() for name in ("a", "d/z", "d/unrelated")] == ["x", "new", "kept"]


def test_export_does_not_write_through_links_in_the_destination(snapshots, dest, outside):
    links = [symlink("d", outside), symlink("f", outside / "x")]
    snapshots.export(snapshots.extend("t", Snapshot(), links), dest)
    os.link(outside / "x", dest / "h")
    snapshot = snapshots.extend("t", Snapshot(), [directory("d", 0o700), file("d/x"), file("f"), file("h")])
    with pytest.raises(OutlastError, match="2 more"):
        snapshots.export(snapshot, dest)
    snapshots.export(snapshot, dest, overwrite=True)
    assert [(dest / name).read_text() for name in ("d/x", "f", "h")] == ["x"] * 3


@pytest.mark.parametrize("change", [file("repo"), symlink("repo", "/")], ids=["file", "symlink"])
def test_overwriting_never_deletes_a_directory(snapshots, dest, change):
    (dest / "repo").mkdir()
    (dest / "repo/untracked").write_text("mine")
    before = on_disk(dest)
    with pytest.raises(OutlastError, match="'repo' is a directory"):
        snapshots.export(snapshots.extend("t", Snapshot(), [file("a"), change]), dest, overwrite=True)
    assert on_disk(dest) == before


def test_export_drops_setuid_and_setgid(snapshots, dest):
    snapshot = snapshots.extend("t", Snapshot(), [file("a", mode=0o6755)])
    snapshots.export(snapshot, dest)
    assert (snapshots.entry(snapshot, "a").mode, (dest / "a").stat().st_mode & 0o7777) == (0o6755, 0o755)


def test_a_file_that_differs_only_in_being_executable_is_a_conflict(snapshots, dest):
    (dest / "run").write_bytes(b"x")
    snapshot = snapshots.extend("task", Snapshot(), [Change("run", "file", 0o755, 0, 1, content=[b"x"])])

    with pytest.raises(OutlastError, match="different 'run'"):
        snapshots.export(snapshot, dest)


def test_an_export_keeps_the_holes_of_a_sparse_file(snapshots, store, tmp_path):
    (tmp_path / "source").mkdir()
    with open(tmp_path / "source/sparse", "wb") as sparse:
        sparse.seek(20 * 2**20 + 5)
        sparse.write(b"island")
        sparse.truncate(64 * 2**20)
    snapshot = snapshots.extend("t", Snapshot(), read_tree(tmp_path / "source", ""))
    store.meter.clear()
    snapshots.export(snapshot, tmp_path / "copy")
    assert (tmp_path / "copy/sparse").read_bytes() == (tmp_path / "source/sparse").read_bytes()
    assert (tmp_path / "copy/sparse").stat().st_blocks * 512 < 2**20
    assert store.meter["get"] <= 3


def test_an_export_can_be_of_some_paths_only(snapshots, tmp_path):
    snapshot = snapshots.write_files("t", Snapshot(), {"a/b/c": b"1", "a/d": b"2", "e": b"3"})
    snapshots.export(snapshot, tmp_path / "copy", only=lambda path: path.endswith("c"))
    assert sorted(on_disk(tmp_path / "copy")) == ["a", "a/b", "a/b/c"]


def test_an_export_links_files_that_lie_deeper_than_it_keeps_directories_open(snapshots, dest):
    paths = [f"{top}/" * 3 * export.OPEN_DIRECTORIES + "file" for top in "ab"]
    links = [Change(path, "file", 0o644, size=2, link_group="one", content=[b"hi"]) for path in paths]
    snapshots.export(snapshots.extend("t", Snapshot(), links), dest)
    assert (dest / paths[0]).read_text() == "hi" and (dest / paths[0]).samefile(dest / paths[1])
