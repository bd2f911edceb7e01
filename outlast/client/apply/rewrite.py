"""Rewrites the agent's commits as the person's own, without what a sandbox's git gets wrong."""

import re
from collections.abc import Callable
from functools import cache

from outlast.client.apply import hazards
from outlast.client.apply.checkouts import PersonsCheckout
from outlast.client.apply.commits import GITLINK, Blob, Commits
from outlast.client.apply.guarded import UNSEEN
from outlast.manifests.git.command import GitCommand
from outlast.manifests.paths import parents
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.merge.versions import Version

_SIGNATURE = re.compile(rb"^(author|committer) (.*>) (\d+ [+-]\d+)$", re.MULTILINE)


class Rewriter:
    """The same commits always give the same new ones, so a follow-up moves a branch forward."""

    def __init__(
        self,
        git: GitCommand,
        commits: Commits,
        base: str | None,
        folder: str,
        is_unseen: Callable[[str, Blob], bool] | None,
    ) -> None:
        """`folder` is where the sandbox's repository lies in the person's. It is empty at the top.

        `is_unseen` finds the versions that got past `protect` and `review`. It is None without those.
        """
        self._is_unseen = is_unseen
        self._git, self._commits, self._base, self._folder = git, commits, base, folder
        self._checkout = PersonsCheckout(git.directory)
        self._cleaned = cache(self._clean)
        self.withheld: dict[str, str] = {}
        """The files whose changes were left out, each with the reason."""

    def rewrite(self, tip: str, first: str | None, published: list[str]) -> str | None:
        """Put the commits from `first` to `tip` on the base.

        Commits that the person or a remote has are unchanged.
        """
        rewritten = {first: self._base} if self._folder else {}
        known = [*filter(None, [first, self._base])]
        # The agent can set a remote's refs, so one that leads to an unseen version is not believed.
        known += [each for each in published if not (self._folder or self._has_unseen(each, known))]
        for commit, *olds in self._new_commits(tip, known):
            tree = self._commits.tree_of(commit)
            if self._folder:
                tree = self._commits.with_folder(
                    self._commits.tree_of(self._base), self._folder.split("/"), tree
                )
            new_parents = [rewritten.get(parent, parent) for parent in olds]
            if self._folder and not olds:
                new_parents = [self._base]
            tree = self._corrected(tree)
            unseen = self._unseen(new_parents[0] if new_parents else None, tree)
            self.withheld |= dict.fromkeys(unseen, UNSEEN)
            tree = self._commits.with_blobs(tree, unseen)
            rewritten[commit] = self._signed(tree, [*filter(None, new_parents)], commit)
        return rewritten.get(tip, tip)

    def without_programs(self, tree: str) -> str:
        """The tree, less each change that would make the person's git run a program."""
        changes, restored = self._commits.changes(self._base, tree), {}
        has = cache(lambda name: self._git.ask("rev-parse", "--quiet", "--verify", f"{tree}:{name}"))
        heads = (name for name in changes if name.endswith(("/HEAD", "/config", "/commondir")))
        repositories = {parent_of(name) for name in heads if hazards.is_repository(parent_of(name), has)}
        for name, (old, new) in changes.items():
            if repositories.intersection(parents(name)):
                self.withheld[name], restored[name] = hazards.IN_REPOSITORY, old
            elif name.lower().endswith(".gitattributes"):
                versions = Version.of(self._commits.read(old)), Version.of(self._commits.read(new))
                if drivers := self._checkout.new_drivers(name, *versions):
                    self.withheld[name], restored[name] = hazards.runs_programs(drivers), old
        return self._commits.with_blobs(tree, restored)

    def _new_commits(self, tip: str, known: list[str]) -> list[list[str]]:
        """Each commit that the person lacks, followed by its parents. The oldest comes first."""
        options = "--ignore-missing", "--reverse", "--topo-order", "--parents"
        rows = self._git.text("rev-list", *options, tip, "--not", "--all", *known)
        return [row.split() for row in rows.splitlines()]

    def _has_unseen(self, tip: str, known: list[str]) -> bool:
        commits = self._new_commits(tip, known) if self._is_unseen else []
        return any(self._unseen(olds[0] if olds else None, commit) for commit, *olds in commits)

    def _unseen(self, parent: str | None, tree: str) -> dict[str, Blob]:
        """The parent's versions of the files that the tree changes to an unseen version."""
        if not self._is_unseen:
            return {}
        since_base = self._commits.changes(self._base, tree)
        changes = self._commits.changes(parent, tree).items()
        return {
            name: old for name, (old, new) in changes if name in since_base and self._is_unseen(name, new)
        }

    def _corrected(self, tree: str) -> str:
        changes = self._commits.changes(self._base, tree)
        # A repository that the agent nested in this one is no submodule. Our last commit adds its files.
        blobs = {
            name: old
            for name, (old, new) in changes.items()
            if new.mode == GITLINK and old.mode != GITLINK and not self.is_submodule(tree, name)
        }
        # The sandbox lacks the person's filters, so it commits in the clear what they would encrypt.
        filters = self._checkout.filters(name for name in changes if changes[name].new.is_file)
        blobs |= {
            name: self._cleaned(name, changes[name].new) for name, kind in filters.items() if kind != "lfs"
        }
        return self.without_programs(self._commits.with_blobs(tree, blobs))

    def is_submodule(self, tree: str, name: str) -> bool:
        paths = self._git.ask("config", "-z", f"--blob={tree}:.gitmodules", "--get-regexp", r"\.path$")
        return f"\n{name}\0" in (paths or "")

    def _clean(self, name: str, blob: Blob) -> Blob:
        if blob.id in self._checkout.stored_ids(name):
            return blob
        content = self._commits.read(blob)
        return blob._replace(
            id=self._git.text("hash-object", "-w", f"--path={name}", "--stdin", input=content)
        )

    def _signed(self, tree: str, new_parents: list[str], commit: str) -> str:
        """The commit as the person's own. One that the agent only rebased or picked keeps its author."""
        head, _, message = self._git.run("cat-file", "commit", commit).partition(b"\n\n")
        people = {role: (who, when) for role, who, when in _SIGNATURE.findall(head)}
        (author, written), (committer, committed) = people[b"author"], people[b"committer"]
        person = self._commits.person
        if author == committer or author.endswith(b"@sandbox.invalid>"):
            author = person
        return self._commits.signed(
            tree, new_parents, author + b" " + written, person + b" " + committed, message
        )
