import os
import shutil
import subprocess

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.manifests import Git
from tests.manifests.conftest import write_tree
from tests.manifests.servers import GitHost, Redirect, serving
from tests.support.servers import free_port

TOKEN = "ghp_hush$(x)'%s"


def git(directory, *arguments):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    command = ["git", "-C", directory, *author, *arguments]
    return subprocess.check_output(command, text=True, env={"PATH": os.environ["PATH"]}).strip()


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """Commits whose file `version` reads 1 (tag `v1`), 2, 3 (`main`) and 4 (`topic`)."""
    repo = tmp_path_factory.mktemp("git") / "repo"
    git(repo.parent, "init", "-q", "-b", "main", "repo")
    for version in "1234":
        if version == "4":
            git(repo, "switch", "-qc", "topic")
        (repo / "version").write_text(version + "\n")
        git(repo, "add", ".")
        git(repo, "commit", "-qm", version)
    git(repo, "switch", "-q", "main")
    git(repo, "tag", "-am", "First", "v1", "main~2")
    git(repo, "update-ref", "refs/pull/7/head", "topic")
    return repo


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("TOKEN", TOKEN)


@pytest.fixture
def host(origin):
    with serving(GitHost, root=origin.parent, token=TOKEN) as server:
        yield server


@pytest.mark.parametrize(
    ("ref", "version", "branch"),
    [
        (None, "3", "main"),
        ("topic", "4", "topic"),
        ("v1", "1", ""),
        ("refs/pull/7/head", "4", ""),
        (("main~",), "2", ""),
        (("--short", "topic"), "4", ""),
    ],
)
def test_a_ref_is_checked_out_as_a_working_repository(
    bench, origin, tmp_path, monkeypatch, ref, version, branch
):
    if isinstance(ref, tuple):
        ref = git(origin, "rev-parse", *ref)
    monkeypatch.chdir(origin.parent)
    bench.snapshots.export(bench.resolve({".": Git("repo", ref)}).snapshot, tmp_path / "out")
    assert (tmp_path / "out/version").read_text() == version + "\n"
    assert git(tmp_path / "out", "log", "-1", "--format=%s") == version
    assert git(tmp_path / "out", "branch", "--show-current") == branch
    assert git(tmp_path / "out", "status", "--porcelain") == ""


@pytest.mark.parametrize(("depth", "commits"), [(1, "1"), (None, "3")])
def test_history_is_as_deep_as_asked(bench, origin, tmp_path, depth, commits):
    bench.snapshots.export(bench.resolve({".": Git(str(origin), depth=depth)}).snapshot, tmp_path / "out")
    assert git(tmp_path / "out", "rev-list", "--count", "HEAD") == commits


@pytest.mark.parametrize(
    ("suffix", "ref"), [("-absent", None), ("", "absent"), ("", "abcdef12"), ("", "refs/absent")]
)
def test_a_missing_repository_or_ref_is_named(bench, origin, suffix, ref):
    with pytest.raises(OutlastError, match=f"Cannot clone .*{ref or suffix}"):
        bench.resolve({"repo": Git(f"{origin}{suffix}", ref)})
    assert bench.is_untouched()


def test_the_token_is_in_no_file_or_argument_and_no_hook_runs(bench, origin, host, tmp_path, monkeypatch):
    write_tree(
        tmp_path,
        {
            ".gitconfig": f"[credential]\nhelper=store\n[core]\nautocrlf=true\nhooksPath={tmp_path}/hooks\n",
            "hooks/post-checkout": f"#!/bin/sh\ntouch {tmp_path}/hook-ran\n",
            "bin/git": f'#!/bin/sh\necho "$@" >> {tmp_path}/arguments\nexec {shutil.which("git")} "$@"\n',
        },
    )
    for script in ("hooks/post-checkout", "bin/git"):
        (tmp_path / script).chmod(0o755)
    commit = git(origin, "rev-parse", "main~")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))

    resolved = bench.resolve({"repo": Git(f"{host.url}/repo", commit, token_env="TOKEN")})

    files = bench.files(resolved)
    assert files["repo/version"] == b"2\n"
    assert b"credential" not in files["repo/.git/config"]
    assert not [path for path, content in files.items() if b"hush" in content]
    assert "clone" in (tmp_path / "arguments").read_text()
    assert "hush" not in (tmp_path / "arguments").read_text() + resolved.model_dump_json()
    assert {path.name for path in tmp_path.iterdir()} == {".gitconfig", "hooks", "bin", "arguments"}


def test_a_refused_token_is_masked_when_the_server_repeats_it(bench, host):
    host.token = "another"
    with pytest.raises(OutlastError, match=r"No access for x-access-token:\[secret\]"):
        bench.resolve({"repo": Git(f"{host.url}/repo", token_env="TOKEN")})


def test_the_token_does_not_follow_a_redirect_to_another_host(bench, host):
    with serving(Redirect, target=host.url) as moved, pytest.raises(OutlastError, match="Cannot clone"):
        bench.resolve({"repo": Git(f"{moved.url}/repo", token_env="TOKEN")})
    assert set(host.logins) == {""}


def test_an_unset_token_is_named(bench, host):
    with pytest.raises(OutlastError, match="the variable UNSET_TOKEN"):
        bench.resolve({"repo": Git(f"{host.url}/repo", token_env="UNSET_TOKEN")})


def test_a_host_that_is_down_is_an_outage(bench):
    with pytest.raises(Outage):
        bench.resolve({"repo": Git(f"http://127.0.0.1:{free_port()}/repo")})
