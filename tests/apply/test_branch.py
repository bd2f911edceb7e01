"""`apply` onto a branch."""

import pytest

from outlast import Git, Manifest, OutlastError
from tests.apply.conftest import LINES, contents
from tests.support.checkouts import repository, sh, write_tree

FIX = "sed -i '1s/.*/one/' a.txt"


@pytest.fixture(autouse=True)
def identity(user):
    (user / ".gitconfig").write_text("[user]\nname = Pat\nemail = pat@example.com\n")


def log(repo, branch="fix"):
    return sh(repo, f"git fsck >&2; git log --format='%an: %s' --name-only main..{branch}").split("\n")


def working_state(repo):
    files = {path: content for path, content in contents(repo).items() if ".git" not in path.split("/")}
    return files, (repo / ".git/index").read_bytes(), sh(repo, "git symbolic-ref HEAD; git rev-parse HEAD")


async def test_the_branch_has_the_agents_commits_and_then_the_rest(start, repo, tmp_path):
    sh(repo, "sed -i '$s/.*/mine/' src/b.txt; touch untracked staged; git add staged")
    task = start(repo).does(
        f"""git switch -qc topic; {FIX}; git commit -qm 'Fix it' a.txt
        git gc -q; sed -i '1s/.*/one/' src/b.txt; ln -s a.txt link; rm kept.log; touch debug.log
        mkdir .git/hooks; echo 'touch {tmp_path}/ran' > .git/hooks/reference-transaction
        chmod +x .git/hooks/*
        for key in core.fsmonitor uploadpack.packObjectsHook
            do git config $key 'touch {tmp_path}/ran'; done"""
    )
    before = working_state(repo)

    applied = await task.apply(branch="fix")

    [branch] = applied.branches
    assert applied.carried == []
    assert (branch.directory, branch.commit, branch.moved) == (repo, sh(repo, "git rev-parse fix"), True)
    assert log(repo) == [
        "Pat: Fix the bug",
        "",
        "kept.log",
        "link",
        "src/b.txt",
        "Pat: Fix it",
        "",
        "a.txt",
    ]
    signed = sh(repo, "git log --format='%ae %ce %(trailers:key=Outlast-Task,separator=)' main..fix")
    assert signed.split("\n") == [f"pat@example.com pat@example.com Outlast-Task: {task.id}"] * 2
    assert sh(repo, "git show fix:src/b.txt") == LINES.replace("line 1\n", "one\n").strip()
    assert working_state(repo) == before
    assert not (tmp_path / "ran").exists()
    assert not (await task.apply(branch="fix")).branches[0].moved


async def test_the_users_uncommitted_work_is_named_where_it_is_on_the_branch(start, repo):
    sh(repo, "echo mine | tee -a a.txt src/b.txt kept.log untracked")
    task = start(repo).does("git commit -qm 'Sweep it up' a.txt; echo more | tee -a src/b.txt new")

    assert (await task.apply(branch="fix")).carried == [repo / "a.txt", repo / "src/b.txt"]


UNTRACK = "git rm -q --cached a.txt; echo a.txt >> .gitignore"
CRLF = r"sed -i 's/$/\r/' a.txt; git commit -qam CRLF"


@pytest.mark.parametrize(
    "setup, script",
    [
        ("true", UNTRACK),
        ("true", f"{UNTRACK}; git commit -qam Untrack; {FIX}"),
        (CRLF, "echo '* text=auto' > .gitattributes; git add --renormalize .; git commit -qm LF"),
        (f"{CRLF}; git config core.autocrlf input", "sed -i 1d a.txt"),
        (f"{CRLF}; git config core.autocrlf input", "sed -i 1d a.txt; git commit -qam Fix"),
        ("git sparse-checkout set docs", "git sparse-checkout disable; echo more >> src/b.txt"),
        (
            "git sparse-checkout set docs",
            "git sparse-checkout add src; echo 1 >> src/b.txt; git commit -qam 1",
        ),
    ],
)
async def test_the_branch_ends_as_git_add_would_leave_it(start, repo, setup, script):
    sh(repo, setup)

    applied = await start(repo).does(script).apply(branch="fix")

    by_git = sh(repo, f"{script}; git add -A; git ls-tree -r $(git write-tree)")
    assert sh(repo, "git ls-tree -r fix") == by_git
    assert applied.carried == []


