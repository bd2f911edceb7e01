"""What an agent's environment is built from, and the key under which tasks share it. Blocking.

The files are always those that a task began with. What a model did to them never reaches another task.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.core.text import digest, warning_line
from outlast.manifests.resolve import fill_in, source_of
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.manifest import Resolved
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.ignore import Ignored, parse_rules
from outlast.storage.snapshots.tree import Tree

USUAL_INPUTS = re.compile(
    r"""(?x) (?:.*/)? (?:
        [^/]*\.lock | [^/]*\.lockb | [^/]*[-.]lock\.(?:json|ya?ml) | [^/]*\.lockfile
      | package\.json | npm-shrinkwrap\.json | pnpm-workspace\.yaml | \.npmrc
      | \.yarnrc(?:\.yml)? | deno\.json
      | pyproject\.toml | setup\.(?:py|cfg) | Pipfile | pylock[^/]*\.toml | environment\.ya?ml
      | [^/]*(?:requirements|constraints)[^/]*\.(?:txt|in) | requirements/[^/]*\.(?:txt|in)
      | go\.(?:mod|sum|work) | Cargo\.toml | Gemfile | composer\.json | mix\.exs | Package\.resolved
      | pom\.xml | [^/]*\.gradle(?:\.kts)? | libs\.versions\.toml | [^/]*\.csproj
      | \.python-version | \.nvmrc | \.node-version | \.tool-versions | rust-toolchain(?:\.toml)?
      | patches/[^/]*\.patch
    )"""
)
RUNNER_FILES = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    "task": ("Taskfile.yml", "Taskfile.yaml"),
    "tox": ("tox.ini", "tox.toml"),
    "nox": ("noxfile.py",),
}
"""The files that a program reads although its command line does not name them."""
INCLUDED = (".txt", ".in", ".sh", ".mk", ".whl", ".tgz", ".tar.gz")
"""The kinds of file that become inputs when another input names them.

Source files are not among them: a Makefile names many, and every edit would then build again.
"""


@dataclass(frozen=True)
class Recipe:
    files: Snapshot
    key: str
    warnings: tuple[str, ...]


def recipe_for(
    agent: Agent, head: LoadedCheckpoint, app: App, snapshots: Snapshots, *, sandbox: Sequence[str]
) -> Recipe:
    """The agent's recipe.

    `sandbox` describes the sandbox that builds it, including the `prepare` commands.
    """
    request = _first_request(head)
    first = TaskStore(snapshots.store, request.task).at(0)
    files, manifests = first.workspace, [each.manifest for each in [app.agents.get(first.agent)] if each]
    if agent.manifest and agent.name != first.agent:  # The task got these files when this agent joined it.
        present = Resolved(snapshot=files, mounts=first.state.mounts)
        files = fill_in(present, agent.manifest, head.checkpoint.task, snapshots, snapshots.store).snapshot
        manifests.append(agent.manifest)

    # An install runs scripts from any of the files, so only tasks from one source may share what it leaves.
    sources = [source_of(manifest) for manifest in manifests if manifest]
    sources += [request.manifest.source] if request.manifest.snapshot.layer else []
    sources += [request.git.model_dump_json()] if request.git else []
    paths = [path for path, entry in snapshots.entries(files).items() if entry.kind != "dir"]
    if None in sources or request.workspaces or first.agent not in app.agents:
        inputs, warnings = [path for path in paths if not in_git(path)], tuple[str, ...]()
    else:
        inputs, warnings = _inputs(agent, paths, snapshots, files)
    inputs += _ignore_files(paths, snapshots.ignored(files))
    return Recipe(files, digest(ascii([*sandbox, sources, _hashes(snapshots, files, inputs)]), 32), warnings)


def _first_request(head: LoadedCheckpoint) -> Request:
    """The request of the first task in this one's line of forks, sub-agents and attempts."""
    request: Request | None = head.request
    while request and (earlier := request.forked_from.task if request.forked_from else request.parent):
        request = TaskStore(head.task_store.store, earlier).request()
    assert request, "A task is kept for as long as its forks and children are"
    return request


