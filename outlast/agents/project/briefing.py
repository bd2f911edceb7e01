"""The messages that tell a model about a project.

They are only ever appended to the conversation, so the server's cache of its start stays valid. Compaction
keeps them word for word. Each names its file in `by`, so the conversation is the record of what was told.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, product

from outlast.agents.project.files import Head, ProjectFiles, in_workspace
from outlast.agents.project.skills import Skill, skills_in
from outlast.core.conversation import Message, UserMessage
from outlast.core.text import mask, preview, well_formed
from outlast.harnesses import Harness
from outlast.manifests.instructions import (
    ENCLOSING,
    FOLDER_PATH,
    INSTRUCTION_FILES,
    MAX_IMPORT_DEPTH,
    SKILL_FOLDERS,
    imports,
)
from outlast.manifests.outline import UNOPENED
from outlast.manifests.paths import MAX_PATH_LENGTH, join, parents, quoted
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.snapshots import Snapshot, Snapshots

MAX_INSTRUCTION_BYTES = 32 * 2**10
"""The limit for all instruction files in a conversation, with the files that they import."""
MAX_IMPORTS = 50
MAX_SKILL_LIST_BYTES = 16 * 2**10
MAX_SETTINGS_BYTES = 2**20
MAX_PROJECTS = 20
"""How many projects the model is told about at the start. It hears of another when it works there."""

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


class Briefing:
    """What `context` does not yet say about a workspace. Blocking.

    Where a directory has several instruction files, a harness gets the one that its program would read.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        workspace: Snapshot,
        context: Sequence[Message],
        secrets: Sequence[str],
        harness: Harness | None = None,
    ) -> None:
        self._names = (*(harness.instruction_files if harness else ()), *INSTRUCTION_FILES)
        self._files, self._secrets, self._harness = ProjectFiles(snapshots, workspace), secrets, harness
        self._told = {m.by or "": m.text for m in context if m.role == "user" and m.source == "project"}

    def at_start(self) -> list[UserMessage]:
        """The messages about the workspace, each repository in it, and each directory that was attached."""
        return [*map(self._repository, self._repositories), *self.for_paths(self._projects), *self.denials()]

    def denials(self) -> Iterator[UserMessage]:
        """What the projects' settings forbid a harness to do. `denied` reads these messages back."""
        if not (harness := self._harness):
            return
        for directory, name in product(self._projects, harness.settings_files):
            path = join(directory, name)
            if well_formed(path) in self._told or not (head := self._files.head(path, MAX_SETTINGS_BYTES)):
                continue
            if rules := harness.denied(head.text, _absolute(directory)):
                yield self._tell(path, "\n".join([f"{_absolute(path)} forbids these calls:", *rules]))

    def for_paths(self, paths: Iterable[str]) -> list[UserMessage]:
        """The messages about the directories that lead to these paths, from the top down."""
        directories = {"": None}
        for path in paths:
            for directory in (*parents(path), path):
                # A dependency's instructions are for its own developers.
                if posixpath.basename(directory) in UNOPENED or self._files.kind(directory) != "dir":
                    break
                directories[directory] = None
        return [message for directory in directories for message in self._for_directory(directory)]

    def _for_directory(self, directory: str) -> Iterator[UserMessage]:
        """A directory's instructions and skills. A folder of a repository first gets those above it."""
        scope = _absolute(directory)
        if folder := self._files.head(join(directory, f".git/{FOLDER_PATH}"), MAX_PATH_LENGTH):
            inherited_scope = f"{scope} (the folder {quoted(folder.text)} of a larger repository)"
            for above in ("", *parents(folder.text)):
                copy = join(join(directory, f".git/{ENCLOSING}"), above)
                yield from self._instructions(copy, inherited_scope)
                yield from self._skills(copy)
        yield from self._instructions(directory, scope)
        yield from self._skills(directory)

    @cached_property
    def _projects(self) -> list[str]:
        is_one_project = "" in self._repositories or self._instruction_file("") is not None
        attached = [] if is_one_project else self._files.names("")
        directories = [path for path in attached if self._files.kind(path) == "dir"]
        return [*self._repositories, *directories[:MAX_PROJECTS]]

    @cached_property
    def _repositories(self) -> list[str]:
        """The workspace's outermost repositories. A submodule counts as part of the one around it."""
        split = map(posixpath.split, self._files.entries)
        found = {path for path, name in split if name == ".git" and UNOPENED.isdisjoint(path.split("/"))}
        outermost = (path for path in found if not path or found.isdisjoint(["", *parents(path)]))
        return sorted(outermost)[:MAX_PROJECTS]

    def _repository(self, directory: str) -> UserMessage:
        git = join(directory, ".git")
        head = self._files.head(f"{git}/HEAD", 300)
        ref = preview(head.text if head else "", 200)
        facts = [f"{_absolute(directory)} is a git repository."]
        if ref.startswith("ref: "):
            facts.append(f"The task began on its branch {ref.removeprefix('ref: refs/heads/')}.")
        elif ref:
            facts.append(f"The task began on no branch, at commit {ref[:12]}.")
        unfinished = {what: None for name, what in _UNFINISHED.items() if self._files.kind(f"{git}/{name}")}
        return self._tell(git, " ".join([*facts, *(f"A {what} was unfinished." for what in unfinished)]))

    def _instruction_file(self, directory: str) -> str | None:
        for path in (join(directory, name) for name in self._names):
            if (head := self._files.head(path, 1024)) and (head.text.strip() or not head.is_whole):
                return path
        return None

    def _instructions(self, directory: str, scope: str) -> Iterator[UserMessage]:
        if any(well_formed(join(directory, name)) in self._told for name in self._names):
            return
        if (path := self._instruction_file(directory)) is None:
            return
        used = sum(len(text.encode()) for by, text in self._told.items() if by.endswith(self._names))
        parts = [
            f"The project's instructions for all work in {scope}, from {_absolute(path)}. "
            "Follow them. The user's words come first, and then the instructions nearest to a file."
        ]
        for file in islice(self._with_imports(path, set(), MAX_IMPORT_DEPTH), MAX_IMPORTS):
            head = self._files.head(file, max(MAX_INSTRUCTION_BYTES - used, 0))
            assert head
            parts.append(("" if file == path else f"[Imported from {_absolute(file)}]\n") + _body(head))
            used += len(parts[-1].encode())
        yield self._tell(path, "\n\n".join(parts))

    def _with_imports(self, path: str, seen: set[str], depth: int) -> Iterator[str]:
        """The file, and then those that it names as `@path`. Each comes once."""
        real = self._files.real(path)
        if real in seen or not (head := self._files.head(path, MAX_INSTRUCTION_BYTES)):
            return
        seen.add(real)
        yield path
        for name in imports(head.text) if depth else ():
            if target := in_workspace(name, posixpath.dirname(real)):
                yield from self._with_imports(target, seen, depth - 1)

    def _skills(self, directory: str) -> Iterator[UserMessage]:
        folders = [path for name in SKILL_FOLDERS if self._files.kind(path := join(directory, name))]
        if any(well_formed(folder) in self._told for folder in folders):
            return
        # A project that serves several agents has copies of its skills, or symlinks to them.
        skills: dict[tuple[str, str], Skill] = {}
        lines, room = [], MAX_SKILL_LIST_BYTES
        for skill in (skill for folder in folders for skill in skills_in(self._files, folder)):
            if skills.setdefault((skill.name, skill.description), skill) is not skill:
                continue
            line = f"- {skill.name} ({_absolute(skill.path)}): {skill.description}".removesuffix(": ")
            if (room := room - len(line.encode())) < 0:
                lines.append(f"[There are more in {' and '.join(map(_absolute, folders))}.]")
                break
            lines.append(line)
        if lines:
            heading = "The project has these skills. When one fits your work, read its file and follow it."
            yield self._tell(folders[0], "\n".join([heading, *lines]))

    def _tell(self, path: str, text: str) -> UserMessage:
        self._told[well_formed(path)] = text = mask(text, self._secrets)
        return UserMessage(text=text, source="project", by=well_formed(path))


def denied(context: Sequence[Message], harness: Harness) -> list[str]:
    """The rules that the conversation was told. So they hold whatever the model does to their files."""
    told = (m for m in context if m.role == "user" and m.source == "project")
    settings = (m.text for m in told if (m.by or "").endswith(harness.settings_files))
    return [rule for text in settings for rule in text.split("\n")[1:]]


def _body(head: Head) -> str:
    if "\0" in head.text:
        return "[The file is not UTF-8 text. Convert it and read it before you work there.]"
    if head.is_whole:
        return head.text.strip()
    lines = head.text.split("\n")[:-1]
    rest = f"[The rest does not fit here. Read it from line {len(lines) + 1} before you work there.]"
    return "\n".join([*lines, rest])


def _absolute(path: str) -> str:
    return preview(join(WORKSPACE, path), 1000)
