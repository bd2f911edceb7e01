"""An agent works at random in a clean checkout. Its branch must have what `git add -A` would have staged."""

import random
import shlex

import pytest

from tests.apply.conftest import LINES
from tests.support.checkouts import repository, sh

PATHS = ["a.txt", "src", "src/b.txt", "new", "new/c d", "kept.log", "new.log", "vendor", "vendor/a.txt"]
COMMANDS = [
    *["mkdir -p $(dirname {0}) && echo more >> {0}"] * 3,
    *("rm -rf {0}", "mv {0} {1}", "ln -s a.txt {0}", "test -f {0} && chmod +x {0}", "rm -rf vendor/.git"),
    *("git rm -rf {0}", "git rm -r --cached {0}", "git mv {0} {1}", "git add -A", "git clean -fd"),
    *("git commit -am Some", "git add -A; git commit -m All", "git commit --amend -m Amended"),
    *("git stash", "git stash pop", "git reset --hard", "git reset --soft HEAD~", "git checkout -b other"),
]


def files(repo, tree):
    rows = (row.partition("\t") for row in sh(repo, f"git ls-tree -rz {tree}").split("\0")[:-1])
    return {path: details for details, _, path in rows}


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 300))]
)
async def test_a_branch_agrees_with_git_or_names_the_difference(start, repo, tmp_path, seed):
    choices = random.Random(seed).choices
    commands = (each.format(*map(shlex.quote, choices(PATHS, k=2))) for each in choices(COMMANDS, k=6))
    script = "; ".join(f"({command}) >/dev/null 2>&1 || true" for command in commands)
    repository(tmp_path / "library", {"a.txt": LINES})
    sh(repo, "git submodule -q add ../library vendor; git commit -qm vendor")

    applied = await start(repo).does(script).apply(branch="fix")

    made = {each.directory for each in applied.branches}
    ours = files(repo, "fix" if repo in made else "HEAD")
    known = sh(repo, f"{script}; git ls-files -z").split("\0")
    gits = files(repo, "$(git add -A 2>/dev/null; git write-tree)")
    # Git adds a repository that it finds as a link to a commit which nobody can fetch. We add its files.
    found = {repo / path for path, details in gits.items() if "commit" in details and path not in known}
    excused = found | (made - {repo}) | {each.path for each in applied.withheld}
    differing = {repo / path for path, _ in ours.items() ^ gits.items()}
    assert {path for path in differing if not any(map(path.is_relative_to, excused))} == set(), script
    assert applied.carried == [], script
