"""`apply` into a directory."""

import os
import shutil
from pathlib import Path

import pytest

from outlast import File, Git, Manifest, OutlastError
from outlast.client import ApplyConflict
from tests.apply.conftest import LINES, contents
from tests.support.checkouts import repository, sh, write_tree


async def test_every_kind_of_change_arrives_and_the_users_own_stay(start, repo):
    write_tree(repo, {"to-dir": "", "to-file/x": "", "old/only": "", "moved.txt": LINES * 2, ".env": "mine"})
    sh(repo, "git add .; git commit -qm second")
    task = start(repo).does(
        r"""sed -i 's/line 2$/two/' a.txt moved.txt; chmod +x src/b.txt; echo 2 > kept.log
        printf '\0\377' > "$(printf 'odd\n\377 name')"; head -c 9000000 /dev/zero > large; ln -s a.txt link
        rm -r to-dir to-file old; mkdir to-dir new; echo x | tee to-dir/x > to-file; mv moved.txt new/
        mkdir out __pycache__ venv; touch out/x __pycache__/x venv/pyvenv.cfg x.log; echo theirs > .env
        git commit -qam work"""
    )
    sh(repo, "sed -i 's/line 19/nineteen/' a.txt moved.txt; chmod 640 src/b.txt; touch mine; git add mine")
    git_before = contents(repo / ".git")

    applied = await task.apply()

    assert sorted((str(file.path.relative_to(repo)), file.change) for file in applied.files) == [
        ("a.txt", "merged"),
        ("kept.log", "modified"),
        ("large", "added"),
        ("link", "added"),
        ("moved.txt", "removed"),
        ("new/moved.txt", "merged"),
        ("odd\n\udcff name", "added"),
        ("old/only", "removed"),
        ("src/b.txt", "modified"),
        ("to-dir", "removed"),
        ("to-dir/x", "added"),
        ("to-file", "added"),
        ("to-file/x", "removed"),
    ]
    both = LINES.replace("line 2\n", "two\n").replace("line 19", "nineteen")
    now = contents(repo)
    assert (now["a.txt"][3], now["new/moved.txt"][3]) == (both.encode(), both.encode() * 2)
    assert (now["src/b.txt"][1], now["link"][2], now[".env"][3]) == (0o750, "a.txt", b"mine")
    assert (now["large"][3], now["odd\n\udcff name"][3]) == (bytes(9_000_000), b"\0\377")
    assert not {"old", "out", "venv", "__pycache__", "x.log"} & now.keys()
    assert not [path for path in now if path.startswith(".outlast")]
    assert contents(repo / ".git") == git_before
    assert await task.applied(since=0) == {}


@pytest.mark.parametrize(
    ("theirs", "ours", "path", "why"),
    [
        ("sed -i 1d a.txt", "sed -i '1s/$/!/' a.txt", "a.txt", "the changes overlap"),
        ("rm a.txt", "echo more >> a.txt", "a.txt", "deleted in task and modified in yours"),
        ("echo more >> a.txt", "rm a.txt", "a.txt", "deleted in yours"),
        ("echo more >> a.txt", "mv a.txt ignored.log", "a.txt", "deleted in yours"),
        ("mv a.txt theirs.txt", "mv a.txt ours.txt", "a.txt", "renamed to repo/ours.txt in yours"),
        ("echo 1 > new", "echo 2 > new", "new", "Both sides added it"),
        (r"printf '\0' >> a.txt", "sed -i 1d a.txt", "a.txt", "no lines to merge"),
        ("mkdir new; touch new/x", "touch new", "new/x", "a directory in the task"),
        ("rm -r src; touch src", "touch src/mine.log", "src", "a directory here"),
        ("mkdir new; touch new/x", "ln -s ../user new", "new/x", "a symlink here"),
    ],
)
async def test_a_conflict_is_named_and_changes_nothing(start, repo, user, theirs, ours, path, why):
    task = start(repo).does(f"touch 0first zlast; {theirs}")
    sh(repo, ours)
    before = contents(repo), contents(user)
    with pytest.raises(ApplyConflict, match=path) as caught:
        await task.apply()
    assert why in caught.value.conflicts.pop(repo / path)
    assert not caught.value.conflicts
    assert (contents(repo), contents(user)) == before


