"""Merges what lies in `.git`. Their objects and commits are taken, but never their settings."""

import re
from collections import defaultdict
from itertools import count

from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import Repository, git_directories, in_git
from outlast.storage.snapshots.merge.packs import take_new_objects
from outlast.storage.snapshots.merge.result import MergeResult
from outlast.storage.snapshots.tree import Tree, is_file

_OBJECT = re.compile(
    r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w.]+-[0-9a-f]{40,64}\.(pack|idx|rev|mtimes|promisor))"
    r"|lfs/objects/../../[0-9a-f]{64}"
)
_KEPT_REF = re.compile(r"refs/(?:(heads|tags)/(.+)|(stash))")
_BAD_REF = re.compile(r"[\0- \x7f~^:?*[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[./]$|[^/]{161}")
"""What git refuses in a ref's name, and names too long to take a label as well."""
_IN_PROGRESS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply", "BISECT_LOG")


class RepositoriesMerge:
    def __init__(
        self,
        result: MergeResult,
        base: Tree,
        ours: Tree,
        theirs: Tree,
        changed: list[str],
        makes_branches: bool,
    ) -> None:
        """Without `makes_branches`, their commits come only if our branch can be fast-forwarded to them."""
        self._result, self._makes_branches = result, makes_branches
        self._base, self._ours, self._theirs = base, ours, theirs
        self._changed: dict[str, list[str]] = defaultdict(list)
        """The changed paths by their git directory, outer ones first."""
        for path in changed:
            self._changed[self._git_directory(path)].append(path)

    def remove(self) -> None:
        """Remove a repository that they removed with its work tree, unless our refs in it have changed."""
        for directory in self._changed:
            if self._theirs.get(directory) or not self._ours.get(directory) or in_git(parent_of(directory)):
                continue
            is_untouched = Repository(self._ours, directory).refs == Repository(self._base, directory).refs
            if is_untouched and not self._theirs.is_directory(parent_of(directory)):
                self._result.remove(directory)
            else:
                self._result.notes.append(f"{self._result.label} removed {directory}, and ours was kept.")

    def add(self) -> None:
        result, base, ours, theirs = self._result, self._base, self._ours, self._theirs
        for directory, paths in self._changed.items():
            if not theirs.get(directory):
                continue
            if ours.is_directory(directory) and theirs.is_directory(directory):
                _RepositoryMerge(result, directory, base, ours, theirs).run(self._makes_branches)
            elif not base.get(directory) and not ours.get(directory):
                for path in paths:  # A new repository comes whole.
                    if entry := theirs.get(path):
                        result.take(path, entry)
            elif not base.same(ours.get(directory), theirs.get(directory)):
                result.notes.append(f"{result.label}'s {directory} was not taken: ours is gone or differs.")

    def _git_directory(self, path: str) -> str:
        """The innermost git directory that holds the path. Submodules and worktrees have theirs in `.git`."""
        found, *below = git_directories(path)
        for directory in below:
            is_inner = directory.startswith((f"{found}/modules/", f"{found}/worktrees/"))
            if is_inner and any(
                is_file(side.get(f"{directory}/HEAD")) for side in (self._base, self._theirs)
            ):
                found = directory
        return found