async def test_a_worktree_of_the_agents_gives_only_its_commits(start, repo):
    task = start(repo).does(f"git worktree add -qb fix .trees/fix; cd .trees/fix; {FIX}; git commit -qam Fix")
    applied = await task.apply(branch="fix")
    assert log(repo) == ["Pat: Fix", "", "a.txt"]
    assert [each.path for each in applied.withheld] == [repo / ".trees/fix"]


async def test_a_follow_up_moves_the_branch_unless_the_user_has(start, repo):
    task = start(repo).does(FIX)
    await task.apply(branch="fix")
    await task.does("touch second").apply(branch="fix")
    assert log(repo) == ["Pat: Fix the bug", "", "second", "Pat: Fix the bug", "", "a.txt"]
    await task.does("git add -A; git commit -qm Both").apply(branch="fix")
    assert log(repo) == ["Pat: Both", "", "a.txt", "second"]

    await task.does("git reset -q --hard HEAD~").apply(branch="fix")
    assert sh(repo, "git log main..fix") == ""

    sh(repo, "git switch -q fix")
    with pytest.raises(OutlastError, match="is checked out"):
        await task.does("touch third").apply(branch="fix")
    sh(repo, "git commit -qm Mine --allow-empty; git switch -q main")
    with pytest.raises(OutlastError, match="has commits that the task lacks"):
        await task.apply(branch="fix")
    await task.fork(1).does("touch other").apply(branch="forked")
    assert log(repo, "forked") == ["Pat: Fix the bug", "", "a.txt", "other"]


async def test_a_branch_that_the_agent_left_is_found(start, repo):
    commit = "git switch -qc {0}; touch {0}; git add {0}; git commit -qm {0}; git switch -q main"
    task = start(repo).does(commit.format("one"))
    await task.apply(branch="fix")
    assert log(repo) == ["Pat: one", "", "one"]
    task.does(commit.format("two"))
    with pytest.raises(OutlastError, match="one, two"):
        await task.apply(branch="other")
    await task.apply(branch="two")
    assert log(repo, "two") == ["Pat: two", "", "two"]


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "checkout",
    [
        "git -C ../repo worktree add -qb topic ../mine",
        "git clone -q --depth 1 file://$PWD/../repo .",
        "git clone -q --shared ../repo .; git checkout -q --detach",
        "git clone -q --sparse --filter=blob:none file://$PWD/../repo .",
        "git clone -q -c core.autocrlf=true ../repo .",
        "git init -q --object-format=sha256; cp ../repo/a.txt .; git add .; git commit -qm first",
    ],
    ids=["worktree", "shallow", "borrowing", "partial", "autocrlf", "sha256"],
)
async def test_any_kind_of_checkout_gets_its_branch(start, repo, tmp_path, checkout):
    sh(repo, "git commit -qm second --allow-empty; git config uploadpack.allowFilter true")
    sh(mine := tmp_path / "mine", checkout)
    await (
        start(mine).does("sed -i 1d a.txt; git commit -qam Fix; sed -i 1d a.txt", "mine").apply(branch="fix")
    )
    assert sh(mine, "git fsck >&2; git log --format= --numstat HEAD..fix") == "0\t1\ta.txt\n0\t1\ta.txt"


