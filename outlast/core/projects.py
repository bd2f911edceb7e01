"""Projects: on the embedded server each app has a task queue of its own, so that two apps never meet."""

import os
import re
import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from outlast.core.text import digest

GENERAL = ""
"""The source of the general agent. With options, its source is their JSON."""


class Project(BaseModel, frozen=True):
    name: str
    source: str | None
    """What `App.load` takes. None for a program that serves its agents itself, and must not be imported."""
    directory: Path
    """The working directory of the command that served the project."""

    @classmethod
    def of_app(cls, source: str | None) -> Self:
        """A file is one project everywhere. A module or the general agent is one in each directory."""
        source, directory = source or GENERAL, Path.cwd()
        if _is_file(source):
            file = Path(source).resolve()
            return cls(name=_name(file.stem, str(file)), source=os.path.abspath(source), directory=directory)
        stem = f"general-{directory.name}" if is_general(source) else source
        return cls(name=_name(stem, f"{directory}\0{source}"), source=source, directory=directory)

    @classmethod
    def of_this_program(cls) -> Self:
        """The project is named for the running script, or for the directory under a tool such as pytest."""
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or sys.prefix).resolve()
        is_tool = script.is_relative_to(Path(sys.prefix).resolve()) or "site-packages" in script.parts
        place = Path.cwd() if is_tool else script
        return cls(name=_name(place.stem, str(place)), source=None, directory=Path.cwd())

    @classmethod
    def load(cls, home: Path, name: str) -> Self | None:
        try:
            return cls.model_validate_json(_record(home, name).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    @classmethod
    def noted_by_first_release(cls, home: Path, task: str) -> Self | None:
        """Release 0.1 had no projects, but noted each task's app in the home."""
        note = home / "apps" / "tasks" / digest(os.fsencode(task), 32)
        return cls.of_app(os.fsdecode(note.read_bytes())) if note.exists() else None

    def save(self, home: Path) -> None:
        record = _record(home, self.name)
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(self.model_dump_json())
        draft.replace(record)

    def saved_at(self, home: Path) -> float:
        """When a command last served the project, or 0 if none has."""
        try:
            return _record(home, self.name).stat().st_mtime
        except FileNotFoundError:
            return 0

    @property
    def file(self) -> Path | None:
        return Path(self.source) if self.source and _is_file(self.source) else None

    @property
    def can_be_loaded(self) -> bool:
        return self.source is not None and (self.file is None or self.file.exists())

    def nearness(self, directory: Path) -> int:
        """How many path components `directory` shares with the project's own, or 0 if it lies outside."""
        root = self.file.parent if self.file else self.directory
        if directory == self.directory:
            return len(directory.parts)
        return len(root.parts) if directory.is_relative_to(root) else 0

    def __str__(self) -> str:
        if self.source is None:
            return f"a program that ran in {self.directory}"
        if is_general(self.source):
            return f"the general agent {self.source}".rstrip() + f" of {self.directory}"
        return self.source


def is_general(source: str) -> bool:
    return source == GENERAL or source.startswith("{")


def _is_file(source: str) -> bool:
    return source.endswith(".py") and not is_general(source)


def _name(stem: str, key: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", stem)[:40].strip("-")
    return f"{readable}-{digest(os.fsencode(key), 10)}"


def _record(home: Path, name: str) -> Path:
    return home / "projects" / f"{Path(name).name}.json"