@pytest.mark.parametrize("is_checkout", [True, False])
async def test_a_change_follows_a_file_that_the_user_moved(start, repo, is_checkout):
    write_tree(repo, {"src/b.txt": "b\n"})
    if not is_checkout:
        shutil.rmtree(repo / ".git")
    task = start(repo).does("sed -i 's/line 2$/two/' a.txt; echo more >> src/b.txt")
    sh(repo, "mv src lib; mv a.txt renamed.txt; sed -i 's/line 19/nineteen/' renamed.txt")

    assert await task.applied() == {"renamed.txt": "merged", "b.txt": "modified"}
    assert await task.does("sed -i 's/line 9/nine/' a.txt").applied() == {"renamed.txt": "merged"}

    edited = LINES.replace("line 2\n", "two\n").replace("line 9", "nine").replace("line 19", "nineteen")
    assert (repo / "renamed.txt").read_text() == edited
    assert (repo / "lib/b.txt").read_text() == "b\nmore\n"
    assert not {"a.txt", "src"} & contents(repo).keys()


async def test_a_failure_half_way_is_undone(start, repo, monkeypatch):
    task = start(repo).does("rm -r src; echo new > a.txt; mkdir -p b/c; touch b/c/d z")
    before, link = contents(repo), os.link

    def fill_the_disk(draft, path, **options):
        if path == repo / "z":
            no_space(draft, path)
        link(draft, path, **options)

    def no_space(draft, path, rename=Path.rename):
        if path == repo / "z":
            raise OSError(28, "No space left on device", str(path))
        rename(draft, path)

    with monkeypatch.context() as patch, pytest.raises(OutlastError, match=r"taken back.*No space"):
        patch.setattr(os, "link", fill_the_disk)
        patch.setattr(Path, "rename", no_space)
        await task.apply()
    assert contents(repo) == before
    assert len(await task.applied()) == 4


async def test_only_what_is_new_is_applied(start, repo):
    task = start(repo).does("sed -i '1s/.*/one/' a.txt; touch extra; echo hidden > late.log")
    assert await task.applied() == {"a.txt": "modified", "extra": "added"}
    (repo / "extra").unlink()
    again = await task.apply()
    assert (again.files, again.since, again.gone) == ([], 1, [repo / "extra"])

    task.does("sed -i '1s/.*/uno/' a.txt; echo '!late.log' >> .gitignore")
    assert await task.applied() == {"a.txt": "modified", ".gitignore": "modified", "late.log": "added"}


async def test_nothing_from_a_sandbox_lands_in_git_or_outside(start, repo, user):
    (repo / "door").symlink_to(user)
    sh(repo, "git add door; git commit -qm door")
    before = contents(repo / ".git")
    task = start(repo).does(
        r"""for git in .git .GIT 'src/.git' '.git ' git~1 "$(printf '.g\342\200\214it')"; do
            mkdir -p "$git/hooks"; echo x > "$git/hooks/pre-commit"; done
        touch "$(printf '../beside\377')"; rm door; mkdir door; touch door/x"""
    )
    applied = await task.apply()
    assert ({file.path.name for file in applied.files}, applied.outside) == ({"door", "x"}, ["beside\udcff"])
    assert not (repo / "door").is_symlink()
    assert (contents(repo / ".git"), contents(user)) == (before, {})
    assert sorted(os.listdir(repo)) == [".git", ".gitignore", "a.txt", "door", "kept.log", "src"]


async def test_a_change_to_an_included_file_is_named_and_not_applied(start, repo):
    manifest = Manifest.of_files([write_tree(repo, {".env": "mine"})]).including(["repo/.env"])
    applied = await start(manifest=manifest).does("echo theirs > .env; touch new.log").apply()
    assert (applied.files, applied.ignored, (repo / ".env").read_text()) == ([], ["repo/.env"], "mine")