async def test_a_repository_with_no_commit_and_a_shallow_clone_of_the_agents(start, repo, tmp_path):
    sh(new := tmp_path / "new", "git init -q")
    await start(new).does("touch a; git add a; git commit -qm a; touch b", "new").apply(branch="fix")
    assert sh(new, "git log --format=%s fix") == "Fix the bug\na"

    sh(repo, "git commit -qm second --allow-empty")
    task = start(manifest=Manifest({"repo": Git(str(repo))})).does(f"{FIX}; git commit -qam Fix")
    with pytest.raises(OutlastError, match="lacks the commit"):
        await task.apply(new, branch="other", source="repo")
    await task.apply(repo, branch="fix")
    assert log(repo) == ["Pat: Fix", "", "a.txt"]


async def test_a_folders_commits_become_commits_of_the_whole(start, tmp_path):
    big = repository(tmp_path / "big", {"services/api/a.txt": LINES, "services/web/a.txt": LINES})
    task = start(big / "services/api").does(f"{FIX}; git commit -qam Fix; touch new", "api")
    sh(big, "git commit -qm later --allow-empty")
    await task.apply(branch="fix")
    assert log(big) == [
        "Pat: Fix the bug",
        "",
        "services/api/new",
        "Pat: Fix",
        "",
        "services/api/a.txt",
    ]
    await task.does("git add -A; git commit -qm New", "api").apply(branch="fix")
    assert log(big)[::3] == ["Pat: New", "Pat: Fix"]


async def test_folders_of_one_repository_share_a_branch(start, tmp_path):
    big = repository(tmp_path / "big", {"api/a.txt": LINES, "web/a.txt": LINES})
    task = start(big / "api", big / "web").does(f"{FIX}; cd ../web; {FIX}; git commit -qam Fix", "api")
    await task.apply(branch="fix")
    assert log(big) == ["Pat: Fix", "", "web/a.txt", "Pat: Fix the bug", "", "api/a.txt"]
    assert not (await task.apply(branch="fix")).branches[0].moved


async def test_a_submodule_gets_a_branch_too(start, repo, tmp_path):
    repository(tmp_path / "library", {"a.txt": LINES})
    sh(repo, "git submodule -q add ../library vendor; git commit -qm vendor")
    task = start(repo).does(f"cd vendor; {FIX}; git commit -qam Fix")
    assert len((await task.apply(branch="fix")).branches) == 2
    assert log(repo / "vendor") == ["Pat: Fix", "", "a.txt"]
    assert sh(repo, "git rev-parse fix:vendor") == sh(repo / "vendor", "git rev-parse fix")
    assert await task.applied() == {"a.txt": "modified"}


ABSORB = "git rm -q --cached vendor; git rm -q .gitmodules; rm -rf vendor/.git"


@pytest.mark.parametrize(
    "script, withheld",
    [
        ("git rm -q vendor", []),
        ("git rm -q vendor; git commit -qm Remove", []),
        ("git mv vendor moved; git commit -qm Move", ["moved"]),
        ("git mv vendor moved; echo edit >> moved/a.txt", ["moved"]),
        ("git rm -q vendor; mkdir vendor; echo copy > vendor/a.txt", []),
        ("git rm -q vendor; git commit -qm Remove; mkdir vendor; echo copy > vendor/a.txt", []),
        ("git rm -q vendor; echo a file > vendor", []),
        ("git rm -q vendor; ln -s src vendor; git add -A; git commit -qm Link", []),
        ("git rm -q --cached vendor; rm -rf vendor/.git", []),
        (f"{ABSORB}; touch vendor/ignored.log", []),
        (f"{ABSORB}; git add -A; git commit -qm Absorb; echo edit >> vendor/a.txt; touch vendor/new", []),
    ],
)
async def test_a_submodule_that_is_gone_gets_no_branch(start, repo, tmp_path, script, withheld):
    repository(tmp_path / "library", {"a.txt": LINES, "docs/b.txt": LINES})
    sh(repo, "git submodule -q add ../library vendor; git commit -qm vendor")

    applied = await start(repo).does(script).apply(branch="fix")

    assert [each.directory for each in applied.branches] == [repo]
    assert sh(repo, "git ls-tree -r fix") == sh(
        repo, f"{script}; git add -A; git ls-tree -r $(git write-tree)"
    )
    assert ([each.path.name for each in applied.withheld], applied.carried) == (withheld, [])