def _inputs(
    agent: Agent, paths: list[str], snapshots: Snapshots, files: Snapshot
) -> tuple[list[str], tuple[str, ...]]:
    """The input files, and a warning for each glob that matches none."""
    globs = agent.sandbox_config.prepare_inputs
    if globs is None:
        usual = default_inputs(agent.sandbox_config.prepare, paths)
        return _with_included(usual, paths, snapshots.tree(files)), ()
    found = {glob: _matching(glob, paths) for glob in globs}
    warnings = (
        warning_line(f"`prepare_inputs` has {glob!r}, which matches no file. Its globs start at /workspace")
        for glob in globs
        if not found[glob]
    )
    return [path for matches in found.values() for path in matches], tuple(warnings)


def _with_included(found: list[str], paths: list[str], tree: Tree) -> list[str]:
    """The files in `found`, and those that they lead to, as by a symlink or by `-r base.txt`."""
    ignored, inputs, known = Ignored(tree), list[str](), set[str]()
    while found:
        # A project may ignore its lock file, but the thousands of files in its dependencies are no inputs.
        new = [path for path in found if not (parent_of(path) and ignored(parent_of(path), True))]
        inputs += new
        names = {name for path in new for name in _included_by(path, tree)} - known
        known |= names
        found = [path for path in paths if path.rpartition("/")[2] in names] if names else []
    return inputs


def _included_by(path: str, tree: Tree) -> set[str]:
    """The names of the files that an input leads to, without their directories."""
    if (entry := tree.get(path)) and entry.target:
        return {entry.target.rpartition("/")[2]}
    if USUAL_INPUTS.fullmatch(path) and not path.endswith(INCLUDED):
        return set()  # Lock files are long, and have the hashes of the files that they name.
    return {name for name in _names_in(tree.read(path).decode(errors="replace")) if name.endswith(INCLUDED)}


def _ignore_files(paths: list[str], ignored: Ignored) -> list[str]:
    """The files whose rules decide what a build keeps. They are inputs even if the agent lists its own."""
    found = (
        re.fullmatch(r"(?s)(?:(.*)/)?\.git(?:ignore|/info/exclude)", path) for path in paths if ".git" in path
    )
    return [each[0] for each in found if each and not (each[1] and ignored(each[1], True))]


def default_inputs(commands: Iterable[str], paths: Iterable[str]) -> list[str]:
    """The usual lock files and manifests, and the files that the commands name, such as an install script.

    A command may change its directory first, so a name stands for the files of that name in all directories.
    """
    names = _names_in("\n".join(commands))
    names |= {name for runner in names & RUNNER_FILES.keys() for name in RUNNER_FILES[runner]}
    return [
        path
        for path in paths
        if USUAL_INPUTS.fullmatch(path) or (path.rpartition("/")[2] in names and not in_git(path))
    ]


def _names_in(text: str) -> set[str]:
    """The parts of a script that could be a file's name."""
    words, with_spaces = re.split(r"""[\s/'"=;&|<>()`]""", text), re.split(r"""[/'"]""", text)
    return {*words, *with_spaces}


def _matching(glob: str, paths: list[str]) -> list[str]:
    rules = parse_rules("", b"/" + glob.encode())

    @cache
    def covers(directory: str) -> bool:
        return bool(directory) and (matches(directory, True) or covers(parent_of(directory)))

    def matches(path: str, is_directory: bool) -> bool:
        return any(rule.matches(path, is_directory) for rule in rules)

    return [path for path in paths if covers(parent_of(path)) or matches(path, False)]


def _hashes(snapshots: Snapshots, files: Snapshot, paths: Iterable[str]) -> list[tuple[str, str]]:
    hashes = {}
    for change in snapshots.changes_at(files, paths):
        if change.kind != "dir":
            content = hashlib.sha256(ascii((change.kind, change.mode & 0o100, change.target)).encode())
            for chunk in change.content:
                content.update(chunk if isinstance(chunk, bytes) else b"")
            hashes[change.path] = content.hexdigest()
    return sorted(hashes.items())