async def test_several_attachments_go_back_to_where_they_came_from(start, repo, tmp_path):
    notes = write_tree(tmp_path / "far/notes", {"a.txt": "1\n", "b.txt": "1\n"})
    single = write_tree(tmp_path / "away", {"todo.md": "1\n"}) / "todo.md"
    task = start(repo, notes, single).does("echo 2 | tee -a repo/a.txt notes/a.txt todo.md", inside=".")
    (notes / "a.txt").write_text("mine\n")
    with pytest.raises(ApplyConflict):
        await task.apply()
    assert single.read_text() == "1\n"
    assert await task.applied(repo) == {"a.txt": "modified"}
    (notes / "a.txt").write_text("1\n")
    assert {file.path for file in (await task.apply()).files} == {notes / "a.txt", single}


async def test_a_named_directory_gets_the_part_that_it_matches(start, repo, tmp_path):
    manifest = Manifest({"work/shop": Git(str(repo)), "TASK.md": File("Fix it")})
    task = start(manifest=manifest).does("sed -i '1s/.*/one/' a.txt; touch new", inside="work/shop")
    with pytest.raises(OutlastError, match="Name the directory"):
        await task.apply()
    with pytest.raises(OutlastError, match="no directory"):
        await task.apply(tmp_path / "absent")
    with pytest.raises(OutlastError, match="few of the task's files"):
        await task.apply(repo / "src")

    sh(tmp_path, "git clone -q -c core.autocrlf=true repo windows")
    assert await task.applied(tmp_path / "windows") == {"a.txt": "merged", "new": "added"}
    assert (tmp_path / "windows/a.txt").read_bytes().startswith(b"one\r\nline 2\r\n")
    shutil.copytree(repo, tmp_path / "whole/work/shop")
    await task.apply(tmp_path / "whole")
    assert (tmp_path / "whole/work/shop/new").exists()
    assert await task.applied(repo, source="work/shop") == {"a.txt": "modified", "new": "added"}


async def test_diff_leaves_out_ignored_files_and_applies_in_any_folder(start, tmp_path):
    files = {".gitignore": "out/\n*.log\n", "services/api/a.txt": LINES, "services/api/kept.log": ""}
    api = repository(tmp_path / "big", files) / "services/api"
    task = start(api).does(
        "sed -i 1d a.txt; echo 1 > kept.log; mkdir out; head -c 9000000 /dev/zero > out/app", inside="api"
    )
    assert await task.diff() == ["api/a.txt", "api/kept.log"]
    assert await task.client.ignored(task.id) == ["api/out/app"]
    assert await task.diff(everything=True) == ["api/a.txt", "api/kept.log", "api/out/app"]

    (tmp_path / "patch").write_text("".join(change.patch for change in await task.client.diff(task.id)))
    shutil.copytree(api, tmp_path / "plain")
    for directory in (api, tmp_path / "plain"):
        sh(directory, f"git --work-tree=. apply -p2 < {tmp_path}/patch")
        assert (directory / "a.txt").read_text().startswith("line 2\n")
    assert await task.does("touch new", inside="api").applied(tmp_path / "big") == {"new": "added"}
    assert (api / "new").exists()


async def test_files_takes_paths_and_writes_a_git_directory_that_runs_nothing(start, repo, tmp_path):
    task = start(repo).does(
        f"""git commit -qm second --allow-empty; mkdir .git/hooks trap; echo 'gitdir: ../.git' > trap/.git
        echo 'touch {tmp_path}/ran' > .git/hooks/post-checkout; chmod +x .git/hooks/*
        echo .. > .git/commondir
        printf '[core]\\nfsmonitor = touch {tmp_path}/ran\\n' >> .git/config"""
    )
    await task.client.files(task.id, tmp_path / "some", paths=["repo/src", "/workspace/repo/a.txt"])
    assert contents(tmp_path / "some").keys() == {"repo", "repo/a.txt", "repo/src", "repo/src/b.txt"}
    for wrong in ("repo/absent", "../etc"):
        with pytest.raises(OutlastError, match=wrong):
            await task.client.files(task.id, tmp_path / "some", paths=[wrong])

    await task.client.files(task.id, tmp_path / "all")
    assert (
        sh(tmp_path / "all/repo", "git status -s; git checkout -qb x; git log --format=%s") == "second\nfirst"
    )
    assert not (tmp_path / "ran").exists()
    before = contents(repo / ".git")
    await task.client.files(task.id, tmp_path, overwrite=True)
    assert contents(repo / ".git") == before