FETCH = "git -c protocol.file.allow=always submodule -q"


@pytest.mark.parametrize(
    "script, withheld",
    [
        ("echo stub > vendor/stub.py", ["vendor"]),
        (f"{FETCH} update --init", ["vendor"]),
        (f"{FETCH} update --init; git -C vendor checkout -q HEAD~; git add vendor", ["vendor"]),
        (f"{FETCH} add $(git config -f .gitmodules submodule.vendor.url) second", ["second"]),
        ("git rm -q vendor", []),
        ("git rm -q vendor; mkdir vendor; echo copy > vendor/copy.py", []),
    ],
    ids=["written in", "fetched", "moved", "added", "removed", "replaced by files"],
)
async def test_a_submodule_that_was_not_fetched_is_committed_as_git_does_it(
    start, repo, tmp_path, script, withheld
):
    library = repository(tmp_path / "library", {"a.txt": LINES})
    sh(library, "git commit -q --allow-empty -m Later")
    sh(repo, f"{FETCH} add {library} vendor; git commit -qm vendor; git submodule -q deinit vendor")
    sh(repo, f"rm -rf .git/modules; git clone -q . {tmp_path}/by-hand")
    script = f"{script}; {FIX}"

    applied = await start(repo).does(script).apply(branch="fix")

    expected = sh(tmp_path / "by-hand", f"{script}; git add -A; git ls-tree -r $(git write-tree)")
    assert sh(repo, "git ls-tree -r fix") == expected
    assert [each.path.name for each in applied.withheld] == withheld


@pytest.mark.needs("git-lfs")
async def test_lfs_files_arrive_as_pointers_with_their_content(start, tmp_path):
    sh(tmp_path, "git lfs install --skip-repo")
    repo = repository(tmp_path / "repo", {".gitattributes": "*.bin filter=lfs -text\n", "a.bin": "old"})
    await start(repo).does("printf one > a.bin; git commit -qam One; printf two > b.bin").apply(branch="fix")
    assert sh(repo, "git show fix:a.bin fix:b.bin").count("oid sha256:") == 2
    assert sh(repo, "git switch -q fix; cat a.bin b.bin; git status -s") == "onetwo"


@pytest.mark.parametrize(
    "script",
    [
        """inner=$(printf '100644 blob %s\tconfig' $(git rev-parse HEAD:a.txt) | git mktree)
        tree=$(printf '040000 tree %s\t.git' $inner | git mktree)
        git update-ref HEAD $(git commit-tree -p HEAD -m x $tree)""",
        """echo real > new; git add new; git commit -qm new; path() { sed 's,..,.git/objects/&/,'; }
        cp -f $(echo forged | git hash-object -w --stdin | path) $(git rev-parse HEAD:new | path)""",
    ],
    ids=["a path in .git", "a forged object"],
)
async def test_unsound_commits_are_refused(start, repo, script):
    with pytest.raises(OutlastError, match="damaged or unsafe"):
        await start(repo).does(script).apply(branch="fix")
    assert sh(repo, "git fsck >&2; git branch --list fix") == ""


async def test_what_can_have_no_branch_is_refused(start, repo, tmp_path):
    task = start(repo).does(FIX)
    for name, cause in [("", "the name"), ("-f", "the name"), ("a..b", "the name"), ("main", "checked out")]:
        with pytest.raises(OutlastError, match=cause):
            await task.apply(branch=name)
    with pytest.raises(OutlastError, match="not a git checkout"):
        await start(write_tree(tmp_path / "plain", {"a.txt": LINES})).does(FIX, "plain").apply(branch="fix")
    assert (await start(repo).does("git status").apply(branch="fix")).branches == []


