"""What comes with a local directory, and whether git works on it afterwards."""

import os
import shutil

import pytest

from outlast.agents.project import Briefing
from outlast.core.errors import OutlastError
from outlast.manifests import File, Git, Local, Manifest
from outlast.manifests.git.config import without_login
from outlast.manifests.resolve import describe
from tests.support.checkouts import as_new_user, repository, sh, write_tree

KEY = "sk-hush"
LFS = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"}


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    return as_new_user(tmp_path / "user", monkeypatch)


class Attached:
    """A directory as it arrives, with everything of the user's out of reach."""

    def __init__(self, bench, entry, tmp_path):
        self.resolved = bench.resolve({"repo": entry})
        self.everything = {
            path.removeprefix("repo/"): data for path, data in bench.files(self.resolved).items()
        }
        self.files = {path for path in self.everything if ".git" not in path.split("/")}
        self.told = describe(self.resolved, bench.snapshots)
        self.root = tmp_path / "sandbox/repo"
        shutil.rmtree(self.root, ignore_errors=True)
        bench.snapshots.export(self.resolved.snapshot, self.root.parent)
        self.leaks = [path for path, data in self.everything.items() if KEY.encode() in data]
        self.names_the_host = [path for path, data in self.everything.items() if bytes(tmp_path) in data]

    def sh(self, script):
        return sh(self.root, script, HOME=os.devnull)


@pytest.fixture
def attach(bench, tmp_path):
    return lambda source, **options: Attached(
        bench, source if isinstance(source, Git) else Local(source, **options), tmp_path
    )


def test_a_checkout_comes_as_git_sees_it(attach, tmp_path, user):
    tracked = {
        ".gitignore": ".env\n.venv/\nbuild/\n*.log\n",
        "a.py": "1",
        "b.py": "1",
        "kept.log": "",
        "gone": "",
    }
    repo = repository(tmp_path / "repo", tracked | {"tests/.env.test": "a fixture"})
    odd = ["new/sp ace", "new/line\nbreak", "-dash", "größe", "bad\udcff", ":(glob)*"]
    ignored = [
        ".env",
        ".venv/lib/x.py",
        "build/out",
        "new/debug.log",
        "notes.mine",
        "local.cfg",
        "x/.env.local",
    ]
    write_tree(
        repo, dict.fromkeys(odd, "") | dict.fromkeys(ignored, KEY) | {".git/info/exclude": "local.cfg"}
    )
    write_tree(user, {".config/git/ignore": "*.mine"})
    sh(
        repo,
        "echo 2 > a.py; git add a.py; echo 3 > a.py; rm gone; chmod +x b.py; ln -s a.py link; mkdir empty",
    )
    before = sh(repo, "git status --porcelain -- . ':!x'; git log; git diff --cached")

    got = attach(repo)

    assert got.files == {*tracked, *odd, "tests/.env.test"} - {"gone"}
    assert got.leaks == got.names_the_host == []
    assert (got.root / "empty").is_dir()
    assert (
        got.sh("touch also.mine; git fsck >&2; git status --porcelain; git log; git diff --cached") == before
    )
    assert "Uncommitted when attached: a.py, b.py, gone, -dash" in got.told
    assert got.resolved.notices == (
        "Left out: repo/.env, repo/x/.env.local, "
        "repo/.venv/, repo/build/, repo/local.cfg, repo/notes.mine, repo/new/debug.log "
        "(ignored or private; --include attaches one).",
    )
    assert got.resolved.notices[0] in got.told


@pytest.mark.parametrize(
    "slip",
    [
        "git add -f .env; git reset -q",
        "git add -f .env; git commit -qm x; git reset -q HEAD~; git gc -q",
        "git add -f .env; git reset -q; echo DEBUG=1 >> .env",
        "git stash -qa; git stash apply -q; echo DEBUG=1 >> .env",
        "git stash -qa",
        "git stash -qa; git gc -q",
        "git add -f .env; git reset -q; rm .env",
        "git add -f .env; git gc -q; git reset -q; rm .env",
        "mv .env notes; git add notes; git commit -qm x; git gc -q; git reset -q --hard HEAD~",
    ],
)
def test_a_secret_that_was_added_by_mistake_is_not_among_the_objects(attach, tmp_path, slip):
    repo = repository(tmp_path / "repo", {".gitignore": ".env"})
    sh(repo, f"echo {KEY} > .env; {slip}; echo 1 > staged; git add staged")
    assert KEY not in attach(repo).sh("git fsck; git show :staged; git cat-file --batch-all-objects --batch")


