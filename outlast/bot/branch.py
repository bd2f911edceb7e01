"""A task's branch on the forge. Git runs on the worker, in a scratch repository, never in the sandbox.

After a task's first push, each round adds one commit on top of the branch, so no push needs force.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from outlast.bot.markup import closing_nothing
from outlast.bot.peoples_work import PeoplesWork, edits_in, peoples_work
from outlast.bot.protocol import BRANCH_MOVED
from outlast.client import Client, stored
from outlast.client.apply.applier import Applier
from outlast.client.apply.commits import Commits
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.manifests import Git
from outlast.manifests.git.clone import Remote
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Incoming
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.disk import read_tree
from outlast.storage.snapshots.git import MAX_INDEX_BYTES, repository_of
from outlast.storage.snapshots.merge.versions import Version

SEARCH_DEPTH = 50
"""How many commits a person may add between a push and its retry before ours is no longer found."""
_GITLINK = "160000"
_CONFLICT = "^>>>>>>> person"
"""How a conflict with people's changes ends in a task's file."""


@dataclass(frozen=True)
class SignedIn(Git):
    """A repository that carries its own token. A GitHub App's token is in no environment variable."""

    password: str = field(default="", repr=False, kw_only=True)

    def token(self) -> str:
        return self.password


def tip_of(repository: Git, branch: str) -> str | None:
    """The branch's commit, if any. This asks git, since a forge's API may not show a push yet. Blocking."""
    ref = f"refs/heads/{branch}"
    rows = map(str.split, Remote(repository, "read").run("ls-remote", "--", repository.url, ref).splitlines())
    return next((commit for commit, name in rows if name == ref), None)


@asynccontextmanager
async def task_branch(
    client: Client, task: str, repository: Git, folder: str, author: str
) -> AsyncIterator["TaskBranch"]:
    scratch = TemporaryDirectory(prefix="outlast-branch-", ignore_cleanup_errors=True)
    try:
        yield await asyncio.to_thread(
            TaskBranch, client, task, repository, folder, author, Path(scratch.name).resolve()
        )
    finally:
        await asyncio.to_thread(scratch.cleanup)


