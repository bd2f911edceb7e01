"""Turns a task's work in one repository into commits: the agent's own, then what it left uncommitted."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from outlast.client.apply import hazards
from outlast.client.apply.branch import Branch, BranchTip, refused
from outlast.client.apply.checkouts import PersonsCheckout
from outlast.client.apply.commits import GITLINK, Attributes, Blob, BlobChange, CommitDetails, Commits
from outlast.client.apply.guarded import UNSEEN, GuardedFiles
from outlast.client.apply.objects import import_commit, import_lfs_content
from outlast.client.apply.rewrite import Rewriter
from outlast.client.apply.submodules import Submodules, gitlinks, submodules_of
from outlast.client.apply.targets import ApplyTarget
from outlast.client.changes import Changes
from outlast.manifests.git.checkout import FOLDER_BASE
from outlast.manifests.git.command import GitCommand
from outlast.manifests.paths import join, listed, parents, shown, within
from outlast.storage.snapshots.git import IndexEntry, Repository, repository_of
from outlast.storage.snapshots.ignore import Ignored
from outlast.storage.snapshots.merge.versions import Version
from outlast.storage.snapshots.tree import Tree

IN_SUBMODULE = "It is a submodule, so the branch has only its commit's id, and no file or commit made there"
IN_WORKTREE = "It is a worktree that the task made, so only commits are taken from it"


class CommitBuilder:
    """Adds objects to the user's repository, and moves none of its refs."""

    def __init__(
        self,
        changes: Changes,
        guarded: GuardedFiles,
        target: ApplyTarget,
        branch: Branch,
        task: str,
        scratch: Path,
        only_head: bool = False,
    ) -> None:
        """With `only_head`, the agent's branches that are not checked out are passed over."""
        self._changes, self._target, self._branch, self._scratch = changes, target, branch, scratch
        self._git = branch.git
        self._commits = Commits(branch.git, scratch, task, partial(self._attributes, changes.before))
        self._guarded, self._only_head = guarded, only_head
        self._folder = GitCommand(target.local).text("rev-parse", "--show-prefix").removesuffix("/")
        """Where the target lies in the user's repository. Empty at its top."""
        self._start = repository_of(changes.before, target.at)
        self._end = repository_of(changes.after, target.at)
        self._first = self._start.refs.get("HEAD") if self._start else None
        """The commit that the sandbox began on."""
        self.carried: list[Path] = []
        """The files in which `build` could not keep the user's uncommitted work out of the commits."""
        self.withheld: dict[Path, str] = {}
        """The task's changes that are not in the commits, each with the reason."""

    def base(self) -> str | None:
        """The commit of the user's repository that the task began from."""
        if self._start is None:
            return self._git.commit_id("HEAD")
        is_folder = self._changes.before.get(f"{self._start.directory}/{FOLDER_BASE}") is not None
        base = (self._start.text(FOLDER_BASE) or None) if is_folder else self._first
        if is_folder != bool(self._folder):
            kind = "a folder of a larger repository" if is_folder else "the top of a checkout"
            raise refused(f"The task was given {kind}, and {shown(self._target.local)} is not one")
        if base and self._git.commit_id(base) != base:
            raise refused(
                f"{shown(self._git.directory)} lacks the commit {shown(base)}, where the task began"
            )
        return base

    def build(
        self, base: str | None, changed: Sequence[str], inner: Mapping[Path, str], rest: CommitDetails
    ) -> BranchTip | None:
        """Make the commits, and return the branch's new tip. None if there is nothing to put on the branch.

        `inner` has the new commits of other repositories. `rest` describes the commit of uncommitted work.
        """
        chosen = self._agents_commit()
        is_unseen = cache(self._is_unseen) if self._guarded.globs else None
        rewriter = Rewriter(self._git, self._commits, base, self._folder, is_unseen)
        tip = self._import(chosen, base, rewriter) if chosen and chosen != self._first else base
        is_checked_out = self._end is not None and chosen == self._end.refs.get("HEAD")
        committed = self._commits.changes(base, tip) if is_checked_out else {}
        links = {name for name, (old, new) in committed.items() if GITLINK in (old.mode, new.mode)}
        submodules = self._submodules(rewriter, committed)
        changed = self._outside_worktrees(self._outside(submodules.present, changed))
        tree = self._final_tree(base, tip, changed, committed.keys() - links, submodules.removed)
        tree = self._commits.with_blobs(tree, submodules.staged)
        tree = rewriter.without_programs(self._commits.with_blobs(tree, self._moved_submodules(tree, inner)))
        self.withheld |= {self._git.directory / name: why for name, why in rewriter.withheld.items()}

        # With no new commits of the agent's, a later apply adds to what the earlier one left.
        earlier = self._branch.left_at
        parent = earlier.commit if earlier and earlier.agents_commit == tip else tip
        commit = parent if tree == self._commits.tree_of(parent) else self._commits.commit(tree, parent, rest)
        return BranchTip(commit, tip) if commit and (commit != base or earlier) else None

    def _agents_commit(self) -> str | None:
        """The commit to take from the sandbox.

        The first choice is the agent's branch with the same name as ours. The second is HEAD, if that has
        moved. The last is the one branch that the agent made.
        """
        if not (self._start and self._end):
            return None
        had, refs = set(self._start.refs.values()), self._end.refs
        if self._only_head:
            return refs.get("HEAD")
        moved = {ref: refs[ref] for ref in refs if ref.startswith("refs/heads/") and refs[ref] not in had}
        if self._branch.ref in moved or refs.get("HEAD") != self._first or not moved:
            return moved.get(self._branch.ref, refs.get("HEAD"))
        if len(set(moved.values())) > 1:
            names = listed([ref.removeprefix("refs/heads/") for ref in moved])
            raise refused(f"The agent made several branches. Give --branch one of their names: {names}")
        return moved.popitem()[1]

    def _import(self, commit: str, base: str | None, rewriter: Rewriter) -> str | None:
        git_dir = join(self._target.at, ".git")
        import_commit(self._git, self._changes.after, git_dir, commit, base, self._scratch)
        import_lfs_content(self._git, self._changes, git_dir)
        # The commit that the sandbox began on is missing from this repository if the agent amended it.
        first = self._first and self._git.commit_id(self._first)
        refs = self._end.refs if self._end else {}
        return rewriter.rewrite(commit, first, [refs[ref] for ref in refs if ref.startswith("refs/remotes/")])

    def _is_unseen(self, name: str, blob: Blob) -> bool:
        """Whether this is a version of a protected or reviewed file that no checkpoint has had."""
        path, commits = self._in_workspace(name), self._commits
        if blob.mode == GITLINK or not self._guarded.covers(path):
            return False
        versions = self._guarded.versions(path)
        if not int(blob.mode):  # The commit removes the file.
            return all(versions)
        if any(blob == (version.mode, version.id) for version in filter(None, versions)):
            return False
        # Git may have converted the file, as it does with line endings and for LFS.
        trees = (commits.with_files(None, {name: version}) for version in filter(None, versions))
        return all(commits.changes(None, tree)[name].new != blob for tree in trees)

    def _final_tree(
        self,
        base: str | None,
        tip: str | None,
        changed: Sequence[str],
        committed: Collection[str],
        former_submodules: set[str],
    ) -> str:
        """The tree of `tip` with the task's files, less what the user had left uncommitted in them."""
        commits, before, after = self._commits, self._changes.before, self._changes.after
        paths = {
            self._in_repository(path): path for path in (*changed, *self._in_place_of(former_submodules))
        }
        is_sparse = bool(self._end and self._end.text("info/sparse-checkout"))
        for name in committed:
            path = self._in_workspace(name)
            if after.get(path) or not is_sparse:
                paths[name] = path

        # A file that a sparse checkout lacked was not removed by the user.
        hidden = {name for name, entry in self._index(self._start).items() if entry.is_left_off_disk}
        attached_files = {
            name: old
            for name, path in paths.items()
            if former_submodules.isdisjoint((name, *parents(name)))
            and ((old := Version.at(before, path)) or name not in hidden)
        }
        as_attached = {name: old for name, old in attached_files.items() if name not in committed}
        in_commits = {name: old for name, old in attached_files.items() if name in committed}

        untracked = self._untracked()
        files = self._final_files({name: paths[name] for name in paths.keys() - untracked}, committed)
        final = commits.with_files(tip, files | dict.fromkeys(untracked), self._final_attributes())
        by_both = commits.changes(tip, final)
        by_user = commits.changes(tip, commits.with_files(tip, as_attached))
        by_task = {
            name: commits.merged(base=attached, ours=in_tip, theirs=by_both[name].new)
            for name, (in_tip, attached) in by_user.items()
            if name in by_both
        }
        swept_up = commits.changes(base, commits.with_files(base, in_commits))
        carried = {*swept_up, *(name for name, blob in by_task.items() if not blob)}
        self.carried = [self._git.directory / name for name in sorted(carried)]
        return commits.with_blobs(final, {name: blob for name, blob in by_task.items() if blob})

    def _untracked(self) -> set[str]:
        """The files that the agent took out of git and ignores, although they are still on disk."""
        if not (now := self._index(self._end)):
            return set()
        after, ignored = self._changes.after, Ignored(self._changes.after)
        paths = {name: self._in_workspace(name) for name in self._index(self._start).keys() - now.keys()}
        found = {name for name, path in paths.items() if Version.at(after, path) and ignored(path)}
        guarded = {name for name in found if self._guarded.covers(paths[name])}
        self.withheld |= {self._git.directory / name: UNSEEN for name in guarded}
        return found - guarded

    def _index(self, repository: Repository | None) -> dict[str, IndexEntry]:
        entries = (repository and repository.index) or ()
        return {join(self._folder, os.fsdecode(entry.path)): entry for entry in entries}

    def _final_files(self, paths: Mapping[str, str], committed: Collection[str]) -> dict[str, Version | None]:
        """The task's files by their names in the repository, except those that would not work there."""
        before, after = self._changes.before, self._changes.after
        checkout = PersonsCheckout(self._git.directory)
        filters, files = checkout.filters(paths), dict[str, Version | None]()
        for name, path in sorted(paths.items()):
            old, new = Version.at(before, path), Version.at(after, path)
            if secrets := hazards.new_secrets(old, new):
                # The store has only a placeholder. The value survives only in a commit that the agent made.
                if name not in committed:
                    raise refused(f"{shown(name)} has a placeholder for the secret {', '.join(secrets)}")
                self.withheld[self._git.directory / name] = (
                    f"It holds the secret {', '.join(secrets)}, so it is as the agent committed it"
                )
            elif not (new and name in filters):
                files[name] = new
            elif clear := checkout.unfiltered(name, filters[name], old, new):
                files[name] = clear
            else:
                self.withheld[self._git.directory / name] = hazards.stored_form(filters[name])
        return files

    def _final_attributes(self) -> Attributes | None:
        """The task's attributes, unless they could turn one of the user's filters on or off.

        Under the old ones, the last commit would take back line endings that the agent has normalized.
        """
        if PersonsCheckout(self._git.directory).has_filters_besides_lfs():
            return None
        return partial(self._attributes, self._changes.after)

    def _attributes(self, tree: Tree, name: str) -> Version | None:
        """A `.gitattributes` of the workspace. One above the attached folder is read from the checkout."""
        if within(name, self._folder):
            return Version.at(tree, self._in_workspace(name))
        file = self._git.directory / name
        return Version.of(file.read_bytes()) if file.is_file() else None

    def _in_workspace(self, name: str) -> str:
        return join(self._target.at, name.removeprefix(self._folder).lstrip("/"))

    def _submodules(self, rewriter: Rewriter, committed: Mapping[str, BlobChange]) -> Submodules:
        path = join(self._target.at, ".gitmodules")
        listing = Version.at(self._changes.after, path)
        had = has = dict[str, Blob]()
        if listing or self._changes.before.get(path):
            had = gitlinks(self._start, self._folder)
            has = gitlinks(self._end, self._folder) if self._end and self._end.index else had
        tree = self._commits.with_files(None, {".gitmodules": listing} if listing else {})

        def counts(name: str) -> bool:
            # `git add` would stage a submodule again that is still checked out.
            is_there = name in has or bool(self._changes.after.get(f"{self._in_workspace(name)}/.git"))
            return is_there and rewriter.is_submodule(tree, name.removeprefix(f"{self._folder}/"))

        return submodules_of(had, has, committed, counts)

    def _in_place_of(self, former_submodules: set[str]) -> list[str]:
        """The paths of removed submodules, and the files left there. Even an unchanged file is new here."""
        after, ignored = self._changes.after, Ignored(self._changes.after)
        places = [*map(self._in_workspace, former_submodules)]
        inside = (path for at in places if not after.get(f"{at}/.git") for path in after.inside(at))
        return places + [path for path in inside if Version.at(after, path) and not ignored(path)]

    def _outside(self, submodules: set[str], changed: Sequence[str]) -> list[str]:
        """The paths that are in no submodule. A file in one would replace the submodule with a directory."""
        around = {path: submodules.intersection(parents(self._in_repository(path))) for path in changed}
        for name in set[str]().union(*around.values()):
            self.withheld[self._git.directory / name] = IN_SUBMODULE
        return [path for path in changed if not around[path]]

    def _outside_worktrees(self, changed: Sequence[str]) -> list[str]:
        """The paths that are in no worktree of the agent's, which is a second copy of the whole project."""
        folders = {folder for path in changed for folder in parents(path) if self._target.holds(folder)}
        links = {folder: Version.at(self._changes.after, f"{folder}/.git") for folder in folders}
        worktrees = {at for at, link in links.items() if link and b"/.git/worktrees/" in (link.text() or b"")}
        self.withheld |= dict.fromkeys(map(self._target.place, worktrees), IN_WORKTREE)
        return [path for path in changed if worktrees.isdisjoint(parents(path))]

    def _moved_submodules(self, tree: str, inner: Mapping[Path, str]) -> dict[str, Blob]:
        moved = {}
        for directory, commit in inner.items():
            if self._target.local in directory.parents:
                name = str(directory.relative_to(self._git.directory))
                if self._git.text("--literal-pathspecs", "ls-tree", tree, "--", name).startswith(GITLINK):
                    moved[name] = Blob(GITLINK, commit)
        return moved

    def _in_repository(self, path: str) -> str:
        return join(self._folder, path.removeprefix(self._target.at).lstrip("/"))
