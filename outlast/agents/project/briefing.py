"""The messages that tell a model about a project.

They are only ever appended to the conversation, so the server's cache of its start stays valid. Compaction
keeps them word for word. Each names its file in `by`, so the conversation is the record of what was told.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence

from outlast.agents.project.files import ProjectFiles
from outlast.agents.project.skills import skills_in
from outlast.core.conversation import Message, UserMessage
from outlast.core.text import mask, preview, well_formed
from outlast.manifests.outline import UNOPENED
from outlast.manifests.paths import join, parents
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.snapshots import Snapshot, Snapshots

INSTRUCTION_FILES = ("AGENTS.override.md", "AGENTS.md", "CLAUDE.md")
"""Of these, a directory's first that is not empty counts."""
SKILLS = ".agents/skills"
MAX_INSTRUCTION_BYTES = 32 * 2**10
"""Of all instruction files in a conversation."""
MAX_SKILL_LIST_BYTES = 16 * 2**10
MAX_PROJECTS = 20
"""Told about at the start. The others come when the model works in them."""

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


class Briefing:
    """What `context` does not yet say about a workspace. Blocking."""

    def __init__(
        self, snapshots: Snapshots, workspace: Snapshot, context: Sequence[Message], secrets: Sequence[str]
    ) -> None:
        self._files, self._secrets = ProjectFiles(snapshots, workspace), secrets
        self._told = {m.by or "": m.text for m in context if m.role == "user" and m.source == "project"}

    def at_start(self) -> list[UserMessage]:
        """For the workspace, each repository in it, and each directory that was attached."""
        repositories = self._repositories()[:MAX_PROJECTS]
        is_one_project = "" in repositories or self._instruction_file("") is not None
        attached = [] if is_one_project else self._files.names("")
        projects = [path for path in attached if self._files.kind(path) == "dir"][:MAX_PROJECTS]
        return [*map(self._repository, repositories), *self.for_paths([*repositories, *projects])]

    def for_paths(self, paths: Iterable[str]) -> list[UserMessage]:
        """For the directories that lead to these paths, from the top down."""
        directories = {"": None}
        for path in paths:
            for directory in (*parents(path), path):
                # A dependency's instructions are for its own developers.
                if posixpath.basename(directory) in UNOPENED or self._files.kind(directory) != "dir":
                    break
                directories[directory] = None
        return [
            message for each in directories for message in (*self._instructions(each), *self._skills(each))
        ]

    def _repositories(self) -> list[str]:
        """The outermost ones: a submodule belongs to its project."""
        split = map(posixpath.split, self._files.entries)
        found = {path for path, name in split if name == ".git" and UNOPENED.isdisjoint(path.split("/"))}
        return sorted(path for path in found if not path or found.isdisjoint(["", *parents(path)]))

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
        for path in (join(directory, name) for name in INSTRUCTION_FILES):
            if (head := self._files.head(path, 1024)) and (head.text.strip() or not head.is_whole):
                return path
        return None

    def _instructions(self, directory: str) -> Iterator[UserMessage]:
        if any(well_formed(join(directory, name)) in self._told for name in INSTRUCTION_FILES):
            return
        if (path := self._instruction_file(directory)) is None:
            return
        used = sum(len(text.encode()) for by, text in self._told.items() if by.endswith(INSTRUCTION_FILES))
        head = self._files.head(path, max(MAX_INSTRUCTION_BYTES - used, 0))
        assert head
        heading = (
            f"The project's instructions for all work in {_absolute(directory)}, from {_absolute(path)}. "
            "Follow them. The user's words come first, and then the instructions nearest to a file."
        )
        if "\0" in head.text:
            body = "[The file is not UTF-8 text. Convert it and read it before you work there.]"
        elif head.is_whole:
            body = head.text.strip()
        else:
            lines = head.text.split("\n")[:-1]
            rest = f"[The rest does not fit here. Read it from line {len(lines) + 1} before you work there.]"
            body = "\n".join([*lines, rest])
        yield self._tell(path, f"{heading}\n\n{body}")

    def _skills(self, directory: str) -> Iterator[UserMessage]:
        folder = join(directory, SKILLS)
        if well_formed(folder) in self._told:
            return
        lines, room = [], MAX_SKILL_LIST_BYTES
        for skill in skills_in(self._files, folder):
            line = f"- {skill.name} ({_absolute(skill.path)}): {skill.description}".removesuffix(": ")
            if (room := room - len(line.encode())) < 0:
                lines.append(f"[There are more in {_absolute(folder)}.]")
                break
            lines.append(line)
        if lines:
            heading = "The project has these skills. When one fits your work, read its file and follow it."
            yield self._tell(folder, "\n".join([heading, *lines]))

    def _tell(self, path: str, text: str) -> UserMessage:
        self._told[well_formed(path)] = text = mask(text, self._secrets)
        return UserMessage(text=text, source="project", by=well_formed(path))


def _absolute(path: str) -> str:
    return preview(join(WORKSPACE, path), 1000)