class TaskBranch:
    def __init__(
        self, client: Client, task: str, repository: Git, folder: str, author: str, scratch: Path
    ) -> None:
        """Blocking. Fetches the commit that the task began from."""
        self._client = client
        self._task_store, self._repository, self._folder = TaskStore(client.store, task), repository, folder
        self._scratch, self._clone = scratch, scratch / "clone"
        first = repository_of(
            client.snapshots.tree(stored.checkpoint_at(self._task_store, 0).workspace), folder
        )
        if not (first and (start := first.refs.get("HEAD"))):
            raise OutlastError("no_branch", f"Task {task} began with no commit at /workspace/{folder}")
        self._start = start
        self.peoples_work = PeoplesWork({}, [])
        """What `push` did with the changes that people had pushed."""
        self.left_out: dict[str, str] = {}
        """The task's changes that `push` did not send, each with the reason."""

        self._clone.mkdir()
        self._git("init", "--quiet", "--template=")
        self._git("remote", "add", "origin", repository.url)
        self._git("config", "user.name", author)
        self._git("config", "user.email", "outlast@localhost")
        self._git("config", "commit.gpgSign", "false")
        self._fetch(start)
        self._git("update-ref", "--no-deref", "HEAD", start)

    def push(self, branch: str, step: int | None, after: str | None) -> str | None:
        """Blocking. Returns the commit with the task's files, or None if there is no branch and no change."""
        last = stored.checkpoint_at(self._task_store, step)
        # An apply keeps a history in the home that it is given. The real one must not fill up with ours.
        applier = Applier(self._task_store, self._scratch, self._clone, self._folder, last.step)
        applied = applier.branch(branch, only_head=True)  # `verify` has not seen the agent's other branches.
        self.left_out = {os.path.relpath(each.path, self._clone): each.reason for each in applied.withheld}
        own = next((each.commit for each in applied.branches if each.commit), self._start)
        return self._push(branch, last, own, after)

    def changes(self, since: str | None, until: str) -> Incoming:
        """Blocking. What people changed between two commits, by default from where the task began."""
        base, files = self._check_out(since or self._start), self._check_out(until)
        self._add_commit(until, base / ".git", files / ".git")
        return Incoming(at=self._folder, base=self._snapshot(base), files=self._snapshot(files))

    def _add_commit(self, tip: str, before: Path, after: Path) -> None:
        """Writes two sides of a `.git`, whose merge gives the task's branch a commit with the tree of `tip`.

        Without it, people's changes would be uncommitted, and a `git stash` or `git reset` would drop them.
        """
        files = self._client.snapshots.tree(stored.checkpoint_at(self._task_store, None).workspace)
        own = repository_of(files, self._folder)
        if not (own and own.branch and (head := own.refs.get("HEAD"))):
            return
        tree, who = self._tree(tip), self._git("var", "GIT_AUTHOR_IDENT")
        header = f"tree {tree}\nparent {head}\nauthor {who}\ncommitter {who}"
        text = f"{header}\n\nTake the pull request's files at {tip[:10]}, with what people pushed\n"
        commit = self._git("hash-object", "-t", "commit", "-w", "--stdin", input=os.fsencode(text))
        for directory, at in ((before, head), (after, commit)):
            (directory / "objects/pack").mkdir(parents=True)
            (directory / "HEAD").write_bytes(os.fsencode(f"ref: {own.branch}\n"))
            (directory / "packed-refs").write_bytes(os.fsencode(f"{at} {own.branch}\n"))
        (before / "index").write_bytes(files.read(f"{own.directory}/index", MAX_INDEX_BYTES))
        self._git("read-tree", f"--index-output={after}/index", tip)
        wanted = f"{tree}\n^{self._tree(self._start)}\n".encode()
        self._git("pack-objects", "--quiet", "--revs", f"{after}/objects/pack/pack", input=wanted)
        # The merge can read a commit only if it is loose.
        loose = f"objects/{commit[:2]}/{commit[2:]}"
        os.renames(self._clone / ".git" / loose, after / loose)

    def _push(self, branch: str, last: Checkpoint, own: str, after: str | None) -> str | None:
        """`own` is the task's work as commits on top of where it began."""
        tip = tip_of(self._repository, branch)
        if tip is None:
            is_unchanged = self._tree(own) == self._tree(self._start)
            return None if is_unchanged else self._send(self._reworded(own), branch, tip)

        self._fetch(*filter(None, (after, tip)), depth=1 if tip == after else SEARCH_DEPTH)
        tree = self._tree(own)
        if after:
            tree = self._with_peoples_work(self._with_what_git_hides(own, after, last), after, last)
        if tip != after:
            # An earlier try may have pushed, and died before it could say so.
            for row in self._git("log", "--format=%H %T", tip, f"^{after or self._start}", "--").splitlines():
                if row.endswith(tree):
                    return row.split()[0]
            raise OutlastError(BRANCH_MOVED, f"The branch {branch} has commits that the task lacks")
        if tree == self._tree(tip):
            return tip
        self._refuse_conflicts(tip, tree)
        answer = last.state.answer[0] if last.state.answer else None
        subject = preview(answer.strip().partition("\n")[0], 72) if isinstance(answer, str) else ""
        message = f"{closing_nothing(subject) or 'Continue the work'}\n\nOutlast-Task: {last.task}"
        return self._send(self._git("commit-tree", tree, "-p", tip, "-m", message), branch, tip)

    def _refuse_conflicts(self, tip: str, tree: str) -> None:
        """Raise if the tree still has conflict markers from merging people's commits into the task."""
        suspects = self._git(
            "diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", f"-G{_CONFLICT}", tip, tree
        )
        for path in suspects.split("\0")[:-1]:
            if re.search(_CONFLICT, self._git("cat-file", "blob", f"{tree}:{path}"), re.MULTILINE):
                raise OutlastError("conflict", f"{path} still has conflict markers, so nothing was pushed")

    def _require_lfs(self, base: str, commit: str) -> None:
        """Raise if a changed file belongs in Git LFS, and git would push it as a plain one."""
        if self._git("config", "--default=", "filter.lfs.clean"):
            return
        written = (path for path, (_, mode, _) in self._diff(base, commit).items() if int(mode))
        self._git("read-tree", commit)
        rows = self._git("check-attr", "--cached", "-z", "--stdin", "filter", input=nul_joined(written))
        fields = rows.split("\0")[:-1]
        for path, driver in zip(fields[::3], fields[2::3], strict=True):
            if driver == "lfs":
                remedy = "install git-lfs on the worker, and run `git lfs install` there"
                raise OutlastError("no_lfs", f"{path} belongs in Git LFS, so nothing was pushed; {remedy}")

    def _reworded(self, own: str) -> str:
        """The task's commits, with messages that close no issue when they are merged."""
        copies: dict[str, str] = {}
        for commit in self._git("rev-list", "--reverse", "--topo-order", own, f"^{self._start}").split():
            header, _, message = self._git("cat-file", "commit", commit).partition("\n\n")
            for old, new in copies.items():
                header = header.replace(f"\nparent {old}", f"\nparent {new}")
            copy = os.fsencode(f"{header}\n\n{closing_nothing(message)}\n")
            copies[commit] = self._git("hash-object", "-t", "commit", "-w", "--stdin", input=copy)
        return copies[own]

    def _with_what_git_hides(self, own: str, tip: str, last: Checkpoint) -> str:
        """The task's tree, with the submodules and ignored files that people changed on the branch.

        A task's changes never include those, so its tree alone would undo what the people did.
        """
        is_ignored, by_task = self._client.snapshots.ignored(last.workspace), self._diff(self._start, own)
        kept = (
            f"{mode} {blob}\t{path}"
            for path, (old_mode, mode, blob) in self._diff(self._start, tip).items()
            if path not in by_task and (_GITLINK in (old_mode, mode) or is_ignored(f"{self._folder}/{path}"))
        )
        self._git("read-tree", own)
        self._git("update-index", "-z", "--index-info", input=nul_joined(kept))
        return self._git("write-tree")

    def _with_peoples_work(self, tree: str, tip: str, last: Checkpoint) -> str:
        """The task's tree, with the changes that people pushed and the task dropped."""
        files_of, prefix = self._client.snapshots.tree, f"{self._folder}/"
        pushes = [
            (files_of(changes.base), files_of(changes.files))
            for _, message in MessageLog(self._task_store).after(0)
            for changes in message.merge or ()
            if not changes.source  # Changes with a source come from `resume --sync`, and not from the branch.
        ]
        paths = [prefix + name for name in self._diff(tip, tree)]
        if not any(edits_in(path, pushes) for path in paths):
            return tree
        start = files_of(stored.checkpoint_at(self._task_store, 0).workspace)
        branch = files_of(self._snapshot(self._check_out(tip)))
        self.peoples_work = peoples_work(paths, pushes, start, branch, files_of(last.workspace))
        commits = Commits(
            GitCommand(self._clone), self._scratch, last.task, lambda name: Version.at(branch, prefix + name)
        )
        kept = {path.removeprefix(prefix): file for path, file in self.peoples_work.kept.items()}
        return commits.with_files(tree, kept)

    def _send(self, commit: str, branch: str, tip: str | None) -> str:
        self._require_lfs(tip or self._start, commit)
        try:
            if any((self._clone / ".git/lfs/objects").glob("*/*/*")):
                self._git("lfs", "push", "origin", commit, doing="push to")
            self._git("push", "--quiet", "origin", f"{commit}:refs/heads/{branch}", doing="push to")
        except OutlastError:
            if tip_of(self._repository, branch) == tip:
                raise
            raise OutlastError(BRANCH_MOVED, f"Someone has just pushed to the branch {branch}") from None
        return commit

    def _check_out(self, commit: str) -> Path:
        files = Path(mkdtemp(dir=self._scratch))
        self._fetch(commit)
        self._git("read-tree", commit)
        self._git("checkout-index", "--all", f"--prefix={files}/")
        return files

    def _snapshot(self, files: Path) -> Snapshot:
        return self._client.snapshots.extend(
            self._task_store.task, Snapshot(), read_tree(files, self._folder)
        )

    def _diff(self, old: str, new: str) -> dict[str, tuple[str, str, str]]:
        """Each changed path's old mode, new mode and new object."""
        rows = self._git("diff-tree", "-r", "-z", old, new).split("\0")[:-1]
        fields = (row.removeprefix(":").split() for row in rows[::2])
        return {path: (each[0], each[1], each[3]) for path, each in zip(rows[1::2], fields, strict=True)}

    def _tree(self, commit: str) -> str:
        return self._git("rev-parse", f"{commit}^{{tree}}")

    def _fetch(self, *commits: str, depth: int = 1) -> None:
        self._git("fetch", "--quiet", "--no-tags", f"--depth={depth}", "--", "origin", *commits)

    def _git(self, *arguments: str, input: bytes = b"", doing: str = "read") -> str:
        return Remote(self._repository, doing).run("-C", str(self._clone), *arguments, input=input)