def test_a_bare_repository_keeps_back_what_no_ref_leads_to(attach, tmp_path):
    repository(tmp_path / "origin", {"a": ""})
    sh(
        tmp_path / "repo",
        f"git clone -q --bare ../origin r.git; echo {KEY} | git -C r.git hash-object -w --stdin",
    )
    assert KEY not in attach(tmp_path / "repo").sh(
        "cd r.git; git fsck; git cat-file --batch-all-objects --batch"
    )


def test_a_rebase_can_be_finished_in_the_sandbox(attach, tmp_path):
    repo = repository(tmp_path / "repo", {"a": "1", "b": "1"})
    sh(
        repo,
        """git checkout -q --detach; echo 2 > a; git commit -qam Two; touch c; git add c; git commit -qm Three
        mine=$(git rev-parse HEAD); git checkout -q main; echo 3 > a; git commit -qam Main
        git checkout -q $mine; echo unsaved > b; ! git rebase --autostash main""",
    )
    finish = "git add a; GIT_EDITOR=true git rebase --continue >&2; git log --format=%s; cat b"
    assert attach(repo).sh(finish).split() == ["Three", "Two", "Main", "first", "unsaved"]


def test_where_case_is_ignored_files_come_as_git_spells_them(attach, tmp_path):
    files = {".gitignore": "*.pem\nbuild/\n", "README.md": "1", "src/a.py": "1", "caf\u00e9": ""}
    repo = write_tree(repository(tmp_path / "repo", files), {"Server.PEM": KEY, "Build/out": KEY})
    sh(repo, "git config core.ignorecase true; mv README.md Readme.MD; mv src SRC; touch SRC/New.py")
    (repo / "caf\u00e9").rename(repo / "cafe\u0301")
    got = attach(repo)
    assert got.files == {*files, "src/New.py"}
    assert got.resolved.notices[0].startswith("Left out: repo/Build/, repo/Server.PEM (")
    assert got.sh("git status -s") == "?? src/New.py"


def test_a_folder_brings_the_instructions_and_skills_above_it(attach, bench, tmp_path):
    files = {
        ".gitignore": "private.md\n",
        "docs/guide.md": "Root. @rules.md @../private.md @../.env",
        "docs/rules.md": "Imported.",
        "docs/other.md": KEY,
        ".claude/skills/release/SKILL.md": "",
        ".claude/skills/release/run.sh": "echo released",
        "services/CLAUDE.md": "Services.",
        "services/web/AGENTS.md": KEY,
        "services/api/AGENTS.md": "Own.",
    }
    repo = write_tree(repository(tmp_path / "big", files), {"private.md": KEY, ".env": KEY})
    (repo / "AGENTS.md").symlink_to("docs/guide.md")
    got = attach(repo / "services/api")

    _, root, skills, services, own = Briefing(bench.snapshots, got.resolved.snapshot, (), ()).at_start()
    assert "in /workspace/repo (the folder services/api of a larger repository)" in root.text
    assert [told.text.split()[-1] for told in (root, services, own)] == ["Imported.", "Services.", "Own."]
    assert "/workspace/repo/.git/enclosing/.claude/skills/release/SKILL.md" in skills.text
    assert got.sh("sh .git/enclosing/.claude/skills/release/run.sh; git status -s") == "released"
    assert got.files == {"AGENTS.md"}
    assert got.leaks == []


def test_any_other_directory_comes_without_env_files_and_virtual_environments(attach, bench, tmp_path):
    comes = {
        ".gitignore": "data",
        "data/rows.csv": "",
        ".env.example": "",
        "env/settings.py": "",
        ".envoy": "",
    }
    stays = [
        ".env",
        "app/.env.production",
        "prod.env",
        ".envrc",
        "py/pyvenv.cfg",
        "py/bin/x",
        "c/conda-meta/x",
    ]
    plain = write_tree(tmp_path / "plain", comes | dict.fromkeys(stays, KEY))
    assert attach(plain).files == set(comes)
    assert bench.files(bench.resolve(Manifest.of_files([plain / ".env", plain / "py"]))).keys() == {
        ".env",
        "py/pyvenv.cfg",
        "py/bin/x",
    }


