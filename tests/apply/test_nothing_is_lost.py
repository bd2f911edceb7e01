"""After `apply`, the directory has the task's files and the user's own, or each difference is named."""

import os
import signal
import subprocess
import sys

import pytest

from outlast import OutlastError
from outlast.client import ApplyConflict
from outlast.client.apply import edits
from tests.apply.conftest import LINES, contents, files_in
from tests.support.checkouts import repository, sh, write_tree

FIX = "sed -i '1s/.*/one/' a.txt"
FIXED = LINES.replace("line 1\n", "one\n")
ROT13 = "tr a-zA-Z n-za-mN-ZA-M"


def reasons(differences):
    return {each.path.name: each.reason for each in differences}


@pytest.mark.parametrize("how", ["attached", "synced"])
async def test_dropped_work_stays_in_a_file_that_the_user_moved_and_edited_at_once(start, repo, how):
    move_and_edit = "mv a.txt moved.txt; echo 'my line' >> moved.txt"
    sh(repo, move_and_edit if how == "attached" else "true")
    task = start(repo)
    if how == "synced":
        sh(repo, move_and_edit)
        task.syncs()
    task.does(f"git stash -qu; {FIX}; git mv a.txt moved.txt")

    applied = await task.apply()

    assert files_in(repo)["moved.txt"] == FIXED + "my line\n" and applied.kept


async def test_dropped_work_stays_in_a_file_that_the_user_has_moved_since(start, repo):
    write_tree(repo, {"a.txt": LINES + "my line\n"})
    task = start(repo).does(f"git stash -q; {FIX}")
    sh(repo, "mv a.txt moved.txt")

    applied = await task.apply()

    assert files_in(repo)["moved.txt"] == FIXED + "my line\n" and applied.kept


@pytest.mark.parametrize(
    "drop", ["git stash -qu", "git checkout -- .; git clean -qfd", "git reset -q --hard; rm -r new"]
)
@pytest.mark.parametrize("how", ["attached", "synced"])
async def test_uncommitted_work_that_the_task_dropped_stays_unless_forced(start, repo, drop, how):
    task = start(repo) if how == "synced" else None
    write_tree(
        repo, {"a.txt": LINES + "my line\n", "new/notes": "my notes\n", "new/empty": "", "new/image": "\0"}
    )
    sh(repo, "rm kept.log")
    mine = files_in(repo)
    task.syncs() if task else (task := start(repo))

    applied = await task.does(f"{drop}; {FIX}").apply()

    assert files_in(repo) == mine | {"a.txt": FIXED + "my line\n"}
    assert [path.name for path in applied.kept] == ["a.txt", "kept.log", "empty", "image", "notes"]
    assert (await task.apply()).kept == applied.kept
    await task.apply(force=True)
    assert files_in(repo) == task.files()
    await task.apply(undo=True)
    assert files_in(repo) == mine | {"a.txt": FIXED + "my line\n"}


@pytest.mark.parametrize(
    "script",
    [
        "sed -i 's/price - tax/price + tax/' a.txt draft.py",
        "sed -i /print/d draft.py",
        "mkdir lib; mv draft.py lib/; git mv a.txt lib/",
        "tail -1 a.txt > total.py; git checkout a.txt",
        "git stash -qu; git stash pop -q; git commit -qam mine; echo more >> a.txt",
    ],
)
async def test_uncommitted_work_that_the_task_edited_or_moved_is_not_dropped(start, repo, script):
    draft = "def total(price, tax):\n    print(price)\n    return price - tax\n"
    write_tree(repo, {"a.txt": LINES + "total = price - tax\n", "draft.py": draft})
    task = start(repo).does(script)
    assert (await task.apply()).kept == []
    assert files_in(repo) == task.files()