async def test_a_scaffold_with_its_own_repository_comes_as_files(start, repo):
    scaffold = "git init -q app; cd app; echo 1 > main.py; git add .; git commit -qm scaffold; cd .."
    await (
        start(repo).does(f"{scaffold}; {FIX}; git add -A 2>/dev/null; git commit -qm Add").apply(branch="fix")
    )
    assert log(repo) == ["Pat: Fix the bug", "", "app/main.py", "Pat: Add", "", "a.txt"]
    assert "160000" not in sh(repo, "git log --raw fix")


async def test_a_rebase_that_the_agent_finished_goes_to_a_branch(start, repo):
    sh(
        repo,
        """git switch -qc topic; sed -i '1s/.*/topic/' a.txt; git commit -qam one
        echo later > later; git add later; git commit -qm two
        git switch -q main; sed -i '1s/.*/main/' a.txt; git commit -qam other; git switch -q topic
        git rebase main >/dev/null 2>&1 || true""",
    )
    task = start(repo).does(
        "git checkout -q --theirs a.txt; git add a.txt; GIT_EDITOR=true git rebase --continue"
    )
    before = contents(repo)
    with pytest.raises(OutlastError, match=r"rebase is under way.*--branch"):
        await task.apply()
    assert contents(repo) == before
    await task.apply(branch="fix")
    assert log(repo) == ["Test: two", "", "later", "Test: one", "", "a.txt"]


async def test_undo_takes_a_branch_back(start, repo):
    task = start(repo).does(FIX)
    await task.apply(branch="fix")
    first = sh(repo, "git rev-parse fix")
    await task.does("touch second").apply(branch="fix")
    await task.apply(undo=True)
    assert sh(repo, "git rev-parse fix") == first
    await task.apply(branch="other")
    await task.apply(undo=True)
    assert sh(repo, "git branch --list other") == ""


@pytest.mark.parametrize("option", ["protected", "reviewed"])
@pytest.mark.parametrize(
    "hide",
    [
        "git revert -n HEAD; git commit -qm Back",
        "git switch -q main",
        "git update-ref refs/remotes/origin/fix HEAD; git revert -n HEAD; git commit -qm Back",
    ],
)
async def test_no_commit_has_a_guarded_file_as_no_checkpoint_had_it(start, repo, option, hide):
    task = start(repo).with_state(**{option: (("repo/src/**",),)})
    task.does("git switch -qc fix; echo seen > src/c.txt; git add src; git commit -qm Seen")
    task.does(
        f"{FIX}; echo unseen | tee src/c.txt > src/d.txt; git rm -q src/b.txt; git add src; "
        f"git commit -qam Unseen; {hide}"
    )

    applied = await task.apply(branch="fix")

    assert sh(repo, "git log --format=%s --name-only main..fix -- src").split() == ["Seen", "src/c.txt"]
    assert "Unseen\n\na.txt" in sh(repo, "git log --format=%s --name-only main..fix")
    assert [each.path.name for each in applied.withheld] == ["b.txt", "c.txt", "d.txt"]


async def test_a_guarded_file_cannot_be_taken_out_of_git(start, repo):
    task = start(repo).with_state(protected=(("repo/a.txt",),)).does(UNTRACK)
    assert [each.path.name for each in (await task.apply(branch="fix")).withheld] == ["a.txt"]
    assert log(repo) == ["Pat: Fix the bug", "", ".gitignore"]


async def test_a_guarded_file_that_git_converts_stays_in_its_commit(start, repo):
    sh(repo, "echo '* text=auto' > .gitattributes; git add .; git commit -qm Attributes")
    task = start(repo).with_state(reviewed=(("**",),))
    task.does(r"printf 'seen\r\n' > c.txt; git rm -q a.txt; git add c.txt; git commit -qm Seen")

    assert not (await task.apply(branch="fix")).withheld
    assert log(repo) == ["Pat: Seen", "", "a.txt", "c.txt"]
