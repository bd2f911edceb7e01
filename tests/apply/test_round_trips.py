"""A person and an agent work at random for many rounds. A real git repository judges each merge."""

import random
import shutil
from collections import Counter
from itertools import count

import pytest

from outlast.client import ApplyConflict
from tests.apply.conftest import contents, files_in
from tests.support.checkouts import repository, sh, write_tree

FOLDERS = ["", "src/", "src/deep/", "docs/"]
MARKERS = ("<<<<<<<", "=======", ">>>>>>>")


class Game:
    """Trees are texts by path. Every line is unique, and begins with the name of its author."""

    def __init__(self, seed, scratch, start):
        self.random, self.numbers, self.seen = random.Random(seed), count(), Counter()
        files = {f"{folder}f{next(self.numbers)}": self.lines("first", 12) for folder in FOLDERS * 2}
        self.repo, self.judge = repository(scratch / "repo", files), scratch / "judge"
        sh(self.repo, self.edit("person", files))
        self.task = start(self.repo)
        self.points = [files_in(self.repo)]
        """The sync point, after those since the last sync."""
        self.sent = []
        """The person's synced changes, each as the trees before and after."""
        self.has_read = [0]
        """How many of those the task has at each step."""
        self.may_be_gone = False

    def lines(self, author, amount):
        return "".join(f"{author}{next(self.numbers)}\n" for _ in range(amount))

    def edit(self, author, files):
        """A shell command."""
        choose, new = self.random.choice, f"{self.random.choice(FOLDERS)}f{next(self.numbers)}"
        create = f"mkdir -p $(dirname {new}); printf '{self.lines(author, 6)}' > {new}"
        if not files:
            return create
        path, line = choose(sorted(files)), self.lines(author, 1).strip()
        at, folder = self.random.randint(1, max(1, files[path].count("\n"))), path.rpartition("/")[0]
        return choose(
            [
                *[f"sed -i '{at}a {line}' {path}"] * 4,
                *[f"sed -i '{at}s/^[fa].*/{line}/' {path}"] * 2,
                create,
                f"rm {path}",
                f"mkdir -p $(dirname {new}); mv {path} {new}",
                f"mv {folder} d{next(self.numbers)}" if folder else create,
            ]
        )

    def work(self, author, files):
        git = [
            "git add -A; git commit -qm work --allow-empty",
            "git stash -q",
            "git stash -qu",
            "git reset -q --hard",
            "git reset -q --hard; git clean -qfd",
        ]
        return self.random.choices([self.edit(author, files), *git], [20, 4, 1, 1, 1, 1])[0]

    def by_git(self, base, ours, theirs):
        """The merged tree, or None if there is a conflict."""
        shutil.rmtree(self.judge, ignore_errors=True)
        for name, tree in (("base", base), ("theirs", theirs), ("ours", ours)):
            write_tree(self.judge / name, tree).mkdir(parents=True, exist_ok=True)
        outcome = sh(
            self.judge,
            """export GIT_DIR=$PWD/git; git init -q --template=; git config core.bare false
            commit() { git --work-tree=$1 add -A; git --work-tree=$1 commit -qm $1 --allow-empty; }
            commit base; git branch theirs; git branch ours
            git symbolic-ref HEAD refs/heads/theirs; commit theirs
            git symbolic-ref HEAD refs/heads/ours; commit ours
            cd ours; git --work-tree=. merge -q --no-edit theirs >/dev/null 2>&1 || echo conflict""",
        )
        return None if outcome else files_in(self.judge / "ours")

    def with_unread(self, files, read):
        for before, after in self.sent[read:]:
            files = None if files is None else self.by_git(before, files, after)
        return files

    async def person(self):
        script = self.work("person", files_in(self.repo))
        self.may_be_gone |= any(word in script for word in ("stash", "reset", "rm ", "mv "))
        sh(self.repo, script)

    async def follow_up(self):
        self.task.does(self.work("agent", self.task.files()))
        self.has_read.append(self.has_read[-1])

    async def fork(self):
        step = self.random.randint(max(0, self.task.step - 4), self.task.step)
        self.task, self.has_read = self.task.fork(step), self.has_read[: step + 1]
        await self.follow_up()

    async def sync(self):
        if (now := files_in(self.repo)) != self.points[-1]:
            self.sent.append((self.points[-1], now))
            self.points, self.may_be_gone = [now], False
        wanted = self.with_unread(self.task.files(), self.has_read[-1])
        told = self.task.syncs()
        self.has_read.append(len(self.sent))
        assert ("Merge conflicts" in told) == (wanted is None)
        if wanted is None:
            self.task.does("find . -name .git -prune -o -type f -exec sed -i '/^[<=>]/d' {} +")
            self.has_read.append(len(self.sent))
        else:
            assert self.task.files() == wanted
        self.seen["sync"] += 1

    async def apply(self):
        before, exactly = files_in(self.repo), contents(self.repo)
        force, markers = self.random.random() < 0.1, self.random.random() < 0.3
        committed = sh(self.repo, "git grep -h '' HEAD || true").split()
        theirs = self.with_unread(self.task.files(), self.has_read[-1])
        points = self.points if self.may_be_gone else self.points[-1:]
        wanted = (
            None if theirs is None else self.by_git(point, before, theirs) for point in reversed(points)
        )
        try:
            applied = await self.task.apply(force=force, markers=markers and theirs is not None)
        except ApplyConflict as error:
            assert contents(self.repo) == exactly
            assert "--force" in str(error.conflicts) or None in wanted or await self.keeps_work(), (
                error.conflicts
            )
            self.seen["refusal"] += 1
            return

        after = files_in(self.repo)
        if not force:
            only_here = {line for line in "".join(before.values()).split() if line.startswith("person")}
            assert only_here.difference(committed) <= set("".join(after.values()).split())
        if not (force or applied.kept or applied.withheld or "--force" in str(applied.conflicts)):
            assert (None if applied.conflicts else after) in wanted
            self.seen["merge"] += 1
        self.seen["kept"] += bool(applied.kept)

        if applied.files and (applied.withheld or theirs is None or self.random.random() < 0.25):
            await self.task.apply(undo=True)
            assert contents(self.repo) == exactly
            self.seen["undo"] += 1
            return
        self.points.append(theirs)
        if applied.conflicts:
            self.may_be_gone = True
            resolved = {
                p: "".join(x for x in text.splitlines(True) if not x.startswith(MARKERS))
                for p, text in after.items()
            }
            write_tree(self.repo, resolved)

    async def keeps_work(self):
        """Whether a conflict comes from work that the task dropped."""
        applied = await self.task.apply(markers=True)
        await self.task.apply(undo=True)
        return applied.kept


@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(pytest.param(seed, marks=pytest.mark.acceptance) for seed in range(1, 9)),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 100)),
    ],
)
async def test_merges_agree_with_git_and_nothing_is_lost(start, tmp_path, seed):
    game = Game(seed, tmp_path, start)
    moves = {game.person: 6, game.follow_up: 6, game.apply: 5, game.sync: 2, game.fork: 1}
    for move in game.random.choices([*moves], [*moves.values()], k=80):
        await move()
    assert game.seen["merge"] and game.seen["sync"], game.seen
