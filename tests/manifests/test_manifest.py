import subprocess
import sys

import pytest

from outlast.core.errors import OutlastError
from outlast.manifests import S3, AzureBlob, Dir, File, Git, Local, Manifest, Mount
from tests.manifests.conftest import write_tree


def test_importing_manifests_loads_no_sdk():
    heavy = "{'boto3', 'azure', 'temporalio', 'outlast.storage.snapshots'}"
    code = f"import sys, outlast.manifests; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "path",
    ["..", "../a", "a/../../b", "a/..", "/etc/passwd", "", "a\0b", "x" * 256, "x/" * 3000],
    ids=range(9),
)
def test_a_path_that_is_not_in_the_workspace_is_refused(path):
    for entries in ({path: File("")}, {"dir": Dir({path: Dir()})}):
        with pytest.raises(OutlastError) as caught:
            Manifest(entries)
        assert caught.value.kind == "bad_manifest"


@pytest.mark.parametrize(
    "entries",
    [
        {"a": File("1"), "./a/": File("2")},
        {"a/b": File("1"), "a": Dir({"b": Dir()})},
        {"a": File(""), "a/b": File("")},
        {"a/b/c": File(""), "a": Mount("s3://bucket")},
        {"a": Local(".", mount=True), "a/b": Mount("s3://bucket")},
    ],
)
def test_a_clash_is_refused(entries):
    with pytest.raises(OutlastError) as caught:
        Manifest(entries)
    assert caught.value.kind == "manifest_clash"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Git("ext::true"),
        lambda: Git("other://host/repo"),
        lambda: Git("--upload-pack=true"),
        lambda: Git("repo", "--upload-pack=true"),
        lambda: Git("repo", "main:refs/heads/other"),
        lambda: Git("https://hush@example.com/repo"),
        lambda: Git("ssh://me:hush@example.com/repo"),
        lambda: Git("http://example.com/repo", token_env="TOKEN"),
        lambda: Git("https://example.com/repo", token_env="ghp_hush"),
        lambda: Git.github("https://hush@github.com/owner/name"),
        lambda: S3("https://example.com/bucket"),
        lambda: S3("s3://key:hush@bucket/a"),
        lambda: S3("s3://bucket", access_key_env="KEY"),
        lambda: Mount("s3://bucket/open/../closed"),
        lambda: Mount("s3://bucket", endpoint="https://key:hush@example.com"),
        lambda: AzureBlob("https://example.com/data?sig=hush"),
        lambda: Local(""),
        lambda: File(7),
        lambda: Manifest({"a": "text"}),
        lambda: Manifest({".": File("")}),
        lambda: Manifest({".": Mount("s3://bucket")}),
        lambda: Manifest.of_files(["/"]),
    ],
)
def test_a_bad_entry_is_refused_without_repeating_a_secret(make):
    with pytest.raises(OutlastError) as caught:
        make()
    assert caught.value.kind == "bad_manifest"
    assert "hush" not in str(caught.value)


def test_the_github_shorthand():
    assert Git.github("django/django", "4.1") == Git("https://github.com/django/django.git", "4.1")


def test_manifests_join_where_they_share_only_directories():
    first = Manifest({".": Local("."), "docs": Dir({"a": File("a")}, description="Read these")})
    joined = first | Manifest({"docs": Dir({"b": File("b")})}) | first
    assert list(joined.entries) == ["", "docs", "docs/a", "docs/b"]
    assert joined.entries["docs"].description == "Read these"
    with pytest.raises(OutlastError, match="'docs/a' has two entries"):
        first | Manifest({"docs/a": File("other")})


def test_each_file_lands_at_its_name_however_it_is_spelled(tmp_path, monkeypatch):
    write_tree(tmp_path, {"repo/src/a.py": "", "notes.txt": "", "other/notes.txt": ""})
    (tmp_path / "latest").symlink_to("other")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "repo")
    paths = [".", "./", "src/..", "~/repo/", "src/", "~/notes.txt", "../notes.txt", "../latest/"]
    manifest = Manifest.of_files(paths, mount=True)
    assert {name: (entry.path.resolve(), entry.mount) for name, entry in manifest.entries.items()} == {
        "repo": (tmp_path / "repo", True),
        "src": (tmp_path / "repo/src", True),
        "notes.txt": (tmp_path / "notes.txt", False),
        "latest": (tmp_path / "other", True),
    }
    with pytest.raises(OutlastError, match=r"would both land at 'notes\.txt'"):
        Manifest.of_files(["~/notes.txt", "~/other/notes.txt"])