def test_many_left_out_files_of_one_kind_are_named_as_a_glob(attach, tmp_path):
    repo = repository(tmp_path / "repo", {".gitignore": "*.mo\n_version.py\n", "src/a.py": ""})
    compiled = {f"src/locale/{number}/x.{end}": "" for number in range(30) for end in ("po", "mo")}
    write_tree(repo, compiled | {"src/very/deep/down/_version.py": "", "src/very/deep/down/a.py": ""})

    assert '"repo/src/locale/**/*.mo", repo/src/very/deep/down/_version.py (' in attach(repo).told
    assert compiled.keys() <= attach(repo, include=["src/locale/**/*.mo"]).files


def test_include_brings_just_what_it_names(attach, bench, tmp_path, monkeypatch):
    repo = repository(tmp_path / "repo", {".gitignore": ".env\nbuild\n*.log\n"})
    write_tree(repo, dict.fromkeys([".env", "build/a/keep", "build/a/drop", "build/b/x", "x/1.log"], ""))
    got = attach(repo, include=["build/a/keep", repo / "build/b", "**/*.log"])
    assert got.files == {".gitignore", "build/a/keep", "build/b/x", "x/1.log"}
    assert got.resolved.notices[0].startswith("Left out: repo/.env, repo/build/a/drop (")
    assert attach(repo / "build").files == {"a/keep", "a/drop", "b/x"}

    manifest = Manifest.of_files([repo, write_tree(tmp_path / "other", {"a": ""})])
    monkeypatch.chdir(repo / "build")
    for spelling in ("../.env", "repo/.env", ".env", repo / ".env"):
        assert manifest.including([spelling]).entries["repo"].include == (".env",)
    for wrong in ("absent", "../.git/config", "/etc/passwd", ""):
        with pytest.raises(OutlastError, match=r"Cannot include|is empty"):
            manifest.including([wrong])
    with pytest.raises(OutlastError, match="no 'absent' to include"):
        attach(repo, include="absent")


def test_no_credential_comes_from_any_part_of_a_git_directory(attach, tmp_path):
    repository(tmp_path / "library", {"lib.py": "1", ".gitignore": "*.o"})
    repo = repository(tmp_path / "repo", {"a": ""})
    url = f"https://me:{KEY}@example.com/r.git"
    sh(
        repo,
        f"""git submodule -q add ../library vendor; git commit -qm vendor
        git init -q nested; git init -q --bare backup.git; echo {KEY} > vendor/lib.o
        for where in . vendor nested backup.git; do (cd $where; dir=$(git rev-parse --git-dir)
            git config remote.origin.url {url}; git config remote.origin.pushurl {url}
            git config branch.main.remote {url}; git config submodule.vendor.url {url}
            git config http.extraheader 'Authorization: {KEY}'; git config credential.helper '!echo {KEY}'
            git config 'url.{url}.insteadOf' x:; git config 'remote.{url}.promisor' false
            mkdir -p $dir/logs
            for file in FETCH_HEAD logs/HEAD hooks/pre-push; do echo {url} >> $dir/$file; done
        ) done
        echo 2 > a; git stash -q; git pack-refs --all""",
    )
    got = attach(repo)
    assert got.leaks == got.names_the_host == []
    assert got.sh("git remote get-url origin; git for-each-ref refs/stash") == "https://example.com/r.git"
    assert got.sh("git submodule status; git status -s vendor") == sh(repo, "git submodule status")
    assert (
        got.sh("git -C vendor log --format=%s; git -C backup.git rev-parse --is-bare-repository")
        == "first\ntrue"
    )
    assert attach(repo / "vendor").sh("git log --format=%s; git status -s") == "first"


@pytest.mark.parametrize(
    ("address", "clean"),
    [
        ("https://token@host/r", "https://host/r"),
        ("https://me:p@ss/w@host/r", "https://host/r"),
        ("https://host/r?private_token=x", "https://host/r"),
        ("ssh://me:pass@host/r", "ssh://host/r"),
        ("ssh://git@host:22/r", "ssh://git@host:22/r"),
        ("git@host:r.git", "git@host:r.git"),
        ("me:pass@host:r.git", "host:r.git"),
        ("+refs/heads/*:refs/remotes/origin/*", "+refs/heads/*:refs/remotes/origin/*"),
    ],
)
def test_an_address_loses_its_login(address, clean):
    assert without_login(address) == clean