async def test_work_that_the_task_replaced_with_its_own_is_a_conflict(start, repo):
    sh(repo, "echo 'a line by me' >> a.txt")
    task = start(repo).does("git stash -q; echo 'a line by the agent' >> a.txt")
    with pytest.raises(ApplyConflict) as caught:
        await task.apply()
    assert "not committed" in caught.value.conflicts[repo / "a.txt"]
    await task.apply(markers=True)
    assert files_in(repo)["a.txt"].endswith("a line by me\n=======\na line by the agent\n>>>>>>> task\n")


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("sed -i /audit/d draft.py", ["draft.py"]),
        ("echo 'the loan module is about the bank key' > notes", ["notes"]),
        ("sed -i s/start/begin/ a.txt", ["a.txt"]),
        ("mv draft.py final.py; sed -i /audit/d final.py", ["draft.py"]),
        ("mv draft.py final.py; sed -i 's/^ */\\t/' final.py; echo more >> notes; " + FIX, []),
    ],
)
async def test_uncommitted_lines_that_an_edit_takes_away_are_named(start, repo, script, named):
    draft = "def tenant(request):\n    audit(request)\n    name = request.header\n    return name.lower()\n"
    notes = "call the bank about the loan\nthe key is under the mat\n"
    mine = files_in(write_tree(repo, {"a.txt": LINES + "start()\n", "draft.py": draft, "notes": notes}))
    task = start(repo).does(script)

    assert [path.name for path in (await task.apply()).overwritten] == named
    assert files_in(repo) == task.files()
    await task.apply(undo=True)
    assert files_in(repo) == mine


@pytest.mark.parametrize(
    ("mine", "script"),
    [
        ("sed -i s/30/45/ run.py", "git checkout -q .; sed -i s/True/False/ run.py"),
        (r"printf '\0mine' > run.py", r"printf '\0other' > run.py"),
    ],
)
async def test_a_changed_value_or_binary_that_the_task_overwrote_is_a_conflict(start, tmp_path, mine, script):
    repo = repository(tmp_path / "repo", {"run.py": "connect(host, port, timeout=30, verify=True)\n"})
    sh(repo, mine)
    task = start(repo).does(script)
    with pytest.raises(ApplyConflict) as caught:
        await task.apply()
    assert "--force" in caught.value.conflicts[repo / "run.py"]


@pytest.mark.parametrize(
    ("mine", "script"),
    [
        ("echo mine >> a.txt", "mv a.txt moved.txt"),
        ("git mv a.txt moved.txt", "true"),
        ("git mv a.txt moved.txt", FIX),
        ("chmod +x a.txt", "true"),
        ("chmod +x a.txt", FIX),
        ("sed -i 9,12d a.txt", FIX),
    ],
)
async def test_stashed_work_is_merged_as_git_would_pop_it(start, repo, tmp_path, mine, script):
    sh(repo, "seq 30 > src/b.txt; git commit -qam other")
    sh(repo, f"{mine}; cp -a . ../judge; cd ../judge; git stash -q; {script}; git add -A; git stash pop -q")
    task = start(repo).does(f"git stash -q; {script}")

    assert (await task.apply()).kept

    for root in (repo, tmp_path / "judge"):
        sh(root, "git add -A")
    assert sh(repo, "git write-tree") == sh(tmp_path / "judge", "git write-tree")
    await task.apply(force=True)
    assert files_in(repo) == task.files()


@pytest.mark.parametrize("drop", ["git stash -qu", "git checkout -q .; git clean -qfd"])
async def test_commits_that_were_synced_are_not_reverted_when_the_task_drops_them(start, repo, drop):
    task = start(repo)
    sh(repo, "echo pulled >> a.txt; echo new > new; git mv src/b.txt c.txt; git add .; git commit -qm pulled")
    task.syncs()
    pulled = files_in(repo)
    await task.does(f"{drop}; {FIX}").apply()
    assert files_in(repo) == pulled | {"a.txt": FIXED + "pulled\n"}


async def test_work_is_still_the_users_after_the_task_has_moved_it(start, repo):
    task = start(write_tree(repo, {"draft": "my words\n"})).does("mv draft final")
    await task.apply()
    assert (await task.does("rm final").apply()).kept == [repo / "final"]