class _RepositoryMerge:
    """One repository that both sides have."""

    def __init__(self, result: MergeResult, directory: str, base: Tree, ours: Tree, theirs: Tree) -> None:
        self._result, self._directory = result, directory
        self._our_tree, self._their_tree = ours, theirs
        self._base, self._ours, self._theirs = (Repository(side, directory) for side in (base, ours, theirs))
        self._names = set(self._ours.refs)

    def run(self, makes_branches: bool) -> None:
        base, ours, theirs = self._base.refs, self._ours.refs, self._theirs.refs
        moved = {
            name: found
            for name, found in theirs.items()
            if found not in (base.get(name), ours.get(name)) and self._theirs.has(found)
        }
        self._take_objects()
        if self._their_tree.get(f"{self._directory}/reftable"):
            self._say(f"{self._result.label}'s objects were kept, but its refs (a reftable) were not read")
        head = moved.pop("HEAD", None)
        if head and not makes_branches:
            self._fast_forward(head)
            return
        if head and head not in base.values():  # Otherwise they only checked out another branch.
            self._keep_head(head)
            if self._theirs.branch in ours:
                moved.pop(self._theirs.branch, None)
        for name, found in moved.items():
            self._keep_ref(name, found)

    def _take_objects(self) -> None:
        """Take all objects that we lack, even old ones, since their commits may need some that we pruned."""
        prefix = self._directory + "/"
        new = {}
        for path in sorted(self._their_tree.stack.differences(self._our_tree.stack)):
            entry = self._their_tree.get(path)
            is_object = path.startswith(prefix) and _OBJECT.fullmatch(path, len(prefix))
            if is_object and entry and entry.kind == "file" and not self._our_tree.get(path):
                new[path] = entry
        packs = [path.removesuffix(".pack") for path in new if path.endswith(".pack")]
        reduced = set(filter(self._take_part_of, packs))
        for path, entry in new.items():
            if path.rpartition(".")[0] not in reduced:
                self._result.take(path, entry)
        # Git must know which commits they fetched without parents, so those join our `shallow` file.
        base, ours, theirs = (set(r.text("shallow").split()) for r in (self._base, self._ours, self._theirs))
        if cut := set(filter(re.compile("[0-9a-f]{40,64}").fullmatch, theirs - base - ours)):
            self._write("shallow", "\n".join(sorted(ours | cut)))

    def _take_part_of(self, pack: str) -> bool:
        """Takes only the objects that we lack. False if the whole pack is to be taken."""
        objects = self._theirs.objects_in(pack)
        wanted = {name for name in objects if not self._ours.has(name.hex())}
        # A partial clone's pack is taken whole, with the mark that lets its objects refer to missing ones.
        if wanted == objects or (wanted and self._their_tree.get(f"{pack}.promisor")):
            return False
        return not wanted or take_new_objects(self._result, self._their_tree, self._theirs, pack, wanted)

    def _keep_head(self, head: str) -> None:
        label = self._result.label
        branch = self._new_ref(f"refs/heads/{label}", head)
        if self._fast_forward(head):
            self._say(
                f"{_short(self._ours.branch)} was fast-forwarded to {label}'s commits (branch {branch})"
            )
        else:
            self._say(
                f"{label}'s commits are on the branch {branch}. HEAD did not move, "
                "so what they changed shows as uncommitted"
            )

    def _keep_ref(self, name: str, found: str) -> None:
        """Keep one of their refs. A new one keeps its name. If ours has that name, theirs gets a new one."""
        if _BAD_REF.search(name) or not (parts := _KEPT_REF.fullmatch(name)):
            return
        if parts[3] or name in self._base.refs or not self._is_free(name):
            short = (parts[2] or parts[3]).replace("/", "-")[:160].rstrip(".")
            kept = self._new_ref(f"refs/{parts[1] or 'heads'}/{self._result.label}-{short}", found)
            self._say(f"{self._result.label}'s {_short(name)} was kept as {kept}")
        else:
            self._new_ref(name, found)

    def _fast_forward(self, head: str) -> bool:
        """Move our branch to their commit, if our branch and index are unchanged since the base."""
        base, ours, theirs = self._base, self._ours, self._theirs
        start, commit = base.refs.get("HEAD"), theirs.commit(head)
        if not (
            commit
            and start
            and ours.branch
            and ours.branch == base.branch == theirs.branch
            and ours.refs.get("HEAD") == start
            and theirs.descends(head, start)
            and not any(self._our_tree.get(f"{self._directory}/{name}") for name in _IN_PROGRESS)
        ):
            return False
        index_file = self._our_tree.get(f"{self._directory}/index")
        if not index_file or base.index is None or ours.index is None or theirs.index is None:
            return False
        known = {entry.staged: entry for entry in ours.index}
        if list(known) != [entry.staged for entry in base.index]:
            return False
        # Their index may differ from their commit, so check it against the hash of the commit's tree.
        index = [known.get(entry.staged) or entry.unseen() for entry in theirs.index]
        if theirs.tree_id(index) != commit.tree:
            return False
        # Git trusts an entry only if the file is older than the index, so the index keeps its time.
        self._result.write(f"{self._directory}/index", ours.encode_index(index), mtime_ns=index_file.mtime_ns)
        self._write(ours.branch, head)
        return True

    def _new_ref(self, wanted: str, found: str) -> str:
        """Makes the ref, under a numbered name if that one is taken. Returns its short name."""
        names = (f"{wanted}-{number}" if number > 1 else wanted for number in count(1))
        name = next(name for name in names if self._is_free(name))
        self._names.add(name)
        self._write(name, found)
        return _short(name)

    def _is_free(self, name: str) -> bool:
        """Whether a ref can have this name. A ref is a file, so no other may lie above or below it."""
        return name != self._ours.branch and not any(
            f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for other in self._names
        )

    def _write(self, name: str, text: str) -> None:
        self._result.write(f"{self._directory}/{name}", f"{text}\n".encode())

    def _say(self, text: str) -> None:
        self._result.notes.append(f"In {self._directory}, {text}.")


def _short(ref: str) -> str:
    return re.sub("^refs/(heads/|tags/)?", "", ref)
