"""What belongs to a directory on this machine: its `outlast.toml`, and the hosts that are allowed for it."""

import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from typer import Argument, Option

from outlast.cli import options, terminal
from outlast.core.contracts import explain
from outlast.core.errors import OutlastError

FILE = "outlast.toml"
MAX_FILE_BYTES = 20_000

_Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _File(BaseModel):
    """Anyone may have written a repository, so this has no setting that gives an agent a right."""

    model_config = ConfigDict(extra="forbid", strict=True)

    prepare: _Texts = []
    verify: _Texts = []
    protect: _Texts = []


@dataclass(frozen=True)
class Defaults:
    """The settings of the attached directories, reworded so that they start from /workspace."""

    prepare: tuple[str, ...] = ()
    verify: str | None = None
    protect: tuple[str, ...] = ()

    @classmethod
    def read(cls, directories: Mapping[str, Path]) -> Self:
        """`directories` are local paths, by their names in the workspace."""
        files = [(name, _read(path / FILE)) for name, path in directories.items()]
        prepare = [_run_in(name, each) for name, file in files for each in file.prepare if each.strip()]
        checks = [_run_in(name, each) for name, file in files for each in file.verify if each.strip()]
        protect = [_glob_in(name, glob) for name, file in files for glob in file.protect]
        if checks[1:]:  # The newline ends any comment in the command.
            checks = [f"({check}\n)" for check in checks]
        return cls(tuple(prepare), " && ".join(checks) or None, tuple(protect))


def _read(path: Path) -> _File:
    try:
        if not path.is_file():
            return _File()
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OutlastError("bad_file", f"{path} is over {MAX_FILE_BYTES:,} bytes")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if unknown := sorted(settings.keys() - _File.model_fields.keys()):
            raise ValueError(f"it can set only prepare, verify and protect, not {unknown[0]!r}")
        file = _File.model_validate(settings)
        for command in (*file.prepare, *file.verify):
            # A command that was copied from a web page may have spaces that a shell does not know.
            if odd := re.search(r"[^\S \t\n]|\0", command):
                raise ValueError(f"{command!r} has the character {odd[0]!a}; type a plain space there")
        for glob in file.protect:
            if not re.fullmatch(r"!?[^\s#!].*", glob) or ".." in glob.split("/") or not glob.isprintable():
                raise ValueError(f"{glob!r} in protect is no glob; give one such as 'tests/**'")
        return file
    except OSError as error:
        why = error.strerror
    except UnicodeError:
        why = "it is not UTF-8 text; save it as UTF-8"
    except ValidationError as error:
        why = explain(error)
    except (ValueError, RecursionError) as error:
        why = str(error)
    raise OutlastError("bad_file", f"Cannot use {path}: {why}")


def _run_in(folder: str, command: str) -> str:
    """The command, run in `folder`.

    `&&` is only enough for a simple command: without the folder, `cd x && a; b` would still run `b`.
    """
    is_simple = not re.search(r"[;|\n]|(?<!&)&(?!&)", command)
    change = f"cd {shlex.quote(f'./{folder}' if folder.startswith('-') else folder)}"
    return f"{change} && {command}" if is_simple else f"{change} || exit; {command}"


def _glob_in(folder: str, glob: str) -> str:
    """The glob that matches from /workspace what `glob` would match in the folder's own `.gitignore`."""
    negation, pattern = ("!", glob[1:]) if glob.startswith("!") else ("", glob)
    is_anchored = "/" in pattern.removesuffix("/") or pattern == "./"
    inside = (pattern.removeprefix("./").removeprefix("/") or "**") if is_anchored else f"**/{pattern}"
    return negation + re.sub(r"^[#! ]|[\\*?\[]", r"\\\g<0>", folder) + f"/{inside}"


def root(directory: Path) -> Path | None:
    """The top of the checkout that the directory is in. A repository of the whole home does not count."""
    home = Path.home().resolve()
    candidates = (each for each in (directory, *directory.parents) if not home.is_relative_to(each))
    return next((each for each in candidates if (each / ".git").exists()), None)


def directory_of(attached: Iterable[Path]) -> Path:
    """What "this directory" means for a task: the one that it was given, or else the current one."""
    directories = [path.resolve() for path in attached if path.is_dir()]
    return directories[0] if len(directories) == 1 else Path.cwd()


def hosts(
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="Only this one. To withdraw, by default the current one.")
    ] = None,
    withdraw: Annotated[
        list[str] | None, Option(metavar="HOST", help="Make new tasks ask for it again. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the hosts that you have allowed always, for each directory, or withdraw one."""
    from outlast.agents.allowed_hosts import AllowedHosts
    from outlast.core.settings import Settings

    allowed, here = AllowedHosts(Settings.load().home), Path.cwd()
    chosen = directory.resolve() if directory else here if allowed.of(here) else root(here) or here
    if withdraw:
        names = [host.lower() for host in withdraw]
        if unknown := [host for host in names if host not in allowed.of(chosen)]:
            message = f"{unknown[0]} is not allowed for {chosen}; `outlast hosts` lists those that are"
            raise OutlastError("bad_input", message)
        allowed.withdraw(chosen, names)
        terminal.note(f"New tasks for {chosen} must ask for {', '.join(names)} again.")
        return
    listed = {path: names for path, names in allowed.all().items() if not directory or path == str(chosen)}
    if as_json:
        terminal.result_json(listed)
    elif listed:
        rows = ([terminal.line(path), terminal.line(host)] for path in listed for host in listed[path])
        terminal.show(terminal.out, terminal.table(terminal.out, ["DIRECTORY", "HOST"], rows))
    else:
        terminal.note(f"No host is allowed always{f' for {chosen}' if directory else ''}.", "dim")