@pytest.mark.parametrize("place", ["out/b.txt", "b.log", "../b.txt", ".git/b.txt", "node_modules/b.txt"])
async def test_half_of_a_move_is_never_applied(start, repo, place):
    task = start(repo).does(
        f"mkdir out node_modules; mv src/b.txt {place}; echo edited >> {place}; rm kept.log"
    )
    applied = await task.apply(force=True)
    assert [file.path.name for file in applied.files] == ["kept.log"]
    assert place.removeprefix("../") in reasons(applied.withheld)["b.txt"]
    assert await task.does(f"mv {place} back.txt").applied() == {"b.txt": "removed", "back.txt": "added"}


async def test_a_move_meets_a_deletion_and_a_mode_as_in_git(start, repo):
    task = start(write_tree(repo, {"src/b.txt": "b\n" * 9})).does("mv a.txt moved.txt; mv src lib")
    sh(repo, "chmod +x src/b.txt; rm a.txt; echo mine > src/new")
    with pytest.raises(ApplyConflict) as caught:
        await task.apply()
    assert caught.value.conflicts.keys() == {repo / "moved.txt", repo / "lib/new"}
    await task.apply(markers=True)
    assert os.access(repo / "lib/b.txt", os.X_OK)
    assert files_in(repo).keys() == {".gitignore", "kept.log", "moved.txt", "lib/b.txt", "lib/new"}


async def test_new_files_among_by_products_are_brought_or_named(start, tmp_path):
    repo = repository(tmp_path / "repo", {"tests/fixtures/node_modules/old/index.js": "1"})
    fixture = "for at in {tests/fixtures,.}/node_modules/new; do mkdir -p $at; touch $at/i.js; done"
    applied = await start(repo).does(f"{fixture}; mkdir bin; touch pyvenv.cfg bin/python module.py").apply()
    assert sorted(files_in(repo)) == [
        "module.py",
        *(f"tests/fixtures/node_modules/{n}" for n in ("new/i.js", "old/index.js")),
    ]
    assert applied.by_products == ["repo/bin", "repo/node_modules", "repo/pyvenv.cfg"]


async def test_a_placeholder_for_a_secret_is_never_written_unasked(start, repo):
    settings = "".join(f"setting{number} = on\n" for number in range(9))
    task = start(write_tree(repo, {"db.ini": f"{settings}password = postgres\n"}))
    stored = "sed -i 's/postgres/[secret:DB_PASSWORD:0a1b]/' url db.cfg"
    task.does(f"echo postgresql://db > url; mv db.ini db.cfg; {stored}; {FIX}")
    task.does(r"printf '\0[secret#0a1b2c3d####' > values.db")
    with pytest.raises(ApplyConflict) as caught:
        await task.apply()
    assert all("DB_PASSWORD" in caught.value.conflicts[repo / name] for name in ("url", "db.cfg"))
    assert "placeholder" in caught.value.conflicts[repo / "values.db"]
    with pytest.raises(OutlastError, match=r"db\.cfg' has a placeholder for the secret DB_PASSWORD"):
        await task.apply(branch="fix")
    assert await task.applied(markers=True) == {"a.txt": "modified"}


async def test_conflict_markers_that_the_task_left_are_named(start, repo):
    task = start(repo).does(r"printf '<<<<<<< ours\n1\n=======\n2\n>>>>>>> coder-1-1\n' >> a.txt; touch b")
    assert (await task.apply(branch="fix")).marked == (await task.apply()).marked == [repo / "a.txt"]


@pytest.fixture
def encrypted(repo):
    write_tree(repo, {".gitattributes": "*.key filter=crypt\n", "one.key": "first\n", "two.key": "second\n"})
    sh(
        repo,
        f"for way in clean smudge; do git config filter.crypt.$way '{ROT13}'; done\n"
        "git add .; git commit -qm keys",
    )
    return repo


async def test_files_under_a_filter_are_clear_on_disk_and_filtered_on_the_branch(start, encrypted):
    stored_form = "git show HEAD:one.key > one.key; git show HEAD:two.key > two.key; echo more >> two.key"
    task = start(encrypted).does(
        f"""{FIX}; git stash -q; git stash pop -q; {stored_form}
        echo third > new.key; git add new.key; git commit -qm new; echo fourth > loose.key"""
    )
    on_branch, applied = await task.apply(branch="fix"), await task.apply()

    keys = {name: text for name, text in files_in(encrypted).items() if name.endswith(".key")}
    assert keys == {
        "one.key": "first\n",
        "two.key": "second\n",
        "new.key": "third\n",
        "loose.key": "fourth\n",
    }
    assert reasons(applied.withheld).keys() == reasons(on_branch.withheld).keys() == {"two.key"}
    stored = sh(encrypted, f"git show fix:one.key fix:two.key fix~:new.key fix:loose.key | {ROT13}")
    assert stored.split() == ["first", "second", "third", "fourth"]


