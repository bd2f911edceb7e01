import os

from outlast.storage.snapshots.scratch import FILE, SYMLINK, GitFile, scratch_repository, unescaped


def test_git_holds_any_path_that_a_snapshot_can():
    paths = ["a/.git/config", "%.git", ".GIT", "git~1", 'q"uo\\te\nline', "報告.txt", os.fsdecode(b"\xff")]
    files = [*(GitFile(path, FILE, b"x") for path in paths), GitFile(".gitmodules", SYMLINK, b"x")]
    with scratch_repository() as git:
        git.commit({"before": [], "after": files})
        listed = os.fsdecode(git.run("diff-tree", "-r", "-z", "--name-only", "before", "after"))
    assert sorted(map(unescaped, listed.split("\0")[:-1])) == sorted(file.path for file in files)