KINDS = {
    "worktree": "git -C ../origin worktree add -qb topic ../repo; git commit -qm third --allow-empty",
    "unborn": "git init -q; echo 1 > a; git add a",
    "detached": "git clone -q ../origin .; git checkout -q HEAD~",
    "shallow": "git clone -q --depth 1 file://$PWD/../origin .",
    "alternates": "git clone -q --shared ../origin ../between; git clone -q --shared ../between .",
    "sparse": "git clone -q ../origin .; git sparse-checkout set --sparse-index src",
    "partial": "git clone -q --filter=blob:none file://$PWD/../origin .",
    "treeless": "git clone -q --filter=tree:0 file://$PWD/../origin .",
    "split index": "git clone -q ../origin .; git update-index --split-index --index-version 4",
    "separate git dir": "git clone -q --separate-git-dir ../elsewhere ../origin .",
    "sha256": "git init -q --object-format=sha256; echo 1 > a; git add a; git commit -qm first",
    "autocrlf": "git config --global core.autocrlf true; git clone -q ../origin .",
    "mid-merge": """git clone -q ../origin .; git checkout -qb topic HEAD~; echo 3 > src/a; git commit -qam 3
        ! git merge main""",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("repacked", [False, True], ids=["objects copied", "objects repacked"])
def test_git_says_the_same_in_the_sandbox(attach, tmp_path, kind, repacked):
    origin = repository(tmp_path / "origin", {"src/a": "1\n", "docs/b": "1\n"})
    sh(origin, "echo 2 > src/a; git commit -qam second; git config uploadpack.allowFilter true")
    sh(tmp_path / "repo", KINDS[kind])
    look = "git status -sb; git log --all --format='%H %s'; git diff; git status | grep -c unmerged || true"
    expected = sh(tmp_path / "repo", look)
    (tmp_path / "repo/.env").write_text(KEY)
    if repacked:  # One pack gets the secret, and all that the repository has.
        sh(
            tmp_path / "repo",
            """git hash-object -w .env; packs=$(git rev-parse --git-path objects/pack)
            old=$(find $packs -type f); all=$(git cat-file --batch-all-objects --batch-check='%(objectname)')
            new=$(echo "$all" | git pack-objects -q $packs/pack)
            case $old in *promisor*) touch $packs/pack-$new.promisor; esac; rm -f $old; git prune-packed""",
        )
    got = attach(tmp_path / "repo")
    shutil.rmtree(origin)
    assert got.sh(look) == expected
    assert KEY not in got.sh("git cat-file --batch-all-objects --batch")
    got.sh("git fsck; echo 1 > more; git add -A; git commit -qm more")


def test_a_git_directory_that_leads_nowhere_lets_no_ignored_file_in(attach, tmp_path):
    files = {".git": "gitdir: /nowhere", ".gitignore": "key", "key": KEY, "a": ""}
    got = attach(write_tree(tmp_path / "repo", files))
    assert got.everything.keys() == {".gitignore", "a"}
    assert "repo/.git" in got.resolved.notices[0]

    outer = repository(tmp_path / "outer", {".gitignore": "key", "lib/a": ""})
    assert attach(write_tree(outer, {"lib/.git/junk": "", "lib/key": KEY})).files == {".gitignore", "lib/a"}


def test_a_folder_of_a_larger_repository_gets_a_repository_of_its_own(attach, bench, tmp_path):
    rules = "*.log\n/services/*/out/\n/top\n**/api/gen\n!keep.log\n"
    files = {".gitignore": rules, ".gitattributes": "services/**/*.bat eol=crlf\n", "secret/plan": KEY}
    repo = repository(tmp_path / "big", files | {"services/api/a.py": "1\n", "services/api/run.bat": "a\r\n"})
    api = write_tree(repo / "services/api", {"x.log": KEY, "out/x": KEY, "new.py": "", "staged.py": ""})
    sh(api, "git add staged.py; echo 2 > a.py")

    got = attach(api)

    assert got.files == {"a.py", "run.bat", "new.py", "staged.py"}
    assert got.sh("mkdir out; touch y.log out/y gen top keep.log; git status -sb").splitlines() == [
        "## main",
        " M a.py",
        "A  staged.py",
        "?? keep.log",
        "?? new.py",
        "?? top",
    ]
    assert KEY not in got.sh("git fsck; git cat-file --batch-all-objects --batch")
    assert "Uncommitted when attached: a.py, staged.py, new.py" in got.told
    inside = bench.resolve({"repo": Local(repo / "secret"), "repo/api": Local(api), "x": File("")})
    assert "repo/api/.git" not in bench.entries(inside)


@pytest.mark.needs("git-lfs")
def test_lfs_content_comes_and_is_never_committed_raw(attach, tmp_path):
    sh(tmp_path, "git lfs install --skip-repo")
    repo = repository(tmp_path / "repo", LFS | {"model.bin": b"\0weights", "empty.bin": b""})
    sh(tmp_path, "git clone -q repo pointers", GIT_LFS_SKIP_SMUDGE="1")

    for got in (attach(source) for source in (repo, Git(f"file://{repo}"))):
        assert got.everything["model.bin"] == b"\0weights"
        assert got.resolved.notices == ()
        assert got.sh("touch *.bin; git status -s") == ""
        pointer = got.sh("echo new > 'a b.bin'; git add -A; git commit -qm new; git show 'HEAD:a b.bin'")
        assert pointer == sh(got.root, "git lfs pointer --file 'a b.bin'")
        assert got.sh("echo x > model.bin; git checkout -q model.bin; cat model.bin") == "\0weights"

    got = attach(tmp_path / "pointers")
    assert got.resolved.notices == ("Git LFS pointers, whose content was not downloaded: repo/model.bin.",)
    assert got.sh("touch *.bin; git status -s") == ""


def test_a_file_under_another_filter_is_not_committed_in_the_clear(attach, tmp_path):
    sh(tmp_path, "git config --global filter.crypt.clean 'tr a-z n-za-m'")
    got = attach(repository(tmp_path / "repo", {".gitattributes": "vault filter=crypt", "vault": "abc"}))
    assert got.sh("echo abcd > vault; git commit -qam all --allow-empty; git show HEAD:vault") == "nop"


@pytest.mark.parametrize("trusted", [True, False])
def test_nothing_that_a_checkout_names_is_run(attach, tmp_path, trusted):
    repo = repository(tmp_path / "repo", {".gitattributes": "* filter=trap", "a": "1"})
    repository(repo / "sub", {".gitattributes": "* filter=trap", "a": "1"})
    sh(
        repo,
        f"""git add sub 2>&1
        for where in . sub; do (cd $where; echo 2 > a
            printf '#!/bin/sh\\ntouch {tmp_path}/ran' > .git/hooks/post-index-change
            chmod +x .git/hooks/post-*
            for key in core.fsmonitor filter.trap.clean core.pager
                do git config $key 'touch {tmp_path}/ran'; done
        ) done""",
    )
    assert attach(repo, trusted=trusted).files == {".gitattributes", "a", "sub/.gitattributes", "sub/a"}
    assert not (tmp_path / "ran").exists()


def test_an_untrusted_directory_reads_nothing_outside_itself(attach, tmp_path, user):
    private = repository(tmp_path / "private", {"plan": KEY})
    write_tree(user, {".config/git/ignore": KEY, "config": f"[remote 'x']\nurl={KEY}".replace("'", '"')})
    head = {".git/HEAD": "ref: refs/heads/main\n", ".git/objects/info/packs": ""}
    uploads = {
        "link": {".git": f"gitdir: {private}/.git"},
        "common": head | {".git/commondir": f"{private}/.git"},
        "borrowed": head | {".git/objects/info/alternates": f"{private}/.git/objects"},
        "include": head
        | {".git/config": f"[include]\npath={user}/config\n[core]\nexcludesFile={private}/plan"},
        "private/inside": {},
    }
    for name, files in uploads.items():
        got = attach(write_tree(tmp_path / name, files | {"a": ""}), trusted=False)
        assert (got.files, got.leaks) == ({"a"}, [])
        assert not [path for path in got.everything if "objects/" in path]