@pytest.mark.parametrize("commit", ["", "git add -A; git commit -qm work"])
async def test_nothing_of_the_sandboxs_choosing_runs_now_or_later(start, repo, tmp_path, commit):
    sh(repo, f"for way in clean smudge; do git config filter.mine.$way 'touch {tmp_path}/ran; cat'; done")
    task = start(repo).does(
        f"""git init -q --bare lib; git -C lib config core.fsmonitor 'touch {tmp_path}/ran'
        echo '* filter=mine' > src/.gitattributes; echo '*.md text' > .gitattributes
        touch lib/objects/x src/new; {commit}"""
    )
    on_branch, applied = await task.apply(branch="fix"), await task.apply()

    assert {file.path.name for file in applied.files} == {".gitattributes", "new"}
    assert "filter=mine" in reasons(applied.withheld)[".gitattributes"]
    assert {"config", "HEAD"} <= reasons(applied.withheld).keys() & reasons(on_branch.withheld).keys()
    sh(repo, "git add -A; git stash -q; git switch -q fix; git status; test ! -e lib/HEAD")
    assert not (tmp_path / "ran").exists()


async def test_undo_restores_exactly_and_keeps_later_edits(start, repo):
    sh(
        repo,
        "mkdir -m 700 empty; chmod 750 src; chmod 600 src/b.txt; ln -s a.txt link\n"
        "git add link; git commit -qm link",
    )
    task = start(repo).does(
        f"{FIX}; rm -r src link; mkdir -p link/deep; touch link/deep/x empty/x; chmod +x kept.log"
    )
    before = contents(repo)
    await task.apply()
    await task.apply(undo=True)
    assert contents(repo) == before
    with pytest.raises(OutlastError, match="no apply"):
        await task.apply(undo=True)

    await task.apply()
    sh(repo, "sed -i '1s/.*/uno/; $s/.*/mine/' a.txt")
    with pytest.raises(ApplyConflict):
        await task.apply(undo=True)
    sh(repo, FIX)
    await task.apply(undo=True)
    assert files_in(repo)["a.txt"] == LINES.replace("line 20", "mine")


async def test_no_save_during_an_apply_is_lost(start, repo, monkeypatch):
    task = start(repo).does(f"{FIX}; echo 2 > kept.log; touch new; echo more >> src/b.txt")
    before, saves = files_in(repo), {"a.txt": "saved over the new\n", "src/b.txt": "saved over the old\n"}

    def save(point, number):
        if (point, number) == ("apply.written", 3) and (repo / "new").exists():
            write_tree(repo, saves)

    monkeypatch.setattr(edits, "fault_point", save)
    with pytest.raises(OutlastError, match=r"taken back.*b\.txt.*You saved.*a\.txt"):
        await task.apply()
    assert files_in(repo) == before | saves


@pytest.mark.parametrize(
    ("point", "then"),
    [
        ("moved_away@2", "undo"),
        ("written@3", "apply"),
        pytest.param("moved_away@1", "apply", marks=pytest.mark.acceptance),
        pytest.param("written@3", "undo", marks=pytest.mark.acceptance),
    ],
)
async def test_an_apply_that_was_killed_is_mended(start, repo, point, then):
    task = start(repo).does(f"{FIX}; rm -r src; mkdir -p b/c; touch b/c/d z")
    before = contents(repo)
    killed = subprocess.run(
        [sys.executable, "-m", "outlast.starter", "apply", task.id],
        env=os.environ | {"OUTLAST_FAULT": f"apply.{point}"},
    )
    assert killed.returncode == -signal.SIGKILL and contents(repo) != before

    await task.apply(undo=then == "undo")

    assert contents(repo) == before if then == "undo" else files_in(repo) == task.files()
